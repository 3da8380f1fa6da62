//! The passes from `ir` to `optimized`. Each is a function from graph to graph.
//!
//! No pass reads a weight's value. Work on weights alone moves to the prepare graph instead.

mod batch_norm;
mod complex;
mod constants;
mod cse;
mod dead_code;
mod expand;
mod frozen;
mod fuse;
mod half_partials;
mod memory_hints;
mod precision;
mod prepare;
mod random_keys;
mod stochastic;

use poptile_graph::text::{Style, print};
use poptile_graph::{Monitor, Result, Rewriter};

pub use self::batch_norm::fold_batch_norm;
pub use self::complex::split_complex;
pub use self::constants::fold_constants;
pub use self::cse::merge_common;
pub use self::dead_code::remove_dead_code;
pub use self::expand::expand;
pub use self::fuse::fuse_elementwise;
pub(crate) use self::half_partials::narrow_partials;
pub use self::memory_hints::available_memory;
pub(crate) use self::memory_hints::place_memory_hints;
pub use self::precision::run_in_half;
pub use self::prepare::split_prepare;
pub(crate) use self::random_keys::derive_keys;
pub(crate) use self::stochastic::round_stochastically;
use crate::Graph;
use crate::op::verify;

type Pass = (&'static str, fn(&Graph) -> Result<Graph>);

/// The passes on the whole graph, in order. Those that need composites come before `expand`.
const WHOLE: &[Pass] = &[
    ("remove_dead_code", remove_dead_code),
    ("fold_batch_norm", fold_batch_norm),
    ("expand", expand),
    ("split_complex", split_complex),
    ("fold_constants", fold_constants),
    ("merge_common", merge_common),
    ("remove_dead_code", remove_dead_code),
];

/// The passes on each of the two graphs after `split_prepare`, in order.
const SPLIT: &[Pass] =
    &[("fuse_elementwise", fuse_elementwise), ("remove_dead_code", remove_dead_code)];

/// The `optimized` stage. Neither graph holds a composite or a complex value.
#[derive(Clone, Debug)]
pub struct Optimized {
    /// Run at each upload of weights. Its named outputs are the `prepared` inputs of `main`.
    pub prepare: Graph,
    /// Run at each call.
    pub main: Graph,
}

impl Optimized {
    /// The part of the prepare graph that must run again when some weights have changed.
    pub fn prepare_after(&self, has_changed: impl Fn(&str) -> bool) -> Result<Graph> {
        let mut is_stale = vec![false; self.prepare.value_count()];
        for input in self.prepare.inputs() {
            is_stale[input.value.index()] = has_changed(&input.name);
        }
        let mut rewriter = Rewriter::new(&self.prepare)?;
        for node in self.prepare.nodes() {
            let reads_stale = node.operands.iter().any(|operand| is_stale[operand.index()]);
            node.results.iter().for_each(|result| is_stale[result.index()] = reads_stale);
            rewriter.copy(node, |region| Ok(region.clone()))?;
        }
        for output in self.prepare.outputs().iter().filter(|o| is_stale[o.value.index()]) {
            let value = rewriter.get(output.value)?;
            rewriter.new.add_output(output.name.clone(), value);
        }
        remove_dead_code(&rewriter.new)
    }

    /// The stage's text.
    pub fn text(&self, style: Style) -> String {
        let has_work = !self.prepare.outputs().is_empty();
        let prepare = has_work.then(|| print("prepare", &self.prepare, style) + "\n");
        prepare.unwrap_or_default() + &print("optimized", &self.main, style)
    }
}

/// The graph in core ops, for a rewrite that must see each rounding.
pub(crate) fn in_core_ops(graph: &Graph) -> Result<Graph> {
    WHOLE.iter().try_fold(graph.clone(), |graph, (_, pass)| pass(&graph))
}

/// Runs every pass, with the verifier after each.
pub fn optimize(graph: &Graph, monitor: &Monitor) -> Result<Optimized> {
    verify(graph)?;
    let mut done = 0;
    let mut run = |passes: &[Pass], graph: &Graph| {
        let mut current = None;
        for (name, pass) in passes {
            let _span = tracing::debug_span!("pass", name).entered();
            monitor.report("optimize", done, WHOLE.len() + 2 * SPLIT.len())?;
            let result =
                pass(current.as_ref().unwrap_or(graph)).and_then(|g| verify(&g).map(|()| g));
            current = Some(result.map_err(|error| error.context(name).into_internal())?);
            done += 1;
        }
        Result::Ok(current.unwrap_or_default())
    };
    let whole = run(WHOLE, graph)?;
    let split =
        tracing::debug_span!("pass", name = "split_prepare").in_scope(|| split_prepare(&whole))?;
    Ok(Optimized { prepare: run(SPLIT, &split.prepare)?, main: run(SPLIT, &split.main)? })
}
