//! Sweeps, and models without weights.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use poptile::{
    DType, Error, Ipus, Model, Options, Result, Sgd, SweepOptions, Target, Tensor, TensorType,
    Training,
};

use crate::{chip, example, model, stored};

/// Its loss is the sum of `(w·x)²` over a batch of any size. `w` has two elements, and no values.
fn squares() -> Model {
    Model::load(stored("meta.pt2")).unwrap()
}

fn count(number: usize) -> NonZeroUsize {
    NonZeroUsize::new(number).unwrap()
}

#[test]
fn a_file_without_weights_compiles_for_training_and_trains_once_it_has_them() -> Result<()> {
    let (mut model, options) =
        (squares(), Options::new().training(Training::new(Sgd::new(0.5)).objective(0)));
    assert!(model.sample_inputs().is_none() && model.review(&options)?.report().fits);
    let error = model.compile(&options)?.session().unwrap_err().to_string();
    assert!(error.contains("weights `w`") && error.contains("set_weights"), "{error}");

    model.set_weights([("w", Tensor::new(&[2], &[1f32, 2.0])?)])?;
    let mut session = model.compile(&options)?.session()?;
    // The products are 1 and 3, so the gradient is 2·1·(1, 0) + 2·3·(1, 1) = (8, 6).
    let x = Tensor::new(&[2, 2], &[1f32, 0.0, 1.0, 1.0])?;
    assert_eq!(session.run(&[x.view()])?[0].to_f64_vec(), [10.0]);
    assert_eq!(session.weight("w")?.to_f64_vec(), [-3.0, -1.0]);
    Ok(())
}

#[test]
fn a_weight_that_nothing_reads_needs_no_value() -> Result<()> {
    let text = "ir { input %x: f32[] parameter %w: f32[] %dead = Neg(%w) %y = Neg(%x) return %y }";
    let mut session = model(text).compile(&Options::new())?.session()?;
    assert_eq!(session.run(&[Tensor::new(&[], &[2f32])?.view()])?[0].to_f64_vec(), [-2.0]);
    Ok(())
}

#[test]
fn throughput_is_the_samples_of_a_call_over_its_time() -> Result<()> {
    let training = Training::new(Sgd::new(0.5)).objective(0).gradient_accumulation(5);
    let options = Options::new().training(training).device_iterations(count(3)).replicas(count(2));
    let sweep = squares().sweep(&options, &SweepOptions::new().batch_sizes([2, 64]))?;
    for (row, size) in sweep.rows().iter().zip([2, 64]) {
        let types = [TensorType::new(DType::F32, [size, 2])];
        let executable = squares().compile(&options.clone().input_types(types))?;
        let (samples, seconds) = (size * 5 * 3 * 2, executable.report().device_seconds);
        assert_eq!(
            (executable.inputs()[0].ty.shape[0], row.latency_seconds),
            (samples, Some(seconds))
        );
        assert!((row.samples_per_second.unwrap() * seconds - samples as f64).abs() < 1e-6);
    }
    assert_eq!(sweep.best(), Some(&sweep.rows()[1]));
    Ok(())
}

#[test]
fn of_equally_fast_rows_the_first_is_best_and_one_that_does_not_fit_never_is() -> Result<()> {
    let target = |name: &str, more: &str| Target::from_toml(&format!("name = '{name}'\n{more}"));
    let tiny = target("tiny", "tiles = 1\nbytes_per_tile = 4096\nclock_ghz = 1000.0")?;
    let grid = SweepOptions::new().targets([tiny, target("a", "")?, target("b", "")?]);
    let sweep = squares().sweep(&Options::new(), &grid.batch_sizes([4096]))?;
    let tiny = &sweep.rows()[0];
    // The input alone has 32,768 bytes.
    assert!(!tiny.fits && tiny.sizing.as_ref().unwrap().missing_tile_bytes >= 32_768 - 4096);
    assert_eq!(sweep.best().unwrap().point.target, "a");
    Ok(())
}

#[test]
fn what_is_kept_in_f32_does_not_stop_a_point_in_f32() -> Result<()> {
    let options = Options::new().precision(DType::F16).keep_f32(["ReduceSum"]);
    let grid = SweepOptions::new().precisions([DType::F32, DType::F16]);
    let sweep = squares().sweep(&options, &grid)?;
    assert!(sweep.rows().iter().all(|row| row.fits), "{sweep}");
    Ok(())
}

#[test]
fn a_wrong_grid_is_refused_before_any_compile() {
    let options = Options::new().on_progress(|progress| panic!("{progress:?}"));
    let fixed = Model::load(example("mlp.pt2")).unwrap();
    let unnamed = ["tiles = 4", "tiles = 8"].map(|toml| Target::from_toml(toml).unwrap());
    let grid = SweepOptions::new;
    for (model, grid, message) in [
        (squares(), grid().batch_sizes([2, 0]), "at least 1"),
        (squares(), grid().precisions([DType::I32]), "must be f16 or f32"),
        (squares(), grid().targets(unnamed), "two targets are called `custom`"),
        (fixed, grid().batch_sizes([1000]), "the file fixes the batch size"),
        (
            model("ir { input %x: f32[] return %x }"),
            grid().batch_sizes([2]),
            "no input has an axis",
        ),
    ] {
        let error = model.sweep(&options, &grid).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn progress_counts_the_points_and_can_stop_within_one() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let options = chip("tiles = 4").on_progress(move |progress| {
        let mut log = log.lock().unwrap();
        match progress.phase {
            "sweep" => log.push((progress.done, progress.total)),
            _ if log.len() == 2 => return ControlFlow::Break(()),
            _ => {}
        }
        ControlFlow::Continue(())
    });
    let grid =
        SweepOptions::new().batch_sizes([2, 4]).ipus([1, 2].map(|it| Ipus::Count(count(it))));
    assert!(matches!(squares().sweep(&options, &grid), Err(Error::Cancelled)));
    assert_eq!(*seen.lock().unwrap(), [(0, 4), (1, 4)]);
}
