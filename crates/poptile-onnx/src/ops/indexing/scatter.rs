//! Placing by index.

use poptile_graph::{DType, Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::composite::Indexing;
use poptile_ir::{BinaryOp, Builder, ReduceOp};

use super::{linearized, wrapped};
use crate::ops::axes::axis;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("Scatter", 9, elements),
    op("ScatterElements", 11, elements),
    op("ScatterND", 11, slices),
    op("TensorScatter", 24, into_cache),
];

/// The scatter of `(data, indices, updates)` that `op` makes for the node's `reduction`.
fn scatter(
    b: &mut Builder,
    a: &Args,
    op: impl Fn(Option<ReduceOp>) -> Indexing,
    [data, indices, updates]: [ValueId; 3],
) -> Result<ValueId> {
    use ReduceOp::*;
    if a.or("reduction", "none")? != "mean" {
        let choices = [
            ("none", None),
            ("add", Some(Sum)),
            ("mul", Some(Prod)),
            ("max", Some(Max)),
            ("min", Some(Min)),
        ];
        return b.op(op(a.choice("reduction", &choices)?), &[data, indices, updates]);
    }
    // The element that was there counts too. The mean of integers is rounded down.
    let dtype = b.dtype(data);
    let wide = match dtype {
        DType::Bool => return Err(invalid!("there is no mean of {dtype}")),
        _ if dtype.is_float() || dtype == DType::U64 => dtype.accumulator(),
        _ => DType::I64,
    };
    let (data, updates) = (b.cast(data, wide)?, b.cast(updates, wide)?);
    let ones = [b.full(1, &b.ty(data).clone())?, indices, b.scalar(1, wide)?];
    let (sums, counts) =
        (b.op(op(Some(Sum)), &[data, indices, updates])?, b.op(op(Some(Sum)), &ones)?);
    let mut means = b.div(sums, counts)?;
    if wide == DType::I64 {
        let rest = b.binary(BinaryOp::Rem, sums, counts)?;
        let (is_above, lower) =
            (b.with(BinaryOp::Less, rest, 0)?, b.with(BinaryOp::Sub, means, 1)?);
        means = b.select(is_above, lower, means)?;
    }
    b.cast(means, dtype)
}

fn elements(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let data = a.input(0)?;
    let axis = axis(a.or("axis", 0)?, b.ty(data).rank())?;
    let indices = wrapped(b, a.input(1)?, b.size(data, axis)?)?;
    scatter(b, a, |op| Indexing::scatter_elements(axis, op), [data, indices, a.input(2)?])
}

fn slices(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let data = a.input(0)?;
    let [rows, positions] = linearized(b, data, a.input(1)?, 0)?;
    let rows = scatter(b, a, |op| Indexing::scatter_slices(0, op), [rows, positions, a.input(2)?])?;
    b.reshape(rows, &b.shape(data))
}

/// Writes each sample's update along `axis` of its cache, from a start of its own.
fn into_cache(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (cache, update) = (a.input(0)?, a.input(1)?);
    let mut shape = b.shape(cache);
    let axis = axis(a.or("axis", -2)?, shape.len())?;
    let room = std::mem::replace(&mut shape[axis], b.size(update, axis)?);
    let fits = axis > 0 && b.shape(update) == shape && shape[axis] <= room;
    ensure!(fits, "cannot write {} along axis {axis} of {}", b.ty(update), b.ty(cache));
    let per_sample =
        TensorType::new(DType::I64, [vec![shape[0]], vec![1; shape.len() - 1]].concat());
    let starts = match a.optional(2) {
        Some(starts) => b.reshape(starts, &per_sample.shape)?,
        None => b.full(0, &per_sample)?,
    };
    let steps = b.positions(update, axis)?;
    let mut positions = b.add(starts, steps)?;
    if a.choice("mode", &[("linear", false), ("circular", true)])? {
        positions = b.with(BinaryOp::Rem, positions, room as i64)?;
    }
    let positions = wrapped(b, positions, room)?;
    let positions = b.broadcast(positions, &shape)?;
    b.op(Indexing::ScatterElements { axis }, &[cache, positions, update])
}
