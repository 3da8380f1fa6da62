//! Lowering: from the optimized IR to a verified tile program.
//!
//! Nodes are visited once, in the graph's order. A view only changes how a value is read. A
//! kernel gets a split from the planner, an exchange for the operands that are not where the split
//! needs them, and a compute step. Addresses come last, from lifetimes. This crate knows neither
//! single ops nor the simulator.

mod align;
mod allocate;
mod batches;
mod call;
mod collective;
mod compute;
mod control;
mod crowding;
mod emit;
mod fuse;
mod host;
mod loops;
mod ordered;
mod overflow;
mod plan;
mod remote;
mod serial;
mod value;
mod wide_window;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;

use poptile_graph::{Error, Monitor, Result};
use poptile_ipu::{Port, System, Target, Verified};
use poptile_ir::Graph;

pub use crate::overflow::overflow;

/// What to lower for.
#[derive(Clone, Debug)]
pub struct Options {
    /// The chip.
    pub target: Target,
    /// Cuts every op as finely as the tiles allow, whatever that costs. Small tensors otherwise
    /// stay on one tile, and would not test exchanges.
    pub finest_split: bool,
    /// The share of a tile that one op's temporary variables should stay within, unless the op has
    /// one of its own.
    pub memory_proportion: f64,
    /// The chips that have another.
    pub memory_proportions: BTreeMap<usize, f64>,
    /// How often one call runs the graph, each time on the next part of axis 0 of every input.
    pub iterations: NonZeroUsize,
    /// Which iterations' outputs go to the host.
    pub output_mode: OutputMode,
    /// For each of the last outputs, the mode that it has instead, if any.
    pub last_output_modes: Vec<Option<OutputMode>>,
    /// How many copies of the chips share each call's batches.
    pub replicas: NonZeroUsize,
    /// The weights of which the graph takes one replica's shard, with their whole types.
    pub sharded: Vec<Port>,
    /// The weights that live in streaming memory.
    pub off_chip: BTreeSet<String>,
    /// The size from which sums of gradients live there.
    pub least_off_chip_sum: Option<usize>,
    /// Whether weights may be stored before the last op that could trap.
    pub stores_early: bool,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            target: Target::default(),
            finest_split: false,
            memory_proportion: 0.6,
            memory_proportions: BTreeMap::new(),
            iterations: NonZeroUsize::MIN,
            output_mode: OutputMode::default(),
            last_output_modes: Vec::new(),
            replicas: NonZeroUsize::MIN,
            sharded: Vec::new(),
            off_chip: BTreeSet::new(),
            least_off_chip_sum: None,
            stores_early: true,
        }
    }
}

/// Which device iterations give outputs. Those of several are joined on axis 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputMode {
    /// Every one.
    #[default]
    All,
    /// The last.
    Final,
    /// Their sum, in the output's dtype.
    Sum,
    /// The last of each period of this many, which must divide the iterations.
    Every(usize),
}

/// The tile programs for `graph`, which holds no composite ops.
pub fn lower(graph: &Graph, options: &Options, monitor: &Monitor) -> Result<Verified> {
    finish(draft(graph, options, monitor)?, monitor)
}

/// The same programs, whether or not they fit.
pub fn draft(graph: &Graph, options: &Options, monitor: &Monitor) -> Result<System> {
    let mut system = sketch(graph, options, monitor)?;
    let _span = tracing::debug_span!("pass", name = "allocate").entered();
    system.chips.iter_mut().try_for_each(|chip| allocate::assign_addresses(chip, monitor))?;
    Ok(system)
}

/// The same without addresses, which is enough for cycles.
pub fn sketch(graph: &Graph, options: &Options, monitor: &Monitor) -> Result<System> {
    options.target.check()?;
    tracing::debug_span!("pass", name = "lower")
        .in_scope(|| call::lower_call(graph, options, monitor))
}

/// Refuses a draft that does not fit, and verifies one that does.
pub fn finish(system: System, monitor: &Monitor) -> Result<Verified> {
    if let Some(why) = overflow(&system) {
        return Err(Error::DoesNotFit(Box::new(why)));
    }
    let Target { name, streaming_bytes, .. } = system.target();
    let needed = system.chips.iter().map(|chip| chip.remote_bytes()).max().unwrap_or(0);
    if needed > *streaming_bytes {
        return Err(Error::limit(format!(
            "{needed} bytes are to live in streaming memory, but `{name}` has {streaming_bytes}"
        )));
    }
    tracing::debug_span!("pass", name = "verify_tiles")
        .in_scope(|| poptile_ipu::verify(system, monitor))
        .map_err(Error::into_internal)
}
