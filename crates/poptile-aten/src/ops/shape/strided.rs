//! Reading and writing the elements that a [`Geometry`] names in a tensor's row-major order.
//!
//! The axes are taken from the largest stride down. Each cuts what is left into one window per
//! position, so all but the oddest geometries need only slices and reshapes.

use poptile_graph::{DType, Dims, Range, Result, Scalar, TensorType, ValueId, ensure, unsupported};
use poptile_ir::composite::Indexing;
use poptile_ir::{BinaryOp, Builder, CoreOp, Pads};

use crate::ops::pointwise::marks::regardless;
use crate::strides::{Geometry, inverse};

/// The most slices that overlapping windows are joined from.
const MAX_SLICES: usize = 32;
/// How much larger than both the operand and the result the windows may be.
const MAX_GROWTH: usize = 4;

/// `count` windows of `size` elements on the last axis, `step` apart.
#[derive(Clone, Copy)]
struct Windows {
    start: usize,
    count: usize,
    step: usize,
    size: usize,
}

pub(crate) fn read(b: &mut Builder, x: ValueId, geometry: &Geometry) -> Result<ValueId> {
    let (ty, length) = (checked_type(b, x, geometry)?, b.ty(x).elements());
    let flat = b.reshape(x, &[length])?;
    if ty.elements() == 0 {
        let nothing = b.slice(flat, 0, Range::dense(0, 0))?;
        return b.reshape(nothing, &ty.shape);
    }
    let (order, sizes) = sorted_axes(geometry);
    let levels = levels(geometry, length);
    let (most, mut rows) = (MAX_GROWTH * length.max(sizes.iter().product()), 1);
    let are_cheap = levels.iter().all(|level| {
        rows *= level.count;
        rows.saturating_mul(level.size) <= most
            && level.count.min(level.size.div_ceil(level.step)) <= MAX_SLICES
    });
    let picked = if are_cheap {
        levels.iter().try_fold(flat, |x, &level| windows(b, x, level))?
    } else {
        let positions = positions(b, geometry)?;
        b.op(Indexing::Gather { axis: 0 }, &[flat, positions])?
    };
    let sorted = b.reshape(picked, &sizes)?;
    let distinct = b.transpose(sorted, &inverse(&order))?;
    b.broadcast(distinct, &geometry.shape)
}

/// `x` with `new` in the place of those elements.
pub(crate) fn write(
    b: &mut Builder,
    x: ValueId,
    geometry: &Geometry,
    new: ValueId,
) -> Result<ValueId> {
    let (ty, length) = (checked_type(b, x, geometry)?, b.ty(x).elements());
    ensure!(b.ty(new).shape == ty.shape, "cannot write a {} over a {ty}", b.ty(new));
    if geometry.may_overlap() {
        return Err(unsupported!("writes to a view whose elements may share memory"));
    }
    if ty.elements() == 0 {
        return regardless(b, x, new);
    }
    let levels = levels(geometry, length);
    let mut parts = vec![b.reshape(x, &[length])?];
    for &level in &levels {
        parts.push(windows(b, parts[parts.len() - 1], level)?);
    }
    let new = b.cast(new, ty.dtype)?;
    let new = b.transpose(new, &sorted_axes(geometry).0)?;
    let mut new = b.reshape(new, &b.shape(parts[levels.len()]))?;
    for (&level, &old) in levels.iter().zip(&parts).rev() {
        new = overwrite_windows(b, old, level, new)?;
    }
    b.reshape(new, &b.shape(x))
}

fn checked_type(b: &Builder, x: ValueId, geometry: &Geometry) -> Result<TensorType> {
    let Geometry { shape, strides, offset } = geometry;
    let (ty, length) = (TensorType::new(b.dtype(x), shape.clone()), b.ty(x).elements());
    ty.check_limits()?;
    ensure!(
        ty.elements() == 0 || offset.saturating_add(geometry.span()) <= length,
        "sizes {} with strides {} from {offset} reach beyond {length} elements",
        Dims(shape),
        Dims(strides)
    );
    Ok(ty)
}

/// The axes from the largest stride down, and how many distinct positions each has.
fn sorted_axes(geometry: &Geometry) -> (Vec<usize>, Vec<usize>) {
    let order = geometry.order();
    let size = |&axis: &usize| if geometry.strides[axis] == 0 { 1 } else { geometry.shape[axis] };
    let sizes = order.iter().map(size).collect();
    (order, sizes)
}

