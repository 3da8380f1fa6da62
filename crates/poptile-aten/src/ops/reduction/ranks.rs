//! Statistics that pick elements by their rank in sorted order, where NaN comes last.

use poptile_graph::{DType, Range, Result, Scalar, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{
    And, Div, Equal, GreaterOrEqual, Less, LessOrEqual, Max, NotEqual, Sub,
};
use poptile_ir::composite::{Annotation, Indexing, Ordering, Reduction};
use poptile_ir::{Builder, CoreOp, Pads, ReduceOp, UnaryOp};

use super::calculus::neighbours;
use super::over::Lines;
use super::sorting::sorted;
use crate::ops::Aliasing::AnyLayout;
use crate::ops::positions::{flattened, leading};
use crate::ops::promotion::Operand;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    many("kthvalue(Tensor self, int k, int dim=-1, bool keepdim=False)", |b, a| {
        let (lines, k) = (Lines::read(b, a)?, a.get::<usize>("k")?);
        ensure!((1..=lines.length).contains(&k), "`k` is {k}, not from 1 to {}", lines.length);
        let order = order(b, &lines)?;
        let positions = b.slice(order, lines.axis, Range::dense(k - 1, 1))?;
        lines.pick(b, positions)
    })
    .with(AnyLayout),
    op("median(Tensor self)", |b, a| whole_median(b, a, Nan::Spreads)),
    op("nanmedian(Tensor self)", |b, a| whole_median(b, a, Nan::IsSkipped)),
    many("median(Tensor self, int dim, bool keepdim=False)", |b, a| {
        let lines = Lines::read(b, a)?;
        median(b, &lines, Nan::Spreads)
    })
    .with(AnyLayout),
    many("nanmedian(Tensor self, int dim, bool keepdim=False)", |b, a| {
        let lines = Lines::read(b, a)?;
        median(b, &lines, Nan::IsSkipped)
    })
    .with(AnyLayout),
    many("mode(Tensor self, int dim=-1, bool keepdim=False)", mode).with(AnyLayout),
    op(
        "quantile(Tensor self, Operand q, int? dim=None, bool keepdim=False, *, \
         str interpolation='linear')",
        |b, a| quantiles(b, a, Nan::Spreads),
    )
    .with(AnyLayout),
    op(
        "nanquantile(Tensor self, Operand q, int? dim=None, bool keepdim=False, *, \
         str interpolation='linear')",
        |b, a| quantiles(b, a, Nan::IsSkipped),
    )
    .with(AnyLayout),
];

/// What NaN among a line's elements does to its statistic.
#[derive(Clone, Copy, PartialEq)]
enum Nan {
    Spreads,
    IsSkipped,
}

fn order(b: &mut Builder, lines: &Lines) -> Result<ValueId> {
    b.op(Ordering::ArgSort { axis: lines.axis, descending: false }, &[lines.x])
}

/// How many elements of each line are not NaN.
fn numbers(b: &mut Builder, lines: &Lines) -> Result<ValueId> {
    let is_number = b.binary(Equal, lines.x, lines.x)?;
    let ones = b.cast(is_number, DType::I64)?;
    b.reduce(ReduceOp::Sum, ones, &[lines.axis])
}

/// The element of each line that has the given rank in `order`, and its position.
fn ranked(b: &mut Builder, lines: &Lines, order: ValueId, ranks: ValueId) -> Result<Vec<ValueId>> {
    let positions = b.op(Indexing::GatherElements { axis: lines.axis }, &[order, ranks])?;
    lines.pick(b, positions)
}

/// The lower of the two middle elements, or the first NaN if that spreads.
fn median(b: &mut Builder, lines: &Lines, nan: Nan) -> Result<Vec<ValueId>> {
    let (order, numbers) = (order(b, lines)?, numbers(b, lines)?);
    let last = b.with(Sub, numbers, 1)?;
    let mut ranks = b.with(Div, last, 2)?;
    if nan == Nan::Spreads {
        let has_nan = b.with(Less, numbers, lines.length as i64)?;
        ranks = b.select(has_nan, numbers, ranks)?;
    }
    ranked(b, lines, order, ranks)
}

fn whole_median(b: &mut Builder, a: &Args, nan: Nan) -> Result<ValueId> {
    let x = a.this()?;
    // PyTorch converts NaN to the dtype, which for an integer has no defined value.
    if b.ty(x).elements() == 0 && !b.dtype(x).is_integer() {
        return b.scalar(f64::NAN, b.dtype(x));
    }
    let lines = Lines::new(b, x, None, false)?;
    let value = median(b, &lines, nan)?[0];
    if b.dtype(x).is_float() { shared_among_ties(b, lines.x, value) } else { Ok(value) }
}

/// `value`, with the gradient of the mean of those elements of the vector `x` that hold it.
fn shared_among_ties(b: &mut Builder, x: ValueId, value: ValueId) -> Result<ValueId> {
    let x = b.widen(x)?;
    let wanted = b.widen(value)?;
    let (is_nan, wants_nan) = (b.binary(NotEqual, x, x)?, b.binary(NotEqual, wanted, wanted)?);
    let is_equal = b.binary(Equal, x, wanted)?;
    let holds = b.select(wants_nan, is_nan, is_equal)?;
    let weights = b.cast(holds, b.dtype(x))?;
    let terms = b.mul(x, weights)?;
    let (total, count) =
        (b.reduce(ReduceOp::Sum, terms, &[0])?, b.reduce(ReduceOp::Sum, weights, &[0])?);
    let mean = b.div(total, count)?;
    let mean = b.reshape(mean, &[])?;
    let mean = b.cast(mean, b.dtype(value))?;
    b.op(Annotation::ReplaceValue, &[mean, value])
}

