//! Lowering: from the optimized IR to a verified tile program.
//!
//! Nodes are visited once, in the order of a schedule. A view only changes how a value is read. A
//! kernel gets a split from the planner, an exchange for the operands that are not where the split
//! needs them, and a compute step. Addresses come last, from lifetimes. This crate knows neither
//! single ops nor the simulator.

mod align;
mod allocate;
mod compute;
mod control;
mod emit;
mod host;
mod plan;
mod schedule;
mod value;

use poptile_graph::{Error, Monitor, Result};
use poptile_ipu::{Target, Verified};
use poptile_ir::Graph;

/// What to lower for.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The chip.
    pub target: Target,
    /// Cuts every op as finely as the tiles allow, whatever that costs. Small tensors otherwise
    /// stay on one tile, and would not test exchanges.
    pub finest_split: bool,
}

/// The tile program for `graph`, which holds no composite ops.
pub fn lower(graph: &Graph, options: &Options, monitor: &Monitor) -> Result<Verified> {
    options.target.check()?;
    let span = |name| tracing::debug_span!("pass", name);
    let mut program = span("lower").in_scope(|| control::lower_main(graph, options, monitor))?;
    span("allocate").in_scope(|| allocate::assign_addresses(&mut program))?;
    span("verify_tiles").in_scope(|| poptile_ipu::verify(program)).map_err(Error::into_internal)
}
