//! Recurrent layers of one unit, against the formulas of ONNX's specification.

use poptile_graph::{Monitor, Tensor};
use poptile_onnx::Given;
use poptile_onnx::proto::{AttributeProto, TensorProto};

use crate::files::*;

const X: [[f32; 3]; 2] = [[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]];
const W: [f32; 12] = [0.3, -0.2, 0.5, -0.6, 0.4, 0.1, 0.2, 0.7, 0.15, 0.9, -0.3, 0.45];
const R: [f32; 4] = [0.8, -0.5, 1.1, -0.9];
const B: [f32; 8] = [0.1, -0.2, 0.3, 0.05, -0.15, 0.25, -0.35, 0.4];
const P: [f32; 3] = [0.7, -1.2, 0.4];

/// The input's product and bias for a gate.
fn input(x: [f32; 3], gate: usize) -> f32 {
    x.iter().zip(&W[3 * gate..]).map(|(x, w)| x * w).sum::<f32>() + B[gate]
}

fn clipped(x: f32, clip: Option<f32>) -> f32 {
    clip.map_or(x, |bound| x.clamp(-bound, bound))
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// Checks the hidden state at each step.
fn check(op: &str, flag: AttributeProto, clip: Option<f32>, peepholes: bool, expected: [f32; 2]) {
    let gates = if op == "LSTM" { 4 } else { 3 };
    let shaped = |name, values: &[f32], last: &[i64]| TensorProto {
        dims: [&[1, values.len() as i64 / last.iter().product::<i64>()], last].concat(),
        ..floats(name, values)
    };
    let weights = vec![
        integers("shape", &[2, 1, 3]),
        shaped("w", &W[..3 * gates], &[3]),
        shaped("r", &R[..gates], &[1]),
        shaped("b", &B[..2 * gates], &[]),
        shaped("p", &P, &[]),
    ];
    let mut layer = node(op, "steps w r b", "y", &[flag]);
    if clip.is_some() {
        let (name, kind) = ("clip".into(), AttributeProto::FLOAT);
        layer.attribute.push(AttributeProto { name, kind, f: clip, ..Default::default() });
    }
    if peepholes {
        layer.input.extend(["", "", "", "p"].map(String::from));
    }
    let nodes = vec![node("Reshape", "x shape", "steps", &[]), layer];
    let (model, monitor) = (read(&model(nodes, weights), None).unwrap(), Monitor::default());
    let x = [Tensor::new(&[2, 3], X.as_flattened()).unwrap()];
    let graph = model.import(Given::Values(&x), model.weights(), &monitor).unwrap().graph;
    let outputs = poptile_ir::evaluate(&graph, &x, model.weights(), &monitor).unwrap().outputs;
    let found = outputs[0].as_slice::<f32>().unwrap();
    let is_close = (0..2).all(|step| (found[step] - expected[step]).abs() < 1e-6);
    assert!(is_close, "{op} with {clip:?} gave {found:?}, not {expected:?}");
}

#[test]
fn a_gru_resets_before_or_after_its_product() {
    for (clip, is_linear) in [None, Some(0.8)].into_iter().flat_map(|c| [(c, false), (c, true)]) {
        let mut h = 0.0;
        let expected = X.map(|x| {
            let [z, r] = [0, 1].map(|i| sigmoid(clipped(input(x, i) + R[i] * h + B[3 + i], clip)));
            let recalled = if is_linear { r * (R[2] * h + B[5]) } else { R[2] * r * h + B[5] };
            h = (1.0 - z) * clipped(input(x, 2) + recalled, clip).tanh() + z * h;
            h
        });
        check("GRU", int("linear_before_reset", is_linear.into()), clip, false, expected);
    }
}

#[test]
fn an_lstm_may_clip_and_have_peepholes_and_coupled_gates() {
    for case in 0..8 {
        let (clip, peepholes, is_coupled) = ((case & 1 > 0).then_some(0.8), case & 2 > 0, case > 3);
        let (p, mut h, mut c) = (if peepholes { P } else { [0.0; 3] }, 0.0, 0.0);
        let expected = X.map(|x| {
            let sums = [0, 1, 2, 3].map(|i| input(x, i) + R[i] * h + B[4 + i]);
            let gate = |i: usize, c: f32| sigmoid(clipped(sums[i] + p[i] * c, clip));
            let forget = if is_coupled { 1.0 - gate(0, c) } else { gate(2, c) };
            c = forget * c + gate(0, c) * clipped(sums[3], clip).tanh();
            h = gate(1, c) * c.tanh();
            h
        });
        check("LSTM", int("input_forget", is_coupled.into()), clip, peepholes, expected);
    }
}
