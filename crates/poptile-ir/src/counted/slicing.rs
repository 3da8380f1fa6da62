//! Python's slices, where the bounds or the length of the axis are on the tiles.
//!
//! A slice stops at the end of its axis, so its length is a new count and no formula of others.

use poptile_graph::{DType, Result, ValueId, ensure};

use crate::BinaryOp::{Add, Div, Less, Max, Min, Mul};
use crate::Builder;
use crate::composite::Indexing;

/// The first position of `start:end:step` on an axis of `length`, and how many there are. The bounds
/// are integers of one element, and count from the end if they are negative.
pub fn slice_bounds(
    b: &mut Builder,
    length: ValueId,
    [start, end]: [ValueId; 2],
    step: usize,
) -> Result<[ValueId; 2]> {
    ensure!(step > 0, "the step must be positive");
    let mut on_axis = |bound: ValueId| {
        ensure!(b.dtype(bound).is_integer(), "a bound is {}, not an integer", b.ty(bound));
        let bound = b.reshape(bound, &[])?;
        let bound = b.cast(bound, DType::I64)?;
        let (is_negative, from_end) = (b.with(Less, bound, 0)?, b.add(bound, length)?);
        let bound = b.select(is_negative, from_end, bound)?;
        let bound = b.with(Max, bound, 0)?;
        b.binary(Min, bound, length)
    };
    let (start, end) = (on_axis(start)?, on_axis(end)?);
    let span = b.sub(end, start)?;
    let mut count = b.with(Max, span, 0)?;
    if step > 1 {
        let step = step.min(1 << 62) as i64;
        let rounded = b.with(Add, count, step - 1)?;
        count = b.with(Div, rounded, step)?;
    }
    Ok([start, count])
}

/// The most positions that such a slice has on an axis of at most `room`, from the bounds that are
/// known.
pub fn most_in_slice(room: usize, start: Option<i64>, end: Option<i64>, step: usize) -> usize {
    let reach = match end {
        Some(end @ ..0) => room.saturating_sub(end.unsigned_abs() as usize),
        Some(end) => room.min(end as usize),
        None => room,
    };
    let span = match start {
        Some(start @ ..0) => reach.min(start.unsigned_abs() as usize),
        Some(start) => reach.saturating_sub(start as usize),
        None => reach,
    };
    span.div_ceil(step)
}

/// `size` slices across `axis`, from `start` by `step`. Any beyond the axis are padding.
pub fn window(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    start: ValueId,
    [size, step]: [usize; 2],
) -> Result<ValueId> {
    let (last, mut offsets) = (b.size(x, axis)? as i64 - 1, b.iota(size)?);
    if step > 1 {
        offsets = b.with(Mul, offsets, step as i64)?;
    }
    let positions = b.add(offsets, start)?;
    let positions = b.clamp(positions, 0, last)?;
    b.op(Indexing::Gather { axis }, &[x, positions])
}
