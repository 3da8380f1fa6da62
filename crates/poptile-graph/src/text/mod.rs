//! The text syntax that the graph stages share.
//!
//! ```text
//! ir {
//!   input %x: f32[2,3]
//!   parameter %fc.weight: f32[4,3]
//!   %fc = Linear(%x, %fc.weight) : f32[2,4] @fc
//!   %repeat = Repeat(%fc, count=3) : f32[2,4] {
//!     input %h: f32[2,4]
//!     %tanh = Tanh(%h) : f32[2,4]
//!     return %tanh
//!   }
//!   return logits=%repeat
//! }
//! ```
//!
//! A node may end in `@scope`, `with [key="value"]` and `at "file:line"`.
//! Result types are optional when parsing, and
//! checked if given. `//` starts a comment. A name with other characters than letters, digits, `_`
//! and `.` is quoted.

mod dot;
mod lexer;
mod marks;
mod names;
mod parse;
mod print;

pub use crate::wording::join;
pub use dot::dot;
pub use marks::unmarked;
pub use names::{Name, Namer};
pub use parse::{ParseOperation, header, parse};
pub use print::{Style, print, value_names};
