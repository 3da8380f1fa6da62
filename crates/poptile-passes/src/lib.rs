//! The passes from `ir` to `optimized`. Each is a function from graph to graph, and none knows of
//! tiles. [`specialize()`] runs those that add precision and training, and [`optimize()`] the rest.

mod anchors;
mod autodiff;
mod batch_norm;
mod complex;
mod constants;
mod control;
mod cse;
mod dead_code;
pub mod entries;
mod frozen;
mod fuse;
mod half_partials;
mod memory_hints;
mod narrow;
mod optimize;
mod pieces;
mod precision;
mod prepare;
mod probes;
mod random_keys;
mod replicas;
mod specialize;
mod stochastic;
pub mod training;

pub use anchors::tensor_names;
pub use batch_norm::fold_batch_norm;
pub use complex::split_complex;
pub use constants::fold_constants;
pub use control::{AddedPass, Passes, blamed};
pub use cse::merge_common;
pub use dead_code::{remove_dead_code, remove_dead_nodes};
pub use frozen::weights_behind;
pub use fuse::fuse_elementwise;
pub use memory_hints::available_memory;
pub use narrow::narrow_arithmetic;
pub use optimize::{optimize, optimize_with};
pub use pieces::Pieces;
pub use precision::run_in_half;
pub use prepare::{Optimized, split_prepare};
pub use probes::{Probe, Probed};
pub use random_keys::RANDOM_STATE;
pub use replicas::{ALL_REDUCE, FROM_FIRST, Replication};
pub use specialize::{Purpose, Specialized, specialize};
