//! The LU factorization, with partial pivoting.
//!
//! A swap of two rows swaps only their depths. The rows themselves move once, at the end.

use poptile_graph::{DType, Result, TensorType, ValueId, ensure, invalid};

use super::matrices::{
    block, inner, joined, mask, nonzero, numbers, outer, part, product, sizes, square, unit_lower,
};
use super::orientation::Orientation;
use super::sweep::{Column, Method, Step, Swept, sweep};
use super::triangular::{UNIT_LOWER, UPPER};
use crate::BinaryOp::{Add, And, Equal, Greater, GreaterOrEqual, LessOrEqual, Sub};
use crate::{Backward, Builder, CoreOp, LoopInputs, LoopOutputs, ReduceOp, UnaryOp};

pub(super) fn factor(b: &mut Builder, x: &[ValueId]) -> Result<[ValueId; 3]> {
    let [count, rows, columns] = sizes(b, x[0])?;
    let side = rows.min(columns);
    if b.ty(x[0]).elements() == 0 {
        let pivots = b.full(0, &TensorType::new(DType::I32, [count, side]))?;
        return Ok([x[0], pivots, places(b, &[pivots], rows)?]);
    }
    let left = block(b, x[0], 0..rows, 0..side)?;
    let swept = sweep(b, left, &Method { step, change, swaps: true })?;
    let column = numbers(b, side, 2)?;
    let pivots = b.add(swept.notes, column)?;
    let pivots = b.with(Add, pivots, 1)?;
    let (pivots, places) = (list(b, pivots, side)?, list(b, swept.depths, rows)?);
    let mut lu = to_places(b, swept.columns, places)?;
    if columns > side {
        let right = block(b, x[0], 0..rows, side..columns)?;
        let right = to_places(b, right, places)?;
        let right = UNIT_LOWER.solve(b, lu, right)?;
        lu = joined(b, [lu, right], 2)?;
    }
    Ok([lu, pivots, places])
}

/// A row or a column of whole numbers for each matrix, as `i32[count, length]`.
fn list(b: &mut Builder, x: ValueId, length: usize) -> Result<ValueId> {
    let x = b.cast(x, DType::I32)?;
    b.regroup(x, 1..3, &[length])
}

/// `pᵀ · x`
fn to_places(b: &mut Builder, x: ValueId, places: ValueId) -> Result<ValueId> {
    b.op(CoreOp::Scatter { op: ReduceOp::Sum, rows: b.size(x, 1)? }, &[x, places])
}

/// `p · x`
fn from_places(b: &mut Builder, x: ValueId, places: ValueId) -> Result<ValueId> {
    b.op(CoreOp::Lookup, &[x, places])
}

/// `x`, with each `one` changed to `other`, and each `other` to `one`.
fn swapped(b: &mut Builder, x: ValueId, one: ValueId, other: ValueId) -> Result<ValueId> {
    let (is_one, is_other) = (b.binary(Equal, x, one)?, b.binary(Equal, x, other)?);
    let x = b.select(is_one, other, x)?;
    b.select(is_other, one, x)
}

/// The pivot is the first element of the greatest magnitude. Its depth is the step's note.
fn step(b: &mut Builder, at: &Column) -> Result<Step> {
    let (is_open, magnitudes) =
        (b.with(GreaterOrEqual, at.depths, 0)?, b.unary(UnaryOp::Abs, at.column)?);
    let magnitudes = b.only_where(is_open, magnitudes)?;
    let greatest = b.reduce(ReduceOp::Max, magnitudes, &[at.rows])?;
    let is_greatest = b.holds_extreme(magnitudes, greatest)?;
    let is_candidate = b.binary(And, is_greatest, is_open)?;
    let past = b.scalar(b.size(at.column, at.rows)? as i64, DType::F32)?;
    let candidates = b.select(is_candidate, at.depths, past)?;
    let depth = b.reduce(ReduceOp::Min, candidates, &[at.rows])?;

    let zero = b.scalar(0, DType::F32)?;
    let depths = swapped(b, at.depths, zero, depth)?;
    let (row, is_below) = (at.pick(b, at.panel, depths)?, b.with(Greater, depths, 0)?);
    let pivot = at.head(b, row)?;
    // Below a pivot of zero there are only zeros.
    let pivot = b.broadcast(pivot, &b.shape(at.column))?;
    let (below, divisor) = (b.only_where(is_below, at.column)?, nonzero(b, pivot)?);
    let factors = b.div(below, divisor)?;
    let column = b.select(is_below, factors, at.column)?;
    Ok(Step { change: [factors, row], column, depths, note: depth })
}

