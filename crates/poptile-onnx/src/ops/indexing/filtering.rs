//! Ops whose shape depends on the values of an input.

use poptile_graph::{DType, Range, Result, ValueId, ensure};
use poptile_ir::BinaryOp::Less;
use poptile_ir::composite::{Compaction, Indexing, Ordering};
use poptile_ir::{Builder, CoreOp};

use crate::ops::axes::axis;
use crate::ops::{Args, Entry, many, op};
use crate::walk::Selection;

pub(super) const OPS: &[Entry] =
    &[op("NonZero", 9, non_zero), op("Compress", 9, compress), many("Unique", 11, unique)];

/// The first input and the node's axis. Without one, the input is made a vector.
fn input_and_axis(b: &mut Builder, a: &Args) -> Result<(ValueId, usize)> {
    let x = a.input(0)?;
    match a.maybe("axis")? {
        Some(given) => Ok((x, axis(given, b.ty(x).rank())?)),
        None => Ok((b.reshape(x, &[b.ty(x).elements()])?, 0)),
    }
}

/// As in ONNX Runtime, a scalar counts as a vector.
fn non_zero(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let flags = b.cast(a.input(0)?, DType::Bool)?;
    let flags = b.reshape(flags, &[b.ty(flags).elements()])?;
    let [positions, count] = b.op_with_results(Compaction::TruePositions, &[flags])?;
    a.select(Selection { count, axes: vec![(0, 1)], most: None });
    let coordinates = b.unravel(positions, &b.shape(a.input(0)?))?;
    let rows =
        coordinates.into_iter().map(|x| b.regroup(x, 0..0, &[1])).collect::<Result<Vec<_>>>()?;
    b.op(CoreOp::Concat { axis: 0 }, &rows)
}

/// The condition's flags beyond the axis select nothing.
fn compress(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let ((x, axis), condition) = (input_and_axis(b, a)?, a.input(1)?);
    ensure!(b.ty(condition).rank() == 1, "the condition is {}, not a vector", b.ty(condition));
    let size = b.size(x, axis)?.min(b.size(condition, 0)?);
    let operands =
        [b.slice(x, axis, Range::dense(0, size))?, b.slice(condition, 0, Range::dense(0, size))?];
    let [picked, count] = b.op_with_results(Compaction::Compress { axis }, &operands)?;
    a.select(Selection { count, axes: vec![(0, axis)], most: None });
    Ok(picked)
}

/// The distinct slices, where each first occurs, which of them each slice is, and their counts.
fn unique(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (x, axis) = input_and_axis(b, a)?;
    let rows = b.slices_as_rows(x, axis)?;
    let [mut firsts, mut inverse, mut counts, count] =
        b.op_with_results(Compaction::Distinct { consecutive: false }, &[rows])?;
    let pick = |b: &mut Builder, x, positions| b.op(Indexing::Gather { axis: 0 }, &[x, positions]);
    if !a.or("sorted", true)? {
        let (places, sort) =
            (b.positions(firsts, 0)?, Ordering::ArgSort { axis: 0, descending: false });
        let (is_present, last) = (b.binary(Less, places, count)?, b.scalar(i64::MAX, DType::I64)?);
        let keys = b.select(is_present, firsts, last)?;
        let order = b.op(sort.clone(), &[keys])?;
        let ranks = b.op(sort, &[order])?;
        (firsts, inverse, counts) =
            (pick(b, firsts, order)?, pick(b, ranks, inverse)?, pick(b, counts, order)?);
    }
    a.select(Selection { count, axes: vec![(0, axis), (1, 0), (3, 0)], most: None });
    Ok(vec![b.op(Indexing::Gather { axis }, &[x, firsts])?, firsts, inverse, counts])
}
