//! The last passes, which arrange an optimized graph to need less memory.
//!
//! They change when and how often values are computed, never what they are. They come after common
//! subexpressions are merged, which would undo them, and may run several times in a search for a
//! fit.

mod axes;
mod batch;
mod buckets;
mod chain;
mod liveness;
mod loops;
mod needs;
mod offload;
mod outline;
mod pairwise;
mod recompute;
mod repeats;
mod schedule;
mod slices;
mod split_chips;
mod updates;

use std::borrow::Cow;
use std::collections::BTreeSet;

use poptile_graph::{Location, Monitor, Result, Rewriter};
use poptile_ir::{Graph, Op};
use poptile_passes::{blamed, entries};

pub(crate) use self::axes::{Labels, axis_labels};
pub use self::needs::ChipNeeds;
pub(crate) use self::needs::spare_bytes;
pub(crate) use self::pairwise::pairwise_uses;
use self::recompute::Recomputer;
pub(crate) use self::recompute::kept_for_backward;
pub use self::recompute::{has_backward_pass, has_checkpoints};
pub(crate) use self::schedule::schedule;
use self::slices::Slicer;
use self::split_chips::Homes;
use crate::options::{Options, TensorKind};
use crate::partition::Partition;

/// A weight of streaming memory is updated in slices of at most one part in this many of a chip.
const UPDATED_AT_ONCE: usize = 32;

/// How much time to trade for memory.
#[derive(Clone, Copy, Debug)]
pub struct Arrangement<'a> {
    /// Layers whose live values take more bytes run over slices of the batch.
    pub largest_layers: usize,
    /// For each chip or for none, the bytes above which a value is computed in slices, where the ops
    /// around it allow.
    pub largest_values: &'a [usize],
    /// For each chip, the bytes that its values should stay within by being computed again in the
    /// backward pass. A chip that is left out has any room. The user's checkpoints come first.
    pub rooms: &'a [usize],
    /// The names of the weights that live in streaming memory.
    pub off_chip: &'a BTreeSet<String>,
    /// Where the graph's labels put its nodes.
    pub stages: &'a Partition,
    /// They give the chip, what lives off it, and the user's changes to the passes.
    pub options: &'a Options,
}

/// A graph in the order that it will run.
#[derive(Clone, Debug)]
pub struct Arranged {
    /// It has calls only once it is fully arranged.
    pub graph: Graph,
    /// Those of each chip.
    pub needs: Vec<ChipNeeds>,
    /// The first op of each chain that runs in slices, and their number.
    pub sliced: Vec<(Location, usize)>,
    /// Whether any of those are layers over slices of the batch.
    pub slices_batch: bool,
    /// How many ops the backward pass computes again.
    pub recomputed: usize,
}

/// Slices, recomputes, schedules, splits and outlines, with the verifier after each.
pub fn arrange(graph: &Graph, arrangement: Arrangement, monitor: &Monitor) -> Result<Arranged> {
    finish(shrink(graph, arrangement, monitor)?, arrangement)
}

/// The first of those, which decide how much memory the values need.
pub(crate) fn shrink(
    graph: &Graph,
    arrangement: Arrangement,
    monitor: &Monitor,
) -> Result<Arranged> {
    let names = entries::names(graph);
    let mut arranged = match names[..] {
        [] => shrink_one(graph, arrangement, &mut Homes::new(), monitor)?,
        _ => {
            // An entry has the same inputs, but they come before all its other values.
            let updates = graph.nodes().iter().filter(|node| node.op == Op::VarUpdate);
            let updated = BTreeSet::from_iter(updates.map(|node| node.operands[0]));
            let inputs =
                graph.inputs().iter().zip(Rewriter::<Op>::new(graph)?.new.inputs().to_vec());
            let buffers = inputs.filter(|(old, _)| updated.contains(&old.value));
            let homes = &mut buffers.map(|(_, new)| (new.value, None)).collect();
            let mut one =
                |name| shrink_one(&entries::extract(graph, name)?, arrangement, homes, monitor);
            let all = names.into_iter().map(&mut one).collect::<Result<Vec<_>>>()?;
            Arranged {
                needs: Vec::new(),
                sliced: all.iter().flat_map(|entry| entry.sliced.clone()).collect(),
                slices_batch: all.iter().any(|entry| entry.slices_batch),
                recomputed: 0,
                graph: entries::concatenate(&Vec::from_iter(all.into_iter().map(|it| it.graph)))?,
            }
        }
    };
    arranged.needs =
        needs::of_chips(&arranged.graph, arrangement.stages.chips(), arrangement.options);
    Ok(arranged)
}

