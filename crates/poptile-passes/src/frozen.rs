//! Which values stay the same from one call to the next.

use poptile_graph::{InputKind, ValueId};
use poptile_ir::{Graph, Node, Op};

/// What a value depends on, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Dependence {
    Nothing,
    /// Weights that no call updates.
    FrozenWeights,
    Call,
}

/// The dependence of each value, by its index.
pub(super) fn dependences(graph: &Graph) -> Vec<Dependence> {
    let mut table = vec![Dependence::Call; graph.value_count()];
    for input in graph.inputs().iter().filter(|input| input.kind != InputKind::Data) {
        table[input.value.index()] = Dependence::FrozenWeights;
    }
    for node in graph.nodes().iter().filter(|node| node.op == Op::VarUpdate) {
        table[node.operands[0].index()] = Dependence::Call;
    }
    let is_plain = |node: &&Node| {
        node.regions.is_empty() && !node.has_effect() && !matches!(node.op, Op::Chip(_))
    };
    for node in graph.nodes().iter().filter(is_plain) {
        let most = node.operands.iter().map(|value| table[value.index()]).max();
        for result in &node.results {
            table[result.index()] = most.unwrap_or(Dependence::Nothing);
        }
    }
    table
}

/// For each value, the weight that it is or is a version of: a view, a cast, or the expansion of a
/// weight of 8 bits or fewer.
pub fn weight_roots(graph: &Graph) -> Vec<Option<ValueId>> {
    let (mut roots, dependence) = (vec![None; graph.value_count()], dependences(graph));
    for input in graph.inputs().iter().filter(|input| input.kind != InputKind::Data) {
        roots[input.value.index()] = Some(input.value);
    }
    for node in graph.nodes() {
        let (Some(at), &[result]) = (main_operand(graph, node), &node.results[..]) else {
            continue;
        };
        let (from, to) = (graph.ty(node.operands[at]), graph.ty(result));
        let is_cast = node.operands.len() == 1 && from.dtype != to.dtype && from.shape == to.shape;
        let expands = |root: ValueId| {
            let is_frozen = dependence[result.index()] < Dependence::Call;
            is_frozen && graph.ty(root).dtype.bits() <= 8 && to.elements() >= from.elements()
        };
        let is_plain = node.regions.is_empty() && !node.has_effect();
        roots[result.index()] = roots[node.operands[at].index()]
            .filter(|&root| is_plain && (node.op.is_view() || is_cast || expands(root)));
    }
    roots
}

/// The position of the first operand with the most elements.
pub fn main_operand(graph: &Graph, node: &Node) -> Option<usize> {
    (0..node.operands.len()).rev().max_by_key(|&at| graph.ty(node.operands[at]).elements())
}

/// For each node, the weights that it computes with, in any version. A node does not count the weight
/// that it gives a version of, and an update counts none.
pub fn weights_behind(graph: &Graph) -> Vec<Vec<ValueId>> {
    let roots = weight_roots(graph);
    let read = |node: &Node| {
        let own = node.results.first().and_then(|result| roots[result.index()]);
        let weights = node.operands.iter().filter_map(|operand| roots[operand.index()]);
        weights.filter(|&it| node.op != Op::VarUpdate && Some(it) != own).collect()
    };
    graph.nodes().iter().map(read).collect()
}
