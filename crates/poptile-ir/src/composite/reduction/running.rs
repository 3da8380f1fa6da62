//! Reductions of the elements so far along an axis.

use poptile_graph::{DType, Range, Result, ValueId};

use super::{candidates, shift_for};
use crate::UnaryOp::{Exp, Log1p};
use crate::composite::Indexing;
use crate::{BinaryOp, Builder, CoreOp, ReduceOp};

pub(super) fn sum(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    b.op(CoreOp::Scan { op: ReduceOp::Sum, axis }, x)
}

pub(super) fn product(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    b.op(CoreOp::Scan { op: ReduceOp::Prod, axis }, x)
}

pub(super) fn max(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<[ValueId; 2]> {
    extreme(b, ReduceOp::Max, x[0], axis)
}

pub(super) fn min(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<[ValueId; 2]> {
    extreme(b, ReduceOp::Min, x[0], axis)
}

/// The values are picked by position, so that among ties the gradient goes to the last.
fn extreme(b: &mut Builder, op: ReduceOp, x: ValueId, axis: usize) -> Result<[ValueId; 2]> {
    let so_far = b.op(CoreOp::Scan { op, axis }, &[x])?;
    let records = candidates(b, x, so_far, axis, 0)?;
    let positions = b.op(CoreOp::Scan { op: ReduceOp::Max, axis }, &[records])?;
    let values = b.op(Indexing::GatherElements { axis }, &[x, positions])?;
    Ok([values, b.cast(positions, DType::I64)?])
}

/// No one shift suits every prefix, so this is no `Scan`. It goes in rounds that double the
/// distance: after each, an element stands for twice as many.
pub(super) fn log_sum_exp(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let (mut totals, length) = (x[0], b.size(x[0], axis)?);
    for distance in (0..usize::BITS).map(|round| 1 << round).take_while(|&d| d < length) {
        let ranges = b.ranges(totals, axis, Range::dense(distance, length - distance))?;
        let earlier = b.slice(totals, axis, Range::dense(0, length - distance))?;
        let later = b.slice(totals, axis, ranges[axis])?;
        let joined = log_add_exp(b, earlier, later)?;
        totals = b.op(CoreOp::UpdateSlice { ranges }, &[totals, joined])?;
    }
    Ok(totals)
}

fn log_add_exp(b: &mut Builder, x: ValueId, y: ValueId) -> Result<ValueId> {
    let (high, low) = (b.binary(BinaryOp::Max, x, y)?, b.binary(BinaryOp::Min, x, y)?);
    let shift = shift_for(b, high)?;
    let gap = b.sub(low, shift)?;
    let share = b.unary(Exp, gap)?;
    let gain = b.unary(Log1p, share)?;
    b.add(high, gain)
}
