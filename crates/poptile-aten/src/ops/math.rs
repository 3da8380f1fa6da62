//! Mathematical functions of one operand.

use std::f64::consts::{LOG2_E, LOG10_E};

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::UnaryOp::{
    self, Abs, Ceil, Cos, Erf, Erfc, Exp, Expm1, Floor, Log, Log1p, Neg, Round, Sign, Sin, Sqrt,
    Tanh, Trunc,
};
use poptile_ir::{BinaryOp, Builder, Composite};

use super::promotion::{floating, widened};
use super::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("neg(Tensor self)", |b, a| b.unary(Neg, a.this()?)),
    op("abs(Tensor self)", |b, a| b.unary(Abs, a.this()?)),
    op("sign(Tensor self)", |b, a| match a.this()? {
        x if b.dtype(x) == DType::Bool => Ok(x),
        x => b.unary(Sign, x),
    }),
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
        b.op(Composite::Rsqrt, &[x])
    }),
    op("reciprocal(Tensor self)", |b, a| {
        let x = as_float(b, a)?;
        reciprocal(b, x)
    }),
];

/// The first argument, in the default float dtype unless it is a float.
pub(super) fn as_float(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    b.cast(x, floating(b.dtype(x)))
}

pub(super) fn reciprocal(b: &mut Builder, x: ValueId) -> Result<ValueId> {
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
