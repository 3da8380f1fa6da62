//! Linear resizing of integers, as quantized models have it.
//!
//! The standard does not say how the result is rounded. ONNX Runtime drops the fraction, so even a
//! flat image depends on its rounding errors. These are its steps, in its order.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::BinaryOp::{Add, Div, Equal, Min, Mul};
use poptile_ir::composite::Indexing;
use poptile_ir::{Builder, UnaryOp};

/// Each result is made of two elements for each axis, in all combinations.
pub(super) const MAX_AXES: usize = 3;

/// With the channels last, bytes are interpolated exactly, at multiples of this part of an element.
const FIXED_POINT: i64 = 1024;

/// `x` at the coordinates that `axes` has for some of its axes.
pub(super) fn interpolate(
    b: &mut Builder,
    x: ValueId,
    axes: &[(usize, ValueId)],
) -> Result<ValueId> {
    let (rank, mut axes) = (b.ty(x).rank(), axes.to_vec());
    let is_channels_last = rank == 4 && axes.iter().any(|&(axis, _)| axis == 1);
    // All axes of the field take part, even those that keep their size.
    let field = if rank == 5 { 2..5 } else { rank.saturating_sub(2)..rank };
    for axis in field.filter(|_| !is_channels_last) {
        if axes.iter().all(|&(given, _)| given != axis) && axes.len() < MAX_AXES {
            axes.push((axis, b.counting(b.size(x, axis)?, DType::F32, 0)?));
        }
    }
    axes.sort_by_key(|&(axis, _)| axis);
    let is_fixed = is_channels_last && b.dtype(x).bits() == 8;
    let dtype = if is_fixed || b.dtype(x).bits() > 32 { DType::F64 } else { DType::F32 };

    // Each corner has its elements and its weight. The last axis changes fastest.
    let mut corners = vec![(x, b.scalar(1, dtype)?)];
    for &(axis, at) in axes.iter().rev() {
        let mut next = Vec::new();
        for (indices, share) in neighbours(b, at, b.size(x, axis)?, is_fixed)? {
            let share = b.cast(share, dtype)?;
            let share = b.regroup(share, 1..1, &vec![1; rank - 1 - axis])?;
            for &(elements, weight) in &corners {
                let picked = b.op(Indexing::Gather { axis }, &[elements, indices])?;
                next.push((picked, b.mul(weight, share)?));
            }
        }
        corners = next;
    }
    let mut sum = b.scalar(0, dtype)?;
    for (elements, weight) in corners {
        let numbers = b.cast(elements, dtype)?;
        let term = b.mul(weight, numbers)?;
        sum = b.add(sum, term)?;
    }
    b.unary(UnaryOp::Trunc, sum)
}

/// The elements before and after each coordinate, with their weights.
fn neighbours(
    b: &mut Builder,
    at: ValueId,
    size: usize,
    is_fixed: bool,
) -> Result<[(ValueId, ValueId); 2]> {
    let (at, last) = (b.cast(at, DType::F32)?, size as i64 - 1);
    let mut at = b.clamp(at, 0, last)?;
    if is_fixed {
        at = b.with(Mul, at, FIXED_POINT)?;
        at = b.unary(UnaryOp::Floor, at)?;
        at = b.with(Div, at, FIXED_POINT)?;
    }
    let before = b.unary(UnaryOp::Floor, at)?;
    let after = b.with(Add, before, 1)?;
    let after = b.with(Min, after, last)?;
    let is_edge = b.binary(Equal, before, after)?;
    let (near, far) = (b.sub(after, at)?, b.sub(at, before)?);
    Ok([
        (b.cast(before, DType::I64)?, b.masked(near, is_edge, 0.5)?),
        (b.cast(after, DType::I64)?, b.masked(far, is_edge, 0.5)?),
    ])
}
