//! The gradient of each core op, loop and branch is what finite differences give.

use poptile::{Mode, Model, Options, Result, Sgd, Tensor, Training};

/// The inputs' shapes, and nodes that end in `%y`. They read `%a`, `%b` and `%c`, which are `f64`.
type Case = (&'static [&'static [usize]], &'static str);

const CORE_OPS: &[Case] = &[
    (&[&[2, 3], &[3]], "%p = Mul(%a, %b) %q = Div(%p, %a) %r = Sub(%q, %p) %y = Atan2(%r, %b)"),
    (&[&[2, 1], &[3]], "%p = Abs(%a) %q = Pow(%p, %b) %r = Hypot(%q, %b) %y = Rem(%r, %p)"),
    (&[&[5], &[5]], "%p = Max(%a, %b) %q = Min(%a, %b) %m = Less(%a, %b) %e = Exp(%q) %y = Where(%m, %p, %e)"),
    (&[&[2, 3, 4]], r#"%p = Reduce(%a, op="Prod", axes=[0,2]) %q = Reduce(%a, op="Max", axes=[1]) %y = Mul(%p, %q)"#),
    (&[&[2, 3, 4], &[2, 4, 5]], "%y = Dot(%a, %b)"),
    (&[&[2, 4, 7, 6], &[6, 2, 3, 2]], "%y = Convolve(%a, %b, strides=[2,3], dilations=[1,2], pads=[1,0,2,1], groups=2)"),
    (&[&[2, 7, 8]], r#"%y = ReduceWindow(%a, op="Sum", window=[3,2], strides=[2,1], dilations=[1,2], pads=[1,0,2,1])"#),
    (&[&[2, 7, 8]], r#"%y = ReduceWindow(%a, op="Sum", window=[2,3], strides=[2,3], dilations=[1,1], pads=[0,1,0,0])"#),
    (&[&[1, 4, 2]], "%i = Constant(value=i64[1,5]{3,0,3,1,3}) %y = Lookup(%a, %i)"),
    (
        &[&[1, 5, 2]],
        r#"%i = Constant(value=i64[1,5]{2,0,2,1,2}) %p = Scatter(%a, %i, op="Prod", rows=3)
           %q = Scatter(%a, %i, op="Min", rows=3) %r = Scatter(%a, %i, op="Sum", rows=3)
           %s = Mul(%p, %q) %y = Mul(%s, %r)"#,
    ),
    (
        &[&[5, 3]],
        r#"%p = Scan(%a, op="Prod", axis=0) %q = Scan(%a, op="Max", axis=0) %r = Scan(%a, op="Sum", axis=1)
           %s = Mul(%p, %q) %y = Mul(%s, %r)"#,
    ),
    (
        &[&[2, 3, 4]],
        "%p = Transpose(%a, perm=[2,0,1]) %q = Reverse(%p, axes=[0]) %r = Reshape(%q, shape=[8,3])
         %s = Slice(%r, starts=[1,1], sizes=[3,2], steps=[2,1]) %t = Slice(%s, starts=[1,0], sizes=[2,1])
         %y = Broadcast(%t, shape=[2,2,5])",
    ),
    (
        &[&[2, 3], &[2, 2]],
        "%p = Concat(%a, %b, %a, axis=1) %q = Pad(%p, pads=[1,0,0,2], value=1.5)
         %y = UpdateSlice(%q, %b, starts=[0,3], sizes=[2,2], steps=[2,3])",
    ),
];

const REGIONS: &[Case] = &[
    (
        &[&[3], &[3], &[4, 3]],
        "%h, %s = Repeat(%a, %b, %c, count=4, scanned=1, stacked=1, reverse=true) {
           input %h: f64[3] input %w: f64[3] input %x: f64[3]
           %p = Mul(%h, %w) %q = Add(%p, %x) %t = Tanh(%q) return %t, %p
         }
         %y = Add(%s, %h)",
    ),
    // A carried value that gets its gradient only in the second round, through a loop in a loop.
    (
        &[&[3]],
        "%z = Constant(value=f64[3]{1.0,2.0,3.0})
         %y, %other = Repeat(%z, %a, count=3) {
           input %u: f64[3] input %v: f64[3]
           %n = Repeat(%u, %v, count=2) { input %u: f64[3] input %v: f64[3] %p = Mul(%u, %v) %s = Sin(%p) return %s }
           return %v, %n
         }",
    ),
    (
        &[&[], &[4]],
        "%z = Constant(value=f64[]{0.0}) %up = Less(%z, %a) %down = Not(%up)
         %p = If(%up, %a, %b) { input %a: f64[] input %b: f64[4] %m = Mul(%a, %b) return %m }
                              { input %a: f64[] input %b: f64[4] %e = Exp(%b) return %e }
         %y = If(%down, %a, %p) { input %a: f64[] input %b: f64[4] %m = Mul(%a, %b) return %m }
                                { input %a: f64[] input %b: f64[4] %e = Exp(%b) return %e }",
    ),
    // The first loop takes four rounds, the one within it a different number each time, and the last none.
    (
        &[&[3], &[3], &[3]],
        "%n = Constant(value=i64[]{4}) %yes = Constant(value=bool[]{true}) %no = Not(%yes)
         %left, %p, %q = While(%yes, %n, %a, %b, %c) {
           input %n: i64[] input %u: f64[3] input %v: f64[3] input %w: f64[3]
           %one = Constant(value=i64[]{1}) %left = Sub(%n, %one) %more = GreaterOrEqual(%left, %one)
           %none, %inner = While(%more, %left, %u, %w) {
             input %n: i64[] input %u: f64[3] input %w: f64[3]
             %one = Constant(value=i64[]{1}) %left = Sub(%n, %one) %more = GreaterOrEqual(%left, %one)
             %sum = Add(%u, %w) %s = Sin(%sum) return %more, %left, %s
           }
           %m = Mul(%inner, %v) return %more, %left, %v, %m
         }
         %same = While(%no, %p, %c) { input %u: f64[3] input %w: f64[3] %t = Constant(value=bool[]{true}) %m = Mul(%u, %w) return %t, %m }
         %y = Add(%same, %q)",
    ),
    (&[&[3], &[3]], "%y = Call(%a, %b) { input %u: f64[3] input %v: f64[3] %s = Sigmoid(%u) %m = Mul(%s, %v) return %m }"),
];

const NAMES: [&str; 3] = ["a", "b", "c"];

/// Distinct numbers between -1 and 1.
fn values(shape: &[usize], salt: usize) -> Vec<f64> {
    (0..shape.iter().product()).map(|i| ((7 * i + 3 * salt + 1) as f64).sin()).collect()
}

/// A model whose output is a sum of `sin(y)`, so that each element of `y` has its own gradient.
fn model(shapes: &[&[usize]], nodes: &str) -> Result<Model> {
    let inputs =
        NAMES.iter().zip(shapes).map(|(name, shape)| format!("input %{name}: f64{shape:?} "));
    Model::from_bytes(format!(
        "ir {{ {} {nodes} %loss = Sin(%y) return %loss }}",
        inputs.collect::<String>()
    ))
}

fn gradients(model: &Model, inputs: &[Tensor], options: Options) -> Result<Vec<Vec<f64>>> {
    let options = options.training(Training::new(Sgd::new(0.0)).objective(0));
    let anchor = |options: Options, name| options.anchor(format!("Gradient___{name}"), None);
    let executable = model.compile(&NAMES[..inputs.len()].iter().fold(options, anchor))?;
    let outputs = executable
        .session_with(Mode::Strict)?
        .run(&inputs.iter().map(Tensor::view).collect::<Vec<_>>())?;
    Ok(outputs[1..].iter().map(Tensor::to_f64_vec).collect())
}

fn check(shapes: &[&[usize]], nodes: &str, given: Vec<Vec<f64>>) -> Result<()> {
    const STEP: f64 = 1e-6;
    let model = model(shapes, nodes)?;
    let tensors = |all: &[Vec<f64>]| {
        all.iter().zip(shapes).map(|(v, shape)| Tensor::new(shape, v)).collect::<Result<Vec<_>>>()
    };
    let mut session = model.compile(&Options::new())?.session()?;
    let mut loss_after = |input: usize, element: usize, change: f64| {
        let mut moved = given.clone();
        moved[input][element] += change;
        let outputs =
            session.run(&tensors(&moved)?.iter().map(Tensor::view).collect::<Vec<_>>())?;
        Result::Ok(outputs[0].to_f64_vec().iter().sum::<f64>())
    };
    for options in [Options::new(), Options::new().finest_split(true)] {
        for (input, gradient) in gradients(&model, &tensors(&given)?, options)?.iter().enumerate() {
            for (element, &ours) in gradient.iter().enumerate() {
                let slope = (loss_after(input, element, STEP)?
                    - loss_after(input, element, -STEP)?)
                    / (2.0 * STEP);
                let name = NAMES[input];
                assert!(
                    (ours - slope).abs() < 1e-6 * (1.0 + slope.abs()),
                    "{name}[{element}]: {ours}, not {slope}, in {nodes}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn core_ops_loops_and_branches() -> Result<()> {
    CORE_OPS.iter().chain(REGIONS).try_for_each(|&(shapes, nodes)| {
        check(
            shapes,
            nodes,
            shapes.iter().enumerate().map(|(salt, shape)| values(shape, salt)).collect(),
        )
    })
}

#[test]
fn functions_of_one_element() -> Result<()> {
    let anywhere = "Neg Abs Floor Exp Expm1 Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh Erf Erfc";
    for op in anywhere.split(' ') {
        check(&[&[3]], &format!("%y = {op}(%a)"), vec![vec![-0.7, 0.1, 0.6]])?;
    }
    for op in ["Sqrt", "Log", "Log2", "Log10", "Acosh", "Lgamma"] {
        check(&[&[3]], &format!("%y = {op}(%a)"), vec![vec![1.2, 2.5, 7.0]])?;
    }
    Ok(())
}

#[test]
fn products_with_zeros() -> Result<()> {
    let rows = vec![0.5, 0.0, -1.5, 2.0, 0.5, 0.0, 0.7, 0.0, 0.0, 0.3, 0.9, 1.1];
    check(&[&[3, 4]], r#"%y = Scan(%a, op="Prod", axis=1)"#, vec![rows.clone()])?;
    check(&[&[3, 4]], r#"%y = Reduce(%a, op="Prod", axes=[1])"#, vec![rows])
}

#[test]
fn a_custom_gradient_replaces_that_of_its_values() -> Result<()> {
    let nodes = "%step = Sign(%a) %frozen = StopGradient(%b) %other = Mul(%a, %frozen)
        %custom = CustomGradient(%step, %a, %b, results=1) {
          input %g: f64[2] input %saved: f64[2] %scaled = Mul(%g, %saved) return %scaled
        }
        %y = Add(%custom, %other)";
    let inputs = [Tensor::new(&[2], &[0.5, -2.0])?, Tensor::new(&[2], &[3.0, 0.25])?];
    let found = gradients(&model(&[&[2], &[2]], nodes)?, &inputs, Options::new())?;
    let expected = [2.0 * 3.0 * 2.5f64.cos(), 2.0 * 0.25 * (-1.5f64).cos()];
    assert!(
        found[0].iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-12),
        "{found:?}"
    );
    assert_eq!(found[1], [0.0, 0.0]);
    Ok(())
}
