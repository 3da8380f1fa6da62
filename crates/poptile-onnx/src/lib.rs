//! The ONNX front end: from a model's file to Poptile's IR.
//!
//! ```text
//! .onnx ─ read ─► OnnxModel ─ import ─► ir ─ export ─► .onnx
//! ```
//!
//! `read` knows the file format and no op. `walk` visits nodes, functions and subgraphs, and knows
//! no op either. `import` runs it for given types of the inputs, with the rules in the table of `ops`.

mod export;
mod import;
mod ops;
#[doc(hidden)]
pub mod proto;
mod read;
mod walk;

pub use export::export;
pub use import::{Given, Imported};
pub use ops::{LATEST_OPSET, SupportedOp, supported_ops};
pub use read::{DeclaredInput, Folder, OnnxModel};
pub use walk::Definitions;
