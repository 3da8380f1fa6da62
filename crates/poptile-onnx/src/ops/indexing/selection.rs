//! Ops that choose elements by rank, class or length.

use poptile_graph::{DType, Range, Result, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Equal, Less, Sub};
use poptile_ir::Builder;
use poptile_ir::composite::{Indexing, Ordering};

use super::{check_below, wrapped};
use crate::ops::axes::axis;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] =
    &[many("TopK", 1, top), op("OneHot", 9, one_hot), op("ReverseSequence", 10, reverse)];

fn top(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let x = a.input(0)?;
    let axis = axis(a.or("axis", -1)?, b.ty(x).rank())?;
    let count = a.moved(b, "k", 1, 10)?.ok_or_else(|| invalid!("`k` is missing"))?;
    // Without it any order will do.
    a.ignore("sorted");
    let op = Ordering::TopK { axis, count, largest: a.or("largest", true)? };
    b.op_with_results::<2>(op, &[x]).map(Vec::from)
}

/// An index that is out of range marks no class.
fn one_hot(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (indices, depth, values): (_, f64, _) = (a.input(0)?, a.known(b, 1)?, a.input(2)?);
    ensure!(depth >= 0.0, "the depth is {depth}");
    let mut shape = b.shape(indices);
    let axis = axis(a.or("axis", -1)?, shape.len() + 1)?;
    shape.insert(axis, 1);
    let indices = b.cast(indices, DType::I64)?;
    let indices = b.reshape(indices, &shape)?;
    let classes = b.counting(depth as usize, DType::I64, shape.len() - 1 - axis)?;
    let indices = wrapped(b, indices, depth as usize)?;
    let is_hot = b.binary(Equal, indices, classes)?;
    let values = b.reshape(values, &[2])?;
    let (off, on) =
        (b.slice(values, 0, Range::dense(0, 1))?, b.slice(values, 0, Range::dense(1, 1))?);
    b.select(is_hot, on, off)
}

fn reverse(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, batch, time): (_, usize, usize) =
        (a.input(0)?, a.or("batch_axis", 1)?, a.or("time_axis", 0)?);
    ensure!(matches!((batch, time), (0, 1) | (1, 0)), "the batch and time axes must be 0 and 1");
    let (steps, mut shape) = (b.positions(x, time)?, vec![1; b.ty(x).rank()]);
    let samples = b.size(x, batch)?;
    shape[batch] = samples;
    let lengths = b.reshape(a.input(1)?, &shape)?;
    check_below(
        b,
        lengths,
        b.size(x, time)? + 1,
        "a length is not that of a part of the sequence",
    )?;
    let (is_within, last) = (b.binary(Less, steps, lengths)?, b.with(Sub, lengths, 1)?);
    let mirrored = b.sub(last, steps)?;
    let sources = b.select(is_within, mirrored, steps)?;
    let sources = b.broadcast(sources, &b.shape(x))?;
    b.op(Indexing::GatherElements { axis: time }, &[x, sources])
}
