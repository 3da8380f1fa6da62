//! Expansion of composite ops, and of the others that stand for simpler ones.

use poptile_graph::{Result, Rewriter};

use crate::{Builder, Graph, Node, Op};

/// Replaces every composite by core ops, which remember the op that they are part of. Calls are
/// inlined, and what serves only differentiation goes.
pub fn expand(graph: &Graph) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    for node in graph.nodes() {
        let operands = rewriter.operands(node)?;
        let results = match &node.op {
            Op::Composite(op) => {
                op.expand(&mut Builder::new(&mut rewriter.new, node.origin()), &operands)?
            }
            Op::Call { .. } => rewriter.new.inline(&node.regions[0], &operands)?,
            Op::CustomGradient { .. } | Op::Objective => operands[..node.results.len()].to_vec(),
            _ => {
                rewriter.copy(node, expand)?;
                continue;
            }
        };
        rewriter.replace(&node.results, &results)?;
    }
    let expanded = rewriter.finish()?;
    // An expansion may use simpler composites, but never itself, so this ends.
    if is_expanded(&expanded) { Ok(expanded) } else { expand(&expanded) }
}

fn is_expanded(graph: &Graph) -> bool {
    let is_final = |node: &Node| {
        !matches!(node.op, Op::Composite(_) | Op::Call { .. } | Op::CustomGradient { .. })
            && node.regions.iter().all(is_expanded)
    };
    graph.nodes().iter().all(is_final)
}
