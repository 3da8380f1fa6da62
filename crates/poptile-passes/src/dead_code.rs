//! Dead code removal.

use poptile_graph::{InputKind, Result, Rewriter};
use poptile_ir::Graph;

/// Drops the nodes that no output or effect depends on, and the weights that only they read.
pub fn remove_dead_code(graph: &Graph) -> Result<Graph> {
    let live = graph.live_nodes();
    let nodes = || graph.nodes().iter().zip(&live).filter_map(|(node, &live)| live.then_some(node));
    let mut used = vec![false; graph.value_count()];
    let outputs = graph.outputs().iter().map(|output| &output.value);
    for value in nodes().flat_map(|node| &node.operands).chain(outputs) {
        used[value.index()] = true;
    }
    let mut rewriter = Rewriter::keeping_inputs(graph, |input| {
        input.kind == InputKind::Data || used[input.value.index()]
    })?;
    nodes().try_for_each(|node| rewriter.copy(node, remove_dead_code))?;
    rewriter.finish()
}
