//! Computing activations again in the backward pass, rather than keeping them for it.
//!
//! Each chip is given a room for its values. At a price in cycles for each byte that is kept,
//! `cut.rs` finds the cheapest set of ops to run again, and the price rises until the values are
//! within the room. What is computed again must fit too, so the forward pass is also cut into
//! segments, and what crosses from one to a later one is kept.

mod cut;
mod ops;
mod peak;
mod segments;

use std::collections::{BTreeSet, HashSet};

use poptile_graph::{Result, Rewriter, ValueId};
use poptile_ipu::Target;
use poptile_ir::{Graph, Node};
use poptile_passes::remove_dead_nodes;

use self::ops::{ChipOps, is_checkpoint, turn};
use self::peak::Need;
use super::liveness::Roots;
use crate::partition::Partition;

/// The cycles of one tile that a kept byte is worth, in the order that they are tried. Maps are
/// computed again at the low prices, and products at the middle ones. At the last, only statistics
/// and the like are kept.
const PRICES: [u128; 11] = [1, 2, 3, 4, 6, 8, 12, 16, 32, 128, 4096];

/// The eighths of the room that the values of one segment are tried within.
const SEGMENT_SHARES: [u128; 6] = [12, 8, 6, 4, 2, 1];

/// Segments rarely make the values more than this many times smaller.
const MOST_SAVED: u128 = 16;

/// Layers that differ in what they compute again share less code, so that must save one part in this
/// many of the cycles.
const WORTH_MIXING: u128 = 10;

/// Whether the user has marked any value to be kept.
pub fn has_checkpoints(graph: &Graph) -> bool {
    graph.nodes().iter().any(is_checkpoint)
}

/// Whether there is anything to recompute for.
pub fn has_backward_pass(graph: &Graph) -> bool {
    let is_backward =
        |node: &Node| node.location.is_gradient() || node.regions.iter().any(has_backward_pass);
    graph.nodes().iter().any(is_backward)
}

/// The computed values of the forward pass that the backward pass reads.
pub(crate) fn kept_for_backward(graph: &Graph) -> BTreeSet<ValueId> {
    let (roots, turn) = (Roots::new(graph), turn(graph));
    let backward = graph.nodes()[turn..].iter().filter(|node| node.location.is_gradient());
    let read = backward.flat_map(|node| roots.read_by(node));
    read.filter(|&root| graph.producer_index(root).is_some_and(|at| at < turn)).collect()
}

pub(super) struct Recomputer<'a> {
    pub target: &'a Target,
    pub stages: &'a Partition,
    /// How many ops run twice, so far.
    pub count: usize,
}

impl Recomputer<'_> {
    /// `rooms` are as in an `Arrangement`.
    pub fn recompute(&mut self, graph: &Graph, rooms: &[usize]) -> Result<Graph> {
        let (nodes, roots) = (graph.nodes(), Roots::new(graph));
        let (mut is_dropped, mut room_at) =
            (vec![false; nodes.len()], vec![usize::MAX; nodes.len()]);
        let last_checkpoint = nodes.iter().rposition(is_checkpoint);
        for (ipu, ops) in ChipOps::of(graph, &roots, self.stages, self.target).iter().enumerate() {
            let room = rooms.get(ipu).copied().unwrap_or(usize::MAX);
            let chosen = match last_checkpoint {
                Some(last) => between_checkpoints(ops, nodes, last),
                None => cheapest(ops, room).is_again,
            };
            ops.forward.iter().zip(chosen).for_each(|(op, is_again)| is_dropped[op.at] = is_again);
            ops.forward.iter().chain(&ops.backward).for_each(|op| room_at[op.at] = room);
        }
        let is_dropped = |value| {
            roots
                .of(value)
                .and_then(|root| graph.producer_index(root))
                .is_some_and(|x| is_dropped[x])
        };

        let (turn, mut rewriter, mut again) = (turn(graph), Rewriter::new(graph)?, HashSet::new());
        for (at, node) in nodes.iter().enumerate() {
            if at >= turn {
                // Views that the backward pass takes are of the new values already.
                let is_earlier = |value| graph.producer_index(value).is_some_and(|at| at < turn);
                let at_hand =
                    |value| !is_earlier(value) || !is_dropped(value) || again.contains(&value);
                for earlier in graph.ancestors(&node.operands, at_hand) {
                    // From here on, the old value stands for its copy.
                    let earlier = &nodes[earlier];
                    rewriter.copy(&repeated(earlier), repeated_region)?;
                    again.extend(earlier.results.iter().copied());
                    self.count += usize::from(!earlier.op.is_view());
                }
            }
            let whole = roots.read_by(node).into_iter().chain(node.results.iter().copied());
            let whole = whole.map(|value: ValueId| graph.ty(value).bytes());
            let left = whole.fold(room_at[at], usize::saturating_sub);
            // A loop over slices of the batch has both passes in its body.
            let has_room = room_at[at] < usize::MAX && !node.location.is_gradient();
            rewriter.copy(node, |region| match has_room && has_backward_pass(region) {
                true => self.within_loop(region, left),
                false => Ok(region.clone()),
            })?;
        }
        remove_dead_nodes(&rewriter.finish()?)
    }

    fn within_loop(&mut self, body: &Graph, room: usize) -> Result<Graph> {
        let mut inner = Recomputer { stages: &Partition::cut_at(body, &[], false), ..*self };
        let body = inner.recompute(body, &[room]);
        self.count = inner.count;
        body
    }
}

