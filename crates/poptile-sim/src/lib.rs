//! The simulator: it runs a verified tile program in the private memories of simulated tiles.
//!
//! A [`Simulator`] is a program with its exchanges and vertices prepared for the host. It is
//! immutable and shared. A [`Machine`] adds tile memory, and runs calls. This crate knows neither
//! the IR nor the lowering.

mod call;
mod chip;
mod digit;
mod grid;
mod machine;
mod member;
mod memory;
mod route;
mod simulator;
mod vertex;
mod weights;
mod workers;

pub use machine::{Machine, Mode};
pub use simulator::Simulator;