/// It turns the rows of the panel's pivots into those of `u`, and clears the rows below them.
fn change(b: &mut Builder, matrices: ValueId, panel: &Swept) -> Result<ValueId> {
    let [_, rows, width] = sizes(b, panel.columns)?;
    let depths = panel.own_depths(b)?;
    let (is_pivot, is_below) = (b.with(Equal, depths, 0)?, b.with(Greater, depths, 0)?);
    let row = numbers(b, rows, 1)?;
    let row = b.only_where(is_pivot, row)?;
    let pivot_rows = b.reduce(ReduceOp::Sum, row, &[1])?;
    let pivot_rows = list(b, pivot_rows, width)?;

    let l = b.only_where(is_below, panel.columns)?;
    let corner = b.op(CoreOp::Lookup, &[l, pivot_rows])?;
    let picked = b.op(CoreOp::Lookup, &[matrices, pivot_rows])?;
    let u = UNIT_LOWER.solve(b, corner, picked)?;
    product(b, l, u)
}

pub(super) fn places(b: &mut Builder, x: &[ValueId], rows: usize) -> Result<ValueId> {
    let &[count, swaps] = &b.shape(x[0])[..] else {
        return Err(invalid!("{} is not a list of pivots for each matrix", b.ty(x[0])));
    };
    ensure!(swaps <= rows, "{rows} rows cannot have {swaps} pivots");
    let start = numbers(b, rows, 1)?;
    let start = b.broadcast(start, &[count, rows, 1])?;
    let layout = Orientation { is_transposed: true };
    let pivots = b.reshape(x[0], &[count, swaps, 1])?;
    let pivots = b.cast(pivots, DType::F32)?;
    let others = b.with(Sub, pivots, 1)?;
    let scanned = &[b.counting(swaps, DType::F32, 0)?, layout.sequence(b, others, 1)?];
    let operands = LoopInputs { carried: &[layout.turn(b, start)?], fixed: &[], scanned };
    let results = b.repeat(swaps, false, operands, |b, round| {
        let places = swapped(b, round.carried[0], round.scanned[0], round.scanned[1])?;
        Ok(LoopOutputs { carried: vec![places], stacked: Vec::new() })
    })?;
    let places = layout.turn(b, results.carried[0])?;
    list(b, places, rows)
}

pub(super) fn solve(b: &mut Builder, x: &[ValueId], transposed: bool) -> Result<ValueId> {
    let (lu, places) = (x[0], x[1]);
    square(b, lu)?;
    if transposed {
        let y = UPPER.solve_transposed(b, lu, x[2])?;
        let y = UNIT_LOWER.solve_transposed(b, lu, y)?;
        from_places(b, y, places)
    } else {
        let y = to_places(b, x[2], places)?;
        let y = UNIT_LOWER.solve(b, lu, y)?;
        UPPER.solve(b, lu, y)
    }
}

/// For square matrices it is `p · l⁻ᵀ · s · u⁻ᵀ`, where `s` is `lᵀ · dl` below the diagonal and
/// `du · uᵀ` elsewhere. The rest of a tall `l` or a wide `u` is a triangular solve with those.
pub(super) fn gradient(b: &mut Builder, g: &Backward) -> Result<ValueId> {
    let (lu, dlu) = (g.results[0], g.gradient());
    let [_, rows, columns] = sizes(b, lu)?;
    let side = rows.min(columns);
    let (corner, dcorner) = (block(b, lu, 0..side, 0..side)?, block(b, dlu, 0..side, 0..side)?);
    let (l, u) = (unit_lower(b, corner)?, part(b, corner, LessOrEqual)?);
    let (dl, du) = (part(b, dcorner, Greater)?, part(b, dcorner, LessOrEqual)?);
    let (mut lower, mut upper) = (inner(b, l, dl)?, outer(b, du, u)?);
    let (dbelow, dright) =
        (block(b, dlu, side..rows, 0..side)?, block(b, dlu, 0..side, side..columns)?);
    if rows > side {
        let below = block(b, lu, side..rows, 0..side)?;
        let share = inner(b, below, dbelow)?;
        upper = b.sub(upper, share)?;
    }
    if columns > side {
        let right = block(b, lu, 0..side, side..columns)?;
        let share = outer(b, dright, right)?;
        lower = b.sub(lower, share)?;
    }
    let is_below = mask(b, corner, Greater)?;
    let s = b.select(is_below, lower, upper)?;
    let permuted = if columns > side {
        let left = UPPER.divide_by_transposed(b, s, corner)?;
        let whole = joined(b, [left, dright], 2)?;
        UNIT_LOWER.solve_transposed(b, corner, whole)?
    } else {
        let top = UNIT_LOWER.solve_transposed(b, corner, s)?;
        let whole = if rows > side { joined(b, [top, dbelow], 1)? } else { top };
        UPPER.divide_by_transposed(b, whole, corner)?
    };
    from_places(b, permuted, g.results[2])
}
