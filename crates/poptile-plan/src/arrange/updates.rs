//! Updating a large weight of streaming memory in slices, so that it is never whole on the chip.
//!
//! The maps that read such weights run once for each slice, and so do the maps and sums that read their
//! results. The planner loads only the slice that a map reads, and stores the parts of a joined value
//! one by one.

use std::collections::{BTreeSet, HashMap, HashSet};

use poptile_graph::{Location, Range, Result, Rewriter, ValueId};
use poptile_ir::{Builder, CoreOp, Graph, Node, Op, ReduceOp};
use poptile_passes::remove_dead_nodes;
use poptile_passes::training::OPTIMIZER;

use super::liveness::is_optimizer;

/// The most slices of one weight. Each has code of its own.
const MAX_SLICES: usize = 32;

/// How many nodes after the first map the others are looked for.
const REACH: usize = 64;

/// For each value that is read in slices, their number.
type Counts = HashMap<ValueId, usize>;

/// The weights that are `off_chip`, are updated, and need slices to stay within `largest` bytes.
pub(super) fn large_weights(graph: &Graph, off_chip: &BTreeSet<String>, largest: usize) -> Counts {
    let updates = graph.nodes().iter().filter(|node| node.op == Op::VarUpdate);
    let is_off_chip =
        |&x: &ValueId| graph.as_input(x).is_some_and(|it| off_chip.contains(&it.name));
    let weights = updates.map(|node| node.operands[0]).filter(is_off_chip);
    let count = |weight| graph.ty(weight).bytes().div_ceil(largest.max(1)).min(MAX_SLICES);
    weights.map(|weight| (weight, count(weight))).filter(|&(_, count)| count > 1).collect()
}

/// `graph` with the optimizer's ops on the `large` weights in slices.
pub(super) fn slice_updates(graph: &Graph, large: Counts) -> Result<Graph> {
    let (nodes, rewriter) = (graph.nodes(), Rewriter::new(graph)?);
    let is_done = vec![false; nodes.len()];
    let mut slicer = Slicer { graph, rewriter, counts: large, pieces: HashMap::new(), is_done };
    for (at, node) in nodes.iter().enumerate() {
        match slicer.count(node) {
            _ if slicer.is_done[at] => {}
            Some(count) => slicer.in_slices(&slicer.group(at), count)?,
            None => slicer.rewriter.copy(node, |region| Ok(region.clone()))?,
        }
    }
    remove_dead_nodes(&slicer.rewriter.finish()?)
}

struct Slicer<'a> {
    graph: &'a Graph,
    rewriter: Rewriter<'a, Op>,
    counts: Counts,
    /// The new value for a result of the old graph, and the start and the length of a slice.
    pieces: HashMap<(ValueId, usize, usize), ValueId>,
    /// For each node, whether it has been added ahead of its turn.
    is_done: Vec<bool>,
}

