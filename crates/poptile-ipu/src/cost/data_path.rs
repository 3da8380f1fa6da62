//! The cycles of a tile's loads and stores.

use poptile_graph::DType;

use crate::Target;

/// The bytes that a tile loads or stores in a cycle.
pub(super) const DATA_PATH: usize = 8;

/// The cycles of a vertex that copies `bytes` within its tile.
pub fn local_copy(target: &Target, bytes: usize) -> u64 {
    (bytes.div_ceil(DATA_PATH) + target.vertex_start_cycles) as u64
}

/// The cycles to load, or to store, one element.
pub(super) fn width(dtype: DType) -> f64 {
    dtype.size().max(2) as f64 / DATA_PATH as f64
}
