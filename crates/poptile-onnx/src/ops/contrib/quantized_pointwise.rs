//! Ops from bytes to bytes, element by element or row by row.
//!
//! Each takes the steps of ONNX Runtime's kernel for x86-64 in the same order, since a result that
//! is off by one rounding error can become another byte.

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::BinaryOp::{Div, Mul};
use poptile_ir::composite::{Activation, Normalization};
use poptile_ir::{Builder, CoreOp, Op, ReduceOp, UnaryOp};

use super::Quantization;
use crate::ops::axes::axis;
use crate::ops::layers::quantization::{dequantize, quantize, saturated};
use crate::ops::shape::flattened;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("com.microsoft.QuantizeLinear", 1, |b, a| {
        let scale = b.widen(a.input(1)?)?;
        quantize(b, a, scale)
    }),
    op("com.microsoft.DequantizeLinear", 1, dequantize),
    op("com.microsoft.QLinearAdd", 1, add),
    op("com.microsoft.QLinearMul", 1, multiply),
    op("com.microsoft.QLinearSigmoid", 1, |b, a| {
        through(b, a, |b, x| b.unary(UnaryOp::Sigmoid, x))
    }),
    op("com.microsoft.QLinearLeakyRelu", 1, |b, a| {
        let op = Op::from(Activation::LeakyRelu { slope: a.or("alpha", 0.01)?.into() });
        through(b, a, |b, x| b.op(op, &[x]))
    }),
    op("com.microsoft.QLinearSoftmax", 1, softmax),
    op("com.microsoft.QLinearConcat", 1, concat),
    op("com.microsoft.QLinearWhere", 1, |b, a| {
        let to = Quantization::read(b, a, [7, 8], a.input(1)?)?;
        let (x, y) = (requantized(b, a, 1, to)?, requantized(b, a, 4, to)?);
        b.select(a.input(0)?, x, y)
    }),
];

/// A function of the numbers that the first input stands for.
fn through(
    b: &mut Builder,
    a: &Args,
    function: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let (x, from) = Quantization::input(b, a, 0)?;
    let numbers = from.dequantize(b, x)?;
    let y = function(b, numbers)?;
    Quantization::read(b, a, [3, 4], x)?.quantize(b, y)
}

fn requantized(b: &mut Builder, a: &Args, index: usize, to: Quantization) -> Result<ValueId> {
    let (x, from) = Quantization::input(b, a, index)?;
    let numbers = from.dequantize(b, x)?;
    to.quantize(b, numbers)
}

fn concat(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let first = a.input(2)?;
    let to = Quantization::read(b, a, [0, 1], first)?;
    let parts = (2..a.input_count()).step_by(3).map(|index| requantized(b, a, index, to));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    b.op(CoreOp::Concat { axis: axis(a.attribute("axis")?, b.ty(first).rank())? }, &parts)
}

/// `x · p + (y · q + offset)`, where `p` and `q` are the scales in units of the result's.
fn add(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let mut operands = [Quantization::input(b, a, 0)?, Quantization::input(b, a, 3)?];
    // The kernel takes an operand as its second if that is the same along the innermost axis.
    let rank = operands.iter().map(|&(x, _)| b.ty(x).rank()).max().unwrap_or(0);
    let [first, second] =
        operands.map(|(x, _)| b.shape(x).into_iter().rev().chain([1].repeat(rank)));
    if first.zip(second).find(|&sizes| sizes != (1, 1)).is_none_or(|sizes| sizes.0 == 1) {
        operands.reverse();
    }
    let [(x, left), (y, right)] = operands;
    let to = Quantization::read(b, a, [6, 7], x)?;
    let (p, q) = (b.div(left.scale, to.scale)?, b.div(right.scale, to.scale)?);
    let (zero, result_zero) = (to.float(b, right.zero_point)?, to.float(b, to.zero_point)?);
    let zeros = b.mul(zero, q)?;
    let zeros = multiply_add(b, left.zero_point, p, zeros)?;
    let offset = b.sub(result_zero, zeros)?;
    let sum = multiply_add(b, y, q, offset)?;
    let sum = multiply_add(b, x, p, sum)?;
    saturated(b, sum, None, b.dtype(to.zero_point))
}

/// `bytes · factor + term` with one rounding, as a fused multiply-add gives it.
///
/// The factor is split into its first 16 bits and the rest, whose products with a byte are exact.
/// Knuth's two-sum then recovers what the first addition loses.
fn multiply_add(
    b: &mut Builder,
    bytes: ValueId,
    factor: ValueId,
    term: ValueId,
) -> Result<ValueId> {
    let scaled = b.with(Mul, factor, 257)?;
    let excess = b.sub(scaled, factor)?;
    let high = b.sub(scaled, excess)?;
    let (low, x) = (b.sub(factor, high)?, b.cast(bytes, b.dtype(factor))?);
    let (large, small) = (b.mul(x, high)?, b.mul(x, low)?);
    let sum = b.add(large, term)?;
    let kept_of_term = b.sub(sum, large)?;
    let kept_of_large = b.sub(sum, kept_of_term)?;
    let lost = [b.sub(large, kept_of_large)?, b.sub(term, kept_of_term)?];
    let lost = b.add(lost[0], lost[1])?;
    let rest = b.add(lost, small)?;
    b.add(sum, rest)
}

fn multiply(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let ((x, left), (y, right)) = (Quantization::input(b, a, 0)?, Quantization::input(b, a, 3)?);
    let to = Quantization::read(b, a, [6, 7], x)?;
    let (x, y) = (left.steps(b, x)?, right.steps(b, y)?);
    let (product, scale) = (b.mul(x, y)?, b.mul(left.scale, right.scale)?);
    let factor = b.div(scale, to.scale)?;
    let steps = b.mul(product, factor)?;
    to.shift_then_round(b, steps)
}

/// The kernel multiplies by the whole part of `1 / scale`. Before opset 13 of the `Softmax` that it
/// replaces, a row has all axes from `axis` on.
fn softmax(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, from) = Quantization::input(b, a, 0)?;
    let to = Quantization::read(b, a, [3, 4], x)?;
    let (shape, opset) = (b.shape(x), a.attribute::<i64>("opset")?);
    let given = axis(a.or("axis", -1)?, shape.len())?;
    let (rows, axis) = if opset < 13 { (flattened(b, x, given)?, 1) } else { (x, given) };
    ensure!(b.size(rows, axis)? > 0, "the rows of {} are empty", b.ty(x));
    // The differences are exact, so each row's numbers are rounded only once.
    let zero_point = b.reduce(ReduceOp::Max, rows, &[axis])?;
    let numbers = Quantization { zero_point, ..from }.dequantize(b, rows)?;
    let weights = b.op(Normalization::Softmax { axis }, &[numbers])?;
    let count = b.number_with(Div, 1, to.scale)?;
    let count = b.unary(UnaryOp::Floor, count)?;
    let steps = b.mul(weights, count)?;
    let y = to.round_then_shift(b, steps)?;
    b.reshape(y, &shape)
}
