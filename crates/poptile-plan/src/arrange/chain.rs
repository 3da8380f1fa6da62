//! Finding the ops around a large value that can run in slices together.
//!
//! From the op that makes the value, a cut is followed forwards through every op that can take it.
//! A large value that a later op needs, as the backward pass needs attention's scores, is computed
//! again for that op. It then starts a chain of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use poptile_graph::{ValueId, ViewOp};
use poptile_ir::{CoreOp, Graph, Node, Op};

use super::axes::{Part, Sliced, Slicing, backward, forward};
use super::liveness::{Roots, is_view};

/// The most slices of one loop.
const MAX_SLICES: usize = 1024;

/// Several slices are live at once, so each is this many times smaller than the largest value.
const MARGIN: usize = 4;

/// The ops of one loop.
pub(super) struct Chain {
    pub count: usize,
    /// The body, in order of position. An op outside the chain may be here once for each cut.
    pub body: BTreeMap<(usize, Option<Slicing>), Sliced>,
    /// The positions of the nodes that the loop replaces.
    pub replaced: BTreeSet<usize>,
    /// The values that it gives. Any other that is needed later must be computed again.
    pub results: BTreeMap<ValueId, Part>,
    /// The bytes of large results, the ops computed again, the bytes of a slice if that is still
    /// large, and the bytes that every round reads or writes whole. Less is better, in that order.
    rating: [usize; 4],
}

pub(super) struct Finder<'a> {
    graph: &'a Graph,
    roots: Roots,
    uses: Vec<usize>,
    largest: usize,
}

impl<'a> Finder<'a> {
    pub fn new(graph: &'a Graph, largest: usize) -> Self {
        Finder { graph, roots: Roots::new(graph), uses: graph.use_counts(), largest }
    }

    /// The best chain from the node at `start`, if that makes a large value which slices would
    /// spare.
    pub fn best(&self, start: usize) -> Option<Chain> {
        let node = &self.graph.nodes()[start];
        let &value =
            node.results.first().filter(|&&value| !is_view(node) && self.is_large(value))?;
        let wanted = self.bytes(value).div_ceil((self.largest / MARGIN).max(1));
        let mut chains = Vec::new();
        for (axis, &size) in self.graph.ty(value).shape.iter().enumerate() {
            let counts = || (2..=size.min(MAX_SLICES)).filter(|&count| size.is_multiple_of(count));
            let Some(count) = counts().find(|&count| count >= wanted).or(counts().next_back())
            else {
                continue;
            };
            // Where a reshape splits the axis, only one of these may stay within a part.
            let cuts = [size / count, 1].map(|run| Slicing { axis, run });
            chains.extend(cuts.into_iter().filter_map(|cut| self.chain(start, cut, count)));
        }
        chains.into_iter().min_by_key(|chain| chain.rating)
    }

    fn bytes(&self, value: ValueId) -> usize {
        self.graph.ty(value).bytes()
    }

    fn is_large(&self, value: ValueId) -> bool {
        self.roots
            .of(value)
            .is_some_and(|root| self.bytes(root).min(self.bytes(value)) > self.largest)
    }

    fn chain(&self, start: usize, cut: Slicing, count: usize) -> Option<Chain> {
        let (graph, nodes) = (self.graph, self.graph.nodes());
        let (mut inside, late) = self.follow(start, cut, count)?;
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
        for (at, node) in
            nodes.iter().enumerate().skip(start).filter(|(at, _)| !replaced.contains(at))
        {
            for &value in node.operands.iter().filter(|&&value| part(value).is_some()) {
                let sources = graph.ancestors(&[value], |value| !is_spared(value));
                let products = sources.iter().filter(|&&at| is_product(&nodes[at])).count();
                if is_spared(value) && late.contains(&at) && products <= 1 {
                    let operands = sources.iter().flat_map(|&at| &nodes[at].operands);
                    needed.extend(operands.filter(|&&operand| !is_spared(operand)));
                    again.extend(sources);
                } else {
                    needed.insert(value);
                }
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

        let body = self.with_sources(inside, count);
        let (mut each_round, slice) = (0usize, self.bytes(nodes[start].results[0]) / count);
        for ((at, _), Sliced { operands, result }) in &body {
            let fixed = nodes[*at].operands.iter().zip(operands).filter(|(_, cut)| cut.is_none());
            let partial = matches!(result, Part::Partial(_)).then_some(&nodes[*at].results[0]);
            let values = fixed.map(|(value, _)| value).chain(partial);
            each_round =
                values.fold(each_round, |sum, &value| sum.saturating_add(self.bytes(value)));
        }
        let whole = whole.iter().fold(0, |sum, &root| self.bytes(root).saturating_add(sum));
        let crowding = if slice > self.largest / MARGIN { slice } else { 0 };
        let rating = [whole, again.len(), crowding, each_round.saturating_mul(count)];
        Some(Chain { count, body, replaced, results, rating })
    }

    /// The nodes that can take the cut, and those that must wait until all its slices are done.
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
        let (mut after, mut late, mut has_late_effect) = (HashSet::new(), HashSet::new(), false);
        for (at, node) in nodes.iter().enumerate().skip(start + 1) {
            if let Op::Accumulate { .. } = node.op {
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
            late.extend((is_late && matches!(node.op, Op::Core(_))).then_some(at));
            let sliced = sliced.filter(|sliced| !is_late && agrees(sliced));
            match sliced.as_ref().map(|sliced| sliced.result) {
                Some(Part::Slice(cut)) => drop(cuts.insert(node.results[0], cut)),
                _ => after.extend(node.results.iter().copied()),
            }
            has_late_effect |= node.has_effect();
            inside.extend(sliced.map(|sliced| (at, sliced)));
        }
        Some((inside, late))
    }

    /// The chain's nodes, and those outside it whose results would be large if they were not also
    /// computed in slices: broadcasts, masks, and the other operands of a gradient.
    fn with_sources(
        &self,
        inside: BTreeMap<usize, Sliced>,
        count: usize,
    ) -> BTreeMap<(usize, Option<Slicing>), Sliced> {
        let mut pending: Vec<_> = inside.iter().map(|(&at, sliced)| (at, sliced.clone())).collect();
        let mut body = BTreeMap::new();
        while let Some((at, sliced)) = pending.pop() {
            let cut = if let Part::Slice(cut) = sliced.result { Some(cut) } else { None };
            if body.insert((at, cut), sliced.clone()).is_some() {
                continue;
            }
            for (&value, cut) in self.graph.nodes()[at].operands.iter().zip(sliced.operands) {
                let source = self.graph.producer_index(value).filter(|at| !inside.contains_key(at));
                let (Some(source), Some(cut)) = (source, cut) else { continue };
                let node = &self.graph.nodes()[source];
                let repeats = matches!(node.op, Op::Core(CoreOp::View(ViewOp::Broadcast(_))));
                let is_shared_product = is_product(node) && self.uses[value.index()] > 1;
                if repeats || (self.bytes(value) > self.largest && !is_shared_product) {
                    pending.extend(
                        backward(self.graph, node, cut, count).map(|sliced| (source, sliced)),
                    );
                }
            }
        }
        body
    }
}

fn is_product(node: &Node) -> bool {
    matches!(node.op, Op::Core(CoreOp::Dot | CoreOp::Convolve { .. }))
}