/// A node of the forward pass, as a part of the backward pass.
pub(super) fn repeated(node: &Node) -> Node {
    Node { location: node.origin().recomputed(), ..node.clone() }
}

fn repeated_region(region: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(region)?;
    region.nodes().iter().try_for_each(|node| rewriter.copy(&repeated(node), repeated_region))?;
    rewriter.finish()
}

/// For each op of a chip's forward pass, whether it runs again; and what the chip then needs.
#[derive(Clone)]
struct Choice {
    is_again: Vec<bool>,
    need: Need,
}

impl Choice {
    fn of(ops: &ChipOps, is_again: Vec<bool>, room: usize) -> Choice {
        Choice { need: peak::need(ops, &is_again, room), is_again }
    }

    fn is_enough(&self) -> bool {
        self.need.excess == 0
    }

    /// Among choices within the room the fastest is best, and among the others the nearest to it.
    fn rating(&self) -> (u128, u128) {
        (self.need.excess, self.need.cycles)
    }
}

/// All that comes before the checkpoint at position `last`, and all that a pipeline would stash, but
/// for what crosses a checkpoint.
fn between_checkpoints(ops: &ChipOps, nodes: &[Node], last: usize) -> Vec<bool> {
    let marks = (0..=last).filter(|&at| is_checkpoint(&nodes[at]));
    let starts = Vec::from_iter(marks.map(|at| ops.forward.partition_point(|op| op.at < at)));
    let mut is_kept = segments::crossing(ops, &starts);
    for (op, is_kept) in ops.forward.iter().zip(&mut is_kept) {
        *is_kept |= op.at > last && op.stashes == 0;
    }
    cut::cheapest(ops, &is_kept, PRICES[PRICES.len() - 1])
}

/// The fastest choice within `room` bytes that is found, or else the nearest to that.
fn cheapest(ops: &ChipOps, room: usize) -> Choice {
    let least = Choice::of(ops, cut::cheapest(ops, &vec![false; ops.forward.len()], 0), room);
    if least.is_enough() {
        return least;
    }
    // With no room to aim at, the segments are shares of what the chip would otherwise need.
    let whole = (room as u128).max(least.need.bytes / MOST_SAVED);
    let (mut best, mut tried) = (least.clone(), None);
    for share in SEGMENT_SHARES {
        let starts = segments::starts(ops, whole * share / 8);
        if tried.as_ref() == Some(&starts) {
            continue;
        }
        let (is_kept, mut lower) = (segments::crossing(ops, &starts), least.clone());
        for price in PRICES {
            let is_again = cut::cheapest(ops, &is_kept, price);
            if is_again == lower.is_again {
                continue;
            }
            let higher = Choice::of(ops, is_again, room);
            let choice =
                if higher.is_enough() { mixed(ops, &lower, &higher, room) } else { higher.clone() };
            best = std::cmp::min_by_key(best, choice, Choice::rating);
            if higher.is_enough() || (best.is_enough() && higher.need.cycles > best.need.cycles) {
                break;
            }
            lower = higher;
        }
        tried = Some(starts);
    }
    best
}

/// `higher`, which is within `room`, for as few of the first layers as will do, and `lower` for the
/// rest.
fn mixed(ops: &ChipOps, lower: &Choice, higher: &Choice, room: usize) -> Choice {
    let up_to = |end: usize| {
        Choice::of(ops, [&higher.is_again[..end], &lower.is_again[end..]].concat(), room)
    };
    let ends = segments::narrow_places(ops);
    let enough = ends.partition_point(|&end| !up_to(end).is_enough());
    let worthwhile = higher.need.cycles - higher.need.cycles / WORTH_MIXING;
    let suits = |it: &Choice| it.is_enough() && it.need.cycles < worthwhile;
    ends.get(enough).map(|&end| up_to(end)).filter(suits).unwrap_or_else(|| higher.clone())
}
