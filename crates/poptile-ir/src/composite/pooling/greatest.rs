//! The greatest element of each window, where it lies, and putting it back there.

use poptile_graph::{DType, Dims, Range, Result, TensorType, ValueId, ensure};

use super::{followed_by, multiples, pool, split_field};
use crate::BinaryOp::{Add, And, Div, Equal, Less, Max, Mul, NotEqual, Or, Sub};
use crate::composite::Indexing;
use crate::{Builder, Pads, ReduceOp, UnaryOp, Window};

pub(super) fn max(
    b: &mut Builder,
    x: &[ValueId],
    sizes: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Pads,
    ceil: bool,
) -> Result<ValueId> {
    pool(b, ReduceOp::Max, x[0], &Window { sizes, strides, dilations }, &pads, ceil)
}

/// One pass over keys whose high half orders the elements, and whose low half is their priority.
pub(super) fn max_indices(
    b: &mut Builder,
    x: &[ValueId],
    sizes: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Pads,
    ceil: bool,
) -> Result<ValueId> {
    let (x, window) = (x[0], Window { sizes, strides, dilations });
    let (_, field) = split_field(b, x, window.rank())?;
    let count: usize = field.iter().product();
    if b.dtype(x).size() > 4 || b.dtype(x) == DType::U32 || count >= 1 << 31 {
        let values = pool(b, ReduceOp::Max, x, &window, &pads, ceil)?;
        let (_, positions) = split_field(b, values, window.rank())?;
        let axis = |i: usize| unpadded_taps(b, &window, i, pads.0[i][0], field[i], positions[i]);
        let elements = (0..window.rank()).map(axis).collect::<Result<Vec<_>>>()?;
        return Ok(greatest_at(b, x, &elements)?[1]);
    }
    let is_nan = b.binary(NotEqual, x, x)?;
    let order = if b.dtype(x).is_float() { float_order(b, x, is_nan)? } else { x };
    let order = b.cast(order, DType::I64)?;
    let high = b.with(Mul, order, 1_i64 << 32)?;
    let indices = b.iota(count)?;
    let indices = b.reshape(indices, &field)?;
    let low = priority(b, indices, is_nan, count)?;
    let keys = b.add(high, low)?;
    let best = pool(b, ReduceOp::Max, keys, &window, &pads, ceil)?;
    let low = b.with(And, best, (1_i64 << 32) - 1)?;
    index_of(b, low, count)
}

/// An `i32` that orders floats of at most 32 bits, with both zeros equal and NaN the greatest.
fn float_order(b: &mut Builder, x: ValueId, is_nan: ValueId) -> Result<ValueId> {
    let x = b.widen(x)?;
    let (magnitude, is_negative) = (b.unary(UnaryOp::Abs, x)?, b.with(Less, x, 0)?);
    let bits = b.bitcast(magnitude, DType::I32)?;
    let negated = b.unary(UnaryOp::Neg, bits)?;
    let order = b.select(is_negative, negated, bits)?;
    b.masked(order, is_nan, i64::from(i32::MAX))
}

/// A number below `2 · count` that is greatest for the last NaN, or else for the first element.
fn priority(b: &mut Builder, indices: ValueId, is_nan: ValueId, count: usize) -> Result<ValueId> {
    let rising = b.with(Add, indices, count as i64)?;
    let falling = b.number_with(Sub, count as i64 - 1, indices)?;
    b.select(is_nan, rising, falling)
}

/// The index that has this priority.
fn index_of(b: &mut Builder, priority: ValueId, count: usize) -> Result<ValueId> {
    let rising = b.with(Sub, priority, count as i64)?;
    let falling = b.number_with(Sub, count as i64 - 1, priority)?;
    b.binary(Max, rising, falling)
}

/// `[..., taps, windows]`: the elements of windows that begin at `starts[..., windows]`.
pub(super) fn with_taps(
    b: &mut Builder,
    starts: ValueId,
    taps: usize,
    dilation: usize,
) -> Result<ValueId> {
    let offsets = multiples(b, taps, dilation)?;
    let offsets = followed_by(b, offsets, 1)?;
    let last = b.ty(starts).rank() - 1;
    let starts = b.regroup(starts, last..last, &[1])?;
    b.add(starts, offsets)
}

/// The taps of a sliding window on one axis, with the nearest in the field for each in the padding.
fn unpadded_taps(
    b: &mut Builder,
    window: &Window,
    axis: usize,
    before: usize,
    length: usize,
    positions: usize,
) -> Result<ValueId> {
    let (dilation, last) = (window.dilations[axis] as i64, length as i64 - 1);
    let starts = multiples(b, positions, window.strides[axis])?;
    let starts = b.with(Sub, starts, before as i64)?;
    let taps = with_taps(b, starts, window.sizes[axis], window.dilations[axis])?;
    let inside = b.clamp(taps, 0, last)?;
    // The way back into the field, rounded away from 0 to whole taps.
    let distance = b.sub(inside, taps)?;
    let direction = b.unary(UnaryOp::Sign, distance)?;
    let slack = b.with(Mul, direction, dilation - 1)?;
    let distance = b.add(distance, slack)?;
    let steps = b.with(Div, distance, dilation)?;
    let distance = b.with(Mul, steps, dilation)?;
    let moved = b.add(taps, distance)?;
    // A dilated window can miss the field altogether.
    b.clamp(moved, 0, last)
}

