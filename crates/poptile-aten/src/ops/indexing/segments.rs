//! Reductions over runs of elements whose bounds are data.

use poptile_graph::{DType, Range, Result, Scalar, TensorType, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Equal, Greater, Less, NotEqual};
use poptile_ir::composite::{Indexing, Reduction};
use poptile_ir::{Builder, CoreOp, Pads, ReduceOp};

use super::scatter::{mean, reduction};
use crate::ops::Aliasing::RowMajor;
use crate::ops::pointwise::marks::kept_wide;
use crate::ops::positions::{indices, leading};
use crate::ops::reduction::calculus::{difference, neighbours};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op(
    "segment_reduce(Tensor data, str reduce, *, Tensor? lengths=None, Tensor? indices=None, \
     Tensor? offsets=None, int axis=0, bool unsafe=False, Scalar? initial=None)",
    segment_reduce,
)
.with(RowMajor)];

/// For each of `count` positions, how many of the `offsets` along the last axis are at or before
/// it. At run time they must be in order, and from 0 to `count`.
pub(super) fn offsets_passed(b: &mut Builder, offsets: ValueId, count: usize) -> Result<ValueId> {
    let (mut shape, axis) = (b.shape(offsets), b.ty(offsets).rank() - 1);
    let [earlier, later] = neighbours(b, offsets, axis)?;
    let falls = b.binary(Less, later, earlier)?;
    b.check(falls, "the offsets must not decrease")?;
    shape[axis] = count + 1;
    let (zeros, one) = (b.full(0, &TensorType::new(DType::I64, shape))?, b.scalar(1, DType::I64)?);
    let scatter = Indexing::ReduceIntoElements { axis, op: ReduceOp::Sum };
    let starts = b.op(scatter, &[zeros, offsets, one])?;
    let starts = b.slice(starts, axis, Range::dense(0, count))?;
    b.op(Reduction::CumSum { axis }, &[starts])
}

/// Elements before the first offset and after the last go to a spare segment on either side.
fn segment_reduce(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (given, name) = (b.ty(a.this()?).clone(), a.get::<String>("reduce")?);
    ensure!(given.dtype.is_float(), "is not defined for {}", given.dtype);
    let (x, axis) = (kept_wide(b, a.this()?)?, a.axis("axis", given.rank())?);
    let offsets = read_offsets(b, a, &given, axis)?;
    let segments =
        b.size(offsets, axis)?.checked_sub(1).ok_or_else(|| invalid!("has no offset"))?;
    let owners = offsets_passed(b, offsets, given.shape[axis])?;
    let owners = leading(b, owners, given.rank())?;
    let owners = b.broadcast(owners, &given.shape)?;

    let (initial, mut ty) = (a.get::<Option<Scalar>>("initial")?, b.ty(x).clone());
    let (op, identity) = reduction(&name, ty.dtype)?;
    ty.shape[axis] = segments + 2;
    // An initial extreme is applied last, since it takes no share of a tie's gradient.
    let is_extreme = matches!(op, ReduceOp::Max | ReduceOp::Min);
    let bound = initial.filter(|initial| is_extreme && !initial.to_f64().is_nan());
    let start = b.full(initial.filter(|_| bound.is_none()).unwrap_or(identity), &ty)?;
    let reduced = b.op(Indexing::ReduceIntoElements { axis, op }, &[start, owners, x])?;
    let mut reduced = b.slice(reduced, axis, Range::dense(1, segments))?;
    if let Some(initial) = bound {
        let loses = b.with(if op == ReduceOp::Max { Less } else { Greater }, reduced, initial)?;
        reduced = b.masked(reduced, loses, initial)?;
    }
    if name == "mean" {
        let lengths = difference(b, offsets, axis)?;
        let lengths = leading(b, lengths, given.rank())?;
        reduced = mean(b, reduced, lengths)?;
        if initial.is_none() {
            let is_empty = b.with(Equal, lengths, 0)?;
            reduced = b.masked(reduced, is_empty, f64::NAN)?;
        }
    }
    b.cast(reduced, given.dtype)
}

/// The offsets, or the running sums of the lengths, which must come to the size of the axis.
fn read_offsets(b: &mut Builder, a: &Args, data: &TensorType, axis: usize) -> Result<ValueId> {
    let (has_offsets, is_unchecked) = (a.optional("offsets")?.is_some(), a.get("unsafe")?);
    let bounds = indices(b, a, if has_offsets { "offsets" } else { "lengths" })?;
    let suits = b.ty(bounds).rank() == axis + 1 && b.shape(bounds)[..axis] == data.shape[..axis];
    ensure!(suits, "{} cannot cut axis {axis} of {data} into segments", b.ty(bounds));
    if has_offsets {
        return Ok(bounds);
    }
    let ends = b.op(Reduction::CumSum { axis }, &[bounds])?;
    let offsets = b.op(CoreOp::Pad { pads: Pads(vec![[1, 0]]), value: Scalar::Int(0) }, &[ends])?;
    if is_unchecked {
        return Ok(offsets);
    }
    let totals = b.slice(offsets, axis, Range::dense(b.size(bounds, axis)?, 1))?;
    let falls_short = b.with(NotEqual, totals, data.shape[axis] as i64)?;
    b.check(falls_short, "the lengths must add up to the size of the axis")?;
    Ok(offsets)
}
