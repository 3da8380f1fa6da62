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

use poptile_graph::{Location, Monitor, Result};

pub use self::batch::largest_batch;
pub use self::liveness::peak_bytes;
pub use self::outline::outline;
pub use self::recompute::{has_backward_pass, has_checkpoints};
use crate::Graph;
use crate::op::verify;

/// How much time to trade for memory.
#[derive(Clone, Copy, Debug)]
pub struct Arrangement {
    /// A value of more bytes is computed in slices, where the ops around it allow.
    pub largest_value: usize,
    /// Into how many segments to cut the forward pass, all but the last of which the backward pass
    /// computes again. With none, the graph's checkpoints end the segments.
    pub segments: Option<usize>,
}

/// A graph in the order that it will run.
#[derive(Clone, Debug)]
pub struct Arranged {
    /// It has yet to be [outlined](outline).
    pub graph: Graph,
    /// The first op of each chain that runs in slices, and their number.
    pub sliced: Vec<(Location, usize)>,
    /// How many ops the backward pass computes again.
    pub recomputed: usize,
}

/// Recomputes, slices and schedules, with the verifier after each.
pub fn arrange(graph: &Graph, arrangement: Arrangement, monitor: &Monitor) -> Result<Arranged> {
    let (mut sliced, mut recomputed) = (Vec::new(), 0);
    let graph = checked("recompute", || {
        recompute::recompute(graph, arrangement.segments, &mut recomputed)
    })?;
    let graph = checked("slice_chains", || {
        slices::slice_chains(graph, arrangement.largest_value, &mut sliced, monitor)
    })?;
    let graph = checked("schedule", || schedule::schedule(&graph))?;
    Ok(Arranged { graph, sliced, recomputed })
}

fn checked(name: &'static str, pass: impl FnOnce() -> Result<Graph>) -> Result<Graph> {
    let _span = tracing::debug_span!("pass", name).entered();
    let result = pass().and_then(|graph| verify(&graph).map(|()| graph));
    result.map_err(|error| error.context(name).into_internal())
}
