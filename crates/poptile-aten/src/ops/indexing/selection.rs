//! Ops for which the data decides the size of a result. Each gives a result with room for the most
//! that there can be, and a count.

use poptile_graph::{DType, Result, TensorType, ValueId, broadcast_shapes, ensure, unsupported};
use poptile_ir::BinaryOp::{GreaterOrEqual, Less};
use poptile_ir::composite::{Annotation, Compaction, Indexing};
use poptile_ir::{Builder, ReduceOp};

use super::masks::{as_flags, coordinates, joined_under, side_by_side};
use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::arguments::wrap_axis;
use crate::ops::positions::flattened;
use crate::ops::{Args, Entry, many, op};

const fn selection(
    text: &'static str,
    rule: fn(&mut Builder, &Args) -> Result<Vec<ValueId>>,
) -> Entry {
    many(text, rule).with(AnyLayout).selecting()
}

pub(super) const OPS: &[Entry] = &[
    op("nonzero(Tensor self)", nonzero).with(AnyLayout).selecting(),
    op("argwhere(Tensor self)", nonzero).with(AnyLayout).selecting(),
    selection("nonzero_numpy(Tensor self)", columns),
    selection("where(Tensor condition)", columns),
    op("masked_select(Tensor self, Tensor mask)", |b, a| {
        let (x, mask) = (a.this()?, a.tensor("mask")?);
        ensure!(b.dtype(mask) == DType::Bool, "the mask is {}, not bool", b.dtype(mask));
        let shape = broadcast_shapes(&b.shape(x), &b.shape(mask))?;
        let (x, mask) = (b.broadcast(x, &shape)?, b.broadcast(mask, &shape)?);
        pick_by_mask(b, a, x, 0, mask)
    })
    .with(RowMajor)
    .selecting(),
    // On the CPU, PyTorch sorts whatever `sorted` says.
    selection("_unique(Tensor self, bool ~sorted, bool return_inverse=False)", |b, a| {
        unique(b, a, None, false, &[a.get("return_inverse")?])
    }),
    selection(
        "_unique2(Tensor self, bool ~sorted, bool return_inverse=False, bool return_counts=False)",
        |b, a| unique(b, a, None, false, &wanted(a)?),
    ),
    selection(
        "unique_dim(Tensor self, int dim, bool ~sorted, bool ~return_inverse, bool ~return_counts)",
        |b, a| unique(b, a, a.get("dim")?, false, &[true; 2]),
    ),
    selection(
        "unique_consecutive(Tensor self, bool return_inverse=False, bool return_counts=False, \
         int? dim=None)",
        |b, a| {
            let (dim, wanted) = (a.get::<Option<i64>>("dim")?, wanted(a)?);
            unique(b, a, dim, true, &wanted.map(|is_wanted| is_wanted || dim.is_some()))
        },
    ),
    selection(
        "unique_dim_consecutive(Tensor self, int dim, bool ~return_inverse, bool ~return_counts)",
        |b, a| unique(b, a, a.get("dim")?, true, &[true; 2]),
    ),
    op("bincount(Tensor self, Tensor? weights=None, int minlength=0)", bincount),
];

/// `x[:, ..., mask]`, where the mask covers the axes from `first`.
pub(super) fn pick_by_mask(
    b: &mut Builder,
    a: &Args,
    x: ValueId,
    first: usize,
    mask: ValueId,
) -> Result<ValueId> {
    let table = joined_under(b, x, first, mask)?;
    let operands = [b.reshape(x, &table)?, as_flags(b, mask)?];
    let [picked, count] = b.op_with_results(Compaction::Compress { axis: first }, &operands)?;
    a.select(count, [(0, first)]);
    Ok(picked)
}

fn nonzero(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (columns, count) = coordinates(b, a.this()?)?;
    a.select(count, [(0, 0)]);
    if b.ty(a.this()?).rank() == 0 {
        return b.full(0, &TensorType::new(DType::I64, [1, 0]));
    }
    side_by_side(b, &columns)
}

pub(super) fn columns(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (columns, count) = coordinates(b, a.this()?)?;
    a.select(count, (0..columns.len()).map(|result| (result, 0)));
    Ok(columns)
}

fn wanted(a: &Args) -> Result<[bool; 2]> {
    Ok([a.get("return_inverse")?, a.get("return_counts")?])
}

/// The distinct slices across `dim`, or elements. Then, as far as `wanted` goes, which of them each
/// one is and how often each occurs. What is not wanted is empty.
fn unique(
    b: &mut Builder,
    a: &Args,
    dim: Option<i64>,
    consecutive: bool,
    wanted: &[bool],
) -> Result<Vec<ValueId>> {
    let given = a.this()?;
    let (x, axis) = match dim {
        Some(dim) => (given, wrap_axis(dim, b.ty(given).rank())?),
        None => (flattened(b, given)?, 0),
    };
    let rows = b.slices_as_rows(x, axis)?;
    let [firsts, inverse, counts, count] =
        b.op_with_results(Compaction::Distinct { consecutive }, &[rows])?;
    let mut values = b.op(Indexing::Gather { axis }, &[x, firsts])?;
    if b.dtype(x).is_float() {
        values = b.op(Annotation::Underived, &[values, x])?;
    }
    let inverse = if dim.is_some() { inverse } else { b.reshape(inverse, &b.shape(given))? };
    a.select(
        count,
        [(0, axis)].into_iter().chain((wanted.get(1) == Some(&true)).then_some((2, 0))),
    );
    let mut results = vec![values];
    for (&is_wanted, result) in wanted.iter().zip([inverse, counts]) {
        results.push(if is_wanted { result } else { b.iota(0)? });
    }
    Ok(results)
}

/// Nothing but `minlength` bounds the result, so a number that is not below it fails the call.
fn bincount(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, bins) = (a.this()?, a.get::<usize>("minlength")?);
    ensure!(
        b.ty(x).rank() == 1 && b.dtype(x).is_integer(),
        "{} is not a vector of integers",
        b.ty(x)
    );
    if bins == 0 {
        return Err(unsupported!(
            "nothing bounds the result's size; give a `minlength` above every number"
        ));
    }
    let x = b.cast(x, DType::I64)?;
    let (is_negative, is_beyond) = (b.with(Less, x, 0)?, b.with(GreaterOrEqual, x, bins as i64)?);
    b.check(is_negative, "bincount is given a negative number")?;
    b.check(
        is_beyond,
        &format!("bincount has room only for numbers below its `minlength` of {bins}"),
    )?;
    let weights = match a.optional("weights")? {
        None => b.scalar(1, DType::I64)?,
        Some(weights) => {
            ensure!(
                b.shape(weights) == b.shape(x),
                "{} are not weights for {}",
                b.ty(weights),
                b.ty(x)
            );
            if b.dtype(weights) == DType::F32 { weights } else { b.cast(weights, DType::F64)? }
        }
    };
    let zeros = b.full(0, &TensorType::new(b.dtype(weights), [bins]))?;
    b.op(Indexing::ReduceIntoSlices { axis: 0, op: ReduceOp::Sum }, &[zeros, x, weights])
}
