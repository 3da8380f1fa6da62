//! What a graph has for several chips.

mod labels;
mod op;

pub use self::labels::{IPU, STAGE, labelled, stage_of, with_label};
pub use self::op::ChipOp;
