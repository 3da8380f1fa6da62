//! Reductions, running reductions and the softmaxes.

use poptile_graph::{DType, Range, Result, ValueId, ViewOp};
use poptile_ir::BinaryOp::{Div, Equal};
use poptile_ir::composite::{Distance, Normalization, Reduction};
use poptile_ir::{Builder, Pads, UnaryOp};

use super::axes::{axes, axis};
use super::pointwise::widened;
use super::shape::flattened;
use super::{Args, Entry, Family, op};

pub(super) const FAMILIES: &[Family] = &[("reduction", REDUCTIONS), ("softmax", SOFTMAXES)];

/// The composite of this name, on the node's input.
macro_rules! plain {
    ($name:ident) => {
        |b, a| {
            let (x, Over { axes, keep }) = over(b, a, 18)?;
            b.op(Reduction::$name { axes, keep }, &[x])
        }
    };
}

const REDUCTIONS: &[Entry] = &[
    op("ReduceSum", 1, |b, a| {
        let (x, over) = over(b, a, 13)?;
        over.sum(b, x)
    }),
    op("ReduceProd", 1, plain!(ReduceProd)),
    op("ReduceMax", 1, plain!(ReduceMax)),
    op("ReduceMin", 1, plain!(ReduceMin)),
    op("ReduceMean", 1, mean),
    op("ReduceSumSquare", 1, |b, a| sum_of(b, a, |b, x| b.mul(x, x))),
    op("ReduceL1", 1, |b, a| sum_of(b, a, |b, x| b.unary(UnaryOp::Abs, x))),
    op("ReduceL2", 1, |b, a| {
        in_floats(b, a, |b, x, Over { axes, keep }| {
            b.op(Distance::ReduceLp { axes, keep, order: 2.0.into() }, &[x])
        })
    }),
    op("ReduceLogSum", 1, |b, a| {
        in_floats(b, a, |b, x, over| {
            widened(b, x, |b, x| over.sum(b, x).and_then(|total| b.unary(UnaryOp::Log, total)))
        })
    }),
    op("ReduceLogSumExp", 1, |b, a| {
        in_floats(b, a, |b, x, Over { axes, keep }| {
            b.op(Reduction::ReduceLogSumExp { axes, keep }, &[x])
        })
    }),
    op("ArgMax", 1, |b, a| {
        position(b, a, |axis, keep, last| Reduction::ArgMax { axis, keep, last })
    }),
    op("ArgMin", 1, |b, a| {
        position(b, a, |axis, keep, last| Reduction::ArgMin { axis, keep, last })
    }),
    op("CumSum", 11, |b, a| running(b, a, 0, |axis| Reduction::CumSum { axis })),
    op("CumProd", 26, |b, a| running(b, a, 1, |axis| Reduction::CumProd { axis })),
    op("LogCumSumExp", 29, |b, a| {
        let x = a.input(0)?;
        b.op(Reduction::CumLogSumExp { axis: axis(a.or("axis", 0)?, b.ty(x).rank())? }, &[x])
    }),
];

const SOFTMAXES: &[Entry] = &[
    op("Softmax", 1, |b, a| {
        in_rows(b, a, |b, x, axis| b.op(Normalization::Softmax { axis }, &[x]))
    }),
    op("LogSoftmax", 1, |b, a| {
        in_rows(b, a, |b, x, axis| b.op(Normalization::LogSoftmax { axis }, &[x]))
    }),
    op("Hardmax", 1, |b, a| in_rows(b, a, hardmax)),
];

/// The axes that are reduced, and whether they stay with size 1.
struct Over {
    axes: Vec<usize>,
    keep: bool,
}

impl Over {
    fn sum(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        b.op(Reduction::ReduceSum { axes: self.axes, keep: self.keep }, &[x])
    }
}

/// The input and its axes, which are an input too from the opset `since` on.
fn over(b: &Builder, a: &Args, since: i64) -> Result<(ValueId, Over)> {
    let x = a.input(0)?;
    let given: Vec<i64> = a.moved(b, "axes", 1, since)?.unwrap_or_default();
    let may_be_none = a.opset() >= since && a.or("noop_with_empty_axes", false)?;
    let mut axes = axes(&given, b.ty(x).rank())?;
    if axes.is_empty() && !may_be_none {
        axes.extend(0..b.ty(x).rank());
    }
    axes.sort_unstable();
    Ok((x, Over { axes, keep: a.or("keepdims", true)? }))
}

