//! The passes from `ir` to `optimized`. Each is a function from graph to graph.
//!
//! No pass reads a weight's value. Work on weights alone moves to the prepare graph instead.

mod batch_norm;
mod complex;
mod constants;
mod control;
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
use poptile_graph::{Monitor, Result, Rewriter, ensure};

pub use self::batch_norm::fold_batch_norm;
pub use self::complex::split_complex;
pub use self::constants::fold_constants;
pub use self::control::{AddedPass, Passes, blamed};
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
    ("prune", remove_dead_code),
    ("fold_batch_norm", fold_batch_norm),
    ("expand", expand),
    ("split_complex", split_complex),
    ("fold_constants", fold_constants),
    ("merge_common", merge_common),
    ("remove_dead_code", remove_dead_code),
];

/// The `optimized` stage. Neither graph holds a composite or a complex value.
#[derive(Clone, Debug)]
pub struct Optimized {
    /// Run at each upload of weights. Its named outputs are the `prepared` inputs of `main`.
    pub prepare: Graph,
    /// Run at each call.
    pub main: Graph,
}

impl Optimized {
    /// Checks graphs that come from a file.
    pub fn verify(&self) -> Result<()> {
        fn is_real(graph: &Graph) -> bool {
            let results = graph.nodes().iter().flat_map(|node| &node.results);
            let mut values = graph.inputs().iter().map(|input| &input.value).chain(results);
            values.all(|&value| !graph.ty(value).dtype.is_complex())
                && graph.nodes().iter().flat_map(|node| &node.regions).all(is_real)
        }
        for graph in [&self.prepare, &self.main] {
            verify(graph)?;
            ensure!(is_real(graph), "an optimized graph holds a complex value");
        }
        let is_named = self.prepare.outputs().iter().all(|output| output.name.is_some());
        ensure!(is_named, "an output of the prepare graph has no name");
        Ok(())
    }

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
pub(crate) fn in_core_ops(graph: &Graph, passes: &Passes) -> Result<Graph> {
    let mut wanted = WHOLE.iter().filter(|(name, _)| passes.runs(name));
    wanted.try_fold(graph.clone(), |graph, (_, pass)| pass(&graph))
}

/// Runs every pass, with the verifier after each.
pub fn optimize(graph: &Graph, monitor: &Monitor) -> Result<Optimized> {
    optimize_with(graph, &Passes::default(), monitor)
}

/// The same, with the user's changes.
pub fn optimize_with(graph: &Graph, passes: &Passes, monitor: &Monitor) -> Result<Optimized> {
    verify(graph)?;
    let (mut done, mut whole) = (0, None);
    let mut run = |name: &str, graph: &Graph, pass: &mut dyn FnMut(&Graph) -> Result<Graph>| {
        monitor.report("optimize", done, WHOLE.len() + 2)?;
        done += 1;
        passes.run(name, graph, |graph| blamed(name, pass(graph)))
    };
    for (name, pass) in WHOLE {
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
