//! What a graph has for several chips.

mod labels;
mod op;

pub use self::labels::{ENTRY, IPU, SPAN, STAGE, entry_of, labelled, stage_of, with_label};
pub use self::op::ChipOp;
