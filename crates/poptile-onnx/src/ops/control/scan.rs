//! `Scan`, which is a `Repeat` along sequences.

use poptile_graph::{Result, TensorType, ValueId, ViewOp, ensure, unsupported};
use poptile_ir::{Builder, Graph, Loop, LoopInputs, LoopOutputs, Op};

use super::types;
use crate::ops::Args;
use crate::ops::axes::axis;
use crate::walk::Subgraph;

pub(super) fn scan(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (body, is_batched) = (a.subgraph("body")?, a.opset() < 9);
    let (mut state, count) = (a.inputs_from(is_batched.into())?, a.attribute("num_scan_inputs")?);
    ensure!((1..=state.len()).contains(&count), "cannot scan {count} of {} inputs", state.len());
    let sequences = state.split_off(state.len() - count);
    ensure!(body.proto.output.len() >= state.len(), "the body must return each state");
    if is_batched {
        return batched(b, a, &body, &state, &sequences);
    }

    let axes = list(a, "scan_input_axes", count)?;
    let directions = list(a, "scan_input_directions", count)?;
    let mut scanned = Vec::new();
    for ((x, along), direction) in sequences.into_iter().zip(axes).zip(directions) {
        let mut order: Vec<_> = (0..b.ty(x).rank()).collect();
        order[..=axis(along, b.ty(x).rank())?].rotate_right(1);
        let items = b.transpose(x, &order)?;
        scanned.push(turned(b, items, 0, direction)?);
    }
    let (rounds, region) = round(b, &body, &types(b, &state), &types(b, &scanned))?;
    let operands = [&state[..], &body.captures(), &scanned].concat();
    let mut results = b.node(Op::Repeat(rounds), &operands, vec![region])?.to_vec();

    let axes = list(a, "scan_output_axes", rounds.stacked)?;
    let directions = list(a, "scan_output_directions", rounds.stacked)?;
    for ((x, along), direction) in results[state.len()..].iter_mut().zip(axes).zip(directions) {
        let mut order: Vec<_> = (0..b.ty(*x).rank()).collect();
        order[..=axis(along, b.ty(*x).rank())?].rotate_left(1);
        let items = turned(b, *x, 0, direction)?;
        *x = b.transpose(items, &order)?;
    }
    Ok(results)
}

/// In opset 8, each input and output has a batch on axis 0, whose members are scanned apart.
fn batched(
    b: &mut Builder,
    a: &Args,
    body: &Subgraph,
    state: &[ValueId],
    sequences: &[ValueId],
) -> Result<Vec<ValueId>> {
    if a.optional(0).is_some() {
        return Err(unsupported!(
            "sequences of different lengths are not supported; use opset 9 or later"
        ));
    }
    let mut scanned = state.to_vec();
    for (&x, direction) in sequences.iter().zip(list(a, "directions", sequences.len())?) {
        scanned.push(turned(b, x, 1, direction)?);
    }
    let members = items(&types(b, &scanned))?;
    let (rounds, region) = round(b, body, &members[..state.len()], &members[state.len()..])?;
    let inputs = LoopInputs { carried: &[], fixed: &body.captures(), scanned: &scanned };
    let outputs = b.repeat(b.size(scanned[0], 0)?, false, inputs, |b, member| {
        let (state, sequences) = member.scanned.split_at(state.len());
        let operands = [state, member.fixed, sequences].concat();
        let stacked = b.node(Op::Repeat(rounds), &operands, vec![region])?.to_vec();
        Ok(LoopOutputs { carried: Vec::new(), stacked })
    });
    Ok(outputs?.stacked)
}

/// The loop along axis 0 of `sequences`, of which there is at least one, and its body.
fn round(
    b: &Builder,
    body: &Subgraph,
    state: &[TensorType],
    sequences: &[TensorType],
) -> Result<(Loop, Graph)> {
    let (fixed, items) = (body.captures(), items(sequences)?);
    let region = body.region(b, (state, &fixed, &items), |b, inputs, body| {
        body.run(b, &[&inputs[..state.len()], &inputs[state.len() + fixed.len()..]].concat())
    })?;
    let (scanned, stacked) = (items.len(), region.outputs().len() - state.len());
    Ok((Loop { scanned, stacked, ..Loop::times(sequences[0].shape[0]) }, region))
}

fn items(sequences: &[TensorType]) -> Result<Vec<TensorType>> {
    let item = |ty: &TensorType| {
        ensure!(ty.rank() > 0, "{ty} has no axis to scan");
        Ok(TensorType::new(ty.dtype, &ty.shape[1..]))
    };
    sequences.iter().map(item).collect()
}

/// An attribute with a number for each of `count` sequences, which is 0 by default.
fn list(a: &Args, name: &str, count: usize) -> Result<Vec<i64>> {
    let numbers = a.or(name, vec![0; count])?;
    ensure!(numbers.len() == count, "`{name}` must have {count} numbers");
    Ok(numbers)
}

fn turned(b: &mut Builder, x: ValueId, axis: usize, direction: i64) -> Result<ValueId> {
    if direction == 0 { Ok(x) } else { b.view(x, ViewOp::Reverse(vec![axis])) }
}
