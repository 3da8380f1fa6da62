//! Keeping activations in streaming memory until the backward pass reads them.

use std::collections::HashMap;

use poptile_graph::{Result, Rewriter, ValueId};
use poptile_ir::{Builder, ChipOp, Graph, Op};

use super::liveness::Roots;

/// Offloads each value of at least `least` elements that the backward pass reads of the forward
/// pass.
pub fn offload(graph: &Graph, least: usize) -> Result<Graph> {
    let roots = Roots::new(graph);
    let is_forward =
        |x: ValueId| graph.producer(x).is_some_and(|node| !node.location.is_gradient());
    let is_worth = |&x: &ValueId| {
        // A broadcast would take more room there than it does here.
        let stored = roots.of(x).map_or(0, |root| graph.ty(root).elements());
        is_forward(x) && (least.max(1)..=stored).contains(&graph.ty(x).elements())
    };
    let backward = graph.nodes().iter().filter(|node| node.location.is_gradient());
    let read = backward.flat_map(|node| node.operands.iter().copied()).filter(is_worth);
    let mut offloaded: HashMap<_, _> = read.map(|x| (x, None)).collect();

    let mut rewriter = Rewriter::new(graph)?;
    for node in graph.nodes() {
        let mut operands = rewriter.operands(node)?;
        for (operand, old) in operands.iter_mut().zip(&node.operands) {
            if let Some(&Some(remote)) = offloaded.get(old).filter(|_| node.location.is_gradient())
            {
                *operand = remote;
            }
        }
        let b = &mut Builder::new(&mut rewriter.new, node.location.clone());
        let results = b.node(node.op.clone(), &operands, node.regions.clone())?.to_vec();
        for (old, &new) in node.results.iter().zip(&results) {
            if let Some(remote) = offloaded.get_mut(old) {
                *remote = Some(b.at(node.origin()).op(Op::Chip(ChipOp::Offload), &[new])?);
            }
        }
        rewriter.replace(&node.results, &results)?;
    }
    rewriter.finish()
}
