//! The Cholesky factorization.

use poptile_graph::{Result, ValueId};

use super::Solver;
use super::matrices::{inner, mirrored, outer, product, sizes, square, transposed};
use super::sweep::{Column, Method, Step, Swept, sweep};
use super::triangular::LOWER;
use crate::BinaryOp::{And, Equal, Greater, Mul};
use crate::{Backward, Builder, Pads, UnaryOp};

pub(super) fn factor(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    if square(b, x[0])?.contains(&0) {
        return Ok(x[0]);
    }
    let symmetric = mirrored(b, x[0])?;
    Ok(sweep(b, symmetric, &Method { step, change, swaps: false })?.columns)
}

fn step(b: &mut Builder, at: &Column) -> Result<Step> {
    let (is_diagonal, is_below) = (b.with(Equal, at.depths, 0)?, b.with(Greater, at.depths, 0)?);
    let row = at.pick(b, at.panel, is_diagonal)?;
    let pivot = at.head(b, row)?;
    let (is_positive, one) = (b.with(Greater, pivot, 0)?, b.scalar(1, b.dtype(pivot))?);
    let positive = b.select(is_positive, pivot, one)?;
    let root = b.unary(UnaryOp::Sqrt, positive)?;

    let is_used = b.binary(And, is_below, is_positive)?;
    let below = b.only_where(is_used, at.column)?;
    let (below, row) = (b.div(below, root)?, b.div(row, root)?);
    let diagonal = b.select(is_positive, root, pivot)?;
    let column = b.select(is_diagonal, diagonal, below)?;
    Ok(Step { change: [below, row], column, depths: at.depths, note: pivot })
}

fn change(b: &mut Builder, matrices: ValueId, panel: &Swept) -> Result<ValueId> {
    let [_, rows, columns] = sizes(b, matrices)?;
    let padded = b.pad(panel.columns, Pads(vec![[0, columns - rows], [0, 0]]), 0)?;
    outer(b, panel.columns, padded)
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
