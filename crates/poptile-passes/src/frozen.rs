//! Which values stay the same from one call to the next.

use poptile_graph::{InputKind, ValueId};
use poptile_ir::{CoreOp, Graph, Node, Op};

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

/// For each node, the weights that it computes with, as they are or through views. A view and an
/// update compute with none.
pub fn weights_behind(graph: &Graph) -> Vec<Vec<ValueId>> {
    let mut roots = vec![None; graph.value_count()];
    for input in graph.inputs().iter().filter(|input| input.kind != InputKind::Data) {
        roots[input.value.index()] = Some(input.value);
    }
    let read = |node: &Node| match node.op {
        Op::Core(CoreOp::View(_)) => {
            roots[node.results[0].index()] = roots[node.operands[0].index()];
            Vec::new()
        }
        Op::VarUpdate => Vec::new(),
        _ => node.operands.iter().filter_map(|operand| roots[operand.index()]).collect(),
    };
    graph.nodes().iter().map(read).collect()
}
