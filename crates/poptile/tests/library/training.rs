//! Training from Rust: updates, settings, checkpoints, and what is refused.

use std::num::NonZeroUsize;

use poptile::{
    Adam, Model, Options, OutputMode, Result, Session, SessionOptions, Sgd, Tensor, Training,
};

/// Its loss is `Σ w·x + Σ v·x`, so the gradient of each parameter is `x`.
const LINEAR: &str = "ir {
  input %x: f32[2]
  parameter %w: f32[2]
  parameter %v: f32[2]
  %both = Add(%w, %v)
  %product = Mul(%both, %x)
  %loss = ReduceSum(%product, axes=[0], keep=false)
  Objective(%loss)
  return %loss
}";

fn vector(values: &[f32]) -> Tensor {
    Tensor::new(&[values.len()], values).unwrap()
}

fn model(text: &str) -> Result<Model> {
    let mut model = Model::from_bytes(text)?;
    model.set_weights([("w", vector(&[1.0, 2.0])), ("v", vector(&[0.0, 0.0]))])?;
    Ok(model)
}

fn session(training: Training) -> Result<Session> {
    model(LINEAR)?.compile(&Options::new().training(training))?.session()
}

fn step(session: &mut Session, x: &[f32]) -> Result<Vec<Vec<f64>>> {
    Ok(session.run(&[vector(x).view()])?.iter().map(Tensor::to_f64_vec).collect())
}

fn weight(session: &mut Session, name: &str) -> Vec<f64> {
    session.weight(name).unwrap().to_f64_vec()
}

#[test]
fn each_group_has_its_own_rate_which_changes_without_a_compile() -> Result<()> {
    let training = |lr| Training::new(Sgd::new(lr)).group(["v"], Sgd::new(1.0)).loss_scaling(64.0);
    let mut session = session(training(0.5))?;
    assert_eq!(step(&mut session, &[2.0, 4.0])?, [[10.0]]);
    assert_eq!([weight(&mut session, "w"), weight(&mut session, "v")], [[0.0, 0.0], [-2.0, -4.0]]);
    session.set_training(&training(0.25))?;
    step(&mut session, &[4.0, 8.0])?;
    assert_eq!(weight(&mut session, "w"), [-1.0, -2.0]);

    let error = session.set_training(&Training::new(Adam::new(0.1))).unwrap_err();
    assert!(error.to_string().contains("compile again"), "{error}");
    Ok(())
}

#[test]
fn a_frozen_parameter_stays_and_is_left_out_of_the_norm() -> Result<()> {
    let mut session = session(Training::new(Sgd::new(1.0)).freeze(["v"]).max_grad_norm(2.5))?;
    step(&mut session, &[3.0, 4.0])?;
    assert_eq!(weight(&mut session, "v"), [0.0, 0.0]);
    let w = weight(&mut session, "w");
    assert!((w[0] + 0.5).abs() < 1e-6 && w[1].abs() < 1e-6, "{w:?}");
    Ok(())
}

#[test]
fn gradients_accumulate_within_device_iterations_and_anchors_have_their_own_modes() -> Result<()> {
    let training = Training::new(Sgd::new(1.0)).freeze(["v"]).gradient_accumulation(2);
    let options =
        Options::new().training(training).device_iterations(NonZeroUsize::new(2).unwrap());
    let options =
        options.anchor("UpdatedVar___w", None).anchor("Gradient___w", Some(OutputMode::Sum));
    let options = options.anchor("w", Some(OutputMode::Final));
    for finest in [false, true] {
        let executable = model(LINEAR)?.compile(&options.clone().finest_split(finest))?;
        let mut session = executable.session_with(poptile::Mode::Strict)?;
        let outputs = step(&mut session, &[2.0, 0.0, 0.0, 2.0, 4.0, 4.0, 0.0, 4.0])?;
        assert_eq!(outputs[0], [2.0, 4.0, 4.0, 4.0]);
        assert_eq!(outputs[1], [0.0, 1.0, -2.0, -3.0]);
        assert_eq!(outputs[2..], [[6.0, 10.0], [0.0, 1.0]]);
        assert_eq!(weight(&mut session, "w"), [-2.0, -3.0]);
    }
    Ok(())
}

