//! Which values hold memory, and for how long.

use std::collections::HashSet;

use poptile_graph::ValueId;
use poptile_ir::{ChipOp, CoreOp, Graph, Node, Op, carried_outputs};
use poptile_passes::training::OPTIMIZER;

/// Whether the node needs next to no temporary variables.
pub(super) fn is_light(node: &Node) -> bool {
    node.op.is_view() || matches!(node.op, Op::Core(CoreOp::Map(_) | CoreOp::Reduce { .. }))
}

/// What live values count for in training. Around a light op they may also take the memory that is
/// set aside for temporary variables, which is about a third of their own.
pub(super) fn counted(bytes: u128, is_light: bool) -> u128 {
    if is_light { bytes - bytes / 4 } else { bytes }
}

/// Whether the node is a step of a weight's update.
pub(super) fn is_optimizer(node: &Node) -> bool {
    node.location.op() == Some(OPTIMIZER)
}

/// Whether the node stands for sums over batches. Each operand is added as soon as it is computed.
pub(super) fn is_sum(node: &Node) -> bool {
    matches!(node.op, Op::Accumulate { count: 2.. })
}

/// Whether the node is a map whose result would fit the memory of `root`, element for element.
pub(super) fn can_overwrite(graph: &Graph, node: &Node, root: ValueId) -> bool {
    let Op::Core(CoreOp::Map(_)) = node.op else { return false };
    let (old, new) = (graph.ty(root), graph.ty(node.results[0]));
    old.elements() == new.elements() && old.bytes() >= new.bytes()
}

/// For each value, the computed value whose memory it reads. Inputs and constants have none.
pub(super) struct Roots(Vec<Option<ValueId>>);

impl Roots {
    pub fn new(graph: &Graph) -> Roots {
        let mut roots = vec![None; graph.value_count()];
        let is_elsewhere =
            |node: &Node| matches!(node.op, Op::Constant(_) | Op::Chip(ChipOp::Offload));
        for node in graph.nodes().iter().filter(|node| !is_elsewhere(node)) {
            for &result in &node.results {
                roots[result.index()] =
                    if node.op.is_view() { roots[node.operands[0].index()] } else { Some(result) };
            }
        }
        Roots(roots)
    }

    pub fn of(&self, value: ValueId) -> Option<ValueId> {
        self.0[value.index()]
    }

    /// The distinct roots of a node's operands.
    pub fn read_by(&self, node: &Node) -> Vec<ValueId> {
        let mut roots: Vec<_> = node.operands.iter().filter_map(|&value| self.of(value)).collect();
        roots.sort_unstable();
        roots.dedup();
        roots
    }

    /// The roots that live until the graph ends: those of its outputs.
    pub fn pinned<'a>(&'a self, graph: &'a Graph) -> impl Iterator<Item = ValueId> + 'a {
        graph.outputs().iter().filter_map(|output| self.of(output.value))
    }
}

/// The bytes of the largest value that a node computes, in its regions too.
pub(super) fn largest_bytes(graph: &Graph, node: &Node) -> usize {
    let results = node.results.iter().filter(|_| !node.op.is_view()).map(|&x| graph.ty(x).bytes());
    let inner =
        node.regions.iter().flat_map(|x| x.nodes().iter().map(|node| largest_bytes(x, node)));
    results.chain(inner).max().unwrap_or(0)
}

/// The most bytes of computed values that are live at once.
fn peak_bytes(graph: &Graph) -> usize {
    peak(graph, &Vec::from_iter(0..graph.nodes().len()), &|value| graph.ty(value).bytes())
}

/// The most if the nodes ran in `order`, and values had these sizes.
pub(super) fn peak(graph: &Graph, order: &[usize], bytes: &dyn Fn(ValueId) -> usize) -> usize {
    live_bytes(graph, order, bytes).into_iter().map(|live| live.during).max().unwrap_or(0)
}

/// The peak of a node's regions. A loop's new carried values take the place of its old ones.
pub(super) fn peak_within(node: &Node) -> usize {
    let (Some(carried), [body]) = (carried_outputs(node), &node.regions[..]) else {
        return node.regions.iter().map(peak_bytes).max().unwrap_or(0);
    };
    let carried: HashSet<_> = body.outputs()[carried].iter().map(|output| output.value).collect();
    let bytes = |value| if carried.contains(&value) { 0 } else { body.ty(value).bytes() };
    peak(body, &Vec::from_iter(0..body.nodes().len()), &bytes)
}

/// The bytes of the computed values that are live around one node.
#[derive(Clone, Copy, Default)]
pub(super) struct LiveBytes {
    pub during: usize,
    pub after: usize,
}

/// Those of each node of `order`, if values have these sizes.
pub(super) fn live_bytes(
    graph: &Graph,
    order: &[usize],
    bytes: &dyn Fn(ValueId) -> usize,
) -> Vec<LiveBytes> {
    let (roots, mut all) = (Roots::new(graph), vec![LiveBytes::default(); order.len()]);
    let mut is_needed = vec![false; graph.value_count()];
    let first_need = |is_needed: &mut [bool], root: ValueId| {
        if std::mem::replace(&mut is_needed[root.index()], true) { 0 } else { bytes(root) as u128 }
    };
    let narrow = |bytes: u128| bytes.try_into().unwrap_or(usize::MAX);
    // From the end backwards, so that a value's last use is met first.
    let mut live: u128 = roots.pinned(graph).map(|root| first_need(&mut is_needed, root)).sum();
    for (&at, around) in order.iter().zip(&mut all).rev() {
        let node = &graph.nodes()[at];
        *around = LiveBytes { during: narrow(live), after: narrow(live) };
        if node.op.is_view() {
            continue;
        }
        let (read, results) =
            (roots.read_by(node), || node.results.iter().filter_map(|&x| roots.of(x)));
        let read = if is_sum(node) { Vec::new() } else { read };
        let overwrites = |x: &ValueId| !is_needed[x.index()] && can_overwrite(graph, node, *x);
        let shared = read
            .iter()
            .filter(|x| overwrites(x))
            .map(|&x| bytes(x).min(bytes(node.results[0])))
            .max();
        live +=
            read.into_iter().chain(results()).map(|x| first_need(&mut is_needed, x)).sum::<u128>();
        around.during = narrow(live - shared.unwrap_or(0) as u128 + peak_within(node) as u128);
        live -= results().map(|root| bytes(root) as u128).sum::<u128>();
    }
    all
}
