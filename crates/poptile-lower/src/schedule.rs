//! The order in which nodes are lowered.

use petgraph::Direction;
use petgraph::graph::NodeIndex;
use poptile_ir::{Graph, Op};

/// The positions of the nodes, in an order that respects data flow and effects.
///
/// It is program order, except that a node which reads no other node's result waits until it is
/// first needed. So a mask or table made at the top of a model takes no memory until then.
pub(crate) fn schedule(graph: &Graph) -> Vec<usize> {
    let dependencies = graph.dependencies();
    let before =
        |node: usize| dependencies.neighbors_directed(NodeIndex::new(node), Direction::Incoming);
    let end = graph.nodes().len();
    let is_barrier = |node: usize| {
        graph.nodes().get(node).is_some_and(|node| matches!(node.op, Op::Accumulate { .. }))
    };
    let waits = |node: usize| before(node).next().is_none() && !is_barrier(node);
    let mut waiting: Vec<_> = (0..=end).map(waits).collect();
    let mut order = Vec::with_capacity(end + 1);
    for node in (0..=end).filter(|&node| !waits(node)) {
        let mut needed: Vec<_> = before(node).map(NodeIndex::index).collect();
        if is_barrier(node) {
            // What comes before it runs for each batch, so none of that may wait until after.
            needed.extend(0..node);
        }
        needed.sort_unstable();
        order.extend(needed.into_iter().filter(|&earlier| std::mem::take(&mut waiting[earlier])));
        order.push(node);
    }
    order.retain(|&node| node != end);
    order
}