/// Its gradient is `x` times random numbers, which are drawn anew in each round of a loop.
const NOISY: &str = "ir {
  input %x: f32[2]
  parameter %w: f32[2]
  parameter %v: f32[2]
  %product = Mul(%w, %x)
  %loss, %draws = Repeat(%product, count=2, stacked=1) {
    input %h: f32[2]
    %key = RandomKey()
    %modulus = Constant(value=i64[]{1000})
    %small = Rem(%key, %modulus)
    %draw = Cast(%small, to=f32)
    %next = Mul(%h, %draw)
    return %next, %draw
  }
  Objective(%loss)
  return %draws
}";

#[test]
fn the_backward_pass_sees_the_forward_draws_and_a_checkpoint_resumes_exactly() -> Result<()> {
    let options =
        Options::new().training(Training::new(Adam::new(0.1))).anchor("Gradient___w", None);
    let executable = model(NOISY)?.compile(&options.random_seed(5))?;
    let mut unbroken = executable.session()?;
    let first = step(&mut unbroken, &[1.0, 2.0])?;
    let [a, b] = first[0][..] else { panic!("{first:?}") };
    assert_ne!(a, b);
    assert_eq!(first[1], [a * b, 2.0 * a * b]);

    let names = executable.weights().iter().map(|port| &port.name);
    let checkpoint =
        names.map(|name| Ok((name, unbroken.weight(name)?))).collect::<Result<Vec<_>>>()?;
    let mut resumed = executable.session_with(SessionOptions::new().weights(checkpoint))?;
    let second = step(&mut unbroken, &[3.0, 1.0])?;
    assert_ne!(first[0], second[0]);
    assert_eq!(step(&mut resumed, &[3.0, 1.0])?, second);
    assert_eq!(weight(&mut resumed, "w"), weight(&mut unbroken, "w"));
    Ok(())
}

#[test]
fn what_cannot_be_trained_is_refused() {
    let sgd = || Training::new(Sgd::new(0.1));
    let host = r#"%product = HostCall(%both, function="f", results=[f32[2]])"#;
    let cases = [
        (LINEAR.replace("Objective(%loss)", ""), sgd(), "returns no loss"),
        (LINEAR.replace("%product = Mul(%both, %x)", host), sgd(), "on the host has no gradient"),
        (LINEAR.to_owned(), sgd().freeze(["w", "v"]), "does not depend on any parameter"),
        (LINEAR.to_owned(), sgd().freeze(["u"]), "no weight `u`"),
        (LINEAR.to_owned(), sgd().freeze(["v"]).freeze(["v"]), "in two groups"),
        (LINEAR.to_owned(), sgd().objective(1), "no output 1"),
        (LINEAR.to_owned(), sgd().gradient_accumulation(0), "at least one batch"),
        (LINEAR.to_owned(), Training::new(Sgd::new(f64::NAN)), "`lr` cannot be NaN"),
        (LINEAR.to_owned(), Training::new(Sgd::new(0.1).nesterov(true)), "needs a momentum"),
    ];
    for (text, training, why) in cases {
        let error = model(&text).unwrap().compile(&Options::new().training(training)).unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
}

#[test]
fn an_infinite_weight_stays_and_a_constant_gradient_accumulates() -> Result<()> {
    let text = "ir { input %x: f32[2] parameter %w: f32[2] parameter %v: f32[2]
        %negated = Neg(%x) Objective(%w) return %negated }";
    let mut model = model(text)?;
    model.set_weights([("w", vector(&[f32::NEG_INFINITY, 2.0]))])?;
    let training = Training::new(Sgd::new(1.0)).gradient_accumulation(2);
    let mut session = model.compile(&Options::new().training(training))?.session()?;
    assert_eq!(step(&mut session, &[1.0, 2.0, 3.0, 4.0])?, [[-1.0, -2.0, -3.0, -4.0]]);
    assert_eq!(weight(&mut session, "w"), [f64::NEG_INFINITY, 1.0]);
    Ok(())
}

#[test]
fn a_value_that_no_trained_parameter_feeds_has_its_gradient_anchored() -> Result<()> {
    let text =
        LINEAR.replace("%product = Mul(%both, %x)", "%n = Neg(%x) %product = Mul(%both, %n)");
    let options = Options::new().training(Training::new(Sgd::new(1.0)));
    let mut session = model(&text)?.compile(&options.anchor("Gradient___neg", None))?.session()?;
    assert_eq!(step(&mut session, &[3.0, 4.0])?[1], [1.0, 2.0]);
    Ok(())
}
