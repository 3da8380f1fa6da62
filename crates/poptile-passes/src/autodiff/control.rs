//! The gradients of loops, branches and the user's own functions.
//!
//! A region's values do not outlive it, so its gradient computes them again. A `Repeat` keeps only the
//! carried values that each round starts with. Dead code removal then drops those that the
//! gradient does not read.

use std::collections::HashMap;

use poptile_graph::{DType, Error, InputKind, Location, Monitor, Result, TensorType, ValueId};
use poptile_ir::{Backward, BinaryOp, Builder, Graph, Loop, LoopInputs, LoopOutputs, Node, Op};

use super::presence::{flag_of, unzipped, zipped};
use super::{Gradient, Tape, while_loop};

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
    gradients: &[Option<Gradient>],
) -> Result<Vec<Option<Gradient>>> {
    let mut tape = Tape { is_recomputing: true, ..Tape::new(chosen(arguments, wanted)) };
    let outputs = tape.replay(b, region, arguments)?;
    let seeds = outputs.into_iter().zip(gradients).filter_map(|(output, g)| Some((output, (*g)?)));
    let totals = tape.backward(b, seeds, &Monitor::default())?;
    Ok(arguments.iter().map(|argument| totals.get(argument).copied()).collect())
}

/// In which runs an operand of a loop gets a gradient, if the body gives it one at all.
#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Never,
    Always,
    /// The backward loop carries a flag for it.
    Flagged,
}

/// The gradients of the operands of one of the model's loops.
///
/// If a round passes gradients on for the same carried values that it gets them for, every round is
/// alike and needs no flags. Otherwise, flags follow which gradients each round has.
pub(super) fn repeat(
    b: &mut Builder,
    rounds: &Loop,
    node: &Node,
    history: &[ValueId],
    incoming: &[Option<Gradient>],
    wanted: &[bool],
) -> Result<Vec<Option<Gradient>>> {
    let (carried, wanted) = (history.len(), wanted_in_loop(b, node, history.len(), wanted));
    let last = last_round(&node.regions[0], &wanted, incoming)?;
    let is_steady = incoming.iter().chain(&last).flatten().all(Gradient::is_certain)
        && (0..carried).all(|i| last[i].is_some() == incoming[i].is_some());
    let presence = |i: usize| match last[i] {
        _ if !wanted[i] => Presence::Never,
        None if is_steady => Presence::Never,
        Some(gradient) if is_steady || (i >= carried && gradient.is_certain()) => Presence::Always,
        _ => Presence::Flagged,
    };
    let presences: Vec<_> = (0..wanted.len()).map(presence).collect();
    backward_loop(b, node, History::Kept(rounds, history), incoming, &presences)
}

/// The same for a `While` that took `count` rounds. That may be none, so every gradient has a flag.
pub(super) fn repeat_while(
    b: &mut Builder,
    node: &Node,
    count: ValueId,
    incoming: &[Option<Gradient>],
    wanted: &[bool],
) -> Result<Vec<Option<Gradient>>> {
    // The conditions have no gradient, and the count stands for them.
    let regions = vec![while_loop::without_condition(silenced(node, 0)?)];
    let node = &Node { operands: node.operands[1..].into(), regions, ..node.clone() };
    let presences =
        presences_of(wanted_in_loop(b, node, incoming.len(), &wanted[1..]), Presence::Flagged);
    let gradients = backward_loop(b, node, History::Counted(count), incoming, &presences)?;
    Ok([vec![None], gradients].concat())
}

/// The same for a loop within one op, such as a recurrent layer. That takes zeros for a result
/// without a gradient, as it does in PyTorch.
pub(super) fn repeat_within_op(
    b: &mut Builder,
    rounds: &Loop,
    node: &Node,
    history: &[ValueId],
    g: &Backward,
) -> Result<Vec<Option<ValueId>>> {
    let presences =
        presences_of(wanted_in_loop(b, node, history.len(), &g.wanted), Presence::Always);
    let incoming: Vec<_> = g.gradients.iter().map(|g| g.map(Gradient::certain)).collect();
    let gradients = backward_loop(b, node, History::Kept(rounds, history), &incoming, &presences)?;
    Ok(gradients.into_iter().map(|g| g.map(|g| g.value)).collect())
}

