//! Preparing indices and the tensors that they index.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::BinaryOp::{Add, Less};
use poptile_ir::Builder;

use crate::ops::Args;

/// The argument `name`, which must have a dtype that PyTorch takes for indices.
pub(crate) fn indices(b: &Builder, a: &Args, name: &str) -> Result<ValueId> {
    let given = a.tensor(name)?;
    let is_index = matches!(b.dtype(given), DType::I32 | DType::I64);
    ensure!(is_index, "`{name}` is {}, but must be i32 or i64", b.ty(given));
    Ok(given)
}

/// `indices` in `i64`, with the negative ones counted from the end of an axis of `size`.
pub(super) fn wrapped(b: &mut Builder, indices: ValueId, size: usize) -> Result<ValueId> {
    ensure!(b.dtype(indices).is_integer(), "cannot index with {}", b.ty(indices));
    let indices = b.cast(indices, DType::I64)?;
    let (is_negative, from_end) = (b.with(Less, indices, 0)?, b.with(Add, indices, size as i64)?);
    b.select(is_negative, from_end, indices)
}

/// The first argument and its axis `dim`. PyTorch lets a scalar stand for a vector of one element.
pub(crate) fn along(b: &mut Builder, a: &Args) -> Result<(ValueId, usize)> {
    let x = at_least_vector(b, a.this()?)?;
    Ok((x, a.axis("dim", b.ty(x).rank())?))
}

pub(crate) fn at_least_vector(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if b.ty(x).rank() == 0 { b.reshape(x, &[1]) } else { Ok(x) }
}

pub(crate) fn flattened(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    b.reshape(x, &[b.ty(x).elements()])
}

/// `x` in the shape of the first argument.
pub(crate) fn like_this(b: &mut Builder, a: &Args, x: ValueId) -> Result<ValueId> {
    b.reshape(x, &b.shape(a.this()?))
}

/// `x` with axes of size 1 after its own, up to `rank`.
pub(crate) fn leading(b: &mut Builder, x: ValueId, rank: usize) -> Result<ValueId> {
    let mut shape = b.shape(x);
    shape.resize(rank.max(shape.len()), 1);
    b.reshape(x, &shape)
}
