//! Traces [`tch`] closures and modules into a [`Captured`](poptile_aten::Captured) model.
//!
//! This is the only crate that links libtorch, and it is empty without its feature `tch`. To build
//! that against the libtorch of a Python environment, put the environment's `bin` first on `PATH`
//! and set `LIBTORCH_USE_PYTORCH=1`. To run, put its `torch/lib` on `LD_LIBRARY_PATH`.

#![cfg(feature = "tch")]

mod convert;
mod gradients;
mod record;
mod trace;

pub use convert::{from_tch, to_tch};
pub use trace::{trace, trace_module};