/// A carried float is wanted even if it starts inactive, since it may become active in any round.
fn wanted_in_loop(b: &Builder, node: &Node, carried: usize, wanted: &[bool]) -> Vec<bool> {
    let are_floats = node.operands[..carried].iter().map(|&x| b.dtype(x).part().is_float());
    are_floats.chain(wanted[carried..].iter().copied()).collect()
}

fn presences_of(wanted: Vec<bool>, if_wanted: Presence) -> Vec<Presence> {
    wanted.into_iter().map(|x| if x { if_wanted } else { Presence::Never }).collect()
}

/// Which gradients the last round passes on, and which of those have flags. They are built in a
/// scratch graph, so their values are of no use.
fn last_round(
    body: &Graph,
    wanted: &[bool],
    incoming: &[Option<Gradient>],
) -> Result<Vec<Option<Gradient>>> {
    let mut scratch = Graph::default();
    let mut input = |ty: &TensorType| scratch.add_input("", InputKind::Data, ty.clone());
    let arguments = body.inputs().iter().map(|x| input(body.ty(x.value)));
    let arguments: Vec<_> = arguments.collect::<Result<_>>()?;
    let mut seeds = vec![None; incoming.len()];
    for ((seed, like), output) in seeds.iter_mut().zip(incoming).zip(body.outputs()) {
        if let Some(like) = like {
            let flag = like.flag.map(|_| input(&TensorType::new(DType::Bool, []))).transpose()?;
            *seed = Some(Gradient { value: input(body.ty(output.value))?, flag });
        }
    }
    let b = &mut Builder::new(&mut scratch, Location::default());
    pull_back(b, body, &arguments, wanted, &seeds)
}

/// What the forward pass has left of a loop's rounds.
#[derive(Clone, Copy)]
enum History<'a> {
    /// For each carried value, the sequence of those that the rounds started with.
    Kept(&'a Loop, &'a [ValueId]),
    /// Only their number.
    Counted(ValueId),
}

/// A loop in the other direction. It carries the gradients of the carried values, the totals of the
/// fixed ones and the flags, and stacks the gradients of the sequences.
fn backward_loop(
    b: &mut Builder,
    node: &Node,
    history: History,
    incoming: &[Option<Gradient>],
    presences: &[Presence],
) -> Result<Vec<Option<Gradient>>> {
    let Node { operands, regions, .. } = node;
    let (carried, sequences) = match history {
        History::Kept(rounds, kept) => (kept.len(), rounds.scanned),
        History::Counted(_) => (incoming.len(), 0),
    };
    let first_scanned = operands.len() - sequences;
    let wanted: Vec<_> = presences.iter().map(|&x| x != Presence::Never).collect();
    let is_flagged = || presences.iter().map(|&x| x == Presence::Flagged);
    let (of_carried, of_stacked) = incoming.split_at(carried);
    let mut first = Vec::new();
    for i in (0..first_scanned).filter(|&i| wanted[i]) {
        let TensorType { dtype, shape, .. } = b.ty(operands[i]).clone();
        first.push(match of_carried.get(i) {
            Some(Some(gradient)) => gradient.value,
            Some(None) => b.zeros_like(operands[i])?,
            None => b.full(0, &TensorType::new(dtype.accumulator(), shape))?,
        });
    }
    let first_flag = first.len();
    for (i, _) in is_flagged().enumerate().filter(|&(_, is_flagged)| is_flagged) {
        first.push(flag_of(b, of_carried.get(i).copied().flatten())?);
    }
    let (stacked_values, stacked_flags) = unzipped(of_stacked);
    let fixed = &[&operands[carried..first_scanned], &stacked_flags].concat();

    let mut is_reached = vec![false; wanted.len()];
    let body = |b: &mut Builder, round: LoopInputs| {
        let (items, stacked_values) = round.scanned.split_at(carried + sequences);
        let (fixed, stacked_flags) = round.fixed.split_at(first_scanned - carried);
        let arguments = [&items[..carried], fixed, &items[carried..]].concat();
        let so_far = spread(&round.carried[..first_flag], wanted[..first_scanned].iter().copied());
        let flags = spread(&round.carried[first_flag..], is_flagged());
        let of_outputs = (0..carried).map(|i| Some(Gradient { value: so_far[i]?, flag: flags[i] }));
        let of_outputs: Vec<_> =
            of_outputs.chain(zipped(of_stacked, stacked_values, stacked_flags)).collect();
        let gradients = pull_back(b, &regions[0], &arguments, &wanted, &of_outputs)?;

        let (mut next, mut next_flags) = (LoopOutputs::default(), Vec::new());
        for i in (0..wanted.len()).filter(|&i| wanted[i]) {
            is_reached[i] = i < carried || gradients[i].is_some();
            let gradient = match gradients[i] {
                Some(gradient) => gradient.or_zeros(b)?,
                None => b.zeros_like(arguments[i])?,
            };
            match so_far.get(i) {
                Some(&Some(total)) if i >= carried => {
                    let widened = b.widen(gradient)?;
                    next.carried.push(b.add(total, widened)?);
                }
                Some(_) => next.carried.push(gradient),
                None => next.stacked.push(gradient),
            }
            if let Some(before) = flags[i] {
                let now = flag_of(b, gradients[i])?;
                next_flags.push(if i < carried {
                    now
                } else {
                    b.binary(BinaryOp::Or, before, now)?
                });
            }
        }
        next.carried.extend(next_flags);
        Ok(next)
    };
    let inputs = LoopInputs { carried: &first, fixed, scanned: &[] };
    let last = match history {
        History::Kept(rounds, kept) => {
            let scanned = &[kept, &operands[first_scanned..], &stacked_values].concat();
            b.repeat(rounds.count, !rounds.reverse, LoopInputs { scanned, ..inputs }, body)?
        }
        History::Counted(count) => {
            while_loop::reversed(b, (&regions[0], operands, count), inputs, body)?
        }
    };
    let values = spread(&[&last.carried[..first_flag], &last.stacked].concat(), wanted);
    let flags = spread(&last.carried[first_flag..], is_flagged());
    let gradient =
        |i: usize| Some(Gradient { value: values[i].filter(|_| is_reached[i])?, flag: flags[i] });
    Ok((0..operands.len()).map(gradient).collect())
}

