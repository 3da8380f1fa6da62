//! The ops on a mask's true elements whose results have a fixed shape. A running count of the mask
//! gives each of them its turn.

use poptile_graph::{DType, Range, Result, TensorType, ValueId, broadcast_shapes, ensure};
use poptile_ir::BinaryOp::{self, Div, Greater, Less, Min, NotEqual, Rem, Sub};
use poptile_ir::composite::{Indexing, Reduction};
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

/// `x[:, ..., mask] = values`, where the mask covers the axes from `first`.
pub(super) fn put_by_mask(
    b: &mut Builder,
    x: ValueId,
    first: usize,
    mask: ValueId,
    values: ValueId,
    accumulate: bool,
) -> Result<ValueId> {
    let (shape, end) = (b.shape(x), first + b.ty(mask).rank());
    let fits = shape.get(first..end) == Some(&b.ty(mask).shape);
    ensure!(fits, "the mask {} does not suit {} at axis {first}", b.ty(mask), b.ty(x));
    let table = [&shape[..first], &[b.ty(mask).elements()], &shape[end..]].concat();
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
    let (is_wrong, turns) = (b.with(fault, count, size as i64)?, turns(b, mask, 0)?);
    b.check(is_wrong, &format!("the mask's true elements do not suit the {size} values given"))?;
    b.op(Indexing::Gather { axis }, &[source, turns])
}

/// For each true element of the vector `mask`, how many come before it; for the others, `otherwise`.
fn turns(b: &mut Builder, mask: ValueId, otherwise: usize) -> Result<ValueId> {
    ensure!(b.dtype(mask) == DType::Bool, "the mask is {}, not bool", b.dtype(mask));
    let ones = b.cast(mask, DType::I64)?;
    let counts = b.op(Reduction::CumSum { axis: 0 }, &[ones])?;
    let (before, otherwise) = (b.with(Sub, counts, 1)?, b.scalar(otherwise as i64, DType::I64)?);
    b.select(mask, before, otherwise)
}

/// Each element's flat position goes to the row of its turn, or to a spare one after those.
fn nonzero(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, size, fill) = (a.this()?, a.get::<usize>("size")?, a.get::<i64>("fill_value")?);
    let ty = b.ty(x).clone();
    if ty.rank() == 0 || ty.elements() == 0 {
        return b.full(fill, &TensorType::new(DType::I64, [size, ty.rank()]));
    }
    let mask = b.cast(x, DType::Bool)?;
    let mask = flattened(b, mask)?;
    let rows = turns(b, mask, size)?;
    let (rows, positions) = (b.with(Min, rows, size as i64)?, b.iota(ty.elements())?);
    let none = b.full(-1, &TensorType::new(DType::I64, [size + 1]))?;
    let scatter = Indexing::ReduceIntoSlices { axis: 0, op: ReduceOp::Max };
    let found = b.op(scatter, &[none, rows, positions])?;
    let found = b.slice(found, 0, Range::dense(0, size))?;
    let found = b.reshape(found, &[size, 1])?;
    let (mut columns, mut stride) = (Vec::new(), ty.elements());
    for extent in ty.shape {
        stride /= extent;
        let steps = b.with(Div, found, stride as i64)?;
        columns.push(b.with(Rem, steps, extent as i64)?);
    }
    let (coordinates, is_spare) =
        (b.op(CoreOp::Concat { axis: 1 }, &columns)?, b.with(Less, found, 0)?);
    b.masked(coordinates, is_spare, fill)
}
