//! The QR factorization, by Householder reflections `1 - scale · v · vᵀ`.

use poptile_graph::{Result, ValueId, ensure, unsupported};

use super::Solver;
use super::matrices::{
    block, identity_like, inner, joined, nonzero, outer, part, product, sizes, transposed,
    unit_lower, zeros,
};
use super::sweep::{Column, Method, Step, Swept, sweep};
use super::triangular::UPPER;
use crate::BinaryOp::{Equal, Greater, Hypot, Less, LessOrEqual};
use crate::{Backward, Builder, Pads, ReduceOp, UnaryOp};

pub(super) fn householder(b: &mut Builder, x: &[ValueId]) -> Result<[ValueId; 2]> {
    let [count, rows, columns] = sizes(b, x[0])?;
    let side = rows.min(columns);
    if b.ty(x[0]).elements() == 0 {
        return Ok([x[0], zeros(b, x[0], &[count, side])?]);
    }
    let left = block(b, x[0], 0..rows, 0..side)?;
    let swept = sweep(b, left, &Method { step, change, swaps: false })?;
    let (mut reflectors, scales) = (swept.columns, b.reshape(swept.notes, &[count, side])?);
    if columns > side {
        let right = block(b, x[0], 0..rows, side..columns)?;
        let right = reflect(b, &[reflectors, scales, right], true)?;
        reflectors = joined(b, [reflectors, right], 2)?;
    }
    Ok([reflectors, scales])
}

pub(super) fn no_gradient(_: &mut Builder, _: &Backward) -> Result<ValueId> {
    Err(unsupported!("the op has no gradient, in PyTorch either; use torch.linalg.qr"))
}

/// The reflection of LAPACK's `larfg`: the diagonal element changes its sign, unless there are only
/// zeros below it. The step's note is the scale.
fn step(b: &mut Builder, at: &Column) -> Result<Step> {
    let (is_diagonal, is_below) = (b.with(Equal, at.depths, 0)?, b.with(Greater, at.depths, 0)?);
    let (old, below) = (at.pick(b, at.column, at.depths)?, b.only_where(is_below, at.column)?);
    let length = norm(b, below, at.rows)?;
    let (is_clear, whole) = (b.with(Equal, length, 0)?, b.binary(Hypot, old, length)?);
    let (is_negative, negated) = (b.with(Less, old, 0)?, b.unary(UnaryOp::Neg, whole)?);
    let new = b.select(is_negative, whole, negated)?;
    let new = b.select(is_clear, old, new)?;

    let (gap, divisor) = (b.sub(new, old)?, nonzero(b, new)?);
    let (scale, divisor) = (b.div(gap, divisor)?, b.sub(old, new)?);
    let divisor = nonzero(b, divisor)?;
    let tail = b.div(below, divisor)?;
    let vector = b.masked(tail, is_diagonal, 1)?;
    let terms = b.mul(at.panel, vector)?;
    let sums = b.reduce(ReduceOp::Sum, terms, &[at.rows])?;
    let row = b.mul(sums, scale)?;
    let column = b.select(is_diagonal, new, at.column)?;
    let column = b.select(is_below, tail, column)?;
    Ok(Step { change: [vector, row], column, depths: at.depths, note: scale })
}

/// The Euclidean norm, in units of the greatest element so that no square leaves the dtype's range.
fn norm(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let magnitudes = b.unary(UnaryOp::Abs, x)?;
    let greatest = b.reduce(ReduceOp::Max, magnitudes, &[axis])?;
    let unit = nonzero(b, greatest)?;
    let scaled = b.div(x, unit)?;
    let squares = b.mul(scaled, scaled)?;
    let sum = b.reduce(ReduceOp::Sum, squares, &[axis])?;
    let root = b.unary(UnaryOp::Sqrt, sum)?;
    b.mul(root, unit)
}

