//! The ops of each chip, with what recomputation needs to know of them. Views are left out.

use std::collections::HashMap;

use poptile_graph::ValueId;
use poptile_ipu::{Target, cost};
use poptile_ir::{Action, CoreOp, Graph, Node, Op};
use poptile_kernels::Kernel;

use crate::arrange::liveness::{Roots, can_overwrite, is_light, peak_within};
use crate::arrange::pairwise::pairwise_values;
use crate::partition::Partition;

/// The two passes of one chip.
#[derive(Default)]
pub(super) struct ChipOps<'a> {
    pub forward: Vec<ChipOp<'a>>,
    pub backward: Vec<ChipOp<'a>>,
    pub values: Vec<Value>,
}

pub(super) struct ChipOp<'a> {
    /// Its position in the graph.
    pub at: usize,
    pub scope: &'a str,
    /// Positions in [`ChipOps::values`].
    pub reads: Vec<usize>,
    pub results: Vec<usize>,
    /// Those of its reads whose memory its result takes, if it is the last to read them.
    pub overwritable: Vec<usize>,
    /// The bytes of the values in its regions.
    pub inner_bytes: usize,
    /// Whether it needs next to no temporary variables.
    pub is_light: bool,
    /// If it can run again, about how many cycles that takes, added up over the tiles.
    pub cycles: Option<u128>,
    /// As [`Value::stashes`].
    pub stashes: usize,
}

pub(super) struct Value {
    pub bytes: usize,
    /// For how many batches a pipeline would stash it. With none, it waits where it is.
    pub stashes: usize,
    /// The position of its op in [`ChipOps::forward`], if it has one there.
    pub op: Option<usize>,
    /// Whether the forward pass has it.
    pub is_forward: bool,
    /// Whether it has an element for each pair of a query and a key, as attention's weights have.
    pub is_pairwise: bool,
}

pub(super) fn is_checkpoint(node: &Node) -> bool {
    node.op == Op::Core(CoreOp::Checkpoint)
}

/// The position at which the backward pass starts.
pub(super) fn turn(graph: &Graph) -> usize {
    let first = graph.nodes().iter().position(|node| node.location.is_gradient());
    first.unwrap_or(graph.nodes().len())
}

impl<'a> ChipOps<'a> {
    pub fn of(graph: &'a Graph, roots: &Roots, stages: &Partition, target: &Target) -> Vec<Self> {
        let (nodes, turn) = (graph.nodes(), turn(graph));
        let end = nodes.iter().rposition(|x| x.location.is_gradient()).map_or(turn, |at| at + 1);
        let stage_at = stages.of_each(graph);
        let is_fixed = fixed_values(graph, roots, &stage_at, end);
        let is_pairwise = pairwise_values(graph);
        let mut chips = Vec::from_iter((0..stages.chips()).map(|_| ChipOps::default()));
        let mut numbers = HashMap::new();
        for (at, node) in nodes[..end].iter().enumerate().filter(|(_, node)| !node.op.is_view()) {
            let (stage, read) = (stage_at[at], roots.read_by(node));
            let (chip, stashes) = (&mut chips[stages.chip_of(stage)], stages.stashes(stage));
            // Each stage has its own copy of what it reads of another.
            let mut number = |root: ValueId| {
                *numbers.entry((root, stage)).or_insert_with(|| {
                    let (bytes, made) = (graph.ty(root).bytes(), graph.producer_index(root));
                    let is_forward = made.is_some_and(|made| made < turn);
                    let op = (is_forward && made == Some(at)).then_some(chip.forward.len());
                    chip.values.push(Value {
                        bytes,
                        stashes,
                        op,
                        is_forward,
                        is_pairwise: is_pairwise[root.index()],
                    });
                    chip.values.len() - 1
                })
            };
            let reads = Vec::from_iter(read.iter().copied().map(&mut number));
            let results = node.results.iter().filter_map(|&result| roots.of(result));
            let results = Vec::from_iter(results.map(number));
            let overwritable =
                read.iter().zip(&reads).filter(|(x, _)| can_overwrite(graph, node, **x));
            let overwritable = overwritable.map(|(_, &value)| value).collect();
            let can_repeat = at < turn
                && matches!(node.op, Op::Core(_) | Op::Repeat(_))
                && !node.has_effect()
                && !node.results.iter().any(|result| is_fixed[result.index()]);
            let cycles = can_repeat.then(|| cycles(graph, node, target));
            let (scope, inner_bytes) = (node.location.scope(), peak_within(node));
            let pass = if at < turn { &mut chip.forward } else { &mut chip.backward };
            pass.push(ChipOp {
                at,
                scope,
                reads,
                results,
                overwritable,
                inner_bytes,
                is_light: is_light(node),
                cycles,
                stashes,
            });
        }
        chips
    }

    /// The values of the forward pass that the backward pass reads. Some come more than once.
    pub fn needed(&self) -> impl Iterator<Item = usize> {
        let read = self.backward.iter().flat_map(|op| op.reads.iter().copied());
        read.filter(|&value| self.values[value].is_forward)
    }
}

/// For each value, whether it is kept whatever that costs: for the user, for another stage, or for
/// what follows the backward pass, which ends before the position `end`.
fn fixed_values(graph: &Graph, roots: &Roots, stage_at: &[usize], end: usize) -> Vec<bool> {
    let mut is_fixed = vec![false; graph.value_count()];
    roots.pinned(graph).for_each(|root| is_fixed[root.index()] = true);
    let readers = graph.nodes().iter().enumerate();
    for (at, node) in readers.filter(|(_, node)| is_checkpoint(node) || !node.op.is_view()) {
        for root in roots.read_by(node) {
            let crosses = graph.producer_index(root).map(|at| stage_at[at]) != Some(stage_at[at]);
            is_fixed[root.index()] |=
                crosses || at >= end || is_checkpoint(node) || node.op == Op::VarUpdate;
        }
    }
    is_fixed
}

/// An estimate of a node's cycles before it has a plan, added up over the tiles: those of its kernel
/// on one tile, of sending its values once unless it is a map, and of starting it on all.
fn cycles(graph: &Graph, node: &Node, target: &Target) -> u128 {
    if let (Op::Repeat(rounds), [body]) = (&node.op, &node.regions[..]) {
        let ops = body.nodes().iter().filter(|node| !node.op.is_view());
        let round = ops.map(|node| cycles(body, node, target)).fold(0, u128::saturating_add);
        return round.saturating_mul(rounds.count as u128).min(u64::MAX.into());
    }
    let Op::Core(op) = &node.op else { return 0 };
    let (operands, result) = (graph.types(&node.operands), graph.ty(node.results[0]));
    let bytes: u128 = operands.iter().chain([&result]).map(|ty| ty.bytes() as u128).sum();
    let sending = bytes / target.exchange_bytes_per_cycle as u128;
    let work = match op.action(&operands, result, &node.location) {
        Ok(Action::Compute(task)) => {
            let dtype = operands.first().unwrap_or(&result).dtype;
            let vertex = u128::from(cost::vertex(target, &task.kernel, &task.extents, dtype));
            vertex + if matches!(task.kernel, Kernel::Map(_)) { 0 } else { sending }
        }
        _ => sending,
    };
    work + target.tiles as u128 * u128::from(cost::empty_vertex(target))
}