/// The windows that lead from `length` elements to those of `geometry`, which are not none.
fn levels(geometry: &Geometry, mut length: usize) -> Vec<Windows> {
    let (mut offset, mut size) = (geometry.offset, geometry.span());
    let mut axes = geometry.moving_axes();
    if axes.is_empty() {
        axes.push((1, 1));
    }
    let level = |(count, step): (usize, usize)| {
        size -= (count - 1) * step;
        // Windows that are whole rows of the operand cost nothing. The next level skips the slack.
        let slack = (offset + count * step).saturating_sub(length);
        let level = if size > 1 && slack <= offset && slack + size <= step {
            Windows { start: offset - slack, count, step, size: step }
        } else {
            Windows { start: offset, count, step, size }
        };
        (offset, length) = (offset - level.start, level.size);
        level
    };
    axes.into_iter().map(level).collect()
}

/// `[..., length]` to `[..., count, size]`.
fn windows(b: &mut Builder, x: ValueId, level: Windows) -> Result<ValueId> {
    let Windows { start, count, step, size } = level;
    let (axis, blocks) = (b.ty(x).rank() - 1, size.div_ceil(step));
    let shape = [&b.shape(x)[..axis], &[count, size]].concat();
    let joined = if size == 1 {
        b.slice(x, axis, Range { start, size: count, step })?
    } else if count < blocks {
        let window = |index| b.slice(x, axis, Range::dense(start + index * step, size));
        let pieces = (0..count).map(window).collect::<Result<Vec<_>>>()?;
        concat(b, &pieces, axis)?
    } else {
        let rows = rows(b, x, start, count + blocks - 1, step)?;
        let block = |index| b.slice(rows, axis, Range::dense(index, count));
        let pieces = (0..blocks).map(block).collect::<Result<Vec<_>>>()?;
        let wide = concat(b, &pieces, axis + 1)?;
        b.slice(wide, axis + 1, Range::dense(0, size))?
    };
    b.reshape(joined, &shape)
}

/// The inverse of [`windows`], for those that do not overlap.
fn overwrite_windows(b: &mut Builder, x: ValueId, level: Windows, new: ValueId) -> Result<ValueId> {
    let Windows { start, count, step, size } = level;
    let (axis, outer) = (b.ty(x).rank() - 1, b.shape(x));
    let flatten = |b: &mut Builder, x, length| b.reshape(x, &[&outer[..axis], &[length]].concat());
    if size == 1 {
        let new = flatten(b, new, count)?;
        return overwrite(b, x, axis, Range { start, size: count, step }, new);
    }
    let old = rows(b, x, start, count, step)?;
    let new = overwrite(b, old, axis + 1, Range::dense(0, size), new)?;
    let (new, length) = (flatten(b, new, count * step)?, (count * step).min(outer[axis] - start));
    let new = b.slice(new, axis, Range::dense(0, length))?;
    overwrite(b, x, axis, Range::dense(start, length), new)
}

/// The last axis from `start` on as `[count, width]`, with zeros where it is too short.
fn rows(b: &mut Builder, x: ValueId, start: usize, count: usize, width: usize) -> Result<ValueId> {
    let (axis, shape) = (b.ty(x).rank() - 1, b.shape(x));
    let length = (count * width).min(shape[axis] - start);
    let mut x = b.slice(x, axis, Range::dense(start, length))?;
    if length < count * width {
        let value = Scalar::from(0).shortest(b.dtype(x));
        x = b.op(CoreOp::Pad { pads: Pads(vec![[0, count * width - length]]), value }, &[x])?;
    }
    b.reshape(x, &[&shape[..axis], &[count, width]].concat())
}

/// `x` with `new` over `range` of one axis.
pub(crate) fn overwrite(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    range: Range,
    new: ValueId,
) -> Result<ValueId> {
    let (ranges, new) = (b.ranges(x, axis, range)?, b.cast(new, b.dtype(x))?);
    b.op(CoreOp::UpdateSlice { ranges }, &[x, new])
}

/// The position of each distinct element, with the axes from the largest stride down.
fn positions(b: &mut Builder, geometry: &Geometry) -> Result<ValueId> {
    let mut positions = b.scalar(geometry.offset as i64, DType::I64)?;
    for (count, step) in geometry.moving_axes() {
        let outer = b.reshape(positions, &[b.ty(positions).elements(), 1])?;
        let index = b.iota(count)?;
        let inner = b.with(BinaryOp::Mul, index, step as i64)?;
        positions = b.add(outer, inner)?;
    }
    Ok(positions)
}

pub(crate) fn concat(b: &mut Builder, pieces: &[ValueId], axis: usize) -> Result<ValueId> {
    if let [only] = pieces { Ok(*only) } else { b.op(CoreOp::Concat { axis }, pieces) }
}
