//! Planning for one chip. Nodes are visited in the graph's order.
//!
//! A view only changes how a value is read. A kernel gets a split, and its result the layout that
//! follows from it. A tensor from the host gets the layout that its first reader wants.

pub(crate) mod align;
mod batches;
mod collective;
pub(crate) mod control;
mod crowding;
pub(crate) mod host_tensors;
mod io_tiles;
mod kernels;
mod loops;
mod ordered;
mod packing;
mod placement;
pub(crate) mod planner;
mod readers;
mod remote;
mod ring;
mod serial;
mod staging;
mod taps;
pub(crate) mod value;
pub(crate) mod weight_readers;
