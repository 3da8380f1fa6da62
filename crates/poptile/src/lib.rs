//! Poptile compiles a PyTorch model for an IPU's tiles, and runs it on a simulated IPU.
//!
//! A [`Model`] is loaded from a file or traced. [`Model::compile`] gives an [`Executable`], which
//! shows each [`Stage`] and a [`Report`] of cycles and memory. A [`Session`] is a simulated chip
//! with that executable and its weights loaded.
//!
//! ```
//! use poptile::{Model, Options, Stage, TensorView};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/models/mlp.pt2");
//! let model = Model::load(path)?;
//! let executable = model.compile(&Options::new())?;
//! assert!(executable.stage(Stage::Ir).contains("Linear"));
//! assert!(executable.report().memory.max_tile_bytes < 638_976);
//!
//! let input = &executable.inputs()[0].ty;
//! let values = vec![0.5f32; input.elements()];
//! let mut session = executable.session()?;
//! let outputs = session.run(&[TensorView::new(&input.shape, &values)?])?;
//! println!("{:?}", outputs[0].as_slice::<f32>()?);
//! # Ok::<(), poptile::Error>(())
//! ```
//!
//! A [`Review`] explains a compile as a page, and guards it with snapshots. The module [`extend`]
//! adds ops and passes.
//!
//! The feature `tch` adds tracing of Rust models, in the module `trace`. Nothing else needs
//! libtorch.

mod boundary;
mod check;
mod chips;
mod executable;
pub mod extend;
mod model;
pub mod npy;
mod options;
mod pipeline;
mod plan;
mod report;
mod review;
pub mod safetensors;
mod session;
#[cfg(feature = "tch")]
pub mod trace;

pub use check::{Check, CheckOptions, OpCheck, OutputCheck};
pub use chips::{Execution, TensorKind};
pub use executable::Executable;
pub use model::Model;
pub use options::{Options, SessionOptions};
pub use pipeline::Stage;
pub use plan::{Fit, SlicedChain};
pub use poptile_graph::{
    DType, DeviceFault, Diagnostic, Element, Error, FaultKind, LiveVariable, Location, OutOfMemory,
    Progress, Remedy, Result, Tensor, TensorType, TensorView, bf16, f16,
};
pub use poptile_ipu::{Cycles, LayerProfile, Memory, OpProfile, Port, Target, Traffic};
pub use poptile_ir::training::{Adam, Lamb, Optimizer, RmsProp, Sgd, Training};
pub use poptile_ir::{Overflow, Partials};
pub use poptile_lower::OutputMode;
pub use rayon::{ThreadPool, ThreadPoolBuilder};
pub use report::{ChipReport, Cut, OpOverflows, Report};
pub use review::{PassResult, Review, SnapshotMode, SnapshotOptions, SnapshotOutcome};
pub use session::{Mode, Outputs, Session};
