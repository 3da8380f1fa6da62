//! Ops over the spatial axes of images. Those follow the batch and the channels.

mod convolution;
mod pooling;
mod regions;
mod resize;
mod sampling;
mod sliding;
mod suppression;

use poptile_graph::{Result, ValueId};
use poptile_ir::Builder;

pub(super) use self::convolution::convolve;
pub(super) use self::pooling::max_pool;
pub(super) use self::sliding::Sliding;
use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("convolution", convolution::OPS),
    ("pooling", pooling::OPS),
    ("pooling", regions::OPS),
    ("detection", suppression::OPS),
    ("resampling", resize::OPS),
    ("resampling", sampling::OPS),
];

/// The sizes of the spatial axes.
pub(super) fn field(b: &Builder, x: ValueId) -> Result<Vec<usize>> {
    b.size(x, 1)?;
    Ok(b.shape(x).split_off(2))
}
