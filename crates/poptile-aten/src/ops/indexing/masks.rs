//! The ops on a mask's true elements whose results have a fixed shape. A running count of the mask
//! gives each of them its turn.

use poptile_graph::{DType, Result, TensorType, ValueId, broadcast_shapes, ensure};
use poptile_ir::BinaryOp::{self, Greater, GreaterOrEqual, NotEqual, Sub};
use poptile_ir::composite::{Compaction, Indexing, Reduction};
use poptile_ir::{Builder, CoreOp, ReduceOp};

use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::positions::{flattened, leading};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("masked_scatter(Tensor self, Tensor mask, Tensor source)", |b, a| {
        let (x, mask) = (a.this()?, a.tensor("mask")?);
        let shape = broadcast_shapes(&b.shape(x), &b.shape(mask))?;
        let mask = b.broadcast(mask, &shape)?;
        let (flat, source) = (flattened(b, mask)?, flattened(b, a.tensor("source")?)?);
        let dealt = deal(b, source, 0, flat, Greater)?;
        let dealt = b.reshape(dealt, &shape)?;
        b.select(mask, dealt, x)
    })
    .with(RowMajor),
    op("nonzero_static(Tensor self, *, int size, int fill_value=-1)", nonzero).with(AnyLayout),
];

/// The shape of `x` with the axes that `mask` covers, from `first`, as one.
pub(super) fn joined_under(
    b: &Builder,
    x: ValueId,
    first: usize,
    mask: ValueId,
) -> Result<Vec<usize>> {
    let (shape, end) = (b.shape(x), first.saturating_add(b.ty(mask).rank()));
    let fits = shape.get(first..end) == Some(&b.ty(mask).shape);
    ensure!(fits, "the mask {} does not suit {} at axis {first}", b.ty(mask), b.ty(x));
    Ok([&shape[..first], &[b.ty(mask).elements()], &shape[end..]].concat())
}

/// `x[:, ..., mask] = values`, where the mask covers the axes from `first`.
pub(super) fn put_by_mask(
    b: &mut Builder,
    x: ValueId,
    first: usize,
    mask: ValueId,
    values: ValueId,
    accumulate: bool,
) -> Result<ValueId> {
    let (shape, table) = (b.shape(x), joined_under(b, x, first, mask)?);
    let (mask, given) = (b.cast(mask, DType::Bool)?, b.shape(values));
    ensure!(given.len() <= table.len(), "cannot write {} to {}", b.ty(values), b.ty(x));
    let mask = flattened(b, mask)?;
    let mut values = b.reshape(values, &[vec![1; table.len() - given.len()], given].concat())?;
    if b.size(values, first)? != 1 {
        values = deal(b, values, first, mask, NotEqual)?;
    }
    let (mut values, old) = (b.broadcast(values, &table)?, b.reshape(x, &table)?);
    if accumulate {
        values = b.add(old, values)?;
    }
    let mask = leading(b, mask, table.len() - first)?;
    let placed = b.select(mask, values, old)?;
    b.reshape(placed, &shape)
}

/// For each true element of the vector `mask`, the next slice of `source` across `axis`, and any
/// for the others. It is an error at run time if `fault` holds of their counts.
fn deal(
    b: &mut Builder,
    mut source: ValueId,
    axis: usize,
    mask: ValueId,
    fault: BinaryOp,
) -> Result<ValueId> {
    let (size, mut ty) = (b.size(source, axis)?, b.ty(source).clone());
    if size == 0 {
        ty.shape[axis] = 1;
        source = b.full(0, &ty)?;
    }
    let ones = b.cast(mask, DType::I64)?;
    let count = b.reduce(ReduceOp::Sum, ones, &[0])?;
    let (is_wrong, turns) = (b.with(fault, count, size as i64)?, turns(b, mask)?);
    b.check(is_wrong, &format!("the mask's true elements do not suit the {size} values given"))?;
    b.op(Indexing::Gather { axis }, &[source, turns])
}

/// For each true element of the vector `mask`, how many come before it; for the others, 0.
fn turns(b: &mut Builder, mask: ValueId) -> Result<ValueId> {
    ensure!(b.dtype(mask) == DType::Bool, "the mask is {}, not bool", b.dtype(mask));
    let ones = b.cast(mask, DType::I64)?;
    let counts = b.op(Reduction::CumSum { axis: 0 }, &[ones])?;
    let before = b.with(Sub, counts, 1)?;
    b.only_where(mask, before)
}

/// The first `size` rows of `nonzero`, and then the fill value.
fn nonzero(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, size, fill) = (a.this()?, a.get::<usize>("size")?, a.get::<i64>("fill_value")?);
    let (rank, rows) = (b.ty(x).rank(), b.iota(size)?);
    if rank == 0 || b.ty(x).elements() == 0 {
        return b.full(fill, &TensorType::new(DType::I64, [size, rank]));
    }
    let (columns, count) = coordinates(b, x)?;
    let (columns, is_spare) = (side_by_side(b, &columns)?, b.binary(GreaterOrEqual, rows, count)?);
    let rows = b.masked(rows, is_spare, 0)?;
    let found = b.op(Indexing::Gather { axis: 0 }, &[columns, rows])?;
    let is_spare = leading(b, is_spare, 2)?;
    b.masked(found, is_spare, fill)
}

/// Whether each element of `x` is not zero, in a row.
pub(super) fn as_flags(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let mask = b.cast(x, DType::Bool)?;
    flattened(b, mask)
}

/// The coordinates of those elements, as a vector for each axis, and their number. A scalar counts as a
/// vector.
pub(super) fn coordinates(b: &mut Builder, x: ValueId) -> Result<(Vec<ValueId>, ValueId)> {
    let flags = as_flags(b, x)?;
    let [positions, count] = b.op_with_results(Compaction::TruePositions, &[flags])?;
    Ok((b.unravel(positions, &b.shape(x))?, count))
}

/// Vectors as the columns of a matrix.
pub(super) fn side_by_side(b: &mut Builder, vectors: &[ValueId]) -> Result<ValueId> {
    let columns = vectors.iter().map(|&x| leading(b, x, 2)).collect::<Result<Vec<_>>>()?;
    b.op(CoreOp::Concat { axis: 1 }, &columns)
}
