//! Placing by index.

use poptile_graph::{DType, Result, TensorType, ValueId, ensure};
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

fn reduction(a: &Args) -> Result<Option<ReduceOp>> {
    use ReduceOp::*;
    let choices = [
        ("none", None),
        ("add", Some(Sum)),
        ("mul", Some(Prod)),
        ("max", Some(Max)),
        ("min", Some(Min)),
    ];
    a.choice("reduction", &choices)
}

fn elements(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let data = a.input(0)?;
    let axis = axis(a.or("axis", 0)?, b.ty(data).rank())?;
    let indices = wrapped(b, a.input(1)?, b.size(data, axis)?)?;
    b.op(Indexing::scatter_elements(axis, reduction(a)?), &[data, indices, a.input(2)?])
}

fn slices(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let data = a.input(0)?;
    let [rows, positions] = linearized(b, data, a.input(1)?, 0)?;
    let rows = b.op(Indexing::scatter_slices(0, reduction(a)?), &[rows, positions, a.input(2)?])?;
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
