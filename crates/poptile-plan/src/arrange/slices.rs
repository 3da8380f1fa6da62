//! Running a chain of ops as a loop over slices, so that its large values never exist whole.

use std::collections::{BTreeSet, HashMap};

use poptile_graph::{Location, Monitor, Result, Rewriter, ValueId};
use poptile_ir::{BinaryOp, Builder, CoreOp, Graph, LoopInputs, LoopOutputs, Node, Op, ReduceOp};
use poptile_passes::remove_dead_code;

use super::axes::{Part, Slicing, narrowed};
use super::chain::{Chain, Finder};
use super::recompute::repeated;

/// The graph with loops in place of values of more than `largest` bytes. Each is added to `sliced`.
pub(super) fn slice_chains(
    mut graph: Graph,
    largest: usize,
    sliced: &mut Vec<(Location, usize)>,
    monitor: &Monitor,
) -> Result<Graph> {
    let mut next = 0;
    loop {
        let (finder, end) = (Finder::new(&graph, largest), graph.nodes().len());
        let Some((start, chain)) = (next..end).find_map(|at| Some((at, finder.best(at)?))) else {
            break;
        };
        monitor.report("slice", start, end)?;
        sliced.push((graph.nodes()[start].origin(), chain.count));
        let looped = with_loop(&graph, &chain)?;
        next = looped.live_nodes()[..start].iter().filter(|&&is_live| is_live).count();
        graph = remove_dead_code(&looped)?;
    }
    if graph.nodes().iter().all(|node| node.regions.is_empty()) {
        return Ok(graph);
    }
    // A slice that is still too large may be cut on another axis.
    let mut rewriter = Rewriter::new(&graph)?;
    for node in graph.nodes() {
        rewriter.copy(node, |region| slice_chains(region.clone(), largest, sliced, monitor))?;
    }
    rewriter.finish()
}

/// The loop stands where the chain's last node did, and what needs its results moves behind it.
fn with_loop(graph: &Graph, chain: &Chain) -> Result<Graph> {
    let (nodes, mut rewriter) = (graph.nodes(), Rewriter::new(graph)?);
    let end = chain.replaced.last().map_or(0, |last| last + 1);
    let (mut delayed, mut has_delayed_effect) = (Vec::new(), false);
    for (at, node) in nodes[..end].iter().enumerate().filter(|(at, _)| !chain.replaced.contains(at))
    {
        if rewriter.operands(node).is_err() || (has_delayed_effect && node.has_effect()) {
            has_delayed_effect |= node.has_effect();
            delayed.push(at);
        } else {
            rewriter.copy(node, |region| Ok(region.clone()))?;
        }
    }
    emit_loop(&mut rewriter, chain)?;
    for at in delayed.into_iter().chain(end..nodes.len()) {
        let again = graph.ancestors(&nodes[at].operands, |value| rewriter.get(value).is_ok());
        let copy = if nodes[at].location.is_gradient() { repeated } else { Node::clone };
        for node in again.into_iter().map(|at| copy(&nodes[at])).chain([nodes[at].clone()]) {
            rewriter.copy(&node, |region| Ok(region.clone()))?;
        }
    }
    rewriter.finish()
}