fn sum_of(
    b: &mut Builder,
    a: &Args,
    term: fn(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let (x, over) = over(b, a, 18)?;
    widened(b, x, |b, x| term(b, x).and_then(|terms| over.sum(b, terms)))
}

/// Integers are reduced in `f64`, and the result is truncated.
fn in_floats(
    b: &mut Builder,
    a: &Args,
    reduce: fn(&mut Builder, ValueId, Over) -> Result<ValueId>,
) -> Result<ValueId> {
    let (x, over) = over(b, a, 18)?;
    let real = if b.dtype(x).is_integer() { b.cast(x, DType::F64)? } else { x };
    let result = reduce(b, real, over)?;
    b.cast(result, b.dtype(x))
}

fn mean(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, over) = over(b, a, 18)?;
    // The standard leaves the mean of nothing undefined, and ONNX Runtime gives 0.
    if b.ty(x).elements() == 0 {
        return over.sum(b, x);
    }
    if !b.dtype(x).is_integer() {
        return b.op(Reduction::ReduceMean { axes: over.axes, keep: over.keep }, &[x]);
    }
    let count: usize = over.axes.iter().map(|&axis| b.ty(x).shape[axis]).product();
    let wide = b.cast(x, if b.dtype(x).is_signed() { DType::I64 } else { DType::U64 })?;
    let total = over.sum(b, wide)?;
    let mean = b.with(Div, total, count.max(1) as i64)?;
    b.cast(mean, b.dtype(x))
}

fn position(b: &mut Builder, a: &Args, op: fn(usize, bool, bool) -> Reduction) -> Result<ValueId> {
    let x = a.input(0)?;
    let axis = axis(a.or("axis", 0)?, b.ty(x).rank())?;
    b.op(op(axis, a.or("keepdims", true)?, a.or("select_last_index", false)?), &[x])
}

fn running(b: &mut Builder, a: &Args, first: i64, op: fn(usize) -> Reduction) -> Result<ValueId> {
    let x = a.input(0)?;
    let axis = axis(a.known(b, 1)?, b.ty(x).rank())?;
    let turn = ViewOp::Reverse(if a.or("reverse", false)? { vec![axis] } else { Vec::new() });
    let mut terms = b.view(x, turn.clone())?;
    if a.or("exclusive", false)? {
        let mut pads = Pads(vec![[0, 0]; b.ty(x).rank()]);
        pads.0[axis] = [1, 0];
        let shifted = b.pad(terms, pads, first)?;
        terms = b.slice(shifted, axis, Range::dense(0, b.size(x, axis)?))?;
    }
    let result = b.op(op(axis), &[terms])?;
    b.view(result, turn)
}

/// Before opset 13, a row is all the axes from `axis` on.
fn in_rows(
    b: &mut Builder,
    a: &Args,
    function: fn(&mut Builder, ValueId, usize) -> Result<ValueId>,
) -> Result<ValueId> {
    let (x, is_flat) = (a.input(0)?, a.opset() < 13);
    let shape = b.shape(x);
    let axis = axis(a.or("axis", if is_flat { 1 } else { -1 })?, shape.len())?;
    if !is_flat || axis + 1 == shape.len() {
        return function(b, x, axis);
    }
    let rows = flattened(b, x, axis)?;
    let result = function(b, rows, 1)?;
    b.reshape(result, &shape)
}

/// 1 at the first of the greatest elements, and 0 elsewhere.
fn hardmax(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    if b.ty(x).elements() == 0 {
        return Ok(x);
    }
    let greatest = b.op(Reduction::ArgMax { axis, keep: true, last: false }, &[x])?;
    let positions = b.positions(x, axis)?;
    let is_greatest = b.binary(Equal, positions, greatest)?;
    b.cast(is_greatest, b.dtype(x))
}
