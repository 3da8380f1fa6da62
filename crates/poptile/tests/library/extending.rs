//! Ops and passes of the user's.

use poptile::extend::{Argument, CustomOp, Pass};
use poptile::{Model, Options, Result, Sgd, Stage, Tensor, Training, npy};

use crate::{assert_close, example, model, tensor};

const RELU: &str = "ir {
  input %x: f32[4]
  %negated = Neg(%x) @first
  %y = Relu(%negated) @second
  return %y
}";

/// The op of `snapped.pt2`, whose output is `Σ (snap(weight, 0.5) - x)²`.
fn snap() -> CustomOp {
    CustomOp::new("quant::snap", |b, call| {
        let step = call.argument("step", 1).unwrap();
        let steps = b.op("aten.div", [call.tensor(0)?.into(), step.clone()])?;
        let whole = b.op("aten.round", [steps])?;
        Ok(vec![b.op("aten.mul", [whole.into(), step.clone()])?])
    })
}

fn ramp() -> Tensor {
    tensor(&[4], |i| i as f32 - 2.0)
}

/// An example model's input, and PyTorch's output for it.
fn arrays(name: &str) -> [Tensor; 2] {
    ["input", "expected"].map(|what| npy::read(example(&format!("{name}.{what}.npy"))).unwrap())
}

fn run(model: &Model, options: &Options) -> Result<Tensor> {
    Ok(model.compile(options)?.session()?.run(&[ramp().view()])?[0].clone())
}

/// The weight, which starts as `i + 0.6`, after one step at a rate of 1.
fn trained(op: CustomOp) -> Result<Tensor> {
    let mut model = Model::load(example("snapped.pt2"))?;
    model.set_weights([("weight", tensor(&[4], |i| i as f32 + 0.6))])?;
    let options = Options::new().custom_op(op).training(Training::new(Sgd::new(1.0)).objective(0));
    let mut session = model.compile(&options)?.session()?;
    session.run(&[ramp().view()])?;
    session.weight("weight")
}

#[test]
fn a_library_op_gives_pytorchs_result() -> Result<()> {
    let [input, expected] = arrays("snapped");
    let executable =
        Model::load(example("snapped.pt2"))?.compile(&Options::new().custom_op(snap()))?;
    assert_close(&executable.session()?.run(&[input.view()])?[0], &expected);
    Ok(())
}

#[test]
fn an_op_has_the_gradient_of_its_expansion_unless_it_has_its_own() -> Result<()> {
    assert_close(&trained(snap())?, &tensor(&[4], |i| i as f32 + 0.6));
    let halved = snap().gradient(|b, _, incoming| {
        Ok(vec![Some(b.op("aten.mul", [incoming[0].into(), Argument::Float(0.5)])?)])
    });
    // Each error is 2.5.
    assert_close(&trained(halved)?, &tensor(&[4], |i| i as f32 + 0.6 - 2.5));
    Ok(())
}

#[test]
fn a_wrong_definition_is_refused_by_name() {
    let with = |name: &'static str| {
        CustomOp::new("quant::snap", move |b, call| Ok(vec![b.op(name, [call.tensor(0)?])?]))
    };
    for (op, words) in [
        (CustomOp::new("quant::other", |_, _| Ok(Vec::new())), "quant.snap"),
        (with("aten.sum"), "f32[]"),
        (with("aten.neg_"), "writes to an input"),
        (with("aten.nothing"), "aten.nothing"),
        (snap().gradient(|_, _, _| Ok(Vec::new())), "0 values for 1 tensors"),
    ] {
        let message = trained(op).unwrap_err().to_string();
        assert!(message.contains(words) && message.contains("quant.snap"), "{message}");
    }
}

#[test]
fn an_onnx_op_is_defined_by_its_name() -> Result<()> {
    let mut file = model(RELU).export_onnx(&Options::new())?;
    while let Some(at) = file.windows(4).position(|bytes| bytes == b"Relu") {
        file[at..at + 4].copy_from_slice(b"Cube");
    }
    let model = Model::from_bytes(file)?;
    assert!(run(&model, &Options::new()).unwrap_err().to_string().contains("Cube"));
    let cube = CustomOp::new("Cube", |b, call| {
        Ok(vec![b.op("aten.pow", [call.tensor(0)?.into(), Argument::Int(3)])?])
    });
    let expected = tensor(&[4], |i| (2.0 - i as f32).powi(3));
    assert_close(&run(&model, &Options::new().custom_op(cube))?, &expected);
    Ok(())
}

/// Replaces `Relu(Neg(x))` with `aten.NAME(x)`.
fn pair_to(name: &'static str) -> Pass {
    Pass::new("pair", move |b, op| match op.producer(0) {
        Some(first) if op.name() == "Relu" && first.name() == "Neg" => {
            let x = first.operand(b, 0)?;
            Ok(Some(vec![b.op(name, [x])?]))
        }
        _ => Ok(None),
    })
}

#[test]
fn a_pass_rewrites_ops_and_shows_what_it_did() -> Result<()> {
    let options = Options::new().pass(pair_to("aten.abs"));
    assert_close(&run(&model(RELU), &options)?, &tensor(&[4], |i| (i as f32 - 2.0).abs()));
    assert_eq!(options.pass_names()[..2], ["pair", "anchor"]);
    let result = model(RELU).after_pass("pair", &options)?;
    assert_eq!(result.before(), model(RELU).stage(Stage::Ir, &options)?);
    let diff = result.diff();
    let has = |sign: char, op: &str| diff.lines().any(|x| x.starts_with(sign) && x.contains(op));
    assert!(
        has('-', "Neg(") && has('-', "Relu(") && has('+', "Abs(%x) : f32[4] @second"),
        "{diff}"
    );
    Ok(())
}

#[test]
fn a_pass_that_changes_a_type_or_has_no_place_is_refused() {
    let message = |options| run(&model(RELU), &options).unwrap_err().to_string();
    let retyped = message(Options::new().pass(pair_to("aten.sum")));
    assert!(retyped.contains("pair") && retyped.contains("in place of (f32[4])"), "{retyped}");
    assert!(message(Options::new().pass(pair_to("aten.abs").after("schedule"))).contains("pair"));
    assert!(message(Options::new().skip_pass("expand")).contains("expand"));
    assert!(message(Options::new().skip_pass("fuse")).contains("fuse_elementwise"));
}

#[test]
fn skipping_any_optional_pass_keeps_the_result() -> Result<()> {
    let model = Model::load(example("conv_block.pt"))?;
    let [input, expected] = arrays("conv_block");
    let stock = model.stage(Stage::Optimized, &Options::new())?;
    let mut changing = Vec::new();
    for name in Options::new().pass_names() {
        let executable = match model.compile(&Options::new().skip_pass(name)) {
            Err(error) if error.to_string().contains("cannot be skipped") => continue,
            result => result?,
        };
        assert_close(&executable.session()?.run(&[input.view()])?[0], &expected);
        if executable.stage(Stage::Optimized) != stock {
            changing.push(name.to_owned());
        }
    }
    for name in ["fold_batch_norm", "fuse_elementwise"] {
        assert!(changing.iter().any(|own| own == name), "{changing:?}");
    }
    Ok(())
}
