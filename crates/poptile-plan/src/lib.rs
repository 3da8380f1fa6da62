//! Planning: every choice that depends on the chip.
//!
//! - [`Partition`] gives each op its chip and pipeline stage.
//! - `shard` splits ops, with their weights, over chips.
//! - [`arrange`] orders the graph, and trades cycles for memory by recomputing and slicing.
//! - [`plan`] gives each kernel its split and each tensor its layout. The result is a [`Plan`].
//! - [`fit`] repeats those with other settings until the model fits.
//!
//! This crate knows neither single ops nor the simulator, and emits no tile program.

pub mod arrange;
mod call;
mod chip;
pub mod fit;
mod options;
mod partition;
mod plan;
mod reductions;
mod search;
mod shard;
mod splits;
mod storage;
mod text;

pub use call::{WeightStorage, plan};
pub use options::{Execution, Options, OutputMode, TensorKind};
pub use partition::{Partition, does_work};
pub use plan::{ChipPlan, KernelCall, Operand, Plan, PlannedOp, Work, name_stem};
pub use search::Solutions;
