//! The last passes, which arrange an optimized graph to need less memory.
//!
//! They change when and how often values are computed, never what they are. They come after common
//! subexpressions are merged, which would undo them, and may run several times in a search for a fit.

mod axes;
mod batch;
mod chain;
mod liveness;
mod outline;
mod recompute;
mod schedule;
mod slices;

use poptile_graph::{Error, Location, Monitor, Result};

pub use self::batch::largest_batch;
pub use self::liveness::peak_bytes;
pub(crate) use self::liveness::{Roots, ancestors, is_view};
pub use self::recompute::{has_backward_pass, has_checkpoints};
use crate::Graph;
use crate::chips::{self, Stages};
use crate::op::verify;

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
    pub stages: &'a Stages,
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
    let (mut sliced, mut recomputed) = (Vec::new(), 0);
    let Arrangement { stages, least_off_chip, .. } = arrangement;
    let graph =
        checked("recompute", || recompute::recompute(graph, &arrangement, &mut recomputed))?;
    let graph = checked("slice_chains", || {
        slices::slice_chains(graph, arrangement.largest_value, &mut sliced, monitor)
    })?;
    let mut whole = checked("schedule", || schedule::schedule(&graph))?;
    if let Some(least) = least_off_chip.filter(|_| !stages.overlaps()) {
        whole = checked("offload", || chips::offload(&whole, least))?;
    }
    let split = || checked("split", || chips::split(&whole, stages, least_off_chip));
    let split = stages.is_spread().then(split).transpose()?;
    let graph = checked("outline", || outline::outline(split.as_ref().unwrap_or(&whole)))?;
    Ok(Arranged { whole, graph, sliced, recomputed })
}

fn checked(name: &'static str, pass: impl FnOnce() -> Result<Graph>) -> Result<Graph> {
    let _span = tracing::debug_span!("pass", name).entered();
    let result = pass().and_then(|graph| verify(&graph).map(|()| graph));
    result.map_err(|error| match error {
        Error::Unsupported(_) => error,
        _ => error.context(name).into_internal(),
    })
}
