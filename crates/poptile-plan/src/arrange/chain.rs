//! Finding the ops around a large value that can run in slices together.
//!
//! From the op that makes the value, a cut is followed forwards through every op that can take it.
//! A large value that a later op needs, as the backward pass needs attention's scores, is computed
//! again for that op. It then starts a chain of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use poptile_graph::{ValueId, ViewOp};
use poptile_ir::chips::stage_of;
use poptile_ir::{CoreOp, Graph, Node, Op};

use super::axes::{Part, Sliced, Slicing, backward, forward};
use super::liveness::{Roots, is_optimizer};
use super::loops::{Chain, read_by, slice_length, with_sources};
use crate::partition::Partition;

/// The most slices of one loop.
const MAX_SLICES: usize = 1024;

/// Several slices are live at once, so each is this many times smaller than the largest value.
const MARGIN: usize = 4;

/// A chain ends when so many nodes in a row have not touched its large values.
const LONGEST_GAP: usize = 96;

/// It also ends after so many nodes in all. Longer ones are slow to find, and slices of the batch
/// serve for whole layers.
const LONGEST: usize = 256;

/// The bytes of large values that stay whole, the ops computed again, the bytes of a slice if that is
/// still large, and the bytes that every round reads or writes whole. Less is better, in that order.
type Rating = [usize; 4];

pub(super) struct Finder<'a> {
    graph: &'a Graph,
    stages: &'a Partition,
    roots: Roots,
    /// For each value, the positions of the nodes that read it.
    readers: Vec<Vec<usize>>,
    /// For each node, the bytes above which its result is large.
    limits: Vec<usize>,
}

impl<'a> Finder<'a> {
    /// A value is large if it has more bytes than `largest` gives for its chip.
    pub fn new(graph: &'a Graph, stages: &'a Partition, largest: &[usize]) -> Self {
        let mut readers = vec![Vec::new(); graph.value_count()];
        for (at, node) in graph.nodes().iter().enumerate() {
            node.operands.iter().for_each(|value| readers[value.index()].push(at));
        }
        let limits = stages.of_each(graph).into_iter().map(|label| largest[stages.chip_of(label)]);
        Finder { graph, stages, roots: Roots::new(graph), readers, limits: limits.collect() }
    }

    /// Whether a chain could start with the node at this position.
    pub fn makes_large_value(&self, at: usize) -> bool {
        let node = &self.graph.nodes()[at];
        let is_work = matches!(node.op, Op::Core(_)) && !node.op.is_view() && !is_optimizer(node);
        is_work && self.is_large(node.results[0])
    }

    /// The best chain from such a node, if slices would spare its value.
    pub fn best(&self, start: usize) -> Option<Chain> {
        let value = self.graph.nodes()[start].results[0];
        let wanted =
            self.bytes(value).div_ceil((self.limits[start] / MARGIN).max(1)).min(MAX_SLICES);
        let mut chains = Vec::new();
        for (axis, &size) in self.graph.ty(value).shape.iter().enumerate().filter(|x| *x.1 > 1) {
            let parts = least_divisor(size, wanted);
            let length = slice_length(parts, parts.div_ceil(wanted + wanted / 4));
            // Where a reshape splits the axis, only one of these may stay within a part.
            let runs = BTreeSet::from([size / parts, 1]);
            let cuts = runs.into_iter().rev().map(|run| Slicing { axis, run });
            chains.extend(cuts.filter_map(|cut| self.chain(start, cut, parts, length)));
        }
        chains.into_iter().min_by_key(|(_, rating)| *rating).map(|(chain, _)| chain)
    }

    fn bytes(&self, value: ValueId) -> usize {
        self.graph.ty(value).bytes()
    }

    fn is_large(&self, value: ValueId) -> bool {
        let Some(root) = self.roots.of(value) else { return false };
        let bytes = self.bytes(root).min(self.bytes(value));
        self.graph.producer_index(root).is_some_and(|at| bytes > self.limits[at])
    }

