//! The PyTorch front end: from a model's file to Poptile's IR, without libtorch.
//!
//! ```text
//! .pt, .pt2 ─► Captured ─ bind ─► aten ─ functionalize ─► functional ─ canonicalize ─► ir
//! ```
//!
//! The readers (`script`, `export`) know file formats and no op. They replay a model into the
//! recorder (`record`), which folds size arithmetic and binds calls to the table of `ops`. An op's
//! rule in that table is all that is known about it: its result types and the layout of its views
//! are read off the IR that the rule builds.
//!
//! ```
//! use poptile_aten::{AtenGraph, canonicalize, functionalize};
//!
//! let aten: AtenGraph = poptile_graph::text::parse(
//!     "aten {
//!        input %x: f32[2,3]
//!        %y = aten.mul(%x, 2)
//!        %z = aten.relu_(%y)
//!        return %y
//!      }",
//! )?;
//! let ir = canonicalize(&functionalize(&aten)?)?;
//! assert_eq!(ir.ty(ir.outputs()[0].value).to_string(), "f32[2,3]");
//! # Ok::<(), poptile_graph::Error>(())
//! ```

mod archive;
mod canonicalize;
mod captured;
mod custom;
mod dtypes;
mod expansion;
mod export;
mod functionalize;
mod op;
mod ops;
mod prune;
mod record;
mod schema;
mod script;
mod source;
mod strides;
mod unknown_gradient;
mod weights;

pub use canonicalize::canonicalize;
pub use captured::Captured;
pub use custom::{Call, CustomOp};
pub use expansion::{Argument, Expansion, Value};
pub use functionalize::functionalize;
pub use ops::{AtenGraph, AtenOp, SupportedOp, supported_ops};
pub use record::{Operand, Recorded, Recording, Region, Typed};
#[doc(hidden)]
pub use unknown_gradient::explain_unknown_gradients;
#[doc(hidden)]
pub use weights::Variable;