/// A branch on the same condition. It gives a flag for each gradient that one side may lack.
pub(super) fn branch(
    b: &mut Builder,
    node: &Node,
    incoming: &[Option<Gradient>],
    wanted: &[bool],
) -> Result<Vec<Option<Gradient>>> {
    // Both sides read the first copy of a repeated operand, so that a value that both use gets one
    // gradient without a flag.
    let (given, mut firsts) = (&node.operands[1..], HashMap::new());
    let first: Vec<_> = (0..given.len()).map(|i| *firsts.entry(given[i]).or_insert(i)).collect();
    let wanted: Vec<_> = (0..given.len()).map(|i| wanted[i + 1] && first[i] == i).collect();
    let (values, flags) = unzipped(incoming);
    let operands = [&node.operands[..], &values, &flags].concat();

    let (mut regions, mut sides) = (Vec::new(), Vec::new());
    for side in &node.regions {
        regions.push(b.region(&operands[1..], |b, inputs| {
            let arguments: Vec<_> = first.iter().map(|&i| inputs[i]).collect();
            let (values, flags) = inputs[given.len()..].split_at(values.len());
            let gradients =
                pull_back(b, side, &arguments, &wanted, &zipped(incoming, values, flags))?;
            let value =
                |i: usize| gradients[i].map_or_else(|| b.zeros_like(inputs[i]), |g| Ok(g.value));
            let outputs = (0..given.len()).filter(|&i| wanted[i]).map(value).collect();
            sides.push(gradients);
            outputs
        })?);
    }
    let is_reached = |i: usize| wanted[i] && sides.iter().any(|side| side[i].is_some());
    let is_certain = |i: usize| sides.iter().all(|side| side[i].is_some_and(|g| g.is_certain()));
    let is_flagged: Vec<_> = (0..given.len()).map(|i| is_reached(i) && !is_certain(i)).collect();
    for (region, side) in regions.iter_mut().zip(&sides) {
        for i in (0..given.len()).filter(|&i| is_flagged[i]) {
            let flag = flag_of(&mut Builder::new(region, b.location().clone()), side[i])?;
            region.add_output(None, flag);
        }
    }
    let (values, flags) =
        b.node(Op::If, &operands, regions)?.split_at(chosen(given, &wanted).count());
    let (values, flags) = (spread(values, wanted.iter().copied()), spread(flags, is_flagged));
    let gradient =
        |i: usize| Some(Gradient { value: values[i].filter(|_| is_reached(i))?, flag: flags[i] });
    Ok([None].into_iter().chain((0..given.len()).map(gradient)).collect())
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
