//! Dropping what no output or effect depends on.

use poptile_graph::{Graph, InputKind, Node, Operation, Result, Rewriter};

/// `graph` without its dead nodes and unused weights. The weights that stay follow the data inputs
/// in the order of their first use, so the order does not depend on the kind of file.
pub(crate) fn prune<O: Operation>(graph: &Graph<O>) -> Result<Graph<O>> {
    let live = graph.live_nodes();
    let nodes: Vec<&Node<O>> =
        graph.nodes().iter().zip(live).filter_map(|(node, live)| live.then_some(node)).collect();
    let operands = nodes.iter().flat_map(|node| node.operands.iter().copied());
    let used = operands.chain(graph.outputs().iter().map(|output| output.value));
    let weights = used.filter_map(|v| graph.as_input(v)).filter(|i| i.kind != InputKind::Data);

    let mut rewriter = Rewriter::keeping_inputs(graph, |input| input.kind == InputKind::Data)?;
    for weight in weights {
        if rewriter.get(weight.value).is_err() {
            let ty = graph.ty(weight.value).clone();
            let new = rewriter.new.add_input(&weight.name, weight.kind, ty)?;
            rewriter.replace(&[weight.value], &[new])?;
        }
    }
    for node in nodes {
        rewriter.copy(node, |region| Ok(region.clone()))?;
    }
    rewriter.finish()
}
