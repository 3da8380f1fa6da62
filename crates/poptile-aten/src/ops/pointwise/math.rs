//! Mathematical functions of one operand.

use std::f64::consts::{LOG2_E, LOG10_E};

use poptile_graph::{DType, Result, ValueId, bf16, f16};
use poptile_ir::UnaryOp::{
    self, Abs, Ceil, Cos, Erf, Erfc, Exp, Expm1, Floor, Log, Log1p, Neg, Round, Sign, Sin, Sqrt,
    Tanh, Trunc,
};
use poptile_ir::composite::Activation;
use poptile_ir::{BinaryOp, Builder};

use crate::ops::promotion::{floating, widened};
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("neg(Tensor self)", |b, a| b.unary(Neg, a.this()?)),
    op("abs(Tensor self)", |b, a| absolute(b, a.this()?)),
    op("sign(Tensor self)", |b, a| match a.this()? {
        x if b.dtype(x) == DType::Bool => Ok(x),
        x => b.unary(Sign, x),
    }),
    op("nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None)", finite),
    op("floor(Tensor self)", |b, a| rounding(b, a, Floor)),
    op("ceil(Tensor self)", |b, a| rounding(b, a, Ceil)),
    op("round(Tensor self)", |b, a| rounding(b, a, Round)),
    op("trunc(Tensor self)", |b, a| rounding(b, a, Trunc)),
    op("sqrt(Tensor self)", |b, a| real(b, a, Sqrt)),
    op("exp(Tensor self)", |b, a| real(b, a, Exp)),
    op("expm1(Tensor self)", |b, a| real(b, a, Expm1)),
    op("log(Tensor self)", |b, a| real(b, a, Log)),
    op("log1p(Tensor self)", |b, a| real(b, a, Log1p)),
    op("log2(Tensor self)", |b, a| logarithm(b, a, LOG2_E)),
    op("log10(Tensor self)", |b, a| logarithm(b, a, LOG10_E)),
    op("sin(Tensor self)", |b, a| real(b, a, Sin)),
    op("cos(Tensor self)", |b, a| real(b, a, Cos)),
    op("tanh(Tensor self)", |b, a| real(b, a, Tanh)),
    op("erf(Tensor self)", |b, a| real(b, a, Erf)),
    op("erfc(Tensor self)", |b, a| real(b, a, Erfc)),
    op("rsqrt(Tensor self)", |b, a| {
        let x = as_float(b, a)?;
        b.op(Activation::Rsqrt, &[x])
    }),
    op("reciprocal(Tensor self)", |b, a| {
        let x = as_float(b, a)?;
        reciprocal(b, x)
    }),
];

/// The first argument, in the default float dtype unless it is a float.
pub(crate) fn as_float(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    b.cast(x, floating(b.dtype(x)))
}

/// `|x|`, which is real even if `x` is complex.
pub(crate) fn absolute(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if !b.dtype(x).is_complex() {
        return b.unary(Abs, x);
    }
    let (re, im) = (b.unary(UnaryOp::Real, x)?, b.unary(UnaryOp::Imag, x)?);
    b.binary(BinaryOp::Hypot, re, im)
}

pub(crate) fn reciprocal(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let one = b.scalar(1, b.dtype(x))?;
    b.div(one, x)
}

fn real(b: &mut Builder, a: &Args, op: UnaryOp) -> Result<ValueId> {
    let x = as_float(b, a)?;
    b.unary(op, x)
}

fn rounding(b: &mut Builder, a: &Args, op: UnaryOp) -> Result<ValueId> {
    let x = a.this()?;
    if b.dtype(x).is_integer() { Ok(x) } else { b.unary(op, x) }
}

/// The natural logarithm times `factor`. It is taken in `f64`, so that an `f32` power of the base
/// gives a whole number, which models go on to round.
fn logarithm(b: &mut Builder, a: &Args, factor: f64) -> Result<ValueId> {
    widened(b, [a.operand("self")?], floating(b.dtype(a.this()?)), |b, [x]| {
        let x = b.cast(x, DType::F64)?;
        let natural = b.unary(Log, x)?;
        b.with(BinaryOp::Mul, natural, factor)
    })
}

/// NaN and the infinities become numbers: by default 0, and the greatest and least of the dtype.
fn finite(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, given): (_, [Option<f64>; 3]) =
        (a.this()?, [a.get("nan")?, a.get("posinf")?, a.get("neginf")?]);
    let greatest = match b.dtype(x) {
        DType::F16 => f16::MAX.into(),
        DType::BF16 => bf16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        DType::F64 => f64::MAX,
        _ => return Ok(x),
    };
    let is_nan = b.binary(BinaryOp::NotEqual, x, x)?;
    let is_above = b.with(BinaryOp::Equal, x, f64::INFINITY)?;
    let is_below = b.with(BinaryOp::Equal, x, f64::NEG_INFINITY)?;
    let mut result = x;
    for ((is_replaced, default), given) in
        [(is_nan, 0.0), (is_above, greatest), (is_below, -greatest)].into_iter().zip(given)
    {
        let number = b.scalar(given.unwrap_or(default), b.dtype(x))?;
        result = b.select(is_replaced, number, result)?;
    }
    Ok(result)
}
