//! Lowering: from the optimized IR to a verified tile program.
//!
//! Nodes are visited once, in the graph's order. A view only changes how a value is read. A
//! kernel gets a split from the planner, an exchange for the operands that are not where the split
//! needs them, and a compute step. Addresses come last, from lifetimes. This crate knows neither
//! single ops nor the simulator.

mod align;
mod allocate;
mod call;
mod compute;
mod control;
mod emit;
mod fuse;
mod host;
mod loops;
mod ordered;
mod overflow;
mod plan;
mod serial;
mod value;
mod wide_window;

use std::num::NonZeroUsize;

use poptile_graph::{Error, Monitor, Result};
use poptile_ipu::{Program, Target, Verified};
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
    /// How often one call runs the graph, each time on the next part of axis 0 of every input.
    pub iterations: NonZeroUsize,
    /// Which iterations' outputs go to the host.
    pub output_mode: OutputMode,
    /// For each of the last outputs, the mode that it has instead, if any.
    pub last_output_modes: Vec<Option<OutputMode>>,
}

impl Default for Options {
    fn default() -> Options {
        let (target, output_mode, last_output_modes) = Default::default();
        Options {
            target,
            finest_split: false,
            memory_proportion: 0.6,
            iterations: NonZeroUsize::MIN,
            output_mode,
            last_output_modes,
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

/// The tile program for `graph`, which holds no composite ops.
pub fn lower(graph: &Graph, options: &Options, monitor: &Monitor) -> Result<Verified> {
    finish(draft(graph, options, monitor)?, monitor)
}

/// The same program, whether or not it fits.
pub fn draft(graph: &Graph, options: &Options, monitor: &Monitor) -> Result<Program> {
    options.target.check()?;
    let span = |name| tracing::debug_span!("pass", name);
    let mut program = span("lower").in_scope(|| call::lower_call(graph, options, monitor))?;
    span("allocate").in_scope(|| allocate::assign_addresses(&mut program, monitor))?;
    Ok(program)
}

/// Refuses a draft that does not fit, and verifies one that does.
pub fn finish(program: Program, monitor: &Monitor) -> Result<Verified> {
    if let Some(why) = overflow(&program) {
        return Err(Error::DoesNotFit(Box::new(why)));
    }
    tracing::debug_span!("pass", name = "verify_tiles")
        .in_scope(|| poptile_ipu::verify(program, monitor))
        .map_err(Error::into_internal)
}
