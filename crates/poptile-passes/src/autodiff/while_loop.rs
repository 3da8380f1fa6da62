//! Going through the rounds of a `While` backwards.
//!
//! Their number has no bound, so no memory can be set aside for the values of each. The forward loop
//! only counts them. The backward loop then computes what each round started with from the loop's
//! operands again. So `n` rounds are run again `n (n - 1) / 2` times, in the memory of one.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::BinaryOp::{Add, Greater, Sub};
use poptile_ir::{Builder, Graph, LoopInputs, LoopOutputs};

/// The results of a `While`, and then the number of its rounds.
pub(super) fn counted(b: &mut Builder, body: &Graph, operands: &[ValueId]) -> Result<Vec<ValueId>> {
    let (carried, fixed) = operands[1..].split_at(body.outputs().len() - 1);
    let with_count = [carried, &[b.scalar(0, DType::I64)?]].concat();
    b.repeat_while(operands[0], &with_count, fixed, |b, round| {
        let (values, count) = round.carried.split_at(carried.len());
        let mut outputs = b.inline(body, &[values, round.fixed].concat())?;
        outputs.push(b.with(Add, count[0], 1)?);
        Ok((outputs.remove(0), outputs))
    })
}

/// The body of a `While`, without the next condition among its outputs.
pub(super) fn without_condition(mut body: Graph) -> Graph {
    for output in body.take_outputs().into_iter().skip(1) {
        body.add_output(output.name, output.value);
    }
    body
}

/// A loop on `inputs` with a round for each of the `count` rounds of another, from the last to the
/// first. That one has the body `forward`, which takes `operands`. In place of items of sequences,
/// `backward` gets the carried values that its round started with.
pub(super) fn reversed(
    b: &mut Builder,
    (forward, operands, count): (&Graph, &[ValueId], ValueId),
    inputs: LoopInputs,
    backward: impl FnOnce(&mut Builder, LoopInputs) -> Result<LoopOutputs>,
) -> Result<LoopOutputs> {
    let all_fixed = [inputs.fixed, operands].concat();
    let carried = count_down(b, count, inputs.carried, &all_fixed, |b, earlier, round| {
        let (fixed, operands) = round.fixed.split_at(inputs.fixed.len());
        let (first, unchanged) = operands.split_at(forward.outputs().len());
        let started_with = count_down(b, earlier, first, unchanged, |b, _, round| {
            b.inline(forward, &[round.carried, round.fixed].concat())
        })?;
        Ok(backward(b, LoopInputs { fixed, scanned: &started_with, ..round })?.carried)
    })?;
    Ok(LoopOutputs { carried, stacked: Vec::new() })
}

/// A loop of `count` rounds. `body` is also told how many rounds follow its own.
fn count_down(
    b: &mut Builder,
    count: ValueId,
    carried: &[ValueId],
    fixed: &[ValueId],
    body: impl FnOnce(&mut Builder, ValueId, LoopInputs) -> Result<Vec<ValueId>>,
) -> Result<Vec<ValueId>> {
    let (has_rounds, carried) = (b.with(Greater, count, 0)?, [&[count], carried].concat());
    let results = b.repeat_while(has_rounds, &carried, fixed, |b, round| {
        let left = b.with(Sub, round.carried[0], 1)?;
        let next = body(b, left, LoopInputs { carried: &round.carried[1..], ..round })?;
        Ok((b.with(Greater, left, 0)?, [vec![left], next].concat()))
    })?;
    Ok(results[1..].to_vec())
}
