//! What a graph has for several chips and for replicas.

mod labels;
mod op;
mod replicas;

pub use self::labels::{IPU, STAGE, labelled, stage_of, with_label};
pub use self::op::ChipOp;
pub use self::replicas::{ALL_REDUCE, FROM_FIRST, Replication};
