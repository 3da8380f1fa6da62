//! What every stage shares: dtypes, tensors, locations, errors, and the graph container with its
//! text syntax.
//!
//! This crate knows no operator. A stage supplies its own through [`Operation`].

mod attribute;
mod dependencies;
mod dtype;
mod error;
mod fault;
pub mod files;
mod float8;
mod graph;
mod host;
mod location;
mod monitor;
mod out_of_memory;
mod rewrite;
mod scalar;
mod serialize;
mod tensor;
pub mod text;
mod types;
mod view;
mod wording;

pub use attribute::{Argument, Arguments, Attribute, FromAttribute};
pub use dependencies::Producers;
pub use dtype::{DType, Element, FileCodes, FloatFormat};
pub use error::{Diagnostic, Error, Result};
pub use fault::{DeviceFault, FaultKind};
pub use graph::{Graph, Input, InputKind, Node, Operation, Output, ValueId};
pub use half::{bf16, f16};
pub use host::HostFunctions;
pub use location::Location;
pub use monitor::{Monitor, Progress};
pub use out_of_memory::{FrontEnd, LiveVariable, OutOfMemory, Remedy};
pub use rewrite::Rewriter;
pub use scalar::Scalar;
pub use tensor::{Buffer, SharedBytes, Tensor, TensorView, Weights};
pub use types::{Dims, MAX_RANK, TensorType, broadcast_shapes, ordered_strides, row_major_strides};
pub use view::{Factor, Mapping, MappingAxis, Range, View, ViewOp};
pub use wording::suggestion;
