//! Dropping what no output or effect depends on.

use poptile_graph::{Error, Graph, InputKind, Node, Operation, Result, ValueId};

/// `graph` without its dead nodes and unused weights. The weights that stay follow the data inputs
/// in the order of their first use, so the order does not depend on the kind of file.
pub(crate) fn prune<O: Operation>(graph: &Graph<O>) -> Result<Graph<O>> {
    let live = graph.live_nodes();
    let nodes: Vec<&Node<O>> =
        graph.nodes().iter().zip(live).filter_map(|(node, live)| live.then_some(node)).collect();
    let operands = nodes.iter().flat_map(|node| node.operands.iter().copied());
    let used = operands.chain(graph.outputs().iter().map(|output| output.value));
    let weights = used.filter_map(|v| graph.as_input(v)).filter(|i| i.kind != InputKind::Data);

    let mut new = Graph::default();
    let mut mapped: Vec<Option<ValueId>> = vec![None; graph.value_count()];
    for input in graph.data_inputs().chain(weights) {
        if mapped[input.value.index()].is_none() {
            let ty = graph.ty(input.value).clone();
            mapped[input.value.index()] = Some(new.add_input(&input.name, input.kind, ty)?);
        }
    }
    let get = |mapped: &[Option<ValueId>], value: ValueId| {
        mapped[value.index()].ok_or_else(|| Error::internal("a value in use was pruned"))
    };
    for node in nodes {
        let operands =
            node.operands.iter().map(|&v| get(&mapped, v)).collect::<Result<Vec<_>>>()?;
        let (op, regions, location) =
            (node.op.clone(), node.regions.clone(), node.location.clone());
        for (old, &result) in
            node.results.iter().zip(new.add_node(op, &operands, regions, location)?)
        {
            mapped[old.index()] = Some(result);
        }
    }
    for output in graph.outputs() {
        new.add_output(output.name.clone(), get(&mapped, output.value)?);
    }
    Ok(new)
}
