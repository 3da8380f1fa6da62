//! The Cholesky factorization.

use poptile_graph::{Result, ValueId};

use super::Solver;
use super::matrices::{inner, mask, mirrored, outer, part, product, sizes, square, transposed};
use super::sweep::{Column, Method, Step, Swept, sweep};
use super::triangular::LOWER;
use crate::BinaryOp::{Equal, Greater, GreaterOrEqual, Mul};
use crate::{Backward, Builder, Pads, UnaryOp};

pub(super) fn factor(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    if square(b, x[0])?.contains(&0) {
        return Ok(x[0]);
    }
    let symmetric = mirrored(b, x[0])?;
    let swept = sweep(b, symmetric, &Method { step, change, swaps: false })?;
    let (pivots, is_positive) = (swept.notes, b.with(Greater, swept.notes, 0)?);
    let one = b.scalar(1, b.dtype(pivots))?;
    let positive = b.select(is_positive, pivots, one)?;
    let roots = b.unary(UnaryOp::Sqrt, positive)?;
    let (below, is_diagonal) = (part(b, swept.columns, Greater)?, mask(b, x[0], Equal)?);
    let (below, diagonal) = (b.div(below, roots)?, b.select(is_positive, roots, pivots)?);
    b.select(is_diagonal, diagonal, below)
}

/// `x / √pivots`, or zeros for a pivot that is not positive, so that its column changes no other.
fn in_roots(b: &mut Builder, x: ValueId, pivots: ValueId) -> Result<ValueId> {
    let is_positive = b.with(Greater, pivots, 0)?;
    let infinity = b.scalar(f64::INFINITY, b.dtype(x))?;
    let squares = b.select(is_positive, pivots, infinity)?;
    let factors = b.unary(UnaryOp::Rsqrt, squares)?;
    b.mul(x, factors)
}

/// The column and the row are scaled alike, since any drift from symmetry costs accuracy. The note
/// is the pivot. The finished columns are divided by their roots after the loop, all at once.
fn step(b: &mut Builder, at: &Column) -> Result<Step> {
    let row = at.pick(b, at.panel, at.depths)?;
    let pivot = at.head(b, row)?;
    // In these shapes, the scaling takes no vertex but the row's and the panel's.
    let (pivots, column) =
        (b.broadcast(pivot, &b.shape(row))?, b.broadcast(at.column, &b.shape(at.panel))?);
    let change = [in_roots(b, column, pivots)?, in_roots(b, row, pivots)?];
    Ok(Step { change, column: at.column, depths: at.depths, note: pivot })
}

fn change(b: &mut Builder, matrices: ValueId, panel: &Swept) -> Result<ValueId> {
    let ([_, rows, columns], depths) = (sizes(b, matrices)?, panel.own_depths(b)?);
    let is_lower = b.with(GreaterOrEqual, depths, 0)?;
    let lower = b.only_where(is_lower, panel.columns)?;
    let l = in_roots(b, lower, panel.notes)?;
    let padded = b.pad(l, Pads(vec![[0, columns - rows], [0, 0]]), 0)?;
    outer(b, l, padded)
}

/// `l⁻ᵀ · s · l⁻¹ / 2`, where `s` is symmetric and has the lower triangle of `lᵀ · dl`.
pub(super) fn gradient(b: &mut Builder, g: &Backward) -> Result<ValueId> {
    let l = g.results[0];
    let s = inner(b, l, g.gradient())?;
    let s = mirrored(b, s)?;
    let half = b.with(Mul, s, 0.5)?;
    let left = LOWER.solve_transposed(b, l, half)?;
    let right = transposed(b, left)?;
    LOWER.solve_transposed(b, l, right)
}

pub(super) fn solve(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let halfway = LOWER.solve(b, x[0], x[1])?;
    LOWER.solve_transposed(b, x[0], halfway)
}

/// As in PyTorch, this takes `l` for a full matrix, so its upper triangle has a gradient too.
pub(super) fn solve_gradient(b: &mut Builder, g: &Backward) -> Result<[ValueId; 2]> {
    let l = g.operands[0];
    let of_right = b.op(Solver::CholeskySolve, &[l, g.gradient()])?;
    let one_way = outer(b, of_right, g.results[0])?;
    let other_way = transposed(b, one_way)?;
    let both = b.add(one_way, other_way)?;
    let negated = b.unary(UnaryOp::Neg, both)?;
    Ok([product(b, negated, l)?, of_right])
}
