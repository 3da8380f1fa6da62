//! Parts of a tensor.

use poptile_graph::{Range, Result, ValueId, ViewOp, ensure, invalid, unsupported};
use poptile_ir::BinaryOp::{Greater, Less, Sub};
use poptile_ir::Builder;
use poptile_ir::counted::{most_in_slice, slice_bounds, window};

use crate::ops::axes::{axes_or_all, axis};
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("Slice", 1, slice).taking_padding(),
    many("Split", 2, split),
    op("Trilu", 14, triangle),
    op("com.microsoft.Trilu", 1, triangle),
];

/// A position on an axis of `size`, counted from the end if negative, and held within bounds.
pub(super) fn clamped(position: i64, size: i64, least: i64, most: i64) -> i64 {
    (if position < 0 { position + size } else { position }).max(least).min(most)
}

fn slice(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, counted) = (a.input(0)?, &a.graph().counted);
    let is_on_tiles = |input| a.optional(input).is_some_and(|x| !counted.behind(x).is_empty());
    if counted.has_padding(x) || (a.opset() >= 10 && (is_on_tiles(1) || is_on_tiles(2))) {
        return counted_slice(b, a);
    }
    let list = |name, index| a.moved::<Vec<i64>>(b, name, index, 10);
    let (Some(starts), Some(ends)) = (list("starts", 1)?, list("ends", 2)?) else {
        return Err(invalid!("needs both starts and ends"));
    };
    let (shape, count) = (b.shape(x), starts.len());
    let leading = || (0..count as i64).collect();
    let axes = axes_or_all(Some(list("axes", 3)?.unwrap_or_else(leading)), shape.len())?;
    let steps: Vec<i64> = a.maybe_known(b, 4)?.unwrap_or_else(|| vec![1; count]);
    let agree = [ends.len(), axes.len(), steps.len()] == [count; 3];
    ensure!(agree, "there must be as many starts as ends, axes and steps");
    ensure!(!steps.contains(&0), "a step is 0");

    let (mut ranges, mut reversed) = (Range::covering(&shape), Vec::new());
    for (index, &axis) in axes.iter().enumerate() {
        ranges[axis] = taken(starts[index], ends[index], steps[index], shape[axis] as i64);
        if steps[index] < 0 {
            reversed.push(axis);
        }
    }
    let part = b.view(x, ViewOp::Slice(ranges))?;
    b.view(part, ViewOp::Reverse(reversed))
}

/// A slice of a padded tensor, or with bounds that follow from the sizes of one.
fn counted_slice(b: &mut Builder, a: &Args) -> Result<ValueId> {
    if a.opset() < 10 {
        return Err(unsupported!("a slice of a shape that depends on data needs opset 10"));
    }
    let (counted, bounds) = (&a.graph().counted, [a.input(1)?, a.input(2)?]);
    let (mut x, count) = (counted.padded(b, a.input(0)?), b.ty(bounds[0]).elements());
    let leading = || (0..count as i64).collect();
    let axes = axes_or_all(Some(a.maybe_known(b, 3)?.unwrap_or_else(leading)), x.sizes.len())?;
    let steps: Vec<i64> = a.maybe_known(b, 4)?.unwrap_or_else(|| vec![1; count]);
    let agree = [b.ty(bounds[1]).elements(), axes.len(), steps.len()] == [count; 3];
    ensure!(
        agree && !steps.contains(&0),
        "each start needs an end, an axis and a step that is not 0"
    );
    for (index, (&axis, &step)) in axes.iter().zip(&steps).enumerate() {
        let mut bound =
            |all| b.reshape(all, &[count]).and_then(|x| b.slice(x, 0, Range::dense(index, 1)));
        let (start, end, room) = (bound(bounds[0])?, bound(bounds[1])?, b.size(x.value, axis)?);
        let [first, last] = [start, end].map(|x| a.value_of::<Vec<i64>>(b, x).ok().map(|x| x[0]));
        let is_whole = first == Some(0) && last >= Some(room as i64) && step == 1;
        if let Some((first, last)) =
            first.zip(last).filter(|_| is_whole || !x.sizes[axis].is_counted())
        {
            let range = taken(first, last, step, room as i64);
            x.value = b.slice(x.value, axis, range)?;
            x.value =
                b.view(x.value, ViewOp::Reverse(Vec::from_iter((step < 0).then_some(axis))))?;
            if !is_whole {
                x.sizes[axis] = range.size.into();
            }
            continue;
        }
        let length = x.sizes[axis].build(b, &counted.counts())?;
        if (first, step) == (Some(-1), -1) && last.is_some_and(|last| last < -(room as i64)) {
            let (reversed, padding) = (
                b.view(x.value, ViewOp::Reverse(vec![axis]))?,
                b.number_with(Sub, room as i64, length)?,
            );
            x.value = window(b, reversed, axis, padding, [room, 1])?;
            continue;
        }
        let step = usize::try_from(step).map_err(|_| {
            unsupported!(
                "where a size depends on data, a negative step must reverse the whole axis"
            )
        })?;
        let [begin, size] = slice_bounds(b, length, [start, end], step)?;
        let most = most_in_slice(room, first, last, step);
        x.value = window(b, x.value, axis, begin, [most, step])?;
        x.sizes[axis] = counted.new_count(size, most);
    }
    counted.own(b, x)
}

