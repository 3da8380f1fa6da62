//! The gradients of the max pools. Each window's goes to the one element that its index names.

use poptile_graph::{Result, ValueId};

use super::{Pooling, pool, split_field};
use crate::BinaryOp::Less;
use crate::{Backward, Builder, Pads, ReduceOp, Window};

pub(super) fn max(
    b: &mut Builder,
    g: &Backward,
    sizes: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Pads,
    ceil: bool,
) -> Result<ValueId> {
    let (x, mut dy, taps) = (g.operands[0], g.gradient(), Window { sizes, strides, dilations });
    let (_, field) = split_field(b, x, taps.rank())?;
    // Taps that are further apart than the field is long can all miss it.
    if taps.dilations.iter().zip(&field).any(|(dilation, length)| dilation > length) {
        let zeros = b.zeros_like(x)?;
        let found = pool(b, ReduceOp::Max, zeros, &taps, &pads, ceil)?;
        let misses = b.with(Less, found, 0)?;
        dy = b.masked(dy, misses, 0)?;
    }
    let Window { sizes: window, strides, dilations } = taps;
    let indices = b.op(Pooling::MaxPoolIndices { window, strides, dilations, pads, ceil }, &[x])?;
    b.op(Pooling::MaxPoolGradient { field }, &[dy, indices])
}

pub(super) fn adaptive(b: &mut Builder, g: &Backward, sizes: Vec<usize>) -> Result<ValueId> {
    let (_, field) = split_field(b, g.operands[0], sizes.len())?;
    b.op(Pooling::MaxPoolGradient { field }, &[g.gradient(), g.results[1]])
}

/// The samples have none.
pub(super) fn fractional(
    b: &mut Builder,
    g: &Backward,
    _window: Vec<usize>,
    sizes: Vec<usize>,
) -> Result<ValueId> {
    adaptive(b, g, sizes)
}
