//! The passes that make the `optimized` stage, in order.
//!
//! No pass reads a weight's value. Work on weights alone moves to the prepare graph instead.

use poptile_graph::{Monitor, Result};
use poptile_ir::{Graph, expand, verify};

use crate::integer_products::route_integer_products;
use crate::nibbles::pack_nibbles;
use crate::{
    Optimized, Passes, blamed, fold_batch_norm, fold_constants, fuse_elementwise, merge_common,
    narrow_arithmetic, remove_dead_code, split_complex, split_prepare,
};

type Pass = (&'static str, fn(&Graph) -> Result<Graph>);

/// The passes on the whole graph, in order. Those that need composites come before `expand`.
const WHOLE: &[Pass] = &[
    ("prune", remove_dead_code),
    ("fold_batch_norm", fold_batch_norm),
    ("expand", expand),
    ("split_complex", split_complex),
    ("fold_constants", fold_constants),
    ("merge_common", merge_common),
    ("narrow_arithmetic", narrow_arithmetic),
    ("remove_dead_code", remove_dead_code),
];

/// Those that follow. A rewrite that sees roundings must not take their floats for the model's.
const INTEGERS: &[Pass] =
    &[("route_integer_products", route_integer_products), ("pack_nibbles", pack_nibbles)];

/// The graph in core ops, for a rewrite that must see each rounding.
pub(crate) fn in_core_ops(graph: &Graph, passes: &Passes) -> Result<Graph> {
    let mut wanted = WHOLE.iter().filter(|(name, _)| passes.runs(name));
    wanted.try_fold(graph.clone(), |graph, (_, pass)| pass(&graph))
}

/// Runs every pass, with the verifier after each.
pub fn optimize(graph: &Graph, monitor: &Monitor) -> Result<Optimized> {
    verify(graph)?;
    optimize_with(graph, &Passes::default(), monitor)
}

/// The same for a graph that has been verified, with the user's changes.
pub fn optimize_with(graph: &Graph, passes: &Passes, monitor: &Monitor) -> Result<Optimized> {
    let (mut done, mut whole) = (0, None);
    let mut run = |name: &str, graph: &Graph, pass: &mut dyn FnMut(&Graph) -> Result<Graph>| {
        monitor.report("optimize", done, WHOLE.len() + INTEGERS.len() + 2)?;
        done += 1;
        passes.run(name, graph, |graph| blamed(name, pass(graph)))
    };
    for (name, pass) in WHOLE.iter().chain(INTEGERS) {
        whole = Some(run(name, whole.as_ref().unwrap_or(graph), &mut |graph| pass(graph))?);
    }
    let mut prepare = Graph::default();
    let main = run("split_prepare", whole.as_ref().unwrap_or(graph), &mut |graph| {
        let split = split_prepare(graph)?;
        prepare = split.prepare;
        Ok(split.main)
    })?;
    let fused = |graph: &Graph| remove_dead_code(&fuse_elementwise(graph)?);
    let main = run("fuse_elementwise", &main, &mut |main| {
        prepare = fused(&prepare)?;
        verify(&prepare).and_then(|()| fused(main))
    })?;
    Ok(Optimized { prepare, main })
}
