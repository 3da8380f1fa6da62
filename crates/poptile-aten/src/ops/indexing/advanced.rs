//! NumPy's advanced indexing, by a tensor of indices for each of several axes.

use poptile_graph::{DType, Result, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Max, Min, Mul};
use poptile_ir::composite::Indexing;
use poptile_ir::{Builder, ReduceOp, UnaryOp};

use super::masks::put_by_mask;
use super::selection::pick_by_mask;
use crate::ops::Aliasing::AnyLayout;
use crate::ops::positions::wrapped;
use crate::ops::{Args, Entry, op};
use crate::strides::inverse;

pub(super) const OPS: &[Entry] = &[
    op("index(Tensor self, Tensor?[] indices)", index).with(AnyLayout).selecting(),
    op("_unsafe_index(Tensor self, Tensor?[] indices)", index).with(AnyLayout).selecting(),
    op(
        "index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)",
        index_put,
    ),
    op(
        "_unsafe_index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)",
        index_put,
    ),
    op(
        "_index_put_impl(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False, \
         bool ~unsafe)",
        index_put,
    ),
    op("_unsafe_masked_index(Tensor self, Tensor mask, Tensor?[] indices, Scalar fill)", |b, a| {
        let (mut x, given) = (a.this()?, clamped(b, a)?);
        let fill = a.operand("fill")?.to_exactly(b, b.dtype(x))?;
        if b.ty(x).elements() == 0 {
            let is_indexed = |axis| given.get(axis).is_some_and(Option::is_some);
            let size = |(axis, size): (usize, usize)| size.max(is_indexed(axis).into());
            x = b.broadcast(
                fill,
                &b.shape(x).into_iter().enumerate().map(size).collect::<Vec<_>>(),
            )?;
        }
        let picked = Joined::new(b, x, &given)?.pick(b)?;
        b.select(a.tensor("mask")?, picked, fill)
    })
    .with(AnyLayout),
    op(
        "_unsafe_masked_index_put_accumulate(Tensor self, Tensor mask, Tensor?[] indices, \
         Tensor values)",
        |b, a| {
            let (x, given) = (a.this()?, clamped(b, a)?);
            let is_left_out = b.unary(UnaryOp::Not, a.tensor("mask")?)?;
            let values = b.masked(a.tensor("values")?, is_left_out, 0)?;
            if b.ty(x).elements() == 0 {
                return Ok(x);
            }
            Joined::new(b, x, &given)?.place(b, values, Some(ReduceOp::Sum))
        },
    ),
];

fn index(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let given = a.optional_tensors("indices")?;
    match lone_mask(b, &given) {
        Some((first, mask)) => pick_by_mask(b, a, a.this()?, first, mask),
        None => Joined::new(b, a.this()?, &given)?.pick(b),
    }
}

/// The first axis that a mask covers, and the mask, if there is no other index.
fn lone_mask(b: &Builder, given: &[Option<ValueId>]) -> Option<(usize, ValueId)> {
    let present: Vec<_> = (0..).zip(given).filter_map(|(at, &index)| Some((at, index?))).collect();
    if let [(first, mask)] = present[..] { is_mask(b, mask).then_some((first, mask)) } else { None }
}

fn index_put(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, given, accumulate) = (a.this()?, a.optional_tensors("indices")?, a.get("accumulate")?);
    let mut values = a.tensor("values")?;
    if b.ty(values).elements() == 1 {
        values = b.reshape(values, &[])?;
        values = b.cast(values, b.dtype(x))?;
    }
    match lone_mask(b, &given) {
        Some((first, mask)) => put_by_mask(b, x, first, mask, values, accumulate),
        None => Joined::new(b, x, &given)?.place(b, values, sum_or_replace(accumulate)),
    }
}

pub(super) fn sum_or_replace(accumulate: bool) -> Option<ReduceOp> {
    accumulate.then_some(ReduceOp::Sum)
}

fn is_mask(b: &Builder, index: ValueId) -> bool {
    matches!(b.dtype(index), DType::Bool | DType::U8)
}

/// The indices, each brought into the range of its axis.
fn clamped(b: &mut Builder, a: &Args) -> Result<Vec<Option<ValueId>>> {
    let mut given = a.optional_tensors("indices")?;
    for (axis, index) in given.iter_mut().enumerate() {
        let Some(index) = index else { continue };
        let size = b.size(a.this()?, axis)?.max(1) as i64;
        ensure!(b.dtype(*index).is_integer(), "cannot index with {}", b.ty(*index));
        *index = b.with(Max, *index, -size)?;
        *index = b.with(Min, *index, size - 1)?;
    }
    Ok(given)
}

/// A tensor with its indexed axes joined into one, which the indices' axes replace: where they were
/// if they are neighbours, and else at the front.
struct Joined {
    table: ValueId,
    axis: usize,
    indices: ValueId,
    /// The tensor's axes in the table's order, and their sizes.
    order: Vec<usize>,
    sizes: Vec<usize>,
}

impl Joined {
    fn new(b: &mut Builder, x: ValueId, given: &[Option<ValueId>]) -> Result<Joined> {
        let shape = b.shape(x);
        ensure!(given.len() <= shape.len(), "{} indices are too many for {}", given.len(), b.ty(x));
        let indexed: Vec<_> = (0..given.len()).filter(|&axis| given[axis].is_some()).collect();
        let mut joined = None;
        for (&axis, &indices) in indexed.iter().zip(given.iter().flatten()) {
            ensure!(
                !is_mask(b, indices),
                "a mask beside other indices must be given as its positions"
            );
            let mut position = wrapped(b, indices, shape[axis])?;
            if indexed.len() > 1 && shape[axis] > 0 {
                // A lookup in `0..size` checks each index's bounds. The combined index would hide a fault.
                let positions = b.iota(shape[axis])?;
                position = b.op(Indexing::Gather { axis: 0 }, &[positions, position])?;
            }
            if let Some(outer) = joined {
                let offset = b.with(Mul, outer, shape[axis] as i64)?;
                position = b.add(offset, position)?;
            }
            joined = Some(position);
        }
        let indices = joined.ok_or_else(|| invalid!("no index is given"))?;

        let are_neighbours = indexed.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        let axis = if are_neighbours { indexed[0] } else { 0 };
        let others: Vec<_> = (0..shape.len()).filter(|axis| !indexed.contains(axis)).collect();
        let order = [&others[..axis], &indexed, &others[axis..]].concat();
        let ordered = b.transpose(x, &order)?;
        let mut sizes: Vec<_> = others.iter().map(|&axis| shape[axis]).collect();
        sizes.insert(axis, indexed.iter().map(|&axis| shape[axis]).product());
        Ok(Joined {
            table: b.reshape(ordered, &sizes)?,
            axis,
            indices,
            order,
            sizes: b.shape(ordered),
        })
    }

    fn pick(self, b: &mut Builder) -> Result<ValueId> {
        b.op(Indexing::Gather { axis: self.axis }, &[self.table, self.indices])
    }

    fn place(self, b: &mut Builder, values: ValueId, op: Option<ReduceOp>) -> Result<ValueId> {
        let scatter = Indexing::scatter_slices(self.axis, op);
        let placed = b.op(scatter, &[self.table, self.indices, values])?;
        let ordered = b.reshape(placed, &self.sizes)?;
        b.transpose(ordered, &inverse(&self.order))
    }
}
