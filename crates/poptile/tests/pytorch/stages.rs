//! Snapshots of every stage of the models in `python/tools/cases/stages.py`, and of a training step.
//!
//! The chip has eight tiles, so that the tile programs are short and still have exchanges. Each
//! program that is snapshot is also run, and compared with PyTorch or with its formula.

use poptile::{Executable, Mode, Model, Options, Result, Sgd, Stage, Target, Tensor, Training};

use crate::case::{self, Case};

fn eight_tiles() -> Options {
    Options::new().target(Target::from_toml("tiles = 8").unwrap())
}

fn check(name: &str, file: &str) {
    let case = Case::load(&case::folder().join(name).join(file)).unwrap();
    let executable = case.compile(eight_tiles()).unwrap();
    assert_eq!(case.faults(&case.run(&executable, Mode::Strict).unwrap()), Vec::<String>::new());
    snapshot(name, &executable);
}

fn snapshot(name: &str, executable: &Executable) {
    insta::with_settings!({
        snapshot_path => format!("../../../../snapshots/models/{name}"),
        prepend_module_to_snapshot => false,
        omit_expression => true,
    }, {
        for &stage in Stage::ALL {
            insta::assert_snapshot!(stage.name(), executable.stage(stage));
        }
    });
}

macro_rules! models {
    ($($name:ident from $file:literal,)*) => {$(
        #[test]
        fn $name() {
            check(stringify!($name), $file);
        }
    )*};
}

models! {
    mlp from "model.pt2",
    conv_block from "model.pt",
    skip_block from "core.pt2",
    depthwise_pool from "model.pt2",
    attention_block from "model.pt2",
    tied_embedding from "model.pt2",
    write_through_view from "model.pt",
    running_total from "model.pt2",
    mixed_dtypes from "model.pt2",
    half_linear from "model.pt2",
    pad_and_concat from "model.pt",
    scalar_and_empty from "model.pt2",
}

const REGRESSION: &str = "aten {
  input %x: f32[16,32]
  input %target: f32[16,8]
  parameter %fc.weight: f32[8,32]
  %kept = aten.dropout(%x, 0.25, true) @drop
  %y = aten.linear(%kept, %fc.weight) @fc
  %loss = aten.mse_loss(%y, %target) @loss
  return %loss, %kept
}";

/// With `e = kept · wᵀ - target`, the loss is the mean of `e²` and its gradient `2 eᵀ · kept / 128`.
#[test]
fn training_step() -> Result<()> {
    let wave = |shape: [usize; 2], pace: f32| {
        let values: Vec<_> = (0..shape[0] * shape[1]).map(|i| (i as f32 * pace).cos()).collect();
        Tensor::new(&shape, &values)
    };
    let (x, target, weight) = (wave([16, 32], 0.7)?, wave([16, 8], 1.3)?, wave([8, 32], 2.9)?);
    let (goal, mut w, mut velocity) = (target.to_f64_vec(), weight.to_f64_vec(), [0.0; 256]);
    let mut model = Model::from_bytes(REGRESSION)?;
    model.set_weights([("fc.weight", weight)])?;
    let training = Training::new(Sgd::new(0.1).momentum(0.9));
    let executable = model.compile(&eight_tiles().training(training))?;
    let mut session = executable.session_with(Mode::Strict)?;

    for _ in 0..3 {
        let outputs = session.run(&[x.view(), target.view()])?;
        let (loss, kept) = (outputs[0].to_f64_vec()[0], outputs[1].to_f64_vec());
        assert!((80..180).contains(&kept.iter().filter(|&&value| value == 0.0).count()));
        let y = |n: usize, o: usize| (0..32).map(|i| kept[n * 32 + i] * w[o * 32 + i]).sum::<f64>();
        let e: Vec<_> = (0..128).map(|at| y(at / 8, at % 8) - goal[at]).collect();
        assert!((loss * 128.0 / e.iter().map(|e| e * e).sum::<f64>() - 1.0).abs() < 1e-5);
        for (at, ours) in session.weight("fc.weight")?.to_f64_vec().into_iter().enumerate() {
            let sum: f64 = (0..16).map(|n| e[n * 8 + at / 32] * kept[n * 32 + at % 32]).sum();
            velocity[at] = 0.9 * velocity[at] + sum / 64.0;
            w[at] -= 0.1 * velocity[at];
            assert!((ours - w[at]).abs() < 1e-5, "weight {at} is {ours}, not {}", w[at]);
        }
    }
    snapshot("training_step", &executable);
    Ok(())
}
