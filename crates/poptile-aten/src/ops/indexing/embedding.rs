//! Embeddings, and bags of them.

use poptile_graph::{DType, Range, Result, Scalar, TensorType, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Add, And, Div, Equal, Greater, NotEqual, Or, Sub};
use poptile_ir::composite::{Annotation, Distance, Indexing};
use poptile_ir::{Builder, ReduceOp};

use super::scatter::mean;
use super::segments::offsets_passed;
use crate::ops::Aliasing::RowMajor;
use crate::ops::arguments::wrap_index;
use crate::ops::pointwise::marks::kept_wide;
use crate::ops::positions::{flattened, indices, leading, wrapped};
use crate::ops::{Args, Entry, many, op};

/// The ops differ in name, and in what a negative padding index means.
macro_rules! bag {
    ($name:literal, $padding:literal, $row:expr) => {
        many(
            concat!(
                $name,
                "(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, \
                 int mode=0, bool ~sparse, Tensor? per_sample_weights=None, \
                 bool include_last_offset=False, ",
                $padding,
                ")"
            ),
            |b, a| bags(b, a, $row(b, a)?),
        )
        .with(RowMajor)
    };
}

pub(super) const OPS: &[Entry] = &[
    op(
        "embedding(Tensor weight, Tensor indices, int padding_idx=-1, \
         bool scale_grad_by_freq=False, bool ~sparse)",
        |b, a| embed(b, a, indices(b, a, "indices")?, padding_row(b, a)?),
    )
    .with(RowMajor),
    op("embedding_renorm(Tensor self, Tensor indices, float max_norm, float norm_type)", renorm),
    op(
        "embedding_dense_backward(Tensor grad_output, Tensor indices, int num_weights, \
         int padding_idx, bool scale_grad_by_freq)",
        backward,
    )
    .with(RowMajor),
    bag!("embedding_bag", "int? padding_idx=None", wrapped_padding_row),
    bag!("_embedding_bag", "int padding_idx=-1", padding_row),
    bag!("_embedding_bag_forward_only", "int padding_idx=-1", padding_row),
];

/// A padding index that names no row has no effect.
fn padding_row(b: &Builder, a: &Args) -> Result<Option<i64>> {
    let rows = 0..b.size(a.this()?, 0)? as i64;
    Ok(Some(a.get("padding_idx")?).filter(|row| rows.contains(row)))
}

fn wrapped_padding_row(b: &Builder, a: &Args) -> Result<Option<i64>> {
    let (Some(given), rows) = (a.get("padding_idx")?, b.size(a.this()?, 0)?) else {
        return Ok(None);
    };
    let row = wrap_index(given, rows).ok_or_else(|| invalid!("the weight has no row {given}"))?;
    Ok(Some(row as i64))
}

fn embed(b: &mut Builder, a: &Args, indices: ValueId, padding: Option<i64>) -> Result<ValueId> {
    let (padding, by_frequency) = (padding.unwrap_or(-1), a.get("scale_grad_by_freq")?);
    b.op(Indexing::Embedding { padding, by_frequency }, &[a.this()?, indices])
}

/// `updates` combined into the `rows` of a new tensor of type `ty` that holds `start`.
fn collect(
    b: &mut Builder,
    (start, ty): (Scalar, TensorType),
    rows: ValueId,
    op: ReduceOp,
    updates: ValueId,
) -> Result<ValueId> {
    let start = b.full(start, &ty)?;
    b.op(Indexing::ReduceIntoSlices { axis: 0, op }, &[start, rows, updates])
}

/// How often each of `size` rows is named, as a column.
fn frequencies(b: &mut Builder, rows: ValueId, size: usize) -> Result<ValueId> {
    let one = b.scalar(1, DType::I32)?;
    collect(b, (Scalar::Int(0), TensorType::new(DType::I32, [size, 1])), rows, ReduceOp::Sum, one)
}

/// Shrinks the named rows whose norm is over the limit.
fn renorm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (table, limit) = (a.this()?, a.get::<f64>("max_norm")?);
    ensure!(b.ty(table).rank() == 2, "the weight is {}, not a matrix", b.ty(table));
    let index = flattened(b, indices(b, a, "indices")?)?;
    let index = wrapped(b, index, b.size(table, 0)?)?;
    let rows = b.op(Indexing::Gather { axis: 0 }, &[table, index])?;
    let (rows, order) = (b.widen(rows)?, a.real("norm_type")?);
    let norms = b.op(Distance::ReduceLp { axes: vec![1], keep: true, order }, &[rows])?;
    let (is_over, divisors) = (b.with(Greater, norms, limit)?, b.with(Add, norms, 1e-7)?);
    let factors = b.number_with(Div, limit, divisors)?;
    let shrunk = b.mul(rows, factors)?;
    let rows = b.select(is_over, shrunk, rows)?;
    let rows = b.cast(rows, b.dtype(table))?;
    b.op(Indexing::ScatterSlices { axis: 0 }, &[table, index, rows])
}

fn backward(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (given, index) = (b.ty(a.this()?).clone(), indices(b, a, "indices")?);
    let split = given.shape.split_last().filter(|(_, rows)| **rows == b.ty(index).shape);
    let (&width, _) =
        split.ok_or_else(|| invalid!("{given} is no gradient for {}", b.ty(index)))?;
    let (size, gradient) = (a.get("num_weights")?, b.widen(a.this()?)?);
    let ty = TensorType::new(b.dtype(gradient), [size, width]);
    let mut totals = collect(b, (Scalar::Int(0), ty), index, ReduceOp::Sum, gradient)?;
    if a.get("scale_grad_by_freq")? {
        let counts = frequencies(b, index, size)?;
        totals = mean(b, totals, counts)?;
    }
    let rows = b.positions(totals, 0)?;
    let is_padding = b.with(Equal, rows, a.get::<i64>("padding_idx")?)?;
    let totals = b.masked(totals, is_padding, 0)?;
    b.cast(totals, given.dtype)
}

