//! From aten ops to the IR.

use poptile_graph::{Error, Result, Rewriter};
use poptile_ir::{Builder, Graph, Op};

use crate::prune::prune;
use crate::unknown_gradient::Sources;
use crate::{AtenGraph, functionalize, ops};

/// The `ir` stage of `graph`, which is functionalized first if it has not been.
///
/// Each change of an input or a weight becomes a `VarUpdate`. What cannot be compiled is all listed
/// in one [`Error::Unsupported`].
pub fn canonicalize(graph: &AtenGraph) -> Result<Graph> {
    let _span = tracing::info_span!("canonicalize").entered();
    // Whether the writes of a graph are in functional form depends on aliasing, so the pass that
    // knows aliasing settles it. It changes the meaning of no graph.
    let graph = functionalize(graph)?;
    let uses = graph.use_counts();
    let mut rewriter = Rewriter::<_, Op>::new(&graph)?;
    let (mut refusals, mut sources) = (Vec::new(), Sources::default());
    for node in graph.nodes() {
        let operands = rewriter.operands(node)?;
        let regions: Vec<_> = node.regions.iter().map(canonicalize).collect::<Result<_>>()?;
        let mut b = Builder::new(&mut rewriter.new, node.location.clone());
        if node.op.is_in_place {
            b.node(Op::VarUpdate, &operands, Vec::new())?;
            continue;
        }
        let used: Vec<_> = node.results.iter().map(|result| uses[result.index()] > 0).collect();
        let results = match ops::expand(&node.op, &mut b, &operands, &regions, &used) {
            // The node was accepted with no result in use, which lets the search go on.
            Err(Error::Unsupported(found)) => {
                refusals.extend(found.into_iter().map(|mut refusal| {
                    refusal.location = node.origin();
                    refusal
                }));
                ops::expand(&node.op, &mut b, &operands, &regions, &[])
            }
            other => other,
        };
        let results = results.map_err(|error| error.at(&node.origin()))?;
        let results = sources.guard(&mut b, node, &operands, results)?;
        rewriter.replace(&node.results, &results)?;
    }
    if refusals.is_empty() { prune(&rewriter.finish()?) } else { Err(Error::Unsupported(refusals)) }
}