fn change(b: &mut Builder, matrices: ValueId, panel: &Swept) -> Result<ValueId> {
    let depths = panel.own_depths(b)?;
    let (is_diagonal, is_below) = (b.with(Equal, depths, 0)?, b.with(Greater, depths, 0)?);
    let tails = b.only_where(is_below, panel.columns)?;
    let (vectors, scales) = (b.masked(tails, is_diagonal, 1)?, transposed(b, panel.notes)?);
    reflected_part(b, vectors, scales, matrices, true)
}

/// What `x` loses to all the reflections, for a column of `scales`.
///
/// That is `v · w`, with a row of `w` for each reflection. It sees `x` less what the ones before it
/// took, which makes a triangular system of `scales · vᵀ · v`.
fn reflected_part(
    b: &mut Builder,
    vectors: ValueId,
    scales: ValueId,
    x: ValueId,
    starts_with_first: bool,
) -> Result<ValueId> {
    let (overlaps, shares) = (inner(b, vectors, vectors)?, inner(b, vectors, x)?);
    let system = [b.mul(overlaps, scales)?, b.mul(shares, scales)?];
    let w = b.op(Solver::TriangularSolve { upper: !starts_with_first, unit: true }, &system)?;
    product(b, vectors, w)
}

pub(super) fn reflect(b: &mut Builder, x: &[ValueId], transposed: bool) -> Result<ValueId> {
    let ([count, rows, columns], used) = (sizes(b, x[0])?, b.size(x[1], 1)?);
    let suits = b.shape(x[1]) == [count, used] && used <= rows.min(columns);
    ensure!(suits, "{} cannot be the scales of the reflectors {}", b.ty(x[1]), b.ty(x[0]));
    let vectors = block(b, x[0], 0..rows, 0..used)?;
    let (vectors, scales) = (unit_lower(b, vectors)?, b.reshape(x[1], &[count, used, 1])?);
    let change = reflected_part(b, vectors, scales, x[2], transposed)?;
    b.sub(x[2], change)
}

pub(super) fn factor(b: &mut Builder, x: &[ValueId], complete: bool) -> Result<[ValueId; 2]> {
    let [count, rows, columns] = sizes(b, x[0])?;
    let side = if complete { rows } else { rows.min(columns) };
    let [reflectors, scales] = householder(b, x)?;
    let like = zeros(b, x[0], &[count, rows, side])?;
    let (identity, r) = (identity_like(b, like)?, block(b, reflectors, 0..side, 0..columns)?);
    Ok([reflect(b, &[reflectors, scales, identity], false)?, part(b, r, LessOrEqual)?])
}

/// `q · dr + (q · s + e) · r⁻ᵀ`. With `y = qᵀ · dq - dr · rᵀ`, `s` is the lower triangle of `y - yᵀ`,
/// and `e` is the part of `dq` that no column of `q` has. Of a wide `r`, the left square is inverted.
pub(super) fn gradient(b: &mut Builder, g: &Backward, complete: bool) -> Result<ValueId> {
    let [_, rows, columns] = sizes(b, g.operands[0])?;
    if complete && rows > columns {
        return Err(unsupported!(
            "the complete QR factorization of a tall matrix has no gradient, in PyTorch either; \
             use mode=\"reduced\""
        ));
    }
    let (side, q, r) = (rows.min(columns), g.results[0], g.results[1]);
    let (dq, dr) = (g.gradient_or_zeros(b, 0)?, g.gradient_or_zeros(b, 1)?);
    let dr = part(b, dr, LessOrEqual)?;
    let (of_q, of_r) = (inner(b, q, dq)?, outer(b, dr, r)?);
    let y = b.sub(of_q, of_r)?;
    let mirror = transposed(b, y)?;
    let skew = b.sub(y, mirror)?;
    let s = part(b, skew, Greater)?;
    let sum = if rows > side {
        let s = b.sub(s, of_q)?;
        let turned = product(b, q, s)?;
        b.add(turned, dq)?
    } else {
        product(b, q, s)?
    };
    let corner = block(b, r, 0..side, 0..side)?;
    let left = UPPER.divide_by_transposed(b, sum, corner)?;
    let (left, direct) = (b.pad(left, Pads(vec![[0, columns - side]]), 0)?, product(b, q, dr)?);
    b.add(direct, left)
}
