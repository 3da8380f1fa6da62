//! Elementary functions.

use std::f64::consts::{LN_2, LN_10, PI};

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::BinaryOp::{Atan2, Div, Hypot, Mul, Pow};
use poptile_ir::UnaryOp::{
    self, Abs, Acos, Acosh, Asin, Asinh, Atan, Atanh, Cos, Cosh, Exp, Expm1, Log, Log1p, Log2,
    Log10, Neg, Rsqrt, Sign, Sin, Sinh, Sqrt, Tan, Tanh,
};
use poptile_ir::composite::Complex;
use poptile_ir::{Builder, Op};

use super::arithmetic::exact;
use crate::ops::promotion::{Operand, floating, one_step, result_type, widened};
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("neg(Tensor self)", |b, a| b.unary(Neg, a.this()?)),
    op("negative(Tensor self)", |b, a| b.unary(Neg, a.this()?)),
    op("abs(Tensor self)", |b, a| absolute(b, a.this()?)),
    op("absolute(Tensor self)", |b, a| absolute(b, a.this()?)),
    op("sign(Tensor self)", sign),
    op("sqrt(Tensor self)", |b, a| real(b, a, Sqrt)),
    op("rsqrt(Tensor self)", |b, a| real(b, a, Rsqrt)),
    op("reciprocal(Tensor self)", |b, a| {
        let x = as_float(b, a)?;
        b.number_with(Div, 1, x)
    }),
    op("hypot(Tensor self, Tensor other)", |b, a| exact(b, a, Hypot)),
    op("exp(Tensor self)", |b, a| real(b, a, Exp)),
    op("exp2(Tensor self)", exp2),
    op("special_exp2(Tensor self)", exp2),
    op("expm1(Tensor self)", |b, a| real(b, a, Expm1)),
    op("special_expm1(Tensor self)", |b, a| real(b, a, Expm1)),
    op("log(Tensor self)", |b, a| real(b, a, Log)),
    op("log1p(Tensor self)", |b, a| real(b, a, Log1p)),
    op("special_log1p(Tensor self)", |b, a| real(b, a, Log1p)),
    op("log2(Tensor self)", |b, a| real(b, a, Log2)),
    op("log10(Tensor self)", |b, a| real(b, a, Log10)),
    op("sin(Tensor self)", |b, a| real(b, a, Sin)),
    op("cos(Tensor self)", |b, a| real(b, a, Cos)),
    op("tan(Tensor self)", |b, a| real(b, a, Tan)),
    op("sinh(Tensor self)", |b, a| real(b, a, Sinh)),
    op("cosh(Tensor self)", |b, a| real(b, a, Cosh)),
    op("tanh(Tensor self)", |b, a| real(b, a, Tanh)),
    op("asin(Tensor self)", |b, a| real(b, a, Asin)),
    op("arcsin(Tensor self)", |b, a| real(b, a, Asin)),
    op("acos(Tensor self)", |b, a| real(b, a, Acos)),
    op("arccos(Tensor self)", |b, a| real(b, a, Acos)),
    op("atan(Tensor self)", |b, a| real(b, a, Atan)),
    op("arctan(Tensor self)", |b, a| real(b, a, Atan)),
    op("asinh(Tensor self)", |b, a| real(b, a, Asinh)),
    op("arcsinh(Tensor self)", |b, a| real(b, a, Asinh)),
    op("acosh(Tensor self)", |b, a| real(b, a, Acosh)),
    op("arccosh(Tensor self)", |b, a| real(b, a, Acosh)),
    op("atanh(Tensor self)", |b, a| real(b, a, Atanh)),
    op("arctanh(Tensor self)", |b, a| real(b, a, Atanh)),
    op("atan2(Tensor self, Tensor other)", atan2),
    op("arctan2(Tensor self, Tensor other)", atan2),
    op("deg2rad(Tensor self)", |b, a| times(b, a, PI / 180.0)),
    op("rad2deg(Tensor self)", |b, a| times(b, a, 180.0 / PI)),
];

/// The first argument, in the default float dtype unless it is a float.
pub(crate) fn as_float(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    b.cast(x, floating(b.dtype(x)))
}

/// `self` and `other` in their common dtype, or in the default float dtype unless that is a float.
pub(super) fn float_pair(b: &mut Builder, a: &Args) -> Result<[ValueId; 2]> {
    let [x, y] = a.pair()?;
    let dtype = floating(result_type(b, &[x, y])?);
    Ok([x.to(b, dtype)?, y.to(b, dtype)?])
}

/// A formula of several steps on the first argument as a float, rounded once.
pub(super) fn float_formula(
    b: &mut Builder,
    a: &Args,
    formula: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let x = a.this()?;
    widened(b, [Operand::Tensor(x)], floating(b.dtype(x)), |b, [x]| formula(b, x))
}

/// `|x|`, which is real even if `x` is complex.
pub(crate) fn absolute(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if b.dtype(x).is_complex() { b.op(Complex::Modulus, &[x]) } else { b.unary(Abs, x) }
}

/// A function of the first argument as a float.
pub(super) fn unary(b: &mut Builder, a: &Args, function: impl Into<Op>) -> Result<ValueId> {
    let x = as_float(b, a)?;
    b.op(function, &[x])
}

pub(super) fn real(b: &mut Builder, a: &Args, op: UnaryOp) -> Result<ValueId> {
    let x = as_float(b, a)?;
    elementary(b, op, x)
}

/// `op(x)`, where `x` may be complex.
fn elementary(b: &mut Builder, op: UnaryOp, x: ValueId) -> Result<ValueId> {
    let hyperbolic = matches!(op, Sinh | Cosh | Tanh);
    match op {
        _ if !b.dtype(x).is_complex() => b.unary(op, x),
        Exp => b.op(Complex::ComplexExp, &[x]),
        Log => b.op(Complex::ComplexLog, &[x]),
        Sqrt => b.op(Complex::ComplexSqrt, &[x]),
        Sin | Sinh => b.op(Complex::ComplexSin { hyperbolic }, &[x]),
        Cos | Cosh => b.op(Complex::ComplexCos { hyperbolic }, &[x]),
        Tan | Tanh => b.op(Complex::ComplexTan { hyperbolic }, &[x]),
        Rsqrt => {
            let root = elementary(b, Sqrt, x)?;
            b.number_with(Div, 1, root)
        }
        Log2 | Log10 => {
            let natural = elementary(b, Log, x)?;
            let ([re, im], unit) = (b.parts(natural)?, if op == Log2 { LN_2 } else { LN_10 });
            let parts = [b.with(Div, re, unit)?, b.with(Div, im, unit)?];
            b.complex(parts)
        }
        _ => b.unary(op, x),
    }
}

pub(super) fn sign(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    if b.dtype(x) == DType::Bool { Ok(x) } else { b.unary(Sign, x) }
}

fn exp2(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = as_float(b, a)?;
    b.number_with(Pow, 2, x)
}

fn atan2(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [y, x] = float_pair(b, a)?;
    b.binary(Atan2, y, x)
}

fn times(b: &mut Builder, a: &Args, factor: f64) -> Result<ValueId> {
    let x = as_float(b, a)?;
    one_step(b, [Operand::Tensor(x), Operand::Number(factor.into())], b.dtype(x), Mul)
}
