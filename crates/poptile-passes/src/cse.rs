//! Common subexpression elimination.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use poptile_graph::{Result, Rewriter, ValueId};
use poptile_ir::{Graph, Op};

/// Computes each op on the same operands once. The first of them keeps its location, so
/// ops with different attributes of the user's stay apart.
pub fn merge_common(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    let mut seen: HashMap<_, Vec<ValueId>> = HashMap::new();
    for node in graph.nodes() {
        if !matches!(node.op, Op::Constant(_) | Op::Core(_) | Op::Composite(_)) {
            rewriter.copy(node, merge_common)?;
            continue;
        }
        match seen.entry((&node.op, rewriter.operands(node)?, node.location.attributes())) {
            Entry::Occupied(first) => rewriter.replace(&node.results, first.get())?,
            Entry::Vacant(slot) => {
                rewriter.copy(node, merge_common)?;
                slot.insert(node.results.iter().map(|&v| rewriter.get(v)).collect::<Result<_>>()?);
            }
        }
    }
    rewriter.finish()
}
