//! The ONNX front end: from a model's file to Poptile's IR.
//!
//! ```text
//! .onnx ─ read ─► OnnxModel ─ import ─► ir ─ export ─► .onnx
//! ```
//!
//! `read` knows the file format and no op. `import` walks the nodes for given types of the inputs,
//! and has each node's rule in the table of `ops` build its IR.

mod export;
mod import;
mod ops;
#[doc(hidden)]
pub mod proto;
mod read;

pub use export::export;
pub use import::{Definitions, Given, Imported};
pub use ops::{LATEST_OPSET, SupportedOp, supported_ops};
pub use read::{DeclaredInput, Folder, OnnxModel};
