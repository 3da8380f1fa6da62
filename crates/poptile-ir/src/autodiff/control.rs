//! The gradients of loops, branches and the user's own functions.
//!
//! A region's values do not outlive it, so its gradient computes them again. A loop keeps only the
//! carried values that each round starts with.

use poptile_graph::{Error, Location, Monitor, Result, TensorType, ValueId};

use super::{Backward, Tape};
use crate::{Builder, Graph, Loop, LoopInputs, LoopOutputs, Node, Op};

/// The results of a loop, and for each carried value the sequence of those that the rounds get.
pub(super) fn repeat_with_history(
    b: &mut Builder,
    rounds: &Loop,
    body: &Graph,
    operands: &[ValueId],
) -> Result<(Vec<ValueId>, Vec<ValueId>)> {
    let (mut region, carried) = (body.clone(), body.outputs().len() - rounds.stacked);
    body.inputs()[..carried].iter().for_each(|input| region.add_output(None, input.value));
    let op = Op::Repeat(Loop { stacked: rounds.stacked + carried, ..*rounds });
    let (results, history) = b.node(op, operands, vec![region])?.split_at(body.outputs().len());
    Ok((results.to_vec(), history.to_vec()))
}

/// One of a node's regions, to be run a second time.
pub(super) fn silenced(node: &Node, region: usize) -> Result<Graph> {
    let (region, mut quiet) = (&node.regions[region], Graph::default());
    let inputs = region.inputs().iter();
    let inputs = inputs
        .map(|input| quiet.add_input(&input.name, input.kind, region.ty(input.value).clone()));
    let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
    let mut tape = Tape { is_recomputing: true, ..Tape::new([]) };
    for output in
        tape.replay(&mut Builder::new(&mut quiet, Location::default()), region, &inputs)?
    {
        quiet.add_output(None, output);
    }
    Ok(quiet)
}

/// The gradient of each `wanted` argument of a region, given those of its outputs.
fn pull_back(
    b: &mut Builder,
    region: &Graph,
    arguments: &[ValueId],
    wanted: &[bool],
    gradients: &[Option<ValueId>],
) -> Result<Vec<Option<ValueId>>> {
    let mut tape = Tape { is_recomputing: true, ..Tape::new(chosen(arguments, wanted)) };
    let outputs = tape.replay(b, region, arguments)?;
    let seeds = outputs.into_iter().zip(gradients).filter_map(|(output, g)| Some((output, (*g)?)));
    let totals = tape.backward(b, seeds, &Monitor::default())?;
    Ok(arguments.iter().map(|argument| totals.get(argument).copied()).collect())
}

/// A loop in the other direction. It carries the gradients of the carried values and the totals of
/// the fixed ones, and stacks those of the sequences.
pub(super) fn repeat(
    b: &mut Builder,
    rounds: &Loop,
    body: &Graph,
    history: &[ValueId],
    g: &Backward,
) -> Result<Vec<Option<ValueId>>> {
    let (carried, first_scanned) = (history.len(), g.operands.len() - rounds.scanned);
    // A carried value may become active in a later round.
    let is_wanted =
        |i: usize| if i < carried { b.dtype(g.operands[i]).is_float() } else { g.wanted[i] };
    let wanted: Vec<_> = (0..g.operands.len()).map(is_wanted).collect();
    let mut first = Vec::new();
    for i in (0..first_scanned).filter(|&i| wanted[i]) {
        let TensorType { dtype, shape, .. } = b.ty(g.operands[i]).clone();
        first.push(match i < carried {
            true => g.gradient_or_zeros(b, i)?,
            false => b.full(0, &TensorType::new(dtype.accumulator(), shape))?,
        });
    }
    let of_stacked = &g.gradients[carried..];
    let sequences =
        history.iter().chain(&g.operands[first_scanned..]).chain(of_stacked.iter().flatten());
    let (fixed, scanned) =
        (&g.operands[carried..first_scanned], &sequences.copied().collect::<Vec<_>>());

    let mut is_reached = vec![false; wanted.len()];
    let inputs = LoopInputs { carried: &first, fixed, scanned };
    let last = b.repeat(rounds.count, !rounds.reverse, inputs, |b, round| {
        let (items, incoming) = round.scanned.split_at(carried + rounds.scanned);
        let arguments = [&items[..carried], round.fixed, &items[carried..]].concat();
        let so_far = spread(round.carried, wanted[..first_scanned].iter().copied());
        let of_outputs =
            [&so_far[..carried], &spread(incoming, of_stacked.iter().map(Option::is_some))]
                .concat();
        let gradients = pull_back(b, body, &arguments, &wanted, &of_outputs)?;

        let mut next = LoopOutputs::default();
        for i in (0..wanted.len()).filter(|&i| wanted[i]) {
            is_reached[i] = i < carried || gradients[i].is_some();
            let gradient = gradients[i].map_or_else(|| b.zeros_like(arguments[i]), Ok)?;
            match so_far.get(i) {
                Some(&Some(total)) if i >= carried => {
                    let widened = b.widen(gradient)?;
                    next.carried.push(b.add(total, widened)?);
                }
                Some(_) => next.carried.push(gradient),
                None => next.stacked.push(gradient),
            }
        }
        Ok(next)
    })?;
    let gradients = spread(&[last.carried, last.stacked].concat(), wanted);
    Ok(gradients
        .into_iter()
        .zip(is_reached)
        .map(|(g, is_reached)| g.filter(|_| is_reached))
        .collect())
}

