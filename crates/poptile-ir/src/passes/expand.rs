//! Expansion of composite ops.

use poptile_graph::{Result, Rewriter};

use crate::{Builder, Graph, Node, Op};

/// Replaces every composite by core ops, which remember the op that they are part of.
pub fn expand(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    for node in graph.nodes() {
        let Op::Composite(op) = &node.op else {
            rewriter.copy(node, expand)?;
            continue;
        };
        let operands = rewriter.operands(node)?;
        let results = op.expand(&mut Builder::new(&mut rewriter.new, node.origin()), &operands)?;
        rewriter.replace(&node.results, &results)?;
    }
    let expanded = rewriter.finish()?;
    // An expansion may use simpler composites, but never itself, so this ends.
    if has_composite(&expanded) { expand(&expanded) } else { Ok(expanded) }
}

fn has_composite(graph: &Graph) -> bool {
    let has =
        |node: &Node| matches!(node.op, Op::Composite(_)) || node.regions.iter().any(has_composite);
    graph.nodes().iter().any(has)
}