fn emit_loop(rewriter: &mut Rewriter<Op>, chain: &Chain) -> Result<()> {
    let (graph, count) = (rewriter.old, chain.count);
    let mut read = BTreeSet::new();
    for ((at, _), sliced) in &chain.body {
        let operands =
            graph.nodes()[*at].operands.iter().copied().zip(sliced.operands.iter().copied());
        let is_inside = |&(value, cut): &(ValueId, Option<Slicing>)| {
            cut.is_some()
                && graph.producer_index(value).is_some_and(|at| chain.body.contains_key(&(at, cut)))
        };
        read.extend(operands.filter(|operand| !is_inside(operand)));
    }
    let (mut read_whole, mut read_sliced) = (Vec::new(), Vec::new());
    for (value, cut) in read {
        match cut {
            None => read_whole.push(value),
            Some(cut) => read_sliced.push((value, cut)),
        }
    }
    let (mut totals, mut stacks) = (Vec::new(), Vec::new());
    for (&value, part) in &chain.results {
        match *part {
            Part::Partial(op) => totals.push((value, op)),
            Part::Slice(cut) => stacks.push((value, cut)),
        }
    }

    let fixed: Vec<_> =
        read_whole.iter().map(|&value| rewriter.get(value)).collect::<Result<_>>()?;
    let wholes: Vec<_> =
        read_sliced.iter().map(|&(value, _)| rewriter.get(value)).collect::<Result<_>>()?;
    let first =
        chain.replaced.first().map_or_else(Location::default, |&at| graph.nodes()[at].origin());
    let b = &mut Builder::new(&mut rewriter.new, first);
    let carried = totals
        .iter()
        .map(|&(value, op)| b.full(op.identity(graph.ty(value).dtype), graph.ty(value)));
    let carried: Vec<_> = carried.collect::<Result<_>>()?;
    let scanned =
        wholes.iter().zip(&read_sliced).map(|(&value, &(_, cut))| deal(b, value, cut, count));
    let mut scanned: Vec<_> = scanned.collect::<Result<_>>()?;
    let counts =
        |&(at, _): &(usize, _)| matches!(graph.nodes()[at].op, Op::Core(CoreOp::Iota { .. }));
    if chain.body.keys().any(counts) {
        scanned.push(b.iota(count)?);
    }

    let operands = LoopInputs { carried: &carried, fixed: &fixed, scanned: &scanned };
    let results = b.repeat(count, false, operands, |b, inputs| {
        let keys = read_whole.iter().map(|&value| (value, None));
        let keys = keys.chain(read_sliced.iter().map(|&(value, cut)| (value, Some(cut))));
        let mut values: HashMap<_, _> =
            keys.zip(inputs.fixed.iter().chain(inputs.scanned).copied()).collect();
        for (&(at, cut), sliced) in &chain.body {
            let node = &graph.nodes()[at];
            let b = &mut b.at(node.origin());
            let operands =
                node.operands.iter().zip(&sliced.operands).map(|(&v, &cut)| values[&(v, cut)]);
            let operands: Vec<_> = operands.collect();
            let result = match (cut, &node.op) {
                (Some(cut), Op::Core(CoreOp::Iota { size })) => {
                    positions(b, *size, cut.run, count, inputs.scanned[read_sliced.len()])?
                }
                (Some(cut), op) => {
                    let shape = slice_shape(&graph.ty(node.results[0]).shape, cut, count);
                    b.op(narrowed(op, cut.axis, &shape), &operands)?
                }
                (None, op) => b.op(op.clone(), &operands)?,
            };
            values.insert((node.results[0], cut), result);
        }
        let add = |(&(value, op), &total): (&(_, ReduceOp), _)| {
            b.binary(op.pairwise(), total, values[&(value, None)])
        };
        let carried = totals.iter().zip(inputs.carried).map(add).collect::<Result<_>>()?;
        let stacked = stacks.iter().map(|&(value, cut)| values[&(value, Some(cut))]).collect();
        Ok(LoopOutputs { carried, stacked })
    })?;

    let mut new = results.carried;
    for (&(value, cut), stack) in stacks.iter().zip(results.stacked) {
        let shape = &graph.ty(value).shape;
        let [outer, _, inner] = factors(shape, cut, count);
        let stack = b.reshape(stack, &[count, outer, inner])?;
        let joined = b.swap_axes(stack, 0, 1)?;
        new.push(b.reshape(joined, shape)?);
    }
    let old: Vec<_> =
        totals.iter().map(|total| total.0).chain(stacks.iter().map(|stack| stack.0)).collect();
    rewriter.replace(&old, &new)
}

/// The sequence of a value's slices.
fn deal(b: &mut Builder, value: ValueId, cut: Slicing, count: usize) -> Result<ValueId> {
    let shape = b.shape(value);
    let factored = b.reshape(value, &factors(&shape, cut, count))?;
    let dealt = b.swap_axes(factored, 0, 1)?;
    b.reshape(dealt, &[vec![count], slice_shape(&shape, cut, count)].concat())
}

/// The slice of `0..size` that `round` has.
fn positions(
    b: &mut Builder,
    size: usize,
    run: usize,
    count: usize,
    round: ValueId,
) -> Result<ValueId> {
    let (turns, within) = (b.iota(size / count / run)?, b.iota(run)?);
    let turns = b.with(BinaryOp::Mul, turns, count as i64)?;
    let runs = b.add(turns, round)?;
    let starts = b.with(BinaryOp::Mul, runs, run as i64)?;
    let starts = b.reshape(starts, &[size / count / run, 1])?;
    let all = b.add(starts, within)?;
    b.reshape(all, &[size / count])
}

/// The row-major index as three factors, of which the second is the slice.
fn factors(shape: &[usize], cut: Slicing, count: usize) -> [usize; 3] {
    let inner = cut.run * shape[cut.axis + 1..].iter().product::<usize>();
    [shape.iter().product::<usize>() / count / inner, count, inner]
}

fn slice_shape(shape: &[usize], cut: Slicing, count: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[cut.axis] /= count;
    shape
}