/// A branch on the same condition.
pub(super) fn branch(
    b: &mut Builder,
    sides: &[Graph],
    g: &Backward,
) -> Result<Vec<Option<ValueId>>> {
    let operands: Vec<_> = g.operands.iter().chain(g.gradients.iter().flatten()).copied().collect();
    let wanted = &g.wanted[1..];
    let mut is_reached = vec![false; wanted.len()];
    let backward_side = |side: &Graph| {
        b.region(&operands[1..], |b, inputs| {
            let (arguments, incoming) = inputs.split_at(wanted.len());
            let of_outputs = spread(incoming, g.gradients.iter().map(Option::is_some));
            let gradients = pull_back(b, side, arguments, wanted, &of_outputs)?;
            let gradient = |i: usize| {
                is_reached[i] |= gradients[i].is_some();
                gradients[i].map_or_else(|| b.zeros_like(arguments[i]), Ok)
            };
            (0..wanted.len()).filter(|&i| wanted[i]).map(gradient).collect()
        })
    };
    let regions = sides.iter().map(backward_side).collect::<Result<_>>()?;
    let gradients = spread(b.node(Op::If, &operands, regions)?, wanted.iter().copied());
    let gradients =
        gradients.into_iter().zip(is_reached).map(|(g, is_reached)| g.filter(|_| is_reached));
    Ok([None].into_iter().chain(gradients).collect())
}

/// The user's own region. Only the inputs get gradients, not the results or the saved values.
pub(super) fn custom(
    b: &mut Builder,
    backward: &Graph,
    g: &Backward,
) -> Result<Vec<Option<ValueId>>> {
    let (results, inputs) = (g.results.len(), backward.outputs().len());
    let mut arguments: Vec<_> =
        (0..results).map(|i| g.gradient_or_zeros(b, i)).collect::<Result<_>>()?;
    arguments.extend(&g.operands[results + inputs..]);
    let mut gradients = vec![None; g.operands.len()];
    let computed = b.inline(backward, &arguments).map_err(Error::into_internal)?;
    gradients.splice(results..results + inputs, computed.into_iter().map(Some));
    Ok(gradients)
}

fn chosen<'a>(values: &'a [ValueId], flags: &'a [bool]) -> impl Iterator<Item = ValueId> + 'a {
    values.iter().zip(flags).filter_map(|(&value, &flag)| flag.then_some(value))
}

/// `values` in order at the places whose flag is set, and `None` at the others.
fn spread(values: &[ValueId], flags: impl IntoIterator<Item = bool>) -> Vec<Option<ValueId>> {
    let mut values = values.iter().copied();
    flags.into_iter().map(|flag| flag.then(|| values.next()).flatten()).collect()
}
