//! Sums, products and means, whole and running.

use poptile_graph::{DType, Range, Result, ValueId, ViewOp, ensure};
use poptile_ir::BinaryOp::{Equal, NotEqual};
use poptile_ir::Builder;
use poptile_ir::composite::Reduction;

use super::over::{MAX, MEAN, MIN, Over, Reducer, SUM};
use crate::ops::Aliasing::{MaybeSame, RowMajor};
use crate::ops::pointwise::marks::{kept_wide, requested};
use crate::ops::positions::{along, flattened, like_this};
use crate::ops::promotion::floating;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op(
        "sum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
        |b, a| total(b, a, SUM, a.this()?),
    ),
    op(
        "nansum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
        |b, a| {
            let x = without_nan(b, a.this()?)?;
            total(b, a, SUM, x)
        },
    ),
    op(
        "prod(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
        |b, a| total(b, a, |axes, keep| Reduction::ReduceProd { axes, keep }, a.this()?),
    ),
    op(
        "mean(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
        |b, a| {
            let x = in_dtype(b, a)?;
            Over::read(b, a)?.apply(b, MEAN, x)
        },
    ),
    op(
        "nanmean(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
        nan_mean,
    ),
    op("logsumexp(Tensor self, int[1] dim, bool keepdim=False)", log_sum_exp),
    op("special_logsumexp(Tensor self, int[1] dim, bool keepdim=False)", log_sum_exp),
    op("count_nonzero(Tensor self, int[1]? dim=None)", |b, a| {
        let flags = b.cast(a.this()?, DType::Bool)?;
        let ones = b.cast(flags, DType::I64)?;
        Over::dropping(b, a)?.apply(b, SUM, ones)
    }),
    op("any(Tensor self, int[1]? dim=None, bool keepdim=False)", |b, a| truth(b, a, MAX)),
    op("all(Tensor self, int[1]? dim=None, bool keepdim=False)", |b, a| truth(b, a, MIN)),
    op("_is_any_true(Tensor self)", |b, a| of_all_flags(b, a, MAX)),
    op("_is_all_true(Tensor self)", |b, a| of_all_flags(b, a, MIN)),
    op("sum_to_size(Tensor self, int[] size)", sum_to_size).with(MaybeSame),
    op("trace(Tensor self)", |b, a| {
        let (x, shape) = (a.this()?, b.shape(a.this()?));
        ensure!(shape.len() == 2, "{} is not a matrix", b.ty(x));
        let diagonal = Range { start: 0, size: shape[0].min(shape[1]), step: shape[1] + 1 };
        let x = flattened(b, x)?;
        let x = b.slice(x, 0, diagonal)?;
        let x = accumulated(b, x, None)?;
        Over::all(b, x).apply(b, SUM, x)
    }),
    op("cumsum(Tensor self, int dim, *, ScalarType? dtype=None)", |b, a| {
        running(b, a, |axis| Reduction::CumSum { axis })
    })
    .with(RowMajor),
    op("cumprod(Tensor self, int dim, *, ScalarType? dtype=None)", |b, a| {
        running(b, a, |axis| Reduction::CumProd { axis })
    })
    .with(RowMajor),
    op("logcumsumexp(Tensor self, int dim)", |b, a| {
        let (x, axis) = along(b, a)?;
        let totals = b.op(Reduction::CumLogSumExp { axis }, &[x])?;
        like_this(b, a, totals)
    })
    .with(RowMajor),
];

fn in_dtype(b: &mut Builder, a: &Args) -> Result<ValueId> {
    requested(b, a.this()?, a.get("dtype")?)
}

/// Integers and truth values add up in `i64`, unless a dtype is given.
fn accumulated(b: &mut Builder, x: ValueId, dtype: Option<DType>) -> Result<ValueId> {
    let is_count = b.dtype(x).is_integer() || b.dtype(x) == DType::Bool;
    requested(b, x, dtype.or(is_count.then_some(DType::I64)))
}

fn total(b: &mut Builder, a: &Args, reduction: Reducer, x: ValueId) -> Result<ValueId> {
    let x = accumulated(b, x, a.get("dtype")?)?;
    Over::read(b, a)?.apply(b, reduction, x)
}

fn running(b: &mut Builder, a: &Args, scan: fn(usize) -> Reduction) -> Result<ValueId> {
    let (x, axis) = along(b, a)?;
    let x = accumulated(b, x, a.get("dtype")?)?;
    let totals = b.op(scan(axis), &[x])?;
    like_this(b, a, totals)
}

fn without_nan(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let is_nan = b.binary(NotEqual, x, x)?;
    b.masked(x, is_nan, 0)
}

fn nan_mean(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (given, over) = (in_dtype(b, a)?, Over::read(b, a)?);
    ensure!(b.dtype(given).is_float(), "is not defined for {}", b.dtype(given));
    let x = kept_wide(b, given)?;
    let (terms, is_number) = (without_nan(b, x)?, b.binary(Equal, x, x)?);
    let ones = b.cast(is_number, b.dtype(x))?;
    let (total, count) = (over.apply(b, SUM, terms)?, over.apply(b, SUM, ones)?);
    let mean = b.div(total, count)?;
    b.cast(mean, b.dtype(given))
}

fn log_sum_exp(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = b.cast(a.this()?, floating(b.dtype(a.this()?)))?;
    Over::read(b, a)?.apply(b, |axes, keep| Reduction::ReduceLogSumExp { axes, keep }, x)
}

/// `any` and `all` take an empty list of axes literally, and keep `u8` as it is.
fn truth(b: &mut Builder, a: &Args, reduction: Reducer) -> Result<ValueId> {
    let (x, mut over) = (a.this()?, Over::read(b, a)?);
    if a.get::<Option<Vec<i64>>>("dim")?.is_some_and(|dims| dims.is_empty()) {
        over.axes.clear();
    }
    let flags = b.cast(x, DType::Bool)?;
    let result = over.apply(b, reduction, flags)?;
    if b.dtype(x) == DType::U8 { b.cast(result, DType::U8) } else { Ok(result) }
}

fn of_all_flags(b: &mut Builder, a: &Args, reducer: Reducer) -> Result<ValueId> {
    let flags = a.this()?;
    ensure!(b.dtype(flags) == DType::Bool, "takes bool, not {}", b.dtype(flags));
    b.op(reducer((0..b.ty(flags).rank()).collect(), false), &[flags])
}

/// Sums over the axes along which `size` would be broadcast.
fn sum_to_size(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, size) = (a.this()?, a.get::<Vec<usize>>("size")?);
    let shape = ViewOp::Broadcast(b.shape(x)).infer(&size)?;
    let added = shape.len() - size.len();
    let axes = (0..shape.len()).filter(|&axis| axis < added || size[axis - added] != shape[axis]);
    let over = Over { axes: axes.collect(), keep: true };
    if over.axes.is_empty() && !size.is_empty() {
        return Ok(x);
    }
    let x = accumulated(b, x, None)?;
    let total = over.apply(b, SUM, x)?;
    b.reshape(total, &size)
}
