//! Solutions, inverses and determinants, from a matrix and its LU factors.

use poptile_graph::{DType, Result, ValueId, ensure};

use super::Solver;
use super::matrices::{diagonal, identity_like, inner, mask, outer, square};
use crate::BinaryOp::{Add, And, Equal, NotEqual};
use crate::{Backward, Builder, ReduceOp, UnaryOp};

/// The gradients of a matrix and of its factors, which have none.
fn of_matrix(gradient: ValueId) -> [Option<ValueId>; 2] {
    [Some(gradient), None]
}

fn ensure_factors(b: &Builder, a: ValueId, lu: ValueId) -> Result<[usize; 2]> {
    ensure!(b.ty(a) == b.ty(lu), "{} cannot be the factors of {}", b.ty(lu), b.ty(a));
    square(b, a)
}

pub(super) fn solve(b: &mut Builder, x: &[ValueId], transposed: bool) -> Result<ValueId> {
    ensure_factors(b, x[0], x[1])?;
    b.op(Solver::LuSolve { transposed }, &x[1..])
}

pub(super) fn solve_gradient(
    b: &mut Builder,
    g: &Backward,
    transposed: bool,
) -> Result<[Option<ValueId>; 4]> {
    let operands = [&g.operands[..3], &[g.gradient()]].concat();
    let of_right = b.op(Solver::Solve { transposed: !transposed }, &operands)?;
    let (negated, x) = (b.unary(UnaryOp::Neg, of_right)?, g.results[0]);
    let gradient = if transposed { outer(b, x, negated)? } else { outer(b, negated, x)? };
    Ok([Some(gradient), None, None, Some(of_right)])
}

pub(super) fn invert(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let identity = identity_like(b, x[0])?;
    solve(b, &[x[0], x[1], x[2], identity], false)
}

/// `-yᵀ · dy · yᵀ`
pub(super) fn invert_gradient(b: &mut Builder, g: &Backward) -> Result<[Option<ValueId>; 2]> {
    let negated = b.unary(UnaryOp::Neg, g.gradient())?;
    let left = inner(b, g.results[0], negated)?;
    outer(b, left, g.results[0]).map(of_matrix)
}

/// The diagonal of `u`, `[count, side]`, with its sign changed for each swap of rows.
fn signed_diagonal(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let shape = ensure_factors(b, x[0], x[1])?;
    let elements = diagonal(b, x[1])?;
    let (elements, row) = (b.reshape(elements, &shape)?, b.counting(shape[1], DType::I32, 0)?);
    let own = b.with(Add, row, 1)?;
    let (is_swapped, negated) = (b.binary(NotEqual, x[2], own)?, b.unary(UnaryOp::Neg, elements)?);
    b.select(is_swapped, negated, elements)
}

/// One result for each row of `x`.
fn reduced(b: &mut Builder, op: ReduceOp, x: ValueId) -> Result<ValueId> {
    let column = b.reduce(op, x, &[1])?;
    b.regroup(column, 1..2, &[])
}

pub(super) fn determinant(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let elements = signed_diagonal(b, x)?;
    reduced(b, ReduceOp::Prod, elements)
}

/// `a⁻ᵀ`, times one number for each matrix. Scaling first keeps that in range where the inverse
/// alone is not.
fn scaled_inverse(
    b: &mut Builder,
    [a, lu, places]: [ValueId; 3],
    scales: ValueId,
) -> Result<ValueId> {
    let (identity, scales) = (identity_like(b, a)?, b.regroup(scales, 1..1, &[1, 1])?);
    let scaled = b.mul(identity, scales)?;
    b.op(Solver::Solve { transposed: true }, &[a, lu, places, scaled])
}

/// `dy · y · a⁻ᵀ`. As in PyTorch, that is zero for a singular matrix of more than one element.
pub(super) fn determinant_gradient(b: &mut Builder, g: &Backward) -> Result<[Option<ValueId>; 2]> {
    let (a, lu, places) = (g.operands[0], g.operands[1], g.operands[3]);
    if b.size(a, 1)? == 1 {
        return b.reshape(g.gradient(), &b.shape(a)).map(of_matrix);
    }
    let (is_diagonal, is_zero) = (mask(b, lu, Equal)?, b.with(Equal, lu, 0)?);
    let is_zero_pivot = b.binary(And, is_diagonal, is_zero)?;
    let (regular, scales) = (b.masked(lu, is_zero_pivot, 1)?, b.mul(g.gradient(), g.results[0])?);
    scaled_inverse(b, [a, regular, places], scales).map(of_matrix)
}

pub(super) fn signed_log(b: &mut Builder, x: &[ValueId]) -> Result<[ValueId; 2]> {
    let elements = signed_diagonal(b, x)?;
    let (signs, magnitudes) = (b.unary(UnaryOp::Sign, elements)?, b.unary(UnaryOp::Abs, elements)?);
    let logarithms = b.unary(UnaryOp::Log, magnitudes)?;
    Ok([reduced(b, ReduceOp::Prod, signs)?, reduced(b, ReduceOp::Sum, logarithms)?])
}

pub(super) fn signed_log_gradient(b: &mut Builder, g: &Backward) -> Result<[Option<ValueId>; 2]> {
    let Some(scales) = g.gradients[1] else { return Ok([None; 2]) };
    scaled_inverse(b, [g.operands[0], g.operands[1], g.operands[3]], scales).map(of_matrix)
}