/// The sum, mean or maximum of each bag, which is 0 if it is empty. Padding goes to a spare bag.
fn bags(b: &mut Builder, a: &Args, padding: Option<i64>) -> Result<Vec<ValueId>> {
    let (index, offsets) = (indices(b, a, "indices")?, indices(b, a, "offsets")?);
    let (&[count], &[starts]) = (&b.shape(index)[..], &b.shape(offsets)[..]) else {
        return Err(invalid!("the indices and the offsets must be vectors"));
    };
    let bags = starts.checked_sub(a.get::<bool>("include_last_offset")?.into());
    let bags = bags.ok_or_else(|| invalid!("`include_last_offset` needs an offset"))?;
    let table = b.ty(a.this()?).clone();
    ensure!(table.dtype.is_float(), "is not defined for {}", table.dtype);

    let passed = offsets_passed(b, offsets, count)?;
    let mut owners = b.with(Sub, passed, 1)?;
    if let Some(padding) = padding {
        let is_padding = b.with(Equal, index, padding)?;
        owners = b.masked(owners, is_padding, bags as i64)?;
    }
    let (rows, mode) = (embed(b, a, index, padding)?, a.get::<i64>("mode")?);
    let mut rows = kept_wide(b, rows)?;
    if let Some(weights) = a.optional("per_sample_weights")? {
        ensure!(mode == 0, "only sums take `per_sample_weights`");
        let wanted = TensorType::new(table.dtype, [count]);
        ensure!(*b.ty(weights) == wanted, "`per_sample_weights` must be {wanted}");
        let weights = b.widen(weights)?;
        let weights = leading(b, weights, 2)?;
        rows = b.mul(rows, weights)?;
    }
    let ty = TensorType::new(b.dtype(rows), [bags + 1, table.shape[1]]);
    let reduced = match mode {
        0 | 1 => {
            let totals = collect(b, (Scalar::Int(0), ty), owners, ReduceOp::Sum, rows)?;
            let sizes = (mode == 1).then(|| frequencies(b, owners, bags + 1)).transpose()?;
            sizes.map_or(Ok(totals), |sizes| mean(b, totals, sizes))?
        }
        2 => maxima(b, ty, owners, rows)?,
        _ => return Err(invalid!("`mode` is {mode}, not 0, 1 or 2")),
    };
    let reduced = b.slice(reduced, 0, Range::dense(0, bags))?;

    // The others serve PyTorch's backward op, and their shapes depend on the kernel that it picks.
    let mut results = vec![b.cast(reduced, table.dtype)?];
    for what in ["bag of each index", "bag sizes", "indices of the maxima"] {
        results.push(a.unused(b, results.len(), what, TensorType::new(DType::I64, [0]))?);
    }
    Ok(results)
}

/// PyTorch keeps a bag's first element until a later one is greater, so only that one's NaN counts.
fn maxima(b: &mut Builder, ty: TensorType, owners: ValueId, rows: ValueId) -> Result<ValueId> {
    let (positions, none) = (b.positions(rows, 0)?, Scalar::highest(DType::I64));
    let column = TensorType::new(DType::I64, [ty.shape[0], 1]);
    let firsts = collect(b, (none, column), owners, ReduceOp::Min, positions)?;
    let first = b.op(Indexing::Gather { axis: 0 }, &[firsts, owners])?;
    let (is_later, is_nan) =
        (b.binary(NotEqual, positions, first)?, b.binary(NotEqual, rows, rows)?);
    let (is_ignored, lowest) = (b.binary(And, is_later, is_nan)?, Scalar::lowest(ty.dtype));
    let rows = b.masked(rows, is_ignored, lowest)?;
    let maxima = collect(b, (lowest, ty), owners, ReduceOp::Max, rows)?;
    let maxima = from_first_holder(b, maxima, owners, rows)?;
    let is_empty = b.with(Equal, firsts, none)?;
    b.masked(maxima, is_empty, 0)
}

/// The bags' `maxima`, with the gradient of each going to the first of the `rows` that holds it.
fn from_first_holder(
    b: &mut Builder,
    maxima: ValueId,
    owners: ValueId,
    rows: ValueId,
) -> Result<ValueId> {
    let count = b.size(rows, 0)?;
    if count == 0 {
        return Ok(maxima);
    }
    let bag_max = b.op(Indexing::Gather { axis: 0 }, &[maxima, owners])?;
    let (is_equal, is_nan) = (b.binary(Equal, rows, bag_max)?, b.binary(NotEqual, rows, rows)?);
    let (holds, last) = (b.binary(Or, is_equal, is_nan)?, Scalar::Int(count as i64 - 1));
    let (positions, otherwise) = (b.positions(rows, 0)?, b.scalar(last, DType::I64)?);
    let holders = b.select(holds, positions, otherwise)?;
    let ty = TensorType::new(DType::I64, b.shape(maxima));
    let firsts = collect(b, (last, ty), owners, ReduceOp::Min, holders)?;
    let picked = b.op(Indexing::GatherElements { axis: 0 }, &[rows, firsts])?;
    b.op(Annotation::ReplaceValue, &[picked, maxima])
}
