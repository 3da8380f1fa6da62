//! Where to cut the weight of a product or a lookup.
//!
//! A product is cut by its outputs if it can be, and a table by its rows. Of the places to cut, those
//! are taken that the following ops can keep: between two heads of attention, say, and within each
//! of the layers that one weight holds side by side.

use std::collections::HashSet;

use poptile_graph::ValueId;
use poptile_ir::{CoreOp, Graph, Node, Op};
use poptile_passes::{Pieces, main_operand};

use super::rules::{Part, Side, SplitOp, split};

/// The most layers that one weight is taken to hold.
const MOST_PERIODS: usize = 8;

/// The longest run of positions that a cut is taken to have to keep together.
const LONGEST_UNIT: usize = 1024;

/// How many of the following ops a cut is tried on.
const LOOKAHEAD: usize = 48;

/// A piece may be this many times its share, so that the following ops can keep the pieces.
const MOST_UNEVEN: f64 = 1.34;

/// The same if the shares differ, since those follow from the room on each chip.
const MOST_OVER_SHARE: f64 = 1.02;

pub(super) fn is_product(node: &Node) -> bool {
    matches!(node.op, Op::Core(CoreOp::Dot | CoreOp::Convolve { .. }))
}

pub(super) struct Seeder<'a> {
    graph: &'a Graph,
    /// For each value, the nodes that read it, each with the operand's position.
    readers: Vec<Vec<(&'a Node, usize)>>,
    /// For each value, whether it is a version of a weight.
    is_weight: Vec<bool>,
}

impl<'a> Seeder<'a> {
    pub fn new(graph: &'a Graph, roots: &[Option<ValueId>]) -> Self {
        let mut readers = vec![Vec::new(); graph.value_count()];
        for node in graph.nodes().iter().filter(|node| !node.location.is_gradient()) {
            for (position, operand) in node.operands.iter().enumerate() {
                readers[operand.index()].push((node, position));
            }
        }
        Seeder { graph, readers, is_weight: roots.iter().map(Option::is_some).collect() }
    }

    /// How many products of the forward pass read a value.
    pub fn products_reading(&self, value: ValueId) -> usize {
        self.readers[value.index()].iter().filter(|(node, _)| is_product(node)).count()
    }

    /// The split of `node` that cuts the weight at `position` into pieces of about these `shares`.
    pub fn seed(&self, node: &Node, position: usize, shares: &[usize]) -> Option<SplitOp> {
        let axes: &[usize] = match (&node.op, position) {
            (Op::Core(CoreOp::Dot), 0) => &[1, 0, 2],
            (Op::Core(CoreOp::Dot), _) => &[2, 0, 1],
            (Op::Core(CoreOp::Lookup), _) => &[1, 2],
            _ => &[0, 1],
        };
        let weight = node.operands[position];
        let on_axis = |&axis: &usize| {
            let mut best = None::<(usize, SplitOp)>;
            for pieces in cuts(axis, self.graph.ty(weight).shape[axis], shares) {
                let op = split(self.graph, node, Side::Operand(position), &pieces);
                let Some(op) = op.filter(|_| self.reaches_weight(weight, pieces)) else { continue };
                let bytes = self.joined_bytes(node.results[0], &op.result);
                if bytes == 0 {
                    return Some(op);
                }
                best = best.into_iter().chain([(bytes, op)]).min_by_key(|(bytes, _)| *bytes);
            }
            best.map(|(_, op)| op)
        };
        axes.iter().find_map(on_axis)
    }

    /// Whether these pieces of a version of a weight are versions of pieces of that weight.
    fn reaches_weight(&self, mut value: ValueId, mut pieces: Pieces) -> bool {
        while let Some(node) = self.graph.producer(value) {
            let at = main_operand(self.graph, node).unwrap_or(0);
            let op = split(self.graph, node, Side::Result, &pieces);
            let Some(earlier) = op.and_then(|mut op| op.operands.remove(at)) else { return false };
            (value, pieces) = (node.operands[at], earlier);
        }
        true
    }

    /// The bytes that the ops after `value` would have to join, because they cannot keep its pieces.
    fn joined_bytes(&self, value: ValueId, part: &Part) -> usize {
        let Part::Piece(pieces) = part else { return 0 };
        let mut pending = std::collections::VecDeque::from([(value, pieces.clone())]);
        let (mut seen, mut bytes) = (HashSet::new(), 0usize);
        while let Some((value, pieces)) = pending.pop_front().filter(|_| seen.len() < LOOKAHEAD) {
            let mut is_joined = false;
            for &(node, position) in &self.readers[value.index()] {
                match split(self.graph, node, Side::Operand(position), &pieces).map(|it| it.result)
                {
                    Some(Part::Piece(next)) if seen.insert(node.results[0]) => {
                        pending.push_back((node.results[0], next));
                    }
                    Some(Part::Piece(_)) => {}
                    // Only the next layer should sum over the pieces, and not a product within this one.
                    Some(Part::Partial(_)) if is_product(node) && !self.has_weight(node) => {
                        is_joined = true;
                    }
                    Some(Part::Partial(_)) => {}
                    None => is_joined |= node.op != Op::VarUpdate,
                }
            }
            bytes = bytes.saturating_add(if is_joined { self.graph.ty(value).bytes() } else { 0 });
        }
        bytes
    }

    fn has_weight(&self, node: &Node) -> bool {
        let is_given =
            |&it: &ValueId| self.is_weight[it.index()] || self.graph.producer(it).is_none();
        node.operands.iter().take(2).any(is_given)
    }
}

/// The ways to cut an axis of `size` into about these `shares`, the simplest and most even first.
fn cuts(axis: usize, size: usize, shares: &[usize]) -> Vec<Pieces> {
    let total: usize = shares.iter().sum();
    let is_even = shares.iter().all(|&share| share == shares[0]);
    let most = if is_even { MOST_UNEVEN } else { MOST_OVER_SHARE };
    let (mut all, mut seen) = (Vec::new(), HashSet::new());
    for period in (1..=MOST_PERIODS).filter(|&n| size.is_multiple_of(n)).map(|n| size / n) {
        for unit in (1..=period.min(LONGEST_UNIT)).filter(|&unit| period.is_multiple_of(unit)) {
            let mut edges = vec![0];
            edges.extend(shares.iter().scan(0, |sum, share| {
                *sum += share;
                Some((period / unit * *sum + total / 2) / total * unit)
            }));
            let pieces = Pieces { axis, edges };
            let excess = |(piece, &share): (usize, &usize)| {
                (pieces.length(piece) * total) as f64 / (period * share) as f64
            };
            let excess = shares.iter().enumerate().map(excess).fold(0.0, f64::max);
            let is_fair = excess <= most || (is_even && unit == 1 && period == size);
            if is_fair && pieces.edges.is_sorted_by(|a, b| a < b) && seen.insert(pieces.clone()) {
                all.push((excess, pieces));
            }
        }
    }
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    all.into_iter().map(|(_, pieces)| pieces).collect()
}
