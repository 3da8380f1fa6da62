//! Teaches the compiler an op that it lacks, with a gradient of its own, and trains through it.
//!
//! `cargo run --example custom_op`
//!
//! The same definition serves `.pt`, `.pt2` and `.onnx` files.

use std::path::Path;

use poptile::extend::{Argument, CustomOp};
use poptile::{Model, Options, Sgd, Tensor, Training};

fn main() -> poptile::Result<()> {
    // The model calls the `torch.library` op `quant::snap`, which rounds to a grid.
    let snap = CustomOp::new("quant::snap", |b, call| {
        let step = call.argument("step", 1).cloned().unwrap_or(Argument::Float(1.0));
        let steps = b.op("aten.div", [call.tensor(0)?.into(), step.clone()])?;
        let whole = b.op("aten.round", [steps])?;
        Ok(vec![b.op("aten.mul", [whole.into(), step])?])
    })
    // The gradient of rounding is zero, so training pretends that there is none.
    .gradient(|_, _, incoming| Ok(vec![Some(incoming[0])]));

    let models = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/models");
    let model = Model::load(models.join("snapped.pt2"))?;
    let options =
        Options::new().custom_op(snap).training(Training::new(Sgd::new(0.1)).objective(0));
    let mut session = model.compile(&options)?.session()?;
    let wanted = Tensor::new(&[4], &[1.0f32, -0.5, 2.0, 0.5])?;
    for step in 0..8 {
        println!("step {step}: loss {}", session.run(&[wanted.view()])?[0].to_f64_vec()[0]);
    }
    Ok(())
}