    fn chain(
        &self,
        start: usize,
        cut: Slicing,
        parts: usize,
        length: usize,
    ) -> Option<(Chain, Rating)> {
        let (graph, nodes) = (self.graph, self.graph.nodes());
        let (mut inside, early) = self.follow(start, cut, parts)?;
        // The chain ends with the last ops that touch its large values.
        let is_inside =
            |value| graph.producer_index(value).is_some_and(|at| inside.contains_key(&at));
        let touches = |node: &&Node| {
            node.operands.iter().chain(&node.results).any(|&v| self.is_large(v) && is_inside(v))
        };
        let ends: Vec<_> = inside
            .keys()
            .map(|&at| &nodes[at])
            .filter(touches)
            .map(|node| node.results[0])
            .collect();
        let replaced = graph.ancestors(&ends, |value| !is_inside(value));
        inside.retain(|at, _| replaced.contains(at));

        let part = |value| graph.producer_index(value).and_then(|at| Some(inside.get(&at)?.result));
        let is_spared = |value| matches!(part(value), Some(Part::Slice(_))) && self.is_large(value);
        let mut needed: BTreeSet<_> = graph.outputs().iter().map(|output| output.value).collect();
        let mut again = BTreeSet::new();
        for value in replaced.iter().map(|&at| nodes[at].results[0]) {
            let mut readers =
                self.readers[value.index()].iter().filter(|at| !replaced.contains(at));
            if readers.clone().next().is_none() {
                continue;
            }
            let is_late = |at: &usize| !early.contains(at) && matches!(nodes[*at].op, Op::Core(_));
            let sources = (is_spared(value) && readers.all(is_late))
                .then(|| graph.ancestors(&[value], |value| !is_spared(value)));
            match sources
                .filter(|all| all.iter().filter(|&&at| is_product(&nodes[at])).count() <= 1)
            {
                Some(sources) => {
                    let operands = sources.iter().flat_map(|&at| &nodes[at].operands);
                    needed.extend(operands.filter(|&&operand| !is_spared(operand)));
                    again.extend(sources);
                }
                None => _ = needed.insert(value),
            }
        }
        let results: BTreeMap<_, _> = needed.iter().filter_map(|&v| Some((v, part(v)?))).collect();
        let whole: HashSet<_> =
            results.keys().filter(|&&v| is_spared(v)).filter_map(|&v| self.roots.of(v)).collect();
        // It is of use if an op gets from a value that never exists whole to one that is not
        // spared.
        let is_gone = |value| {
            is_spared(value) && self.roots.of(value).is_some_and(|root| !whole.contains(&root))
        };
        let is_sink =
            |node: &&Node| node.operands.iter().any(|&v| is_gone(v)) && !is_gone(node.results[0]);
        replaced.iter().map(|&at| &nodes[at]).find(is_sink)?;

        let body = with_sources(graph, &inside, parts, |at| self.is_source(at, start));
        let slice = self.bytes(nodes[start].results[0]) / parts * length;
        let mut each_round = 0usize;
        for ((at, _), Sliced { operands, result }) in &body {
            let fixed = nodes[*at].operands.iter().zip(operands).filter(|(_, cut)| cut.is_none());
            let partial = matches!(result, Part::Partial(_)).then_some(&nodes[*at].results[0]);
            let values = fixed.map(|(value, _)| value).chain(partial);
            each_round =
                values.fold(each_round, |sum, &value| sum.saturating_add(self.bytes(value)));
        }
        // What a loop reads in slices is first copied, to lie in the order of its rounds.
        let read = read_by(graph, &body).into_iter().filter_map(|(v, cut)| cut.map(|_| v));
        let copied = read.filter(|&value| self.bytes(value) > self.limits[start]);
        let whole = whole.into_iter().chain(copied).map(|value| self.bytes(value));
        let whole = whole.fold(0, usize::saturating_add);
        let crowding = if slice > self.limits[start] / MARGIN { slice } else { 0 };
        let chain = Chain { parts, length, body, replaced, results };
        let rating = [whole, again.len(), crowding, each_round.saturating_mul(chain.slices())];
        Some((chain, rating))
    }

