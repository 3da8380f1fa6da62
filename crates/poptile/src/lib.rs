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
//! A [`Review`] explains a compile as a page, and guards it with snapshots. A [`Sweep`] compares
//! batch sizes, chips and precisions. The module [`extend`] adds ops and passes.
//!
//! [`Executable::save`] writes a `.ptile` file. A program that only loads and runs such files can
//! turn the default feature `compiler` off.
//!
//! The feature `tch` adds tracing of Rust models, in the module `trace`. Nothing else needs
//! libtorch.

pub mod arrays;
mod boundary;
mod choices;
mod executable;
mod files;
pub mod npy;
mod pieces;
mod ptile;
mod report;
pub mod safetensors;
mod session;
mod session_options;
mod settings;
mod stages;
mod trimming;
mod weights;

#[cfg(feature = "compiler")]
mod cache;
#[cfg(feature = "compiler")]
mod check;
#[cfg(feature = "compiler")]
mod chips;
#[cfg(feature = "compiler")]
mod export;
#[cfg(feature = "compiler")]
pub mod extend;
#[cfg(feature = "compiler")]
mod lists;
#[cfg(feature = "compiler")]
mod model;
#[cfg(feature = "compiler")]
mod options;
#[cfg(feature = "compiler")]
mod pipeline;
#[cfg(feature = "compiler")]
mod review;
#[cfg(feature = "compiler")]
mod sweep;
#[cfg(feature = "tch")]
pub mod trace;

pub use choices::{Cut, Fit, SlicedChain};
pub use executable::Executable;
#[doc(hidden)]
pub use files::write_whole;
#[doc(hidden)]
pub use poptile_graph::FrontEnd;
#[doc(hidden)]
pub use poptile_graph::suggestion;
pub use poptile_graph::{
    DType, DeviceFault, Diagnostic, Element, Error, FaultKind, LiveVariable, Location, OutOfMemory,
    Progress, Remedy, Result, Tensor, TensorType, TensorView, bf16, f16,
};
pub use poptile_ipu::{
    Cycles, LayerProfile, LoopProfile, Memory, OpProfile, Port, StreamTimes, Target, Traffic,
};
pub use poptile_ir::{Overflow, Partials};
pub use poptile_passes::training::{Adam, Lamb, Optimizer, RmsProp, Sgd, Training};
pub use rayon::{ThreadPool, ThreadPoolBuilder};
pub use report::{ChipReport, OpOverflows, Report};
pub use session::{Outputs, Session};
pub use session_options::{Mode, SessionOptions};
pub use stages::Stage;
#[cfg(feature = "compiler")]
pub use {
    check::{Advice, Check, CheckOptions, LayerLoss, OpCheck, OutputCheck},
    chips::Ipus,
    model::{File, Model},
    options::Options,
    poptile_plan::{Execution, OutputMode, TensorKind},
    review::{PassResult, Review, SnapshotMode, SnapshotOptions, SnapshotOutcome},
    sweep::{Sizing, Sweep, SweepOptions, SweepPoint, SweepRow},
};

/// The release, and a fingerprint of the compiler's sources.
#[doc(hidden)]
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("POPTILE_SOURCES"));
