//! Picking and placing elements by index.
//!
//! A negative index counts from the end. One that is out of range is an error at run time.

mod filtering;
mod gather;
mod scatter;
mod selection;

use poptile_graph::{DType, Range, Result, ValueId, ensure};
use poptile_ir::BinaryOp::{Add, GreaterOrEqual, Less, Mul, Or};
use poptile_ir::Builder;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("indexing", gather::OPS),
    ("indexing", scatter::OPS),
    ("indexing", selection::OPS),
    ("indexing", filtering::OPS),
];

/// Indices into an axis of `size`, counted from its start.
pub(super) fn wrapped(b: &mut Builder, indices: ValueId, size: usize) -> Result<ValueId> {
    ensure!(b.dtype(indices).is_integer(), "cannot index with {}", b.ty(indices));
    let indices = b.cast(indices, DType::I64)?;
    let (is_negative, from_end) = (b.with(Less, indices, 0)?, b.with(Add, indices, size as i64)?);
    b.select(is_negative, from_end, indices)
}

/// Fails the call unless every one of `numbers` is in `0..end`.
pub(super) fn check_below(
    b: &mut Builder,
    numbers: ValueId,
    end: usize,
    message: &str,
) -> Result<()> {
    let (is_low, is_high) =
        (b.with(Less, numbers, 0)?, b.with(GreaterOrEqual, numbers, end as i64)?);
    let faults = b.binary(Or, is_low, is_high)?;
    b.check(faults, message)
}

/// `data` with the axes that the tuples along the last axis of `indices` address made one, and the
/// position of each tuple on that axis. The first `batch` axes of the two go together.
fn linearized(
    b: &mut Builder,
    data: ValueId,
    indices: ValueId,
    batch: usize,
) -> Result<[ValueId; 2]> {
    let (shape, mut outer) = (b.shape(data), b.shape(indices));
    let length = outer.pop().unwrap_or(usize::MAX);
    let suits = batch <= outer.len()
        && batch.saturating_add(length) <= shape.len()
        && (0..batch).all(|i| outer[i] == shape[i] || outer[i] == 1 || shape[i] == 1);
    ensure!(suits, "cannot index {} with {} in {batch} batch axes", b.ty(data), b.ty(indices));
    let mut whole = outer.clone();
    let mut positions = b.scalar(0, DType::I64)?;
    for (axis, &size) in shape[..batch + length].iter().enumerate() {
        let index = if axis < batch {
            whole[axis] = if size == 1 { outer[axis] } else { size };
            b.counting(size, DType::I64, outer.len() - 1 - axis)?
        } else {
            let index = b.slice(indices, outer.len(), Range::dense(axis - batch, 1))?;
            let index = b.reshape(index, &outer)?;
            let index = wrapped(b, index, size)?;
            // It could otherwise land on another element.
            if batch + length > 1 {
                check_below(b, index, size, &format!("an index is out of range for axis {axis}"))?;
            }
            index
        };
        let shifted = b.with(Mul, positions, size as i64)?;
        positions = b.add(shifted, index)?;
    }
    let (joined, rest) = shape.split_at(batch + length);
    Ok([
        b.reshape(data, &[&[joined.iter().product()], rest].concat())?,
        b.broadcast(positions, &whole)?,
    ])
}