    /// The nodes that can take the cut, and all the readers of their results that need not wait
    /// until the slices are done.
    fn follow(
        &self,
        start: usize,
        cut: Slicing,
        count: usize,
    ) -> Option<(BTreeMap<usize, Sliced>, HashSet<usize>)> {
        let nodes = self.graph.nodes();
        let mut inside =
            BTreeMap::from([(start, backward(self.graph, &nodes[start], cut, count)?)]);
        let mut cuts = HashMap::from([(nodes[start].results[0], cut)]);
        let (mut after, mut early, mut has_late_effect) = (HashSet::new(), HashSet::new(), false);
        let mut touched = start;
        for (at, node) in nodes.iter().enumerate().skip(start + 1) {
            if matches!(node.op, Op::Accumulate { .. })
                || at > (touched + LONGEST_GAP).min(start + LONGEST)
            {
                break;
            }
            let given: Vec<_> =
                node.operands.iter().map(|value| cuts.get(value).copied()).collect();
            let is_late = node.operands.iter().any(|value| after.contains(value))
                || (has_late_effect && node.has_effect());
            let first =
                given.iter().enumerate().find_map(|(position, cut)| Some((position, (*cut)?)));
            if first.is_none() && !is_late {
                continue;
            }
            let agrees = |sliced: &Sliced| {
                given.iter().zip(&sliced.operands).all(|(a, b)| a.is_none() || a == b)
            };
            let sliced =
                first.and_then(|(position, cut)| forward(self.graph, node, position, cut, count));
            // A loop would need a weight's whole state in the order of its rounds.
            let is_late = is_late
                || is_optimizer(node)
                || (!node.op.is_view() && self.stages.separates(&nodes[start], node));
            early.extend((!is_late).then_some(at));
            let sliced = sliced.filter(|sliced| !is_late && agrees(sliced));
            match sliced.as_ref().map(|sliced| sliced.result) {
                Some(Part::Slice(cut)) => drop(cuts.insert(node.results[0], cut)),
                _ => after.extend(node.results.iter().copied()),
            }
            has_late_effect |= node.has_effect();
            if sliced.is_some()
                && node.operands.iter().chain(&node.results).any(|&v| self.is_large(v))
            {
                touched = at;
            }
            inside.extend(sliced.map(|sliced| (at, sliced)));
        }
        Some((inside, early))
    }

    /// Whether the chain from `start` should compute the node at `at` too, since its result would
    /// otherwise be large. So it is with broadcasts, masks, and the other operands of a gradient.
    fn is_source(&self, at: usize, start: usize) -> bool {
        let (node, first) = (&self.graph.nodes()[at], &self.graph.nodes()[start]);
        let value = node.results[0];
        let repeats = matches!(node.op, Op::Core(CoreOp::View(ViewOp::Broadcast(_))));
        // A product of another stage would bring its weights to this chip.
        let stays = is_product(node)
            && (self.readers[value.index()].len() > 1
                || stage_of(&node.location) != stage_of(&first.location));
        repeats || (self.bytes(value) > self.limits[start] && !stays)
    }
}

/// The least divisor of `size` from `least` on, or else `size`.
fn least_divisor(size: usize, least: usize) -> usize {
    let small = (1..=size.isqrt()).filter(|&divisor| size.is_multiple_of(divisor));
    let all = small.flat_map(|divisor| [divisor, size / divisor]);
    all.filter(|&divisor| divisor >= least.max(2)).min().unwrap_or(size)
}

fn is_product(node: &Node) -> bool {
    matches!(node.op, Op::Core(CoreOp::Dot | CoreOp::Convolve { .. }))
}