/// The same for a graph without entries, or for one entry. It leaves the needs out.
fn shrink_one(
    graph: &Graph,
    arrangement: Arrangement,
    homes: &mut Homes,
    monitor: &Monitor,
) -> Result<Arranged> {
    let Arrangement { largest_layers, largest_values, rooms, off_chip, stages, options } =
        arrangement;
    let (sliced, slices_batch) = (Vec::new(), false);
    let mut slicer =
        Slicer { largest_layers, largest_values, stages, monitor, sliced, slices_batch };
    let mut graph = Cow::Borrowed(graph);
    let slices = largest_layers < usize::MAX || !largest_values.is_empty();
    arrangement.run("slice_chains", slices, &mut graph, |x| slicer.slice(x))?;
    let mut recomputer = Recomputer { target: &options.target, stages, count: 0 };
    let may_recompute = !rooms.is_empty() || stages.overlaps() || has_checkpoints(&graph);
    let recomputes = may_recompute && has_backward_pass(&graph);
    arrangement.run("recompute", recomputes, &mut graph, |x| recomputer.recompute(x, rooms))?;
    let ordered = if stages.splits_ops() { schedule::schedule_pieces } else { schedule };
    arrangement.run("schedule", true, &mut graph, ordered)?;
    let slice =
        options.target.tiles.saturating_mul(options.target.bytes_per_tile) / UPDATED_AT_ONCE;
    let large = updates::large_weights(&graph, off_chip, slice);
    arrangement.run("slice_updates", !large.is_empty(), &mut graph, |x| {
        updates::slice_updates(x, large)
    })?;
    let least_off_chip = options.off_chip.get(&TensorKind::Activations).copied();
    let least = least_off_chip.filter(|_| !stages.overlaps());
    arrangement.run("offload", least.is_some(), &mut graph, |x| {
        offload::offload(x, least.unwrap_or(usize::MAX))
    })?;
    arrangement.run("split_chips", stages.is_spread(), &mut graph, |x| {
        match stages.is_spread() {
            true => split_chips::split(x, stages, least_off_chip, homes),
            false => Ok(x.clone()),
        }
    })?;
    Ok(Arranged {
        needs: Vec::new(),
        graph: graph.into_owned(),
        sliced: slicer.sliced,
        slices_batch: slicer.slices_batch,
        recomputed: recomputer.count,
    })
}

/// The last, which merge collectives and make calls of repeated layers.
pub(crate) fn finish(shrunk: Arranged, arrangement: Arrangement) -> Result<Arranged> {
    let mut graph = Cow::Owned(shrunk.graph);
    arrangement.run("merge_collectives", buckets::has_collectives(&graph), &mut graph, |x| {
        buckets::merge(x, arrangement.options.bucket_bytes())
    })?;
    arrangement.run("outline", true, &mut graph, outline::outline)?;
    Ok(Arranged { graph: graph.into_owned(), ..shrunk })
}

impl Arrangement<'_> {
    /// A pass with nothing to do runs only if the user wants to see that.
    fn run(
        &self,
        name: &str,
        has_work: bool,
        graph: &mut Cow<Graph>,
        pass: impl FnOnce(&Graph) -> Result<Graph>,
    ) -> Result<()> {
        let passes = &self.options.purpose.passes;
        if has_work || passes.last.as_ref().is_some_and(|(last, _)| last == name) {
            *graph = Cow::Owned(passes.run(name, graph, |graph| blamed(name, pass(graph)))?);
        }
        Ok(())
    }
}
