//! Parts and products of stacks of matrices.

use std::ops::Range as Span;

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure, invalid};

use crate::BinaryOp::{Add, Equal, Greater, LessOrEqual, NotEqual, Or, Rem};
use crate::{BinaryOp, Builder, CoreOp, ReduceOp};

/// Rows and columns are counted in `f32`, which the vector unit can compare and reduce.
const LONGEST: usize = 1 << (f32::MANTISSA_DIGITS - 1);

/// The count of matrices, and the rows and columns of each.
pub(super) fn sizes(b: &Builder, x: ValueId) -> Result<[usize; 3]> {
    let sizes: [usize; 3] =
        b.shape(x).try_into().map_err(|_| invalid!("{} is not a stack of matrices", b.ty(x)))?;
    ensure!(sizes[1] <= LONGEST, "a solver takes matrices of at most {LONGEST} rows");
    Ok(sizes)
}

/// The count and the side of square matrices.
pub(super) fn square(b: &Builder, x: ValueId) -> Result<[usize; 2]> {
    let [count, rows, columns] = sizes(b, x)?;
    ensure!(rows == columns, "the matrices of {} are not square", b.ty(x));
    Ok([count, rows])
}

pub(super) fn transposed(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    b.swap_axes(x, 1, 2)
}

/// `x · y`
pub(super) fn product(b: &mut Builder, x: ValueId, y: ValueId) -> Result<ValueId> {
    b.op(CoreOp::Dot, &[x, y])
}

/// `xᵀ · y`
pub(super) fn inner(b: &mut Builder, x: ValueId, y: ValueId) -> Result<ValueId> {
    let x = transposed(b, x)?;
    product(b, x, y)
}

/// `x · yᵀ`
pub(super) fn outer(b: &mut Builder, x: ValueId, y: ValueId) -> Result<ValueId> {
    let y = transposed(b, y)?;
    product(b, x, y)
}

/// `0, 1, ..., size - 1` in `f32`, along one of three axes.
pub(super) fn numbers(b: &mut Builder, size: usize, axis: usize) -> Result<ValueId> {
    let (numbers, mut shape) = (b.counting(size, DType::F32, 0)?, [1; 3]);
    shape[axis] = size;
    b.reshape(numbers, &shape)
}

/// Where `row op column` holds in the matrices of `x`. So `Greater` is below the diagonal.
pub(super) fn mask(b: &mut Builder, x: ValueId, op: BinaryOp) -> Result<ValueId> {
    let [_, rows, columns] = sizes(b, x)?;
    let (row, column) = (numbers(b, rows, 1)?, numbers(b, columns, 2)?);
    b.binary(op, row, column)
}

/// `x` where `row op column` holds, and zeros elsewhere.
pub(super) fn part(b: &mut Builder, x: ValueId, op: BinaryOp) -> Result<ValueId> {
    let is_kept = mask(b, x, op)?;
    b.only_where(is_kept, x)
}

/// The symmetric matrices that have the lower triangles of `x`.
pub(super) fn mirrored(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (is_below, mirror) = (mask(b, x, Greater)?, transposed(b, x)?);
    b.select(is_below, x, mirror)
}

/// Ones on the diagonal and zeros elsewhere, in the type of `x`.
pub(super) fn identity_like(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let is_diagonal = mask(b, x, Equal)?;
    let ones = b.cast(is_diagonal, b.dtype(x))?;
    b.broadcast(ones, &b.shape(x))
}

/// What lies below the diagonal of `x`, under a diagonal of ones.
pub(super) fn unit_lower(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (is_below, identity) = (mask(b, x, Greater)?, identity_like(b, x)?);
    b.select(is_below, x, identity)
}

/// The diagonals, as columns.
pub(super) fn diagonal(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let [_, rows, columns] = sizes(b, x)?;
    let side = rows.min(columns);
    let corner = block(b, x, 0..side, 0..side)?;
    let alone = part(b, corner, Equal)?;
    b.reduce(ReduceOp::Sum, alone, &[2])
}

pub(super) fn block(
    b: &mut Builder,
    x: ValueId,
    rows: Span<usize>,
    columns: Span<usize>,
) -> Result<ValueId> {
    let x = b.slice(x, 1, Range::dense(rows.start, rows.len()))?;
    b.slice(x, 2, Range::dense(columns.start, columns.len()))
}

pub(super) fn joined(b: &mut Builder, parts: [ValueId; 2], axis: usize) -> Result<ValueId> {
    b.op(CoreOp::Concat { axis }, &parts)
}

/// Zeros of the dtype of `like`.
pub(super) fn zeros(b: &mut Builder, like: ValueId, shape: &[usize]) -> Result<ValueId> {
    b.full(0, &TensorType::new(b.dtype(like), shape))
}

/// `x`, with ones for its zeros, for a division whose result is not needed there.
pub(super) fn nonzero(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let is_zero = b.with(Equal, x, 0)?;
    b.masked(x, is_zero, 1)
}

pub(super) fn failed_pivot(b: &mut Builder, x: &[ValueId], positive: bool) -> Result<ValueId> {
    let pivots = diagonal(b, x[0])?;
    let [count, side, _] = sizes(b, pivots)?;
    if side == 0 {
        return b.full(0, &TensorType::new(DType::I32, [count]));
    }
    let has_failed = if positive {
        let (is_low, is_nan) =
            (b.with(LessOrEqual, pivots, 0)?, b.binary(NotEqual, pivots, pivots)?);
        b.binary(Or, is_low, is_nan)?
    } else {
        b.with(Equal, pivots, 0)?
    };
    let (positions, past) = (numbers(b, side, 1)?, b.scalar(side as i64, DType::F32)?);
    let candidates = b.select(has_failed, positions, past)?;
    let first = b.reduce(ReduceOp::Min, candidates, &[1])?;
    let first = b.cast(first, DType::I32)?;
    // Counted from 1, the position past the end wraps to 0.
    let first = b.with(Add, first, 1)?;
    let info = b.with(Rem, first, side as i64 + 1)?;
    b.reshape(info, &[count])
}
