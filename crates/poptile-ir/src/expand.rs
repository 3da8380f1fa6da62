//! Expansion of composite ops, and of the others that stand for simpler ones.

use poptile_graph::{Result, Rewriter};

use crate::{Builder, Graph, Node, Op};

/// Replaces every composite by core ops, which remember the op that they are part of. Calls are
/// inlined, and what serves only differentiation goes.
pub fn expand(graph: &Graph) -> Result<Graph> {
    expand_where(graph, |_, _| true)
}

/// The same, but the composites that are not `wanted` stay.
pub fn expand_where(graph: &Graph, wanted: fn(&Graph, &Node) -> bool) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    for node in graph.nodes() {
        let operands = rewriter.operands(node)?;
        let results = match &node.op {
            Op::Composite(op) if wanted(graph, node) => {
                op.expand(&mut Builder::new(&mut rewriter.new, node.origin()), &operands)?
            }
            Op::Call { .. } => rewriter.new.inline(&node.regions[0], &operands)?,
            Op::CustomGradient { .. } | Op::Objective => operands[..node.results.len()].to_vec(),
            _ => {
                rewriter.copy(node, |region| expand_where(region, wanted))?;
                continue;
            }
        };
        rewriter.replace(&node.results, &results)?;
    }
    let expanded = rewriter.finish()?;
    // An expansion may use simpler composites, but never itself, so this ends.
    if is_expanded(&expanded, wanted) { Ok(expanded) } else { expand_where(&expanded, wanted) }
}

fn is_expanded(graph: &Graph, wanted: fn(&Graph, &Node) -> bool) -> bool {
    let is_final = |node: &Node| match node.op {
        Op::Composite(_) => !wanted(graph, node),
        Op::Call { .. } | Op::CustomGradient { .. } => false,
        _ => node.regions.iter().all(|region| is_expanded(region, wanted)),
    };
    graph.nodes().iter().all(is_final)
}