/// The positions that a slice takes, from the least up.
fn taken(start: i64, end: i64, step: i64, size: i64) -> Range {
    let (least, most) = if step > 0 { (0, size) } else { (-1, size - 1) };
    let (start, end) = (clamped(start, size, 0, most), clamped(end, size, least, most));
    let stride = step.unsigned_abs() as usize;
    match (((end - start) * step.signum()).max(0) as usize).div_ceil(stride) {
        0 => Range::dense(0, 0),
        1 => Range::dense(start as usize, 1),
        size if step > 0 => Range { start: start as usize, size, step: stride },
        size => Range { start: start as usize - (size - 1) * stride, size, step: stride },
    }
}

fn split(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (x, count) = (a.input(0)?, a.output_count());
    let axis = axis(a.or("axis", 0)?, b.ty(x).rank())?;
    let size = b.size(x, axis)?;
    ensure!(count > 0 && a.or("num_outputs", count)? == count, "the number of outputs is wrong");
    let sizes: Vec<usize> = a.moved(b, "split", 1, 13)?.unwrap_or_else(|| {
        let each = if a.opset() < 18 { size / count } else { size.div_ceil(count) };
        (0..count).map(|part| each.min(size.saturating_sub(part * each))).collect()
    });
    ensure!(sizes.len() == count, "there are {count} outputs, but the sizes are {sizes:?}");
    parts(b, x, axis, &sizes)
}

/// `x` cut into parts of `sizes` along `axis`.
pub(in crate::ops) fn parts(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    sizes: &[usize],
) -> Result<Vec<ValueId>> {
    let (size, total) = (b.size(x, axis)?, sizes.iter().copied().fold(0, usize::saturating_add));
    ensure!(total == size, "cannot split {size} elements into parts of {sizes:?}");
    let mut end = 0;
    let part = |&size| {
        end += size;
        b.slice(x, axis, Range::dense(end - size, size))
    };
    sizes.iter().map(part).collect()
}

/// The column less the row, for each element of the matrices in `x`.
pub(super) fn diagonals(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let rank = b.ty(x).rank();
    ensure!(rank >= 2, "{} holds no matrices", b.ty(x));
    let (rows, columns) = (b.positions(x, rank - 2)?, b.positions(x, rank - 1)?);
    b.sub(columns, rows)
}

fn triangle(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let (diagonals, outside) =
        (diagonals(b, x)?, if a.or("upper", true)? { Less } else { Greater });
    let is_outside = match a.optional(1) {
        Some(k) => b.reshape(k, &[]).and_then(|k| b.binary(outside, diagonals, k)),
        None => b.with(outside, diagonals, 0),
    }?;
    b.masked(x, is_outside, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extreme_bounds_and_steps_do_not_overflow() {
        assert_eq!(taken(-1, i64::MIN, -2, 5), Range { start: 0, size: 3, step: 2 });
        assert_eq!(taken(i64::MAX, i64::MIN, i64::MIN, 5), Range::dense(4, 1));
        assert_eq!(taken(i64::MIN, i64::MAX, i64::MAX, 5), Range::dense(0, 1));
        assert_eq!(taken(-1, i64::MIN, -1, 0), Range::dense(0, 0));
    }
}
