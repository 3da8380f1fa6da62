//! The gradients of the max pools. Each window's goes to the one element that its index names.

use poptile_graph::{Result, ValueId};

use super::{Pooling, pool, split_field};
use crate::BinaryOp::Less;
use crate::{Backward, Builder, Pads, ReduceOp, Window};

/// The gradient of `x`, whose field has `rank` axes.
fn at_indices(
    b: &mut Builder,
    x: ValueId,
    rank: usize,
    [dy, indices]: [ValueId; 2],
) -> Result<ValueId> {
    let (_, field) = split_field(b, x, rank)?;
    b.op(Pooling::MaxPoolGradient { field }, &[dy, indices])
}

pub(super) fn max(
    b: &mut Builder,
    g: &Backward,
    window: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Pads,
    ceil: bool,
) -> Result<ValueId> {
    let (x, mut dy, rank) = (g.operands[0], g.gradient(), window.len());
    let (_, field) = split_field(b, x, rank)?;
    // Taps that are further apart than the field is long can all miss it.
    if dilations.iter().zip(&field).any(|(dilation, length)| dilation > length) {
        let taps = Window {
            sizes: window.clone(),
            strides: strides.clone(),
            dilations: dilations.clone(),
        };
        let zeros = b.zeros_like(x)?;
        let found = pool(b, ReduceOp::Max, zeros, &taps, &pads, ceil)?;
        let misses = b.with(Less, found, 0)?;
        dy = b.masked(dy, misses, 0)?;
    }
    let indices = b.op(Pooling::MaxPoolIndices { window, strides, dilations, pads, ceil }, &[x])?;
    at_indices(b, x, rank, [dy, indices])
}

pub(super) fn adaptive(b: &mut Builder, g: &Backward, sizes: Vec<usize>) -> Result<ValueId> {
    at_indices(b, g.operands[0], sizes.len(), [g.gradient(), g.results[1]])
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
