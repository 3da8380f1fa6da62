//! Picking elements by a tensor of indices. An index out of range is an error at run time.

use poptile_graph::{DType, Result, ValueId, ensure, unsupported};
use poptile_ir::BinaryOp::{Add, Less, Mul};
use poptile_ir::Builder;
use poptile_ir::composite::Indexing;

use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    // The last three arguments bear on the gradient alone.
    op(
        "embedding(Tensor weight, Tensor indices, int padding_idx=-1, \
         bool scale_grad_by_freq=False, bool ~sparse)",
        |b, a| {
            let (table, indices) = (a.this()?, a.tensor("indices")?);
            a.get::<i64>("padding_idx").and(a.get::<bool>("scale_grad_by_freq"))?;
            ensure!(b.ty(table).rank() == 2, "the weight is {}, not a matrix", b.ty(table));
            b.op(Indexing::Gather { axis: 0 }, &[table, indices])
        },
    )
    .with(RowMajor),
    op("index_select(Tensor self, int dim, Tensor index)", |b, a| {
        let (x, index) = (at_least_vector(b, a.this()?)?, at_least_vector(b, a.tensor("index")?)?);
        ensure!(b.ty(index).rank() == 1, "the index is {}, not a vector", b.ty(index));
        let picked =
            b.op(Indexing::Gather { axis: a.axis("dim", b.ty(x).rank())? }, &[x, index])?;
        if b.ty(a.this()?).rank() == 0 { b.reshape(picked, &[]) } else { Ok(picked) }
    })
    .with(RowMajor),
    op("gather(Tensor self, int dim, Tensor index, *, bool ~sparse_grad)", |b, a| {
        let (x, index) = (at_least_vector(b, a.this()?)?, at_least_vector(b, a.tensor("index")?)?);
        let axis = a.axis("dim", b.ty(x).rank())?;
        let picked = b.op(Indexing::GatherElements { axis }, &[x, index])?;
        b.reshape(picked, &b.shape(a.tensor("index")?))
    })
    .with(RowMajor),
    op("index(Tensor self, Tensor?[] indices)", index).with(AnyLayout),
];

fn at_least_vector(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if b.ty(x).rank() == 0 { b.reshape(x, &[1]) } else { Ok(x) }
}

/// NumPy's advanced indexing. The indexed axes are joined into one, which the indices' axes replace:
/// where they were if they are neighbours, and else at the front.
fn index(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, given) = (a.this()?, a.optional_tensors("indices")?);
    let shape = b.shape(x);
    ensure!(given.len() <= shape.len(), "{} indices are too many for {}", given.len(), b.ty(x));
    let indexed: Vec<_> = (0..given.len()).filter(|&axis| given[axis].is_some()).collect();
    let mut joined = None;
    for (&axis, &indices) in indexed.iter().zip(given.iter().flatten()) {
        let mut position = wrapped(b, indices, shape[axis])?;
        if indexed.len() > 1 {
            // Looking each index up in `0..size` checks it, which the joined one cannot do.
            let positions = b.iota(shape[axis])?;
            position = b.op(Indexing::Gather { axis: 0 }, &[positions, position])?;
        }
        if let Some(outer) = joined {
            let offset = b.with(Mul, outer, shape[axis] as i64)?;
            position = b.add(offset, position)?;
        }
        joined = Some(position);
    }
    let joined = joined.ok_or_else(|| poptile_graph::invalid!("no index is given"))?;

    let are_neighbours = indexed.windows(2).all(|pair| pair[0] + 1 == pair[1]);
    let axis = if are_neighbours { indexed[0] } else { 0 };
    let others: Vec<_> = (0..shape.len()).filter(|axis| !indexed.contains(axis)).collect();
    let table = b.transpose(x, &[&others[..axis], &indexed, &others[axis..]].concat())?;
    let mut sizes: Vec<_> = others.iter().map(|&axis| shape[axis]).collect();
    sizes.insert(axis, indexed.iter().map(|&axis| shape[axis]).product());
    let table = b.reshape(table, &sizes)?;
    b.op(Indexing::Gather { axis }, &[table, joined])
}

/// `indices` in `i64`, with the negative ones counted from the end of an axis of `size`.
fn wrapped(b: &mut Builder, indices: ValueId, size: usize) -> Result<ValueId> {
    if matches!(b.dtype(indices), DType::Bool | DType::U8) {
        return Err(unsupported!(
            "indexing with a mask gives a shape that depends on data; use where or masked_fill"
        ));
    }
    ensure!(b.dtype(indices).is_integer(), "cannot index with {}", b.ty(indices));
    let indices = b.cast(indices, DType::I64)?;
    let (is_negative, from_end) = (b.with(Less, indices, 0)?, b.with(Add, indices, size as i64)?);
    b.select(is_negative, from_end, indices)
}