impl Slicer<'_> {
    /// If the node is a map of the optimizer over values in slices, the most slices of those.
    fn count(&self, node: &Node) -> Option<usize> {
        let Op::Core(CoreOp::Map(_)) = node.op else { return None };
        let shape = &self.graph.ty(node.results[0]).shape;
        let read = node.operands.iter().filter(|&&x| self.graph.ty(x).shape == *shape);
        read.filter_map(|x| self.counts.get(x).copied()).max().filter(|_| is_optimizer(node))
    }

    /// The positions of the ops that can run in slices together with the map at `first`. They belong
    /// to its module, and wait for no other op that needs a whole result of theirs.
    fn group(&self, first: usize) -> Vec<usize> {
        let (graph, nodes) = (self.graph, self.graph.nodes());
        let (start, mut group) = (&nodes[first], vec![first]);
        let (mut made, mut waiting) = (HashSet::from([start.results[0]]), HashSet::new());
        let later = (first + 1..nodes.len()).filter(|&at| !self.is_done[at]).take(REACH);
        for (at, node) in later.map(|at| (at, &nodes[at])) {
            if node.has_effect() && node.op != Op::VarUpdate {
                break;
            }
            let reads =
                |values: &HashSet<ValueId>| node.operands.iter().any(|x| values.contains(x));
            let is_alike = matches!(node.op, Op::Core(CoreOp::Map(_)))
                && node.location == start.location
                && graph.ty(node.results[0]).shape == graph.ty(start.results[0]).shape;
            if is_alike && !reads(&waiting) && (reads(&made) || self.count(node).is_some()) {
                made.insert(node.results[0]);
                group.push(at);
            } else if reads(&made) || reads(&waiting) {
                group.extend((reads(&made) && is_total(graph, node)).then_some(at));
                waiting.extend(node.results.iter().copied());
            }
        }
        group
    }

    /// Adds the ops of `group` for each of up to `count` slices of their outermost axis.
    fn in_slices(&mut self, group: &[usize], count: usize) -> Result<()> {
        let (graph, ops) =
            (self.graph, Vec::from_iter(group.iter().map(|&at| &self.graph.nodes()[at])));
        // The scalars that later maps read may not have been computed yet.
        let read = ops.iter().flat_map(|op| op.operands.iter().copied());
        let read = Vec::from_iter(read.filter(|&x| ops.iter().all(|op| op.results[0] != x)));
        for source in graph.ancestors(&read, |value| self.rewriter.get(value).is_ok()) {
            self.rewriter.copy(&graph.nodes()[source], |region| Ok(region.clone()))?;
            self.is_done[source] = true;
        }
        group.iter().for_each(|&at| self.is_done[at] = true);

        let shape = &graph.ty(ops[0].results[0]).shape;
        let axis = shape.iter().position(|&size| size > 1).unwrap_or(0);
        let (length, mut results) = (shape[axis].div_ceil(count), vec![Vec::new(); ops.len()]);
        for start in (0..shape[axis]).step_by(length) {
            let range = Range::dense(start, length.min(shape[axis] - start));
            for (op, results) in ops.iter().zip(&mut results) {
                let operands =
                    op.operands.iter().map(|&x| self.piece(x, shape.len() - axis, range, op));
                let operands: Vec<_> = operands.collect::<Result<_>>()?;
                let piece = Builder::new(&mut self.rewriter.new, op.origin())
                    .op(op.op.clone(), &operands)?;
                self.pieces.extend(
                    (!is_total(graph, op)).then_some(((op.results[0], start, range.size), piece)),
                );
                results.push(piece);
            }
        }
        for (op, pieces) in ops.iter().zip(results) {
            // Outside any module it stays out of calls, where the planner would not see its update.
            let b =
                &mut Builder::new(&mut self.rewriter.new, Location::default().within(OPTIMIZER));
            let mut whole = b.op(CoreOp::Concat { axis }, &pieces)?;
            if is_total(graph, op) {
                whole = b.reduce(ReduceOp::Sum, whole, &[axis])?;
            } else {
                self.counts.insert(op.results[0], count);
            }
            self.rewriter.replace(&op.results, &[whole])?;
        }
        Ok(())
    }

    /// What `reader` takes of `value` for a `range` of the axis that is so far `back` from the end.
    fn piece(
        &mut self,
        value: ValueId,
        back: usize,
        range: Range,
        reader: &Node,
    ) -> Result<ValueId> {
        if let Some(&piece) = self.pieces.get(&(value, range.start, range.size)) {
            return Ok(piece);
        }
        let (whole, shape) = (self.rewriter.get(value)?, &self.graph.ty(value).shape);
        match shape.len().checked_sub(back).filter(|&axis| shape[axis] > 1) {
            Some(axis) => {
                Builder::new(&mut self.rewriter.new, reader.origin()).slice(whole, axis, range)
            }
            None => Ok(whole),
        }
    }
}

/// Whether the node adds up all elements of its operand.
fn is_total(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, Op::Core(CoreOp::Reduce { op: ReduceOp::Sum | ReduceOp::WideSum, .. }))
        && graph.ty(node.results[0]).elements() == 1
}
