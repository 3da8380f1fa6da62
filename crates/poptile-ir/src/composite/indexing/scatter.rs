//! Placing by index.

use poptile_graph::{DType, Result, ValueId, ViewOp, ensure};

use super::table::{Access, common_batch, in_batch, look_up, reach, without_repeats};
use crate::{BinaryOp, Builder, CoreOp, ReduceOp};

pub(super) fn replace_slices(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    slices(b, x, axis, None)
}

pub(super) fn replace_elements(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    elements(b, x, axis, None)
}

pub(super) fn slices(
    b: &mut Builder,
    x: &[ValueId],
    axis: usize,
    op: impl Into<Option<ReduceOp>>,
) -> Result<ValueId> {
    let access = Access::slices(b, x[0], x[1], axis)?;
    place(b, x[0], &access, x[2], op.into())
}

pub(super) fn elements(
    b: &mut Builder,
    x: &[ValueId],
    axis: usize,
    op: impl Into<Option<ReduceOp>>,
) -> Result<ValueId> {
    let ranges = reach(b, x[0], x[1], axis)?;
    let access = Access::elements(b, &ranges, x[1], axis)?;
    let part = b.view(x[0], ViewOp::Slice(ranges.clone()))?;
    let placed = place(b, part, &access, x[2], op.into())?;
    if part == x[0] { Ok(placed) } else { b.op(CoreOp::UpdateSlice { ranges }, &[x[0], placed]) }
}

fn place(
    b: &mut Builder,
    data: ValueId,
    access: &Access,
    updates: ValueId,
    op: Option<ReduceOp>,
) -> Result<ValueId> {
    let (dtype, indices) = (b.dtype(data), access.indices);
    ensure!(dtype == b.dtype(updates), "cannot write {} to {}", b.ty(updates), b.ty(data));
    ensure!(b.dtype(indices).is_integer(), "cannot index with {}", b.dtype(indices));
    ViewOp::Broadcast(access.picked.shape().to_vec()).infer(&b.shape(updates))?;
    if access.picked.sizes().contains(&0) {
        return Ok(data);
    }
    let updates = without_repeats(b, updates)?;
    let (table, updates) = (access.data.join(b, data)?, access.picked.join(b, updates)?);
    let placed = match op {
        None => replace(b, table, indices, updates)?,
        Some(op) => combine(b, table, indices, updates, op)?,
    };
    access.data.split(b, placed)
}

fn combine(
    b: &mut Builder,
    table: ValueId,
    indices: ValueId,
    updates: ValueId,
    op: ReduceOp,
) -> Result<ValueId> {
    let dtype = b.dtype(table);
    ensure!(op != ReduceOp::Merge, "cannot combine by `Merge`");
    let wide =
        if matches!(op, ReduceOp::Sum | ReduceOp::Prod) { dtype.accumulator() } else { dtype };
    let (table, updates) = (b.cast(table, wide)?, b.cast(updates, wide)?);
    let reduced = by_row(b, op, updates, indices, b.size(table, 1)?)?;
    let combined = b.binary(op.pairwise(), table, reduced)?;
    b.cast(combined, dtype)
}

/// Each row finds the position of its last update, and then looks that up.
fn replace(b: &mut Builder, table: ValueId, indices: ValueId, updates: ValueId) -> Result<ValueId> {
    let (rows, count) = (b.size(table, 1)?, b.size(indices, 1)?);
    let positions = b.iota(count)?;
    let positions = b.cast(positions, i32::try_from(count).map_or(DType::I64, |_| DType::I32))?;
    let positions = b.reshape(positions, &[1, count, 1])?;
    let last = by_row(b, ReduceOp::Max, positions, indices, rows)?;
    let is_written = b.with(BinaryOp::GreaterOrEqual, last, 0)?;
    if b.size(updates, 1)? == 1 {
        return b.select(is_written, updates, table);
    }
    let last = b.with(BinaryOp::Max, last, 0)?;
    let last = b.reshape(last, &b.shape(last)[..2])?;
    let written = look_up(b, updates, last)?;
    b.select(is_written, written, table)
}

/// The core `Scatter`, with its operands broadcast to one batch and count.
fn by_row(
    b: &mut Builder,
    op: ReduceOp,
    updates: ValueId,
    indices: ValueId,
    rows: usize,
) -> Result<ValueId> {
    let batch = common_batch(b, updates, indices);
    let updates = b.broadcast(updates, &[batch, b.size(indices, 1)?, b.size(updates, 2)?])?;
    let indices = in_batch(b, indices, batch)?;
    b.op(CoreOp::Scatter { op, rows }, &[updates, indices])
}