/// The least of the most frequent values, and its last position: the end of the first longest run.
fn mode(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let lines = Lines::read(b, a)?;
    let (axis, [values, order]) = (lines.axis, sorted(b, lines.x, lines.axis, false)?);
    let [earlier, later] = neighbours(b, values, axis)?;
    let mut pads = Pads(vec![[0, 0]; b.ty(values).rank() - axis]);
    pads.0[0] = [1, 0];
    let repeats = b.binary(Equal, earlier, later)?;
    let repeats = b.op(CoreOp::Pad { pads, value: Scalar::Bool(false) }, &[repeats])?;
    let ranks = b.positions(values, axis)?;
    let starts = b.masked(ranks, repeats, 0)?;
    let starts = b.op(CoreOp::Scan { op: ReduceOp::Max, axis }, &[starts])?;
    let lengths = b.sub(ranks, starts)?;
    let longest = b.op(Reduction::ArgMax { axis, keep: true, last: false }, &[lengths])?;
    ranked(b, &lines, order, longest)
}

/// The argument `q` in `dtype`. Each must be from 0 to 1.
fn fractions(b: &mut Builder, a: &Args, dtype: DType) -> Result<ValueId> {
    let q = match a.operand("q")? {
        Operand::Tensor(q) => q,
        Operand::Number(q) => {
            ensure!((0.0..=1.0).contains(&q.to_f64()), "`q` is {q}, not from 0 to 1");
            return b.scalar(q, dtype);
        }
    };
    let suits = b.ty(q).rank() <= 1 && b.dtype(q) == dtype;
    ensure!(suits, "`q` is {}, not a scalar or a vector of {dtype}", b.ty(q));
    let (above, below) = (b.with(GreaterOrEqual, q, 0)?, b.with(LessOrEqual, q, 1)?);
    let is_inside = b.binary(And, above, below)?;
    let is_outside = b.unary(UnaryOp::Not, is_inside)?;
    b.check(is_outside, "`q` must be from 0 to 1")?;
    Ok(q)
}

/// The elements at the ranks `q · (count - 1)`. An axis of `q` comes first in the result.
fn quantiles(b: &mut Builder, a: &Args, nan: Nan) -> Result<ValueId> {
    let lines = Lines::read(b, a)?;
    let (axis, dtype, rank) = (lines.axis, b.dtype(lines.x), b.ty(lines.x).rank());
    ensure!(matches!(dtype, DType::F32 | DType::F64), "is not defined for {dtype}");
    let ([values, _], given) = (sorted(b, lines.x, axis, false)?, fractions(b, a, dtype)?);
    let q = flattened(b, given)?;
    let (q, numbers) = (leading(b, q, rank - axis)?, numbers(b, &lines)?);
    let (last, end) = (b.with(Sub, numbers, 1)?, lines.length as i64 - 1);
    let last = b.with(Max, last, 0)?;
    // PyTorch rounds `q` to the dtype, and finds its rank in `f64`.
    let (q, last) = (b.cast(q, DType::F64)?, b.cast(last, DType::F64)?);
    let mut ranks = b.mul(q, last)?;
    if nan == Nan::Spreads {
        let has_nan = b.with(LessOrEqual, numbers, end)?;
        ranks = b.masked(ranks, has_nan, end)?;
    }
    let at = |b: &mut Builder, rounding| {
        let whole = b.unary(rounding, ranks)?;
        let whole = b.cast(whole, DType::I64)?;
        b.op(Indexing::GatherElements { axis }, &[values, whole])
    };
    let picked = match a.get::<String>("interpolation")?.as_str() {
        "lower" => at(b, UnaryOp::Floor)?,
        "higher" => at(b, UnaryOp::Ceil)?,
        "nearest" => at(b, UnaryOp::Round)?,
        way @ ("linear" | "midpoint") => {
            let (low, high) = (at(b, UnaryOp::Floor)?, at(b, UnaryOp::Ceil)?);
            let floor = b.unary(UnaryOp::Floor, ranks)?;
            let share = if way == "linear" { b.sub(ranks, floor)? } else { b.scalar(0.5, dtype)? };
            let share = b.cast(share, dtype)?;
            between(b, low, high, share)?
        }
        other => return Err(invalid!("there is no interpolation {other:?}")),
    };
    let order: Vec<_> =
        [axis].into_iter().chain((0..rank).filter(|&other| other != axis)).collect();
    let picked = b.transpose(picked, &order)?;
    b.reshape(picked, &[b.shape(given), lines.shape].concat())
}

/// `low + share · (high - low)`, measured from the nearer end.
fn between(b: &mut Builder, low: ValueId, high: ValueId, share: ValueId) -> Result<ValueId> {
    let (is_low, from_high) = (b.with(Less, share, 0.5)?, b.with(Sub, share, 1)?);
    let (end, share) = (b.select(is_low, low, high)?, b.select(is_low, share, from_high)?);
    let gap = b.sub(high, low)?;
    let step = b.mul(share, gap)?;
    b.add(end, step)
}
