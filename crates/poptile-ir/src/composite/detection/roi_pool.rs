//! The greatest element in each bin of a region.
//!
//! The boxes decide the sizes of the bins. So a `While` has all bins look at their next element,
//! until the largest has none left. It only finds the places, and the gradient is that of a lookup.

use poptile_graph::{DType, Result, Scalar, TensorType, ValueId};

use super::roi::Regions;
use crate::BinaryOp::{Add, And, Div, Greater, Less, Max, Mul, Rem};
use crate::UnaryOp::{Ceil, Floor, Trunc};
use crate::composite::{Activation, Indexing};
use crate::{Builder, CoreOp, ReduceOp};

pub(super) fn pool(
    b: &mut Builder,
    x: &[ValueId],
    bins: Vec<usize>,
    scale: Scalar,
) -> Result<[ValueId; 2]> {
    let regions = Regions::new(b, x, &bins, scale)?;
    let ([batch, channels, height, width], [count, _, rows, columns]) =
        (regions.shape, regions.pooled);
    if let Some(empty) = regions.empty_result(b, x[0])? {
        return Ok([empty, b.cast(empty, DType::I32)?]);
    }
    // All that follows is `[regions, rows, columns, channels]`, or broadcasts to that.
    let down = spans(b, regions.down, [rows, 1], height)?;
    let across = spans(b, regions.across, [1, columns], width)?;
    let (corners, areas) = (b.with(Mul, down[0], width as i64)?, b.mul(down[1], across[1])?);
    let (corners, widths) = (b.add(corners, across[0])?, b.with(Max, across[1], 1)?);
    let images = b.with(Mul, regions.first_rows, width as i64)?;
    let images = b.regroup(images, 3..3, &[1])?;
    let table = b.transpose(x[0], &[0, 2, 3, 1])?;
    let table = b.reshape(table, &[1, batch * height * width, channels])?;

    let shape = [count, rows, columns, channels];
    let lowest = b.full(f64::from(f32::MIN), &TensorType::new(b.dtype(table), shape))?;
    let nowhere = b.full(-1, &TensorType::new(DType::I32, shape))?;
    let (start, carried) =
        (b.scalar(true, DType::Bool)?, [b.scalar(0, DType::I32)?, lowest, nowhere]);
    let fixed = [b.op(Activation::StopGradient, &[table])?, images, corners, widths, areas];
    let found = b.repeat_while(start, &carried, &fixed, |b, round| {
        let [step, greatest, best] = [0, 1, 2].map(|i| round.carried[i]);
        let [table, images, corners, widths, areas] = [0, 1, 2, 3, 4].map(|i| round.fixed[i]);
        let (row, column) = (b.binary(Div, step, widths)?, b.binary(Rem, step, widths)?);
        let skipped = b.with(Mul, row, width as i64)?;
        let (within, is_within) = (b.add(skipped, column)?, b.binary(Less, step, areas)?);
        let place = b.add(corners, within)?;
        let place = b.only_where(is_within, place)?;
        let indices = among_all(b, place, images)?;
        let indices = b.reshape(indices, &[1, count * rows * columns])?;
        let values = b.op(CoreOp::Lookup, &[table, indices])?;
        let values = b.reshape(values, &shape)?;
        let is_greater = b.binary(Greater, values, greatest)?;
        let wins = b.binary(And, is_within, is_greater)?;
        let next = b.with(Add, step, 1)?;
        let has_more = b.binary(Less, next, areas)?;
        let carried = vec![next, b.select(wins, values, greatest)?, b.select(wins, place, best)?];
        Ok((b.reduce(ReduceOp::Max, has_more, &[0, 1, 2, 3])?, carried))
    })?;

    let (place, is_missing) = (b.with(Max, found[2], 0)?, b.with(Less, found[2], 0)?);
    let indices = among_all(b, place, images)?;
    let indices = b.reshape(indices, &[1, count * rows * columns, channels])?;
    let values = b.op(Indexing::GatherElements { axis: 1 }, &[table, indices])?;
    let (values, is_filled) = (b.reshape(values, &shape)?, b.with(Greater, areas, 0)?);
    let otherwise = b.only_where(is_filled, lowest)?;
    let values = b.select(is_missing, otherwise, values)?;
    Ok([b.transpose(values, &[0, 3, 1, 2])?, b.transpose(found[2], &[0, 3, 1, 2])?])
}

/// A `place` within an image, as one among the elements of all.
fn among_all(b: &mut Builder, place: ValueId, image_start: ValueId) -> Result<ValueId> {
    let place = b.cast(place, DType::I64)?;
    b.add(image_start, place)
}

/// The start and the length of each bin on an axis of this size, as `[regions, bins..., 1]` in `i32`.
/// One of `bins` is 1. A region includes both its `edges`.
fn spans(
    b: &mut Builder,
    edges: [ValueId; 2],
    bins: [usize; 2],
    size: usize,
) -> Result<[ValueId; 2]> {
    let (first, last, count) = (nearest(b, edges[0])?, nearest(b, edges[1])?, bins[0] * bins[1]);
    let distance = b.sub(last, first)?;
    let extent = b.with(Add, distance, 1)?;
    let extent = b.with(Max, extent, 1)?;
    let (width, bin) = (b.with(Div, extent, count as f64)?, b.counting(count, b.dtype(first), 0)?);
    let next = b.with(Add, bin, 1)?;
    let mut bound = |bin, rounding| {
        let offset = b.mul(bin, width)?;
        let offset = b.unary(rounding, offset)?;
        let at = b.add(first, offset)?;
        let at = b.clamp(at, 0, size as i64)?;
        // NaN counts as 0.
        let is_positive = b.with(Greater, at, 0)?;
        let at = b.only_where(is_positive, at)?;
        let at = b.cast(at, DType::I32)?;
        b.regroup(at, 1..3, &[bins[0], bins[1], 1])
    };
    let (start, end) = (bound(bin, Floor)?, bound(next, Ceil)?);
    let length = b.sub(end, start)?;
    Ok([start, b.with(Max, length, 0)?])
}

/// The nearest integer. A tie goes away from 0.
fn nearest(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let whole = b.unary(Trunc, x)?;
    let fraction = b.sub(x, whole)?;
    let halves = b.with(Mul, fraction, 2)?;
    let carry = b.unary(Trunc, halves)?;
    b.add(whole, carry)
}
