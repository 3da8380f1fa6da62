//! Graphs for several chips, for replicas, and for streaming memory.
//!
//! Before any pass, the model's ops are labelled with their [`Stages`]. Gradients inherit the
//! labels. After the last pass, [`split`] sorts the graph into sections for each chip, with copies
//! between them.

mod offload;
mod op;
mod replicas;
mod split;
mod stages;

pub use self::offload::offload;
pub use self::op::ChipOp;
pub use self::replicas::{ALL_REDUCE, FROM_FIRST, Replication};
pub use self::split::split;
pub use self::stages::{MAX_CHIPS, Stages, does_work, labelled, stage_of};