/// The greatest element of each window, and its index. For each axis of the field, `elements` holds
/// `[taps, windows]`, or that for each field of `x`. A window may list an element more than once.
pub(super) fn greatest_at(
    b: &mut Builder,
    x: ValueId,
    elements: &[ValueId],
) -> Result<[ValueId; 2]> {
    let rank = elements.len();
    let (outer, field) = split_field(b, x, rank)?;
    let (axis, count) = (outer.len(), field.iter().product());
    let flat = b.regroup(x, axis..axis + rank, &[count])?;
    let pick = |b: &mut Builder, indices: ValueId, shape: &[usize]| {
        let indices = b.broadcast(indices, shape)?;
        let indices = b.regroup(indices, axis..shape.len(), &[shape[axis..].iter().product()])?;
        let picked = b.op(Indexing::GatherElements { axis }, &[flat, indices])?;
        b.reshape(picked, shape)
    };

    // `[outer..., taps..., windows...]`
    let mut indices = b.full(0, &TensorType::new(DType::I64, vec![1; axis + 2 * rank]))?;
    for (i, &along) in elements.iter().enumerate() {
        let (first, mut spread) = (b.ty(along).rank() - 2, vec![1; 2 * rank]);
        (spread[i], spread[rank + i]) = (b.size(along, first)?, b.size(along, first + 1)?);
        let along = b.regroup(along, first..first + 2, &spread)?;
        indices = b.with(Mul, indices, field[i] as i64)?;
        indices = b.add(indices, along)?;
    }
    let shape = [&outer[..], &b.shape(indices)[axis..]].concat();
    let (values, taps) = (pick(b, indices, &shape)?, (axis..axis + rank).collect::<Vec<_>>());

    let greatest = b.reduce(ReduceOp::Max, values, &taps)?;
    let (is_equal, is_nan) =
        (b.binary(Equal, values, greatest)?, b.binary(NotEqual, values, values)?);
    let is_greatest = b.binary(Or, is_equal, is_nan)?;
    let priorities = priority(b, indices, is_nan, count)?;
    let priorities = b.only_where(is_greatest, priorities)?;
    let best = b.reduce(ReduceOp::Max, priorities, &taps)?;
    let best = b.regroup(best, axis..axis + rank, &[])?;
    let best = index_of(b, best, count)?;
    // Picked again, so that a zero has the sign of that element.
    Ok([pick(b, best, &b.shape(best))?, best])
}

pub(super) fn fractional(
    b: &mut Builder,
    x: &[ValueId],
    window: Vec<usize>,
    sizes: Vec<usize>,
) -> Result<[ValueId; 2]> {
    let (outer, field) = split_field(b, x[0], window.len())?;
    let expected = TensorType::new(b.dtype(x[0]), [&outer[..], &[window.len()]].concat());
    let suits = expected.dtype.is_float() && *b.ty(x[1]) == expected;
    ensure!(suits, "the samples are {}, but must be floats of type {expected}", b.ty(x[1]));
    let fits = |i: usize| window[i] > 0 && sizes[i] > 0 && window[i] + sizes[i] - 1 <= field[i];
    let suits = sizes.len() == window.len() && (0..window.len()).all(fits);
    ensure!(suits, "{} windows of {} do not fit {}", Dims(&sizes), Dims(&window), Dims(&field));

    let mut elements = Vec::new();
    for i in 0..window.len() {
        let sample = b.slice(x[1], outer.len(), Range::dense(i, 1))?;
        let starts = fractional_starts(b, sample, sizes[i], field[i] - window[i])?;
        elements.push(with_taps(b, starts, window[i], 1)?);
    }
    greatest_at(b, x[0], &elements)
}

/// `⌊(i + sample) · step⌋ - ⌊sample · step⌋` for `count` windows, of which the last is at `last`.
fn fractional_starts(
    b: &mut Builder,
    sample: ValueId,
    count: usize,
    last: usize,
) -> Result<ValueId> {
    let (dtype, step) = (b.dtype(sample), last as f64 / (count - 1).max(1) as f64);
    let index = b.iota(count)?;
    let position = b.cast(index, dtype)?;
    let shifted = b.add(position, sample)?;
    let (scaled, origin) = (b.with(Mul, shifted, step)?, b.with(Mul, sample, step)?);
    let (scaled, origin) = (b.cast(scaled, DType::I64)?, b.cast(origin, DType::I64)?);
    let (starts, is_last) = (b.sub(scaled, origin)?, b.with(Equal, index, count as i64 - 1)?);
    b.masked(starts, is_last, last as i64)
}

/// Scatters `(y, indices)` into fields of zeros, combining by `op` or else replacing.
fn spread(
    b: &mut Builder,
    y: &[ValueId],
    field: &[usize],
    op: Option<ReduceOp>,
) -> Result<ValueId> {
    let (outer, pooled) = split_field(b, y[0], field.len())?;
    let suits = b.shape(y[1]) == b.shape(y[0]) && b.dtype(y[1]) == DType::I64;
    ensure!(suits, "{} is not an i64 index for each of {}", b.ty(y[1]), b.ty(y[0]));
    let ty = TensorType::new(b.dtype(y[0]), [&outer[..], field].concat());
    ty.check_limits()?;
    let [fields, count, size] = [&outer, &pooled, field].map(|axes| axes.iter().product());
    let zeros = b.full(0, &TensorType::new(ty.dtype, [fields, size]))?;
    let (updates, indices) =
        (b.reshape(y[0], &[fields, count])?, b.reshape(y[1], &[fields, count])?);
    let result = b.op(Indexing::scatter_elements(1, op), &[zeros, indices, updates])?;
    b.reshape(result, &ty.shape)
}

pub(super) fn max_gradient(b: &mut Builder, y: &[ValueId], field: Vec<usize>) -> Result<ValueId> {
    spread(b, y, &field, Some(ReduceOp::Sum))
}

pub(super) fn unpool(b: &mut Builder, y: &[ValueId], field: Vec<usize>) -> Result<ValueId> {
    spread(b, y, &field, None)
}
