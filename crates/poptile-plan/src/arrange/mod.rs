//! The last passes, which arrange an optimized graph to need less memory.
//!
//! They change when and how often values are computed, never what they are. They come after common
//! subexpressions are merged, which would undo them, and may run several times in a search for a
//! fit.

mod axes;
mod batch;
mod chain;
mod liveness;
mod offload;
mod outline;
mod recompute;
mod schedule;
mod slices;
mod split_chips;

use poptile_graph::{Location, Monitor, Result};
use poptile_ir::Graph;
use poptile_passes::{Passes, blamed};

pub use self::batch::largest_batch;
pub use self::liveness::peak_bytes;
pub use self::recompute::{has_backward_pass, has_checkpoints};
use crate::partition::Partition;

/// How much time to trade for memory.
#[derive(Clone, Copy, Debug)]
pub struct Arrangement<'a> {
    /// A value of more bytes is computed in slices, where the ops around it allow.
    pub largest_value: usize,
    /// Into how many segments to cut the forward pass, all but the last of which the backward pass
    /// computes again. With none, the graph's checkpoints end the segments.
    pub segments: Option<usize>,
    /// The stages of a pipeline that keep only their inputs for the backward pass.
    pub recomputed_stages: &'a [usize],
    /// The size from which activations wait for the backward pass in streaming memory.
    pub least_off_chip: Option<usize>,
    /// Where the graph's labels put its nodes.
    pub stages: &'a Partition,
    /// The user's changes to the passes.
    pub passes: &'a Passes,
}

/// A graph in the order that it will run.
#[derive(Clone, Debug)]
pub struct Arranged {
    /// As it would be for one chip.
    pub whole: Graph,
    /// In sections for each chip, with its repeated layers outlined.
    pub graph: Graph,
    /// The first op of each chain that runs in slices, and their number.
    pub sliced: Vec<(Location, usize)>,
    /// How many ops the backward pass computes again.
    pub recomputed: usize,
}

/// Recomputes, slices, schedules, splits and outlines, with the verifier after each.
pub fn arrange(graph: &Graph, arrangement: Arrangement, monitor: &Monitor) -> Result<Arranged> {
    let Arrangement { largest_value, least_off_chip, stages, passes, segments, recomputed_stages } =
        arrangement;
    let (mut sliced, mut recomputed) = (Vec::new(), 0);
    let run = |name: &str, graph: &Graph, pass: &mut dyn FnMut(&Graph) -> Result<Graph>| {
        passes.run(name, graph, |graph| blamed(name, pass(graph)))
    };
    // A pass with nothing to do runs only if the user wants to see that.
    let is_watched = |name: &str| passes.last.as_ref().is_some_and(|(last, _)| last == name);
    let graph = run("recompute", graph, &mut |x| {
        recompute::recompute(x, segments, recomputed_stages, &mut recomputed)
    })?;
    let graph = run("slice_chains", &graph, &mut |x| {
        slices::slice_chains(x.clone(), largest_value, &mut sliced, monitor)
    })?;
    let mut whole = run("schedule", &graph, &mut schedule::schedule)?;
    let least = least_off_chip.filter(|_| !stages.overlaps());
    if least.is_some() || is_watched("offload") {
        whole = run("offload", &whole, &mut |x| offload::offload(x, least.unwrap_or(usize::MAX)))?;
    }
    let mut split = |x: &Graph| match stages.is_spread() {
        true => split_chips::split(x, stages, least_off_chip),
        false => Ok(x.clone()),
    };
    let split = (stages.is_spread() || is_watched("split_chips"))
        .then(|| run("split_chips", &whole, &mut split));
    let graph =
        run("outline", split.transpose()?.as_ref().unwrap_or(&whole), &mut outline::outline)?;
    Ok(Arranged { whole, graph, sliced, recomputed })
}
