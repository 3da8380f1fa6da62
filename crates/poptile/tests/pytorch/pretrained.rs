//! The pretrained models that `python/tools/pretrained.py` writes, on one `mk2`.

use std::path::Path;
use std::sync::Arc;

use poptile::{Mode, Model, Options, Tensor, ThreadPoolBuilder, npy};

/// A product of this many multiply-adds is large: it would keep 1,000 tiles busy for longer than
/// their vertices take to start.
const LARGE: u64 = 10_000_000;

#[test]
fn each_fits_spreads_out_and_matches_pytorch() {
    let folders =
        std::env::var_os("POPTILE_PRETRAINED").expect("`cargo xtask test` sets POPTILE_PRETRAINED");
    for folder in std::env::split_paths(&folders) {
        for file in ["model.pt", "model.pt2"] {
            check(&folder, file);
        }
    }
}

fn check(folder: &Path, file: &str) {
    let name = format!("{}/{file}", folder.file_name().unwrap().display());
    let (inputs, expected) = (numbered(folder, "input"), numbered(folder, "expected"));
    let views: Vec<_> = inputs.iter().map(Tensor::view).collect();
    let model = Model::load(folder.join(file)).unwrap();
    let compile = |threads| {
        let pool = ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        model.compile(&Options::new().thread_pool(Arc::new(pool))).unwrap()
    };
    let executables = [compile(1), compile(2)];
    let run = |threads: usize, mode| {
        executables[threads - 1].session_with(mode).unwrap().run(&views).unwrap()
    };

    let outputs = run(2, Mode::Tiles);
    for (threads, mode) in [(1, Mode::Tiles), (1, Mode::Strict), (2, Mode::Strict)] {
        assert!(
            run(threads, mode) == outputs,
            "{name}: {mode:?} on {threads} threads gives other bits"
        );
    }
    let errors = [&outputs, &run(2, Mode::Evaluate)].map(|outputs| error(outputs, &expected));
    assert!(errors.iter().all(|&error| error <= 1e-4), "{name}: {errors:?}");

    let report = executables[0].report();
    let narrowest =
        report.ops.iter().filter(|op| op.macs >= LARGE).min_by_key(|op| op.tiles).unwrap();
    assert!(narrowest.tiles >= 1000, "{name}: {narrowest:?}");
    println!(
        "{name}: error {:.1e} of the largest output, {} bytes on the fullest tile, large products on \
         {} tiles or more, {} cycles",
        errors[0], report.memory.max_tile_bytes, narrowest.tiles, report.cycles.total
    );
}

fn numbered(folder: &Path, stem: &str) -> Vec<Tensor> {
    let paths = (0..).map(|index| folder.join(format!("{stem}{index}.npy")));
    paths.take_while(|path| path.exists()).map(|path| npy::read(path).unwrap()).collect()
}

/// The greatest difference in any output, as a share of that output's largest value; or NaN.
fn error(outputs: &[Tensor], expected: &[Tensor]) -> f64 {
    assert!(
        !expected.is_empty() && outputs.iter().map(Tensor::ty).eq(expected.iter().map(Tensor::ty))
    );
    let largest = |values: &mut dyn Iterator<Item = f64>| {
        values.map(f64::abs).max_by(f64::total_cmp).unwrap()
    };
    let relative = |(ours, theirs): (&Tensor, &Tensor)| {
        let (ours, theirs) = (ours.to_f64_vec(), theirs.to_f64_vec());
        largest(&mut ours.iter().zip(&theirs).map(|(a, b)| a - b))
            / largest(&mut theirs.into_iter())
    };
    largest(&mut outputs.iter().zip(expected).map(relative))
}
