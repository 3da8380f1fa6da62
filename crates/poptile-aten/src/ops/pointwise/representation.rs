//! Rounding, and the ops on how a float is represented.

use poptile_graph::{FloatFormat, Result, ValueId, ensure};
use poptile_ir::BinaryOp::{self, Div, Less, Mul, Pow};
use poptile_ir::Builder;
use poptile_ir::UnaryOp::{self, Ceil, Floor, Round, Trunc};
use poptile_ir::composite::Special;

use super::arithmetic::paired;
use super::math::float_formula;
use super::special::binary;
use crate::ops::promotion::{floating, result_type, widened};
use crate::ops::{Args, Entry, many, op};

pub(crate) const OPS: &[Entry] = &[
    op("floor(Tensor self)", |b, a| rounding(b, a, Floor)),
    op("ceil(Tensor self)", |b, a| rounding(b, a, Ceil)),
    op("trunc(Tensor self)", |b, a| rounding(b, a, Trunc)),
    op("fix(Tensor self)", |b, a| rounding(b, a, Trunc)),
    op("round(Tensor self, *, int decimals=0)", round),
    op("special_round(Tensor self, *, int decimals=0)", round),
    op("frac(Tensor self)", |b, a| {
        let whole = b.unary(Trunc, a.this()?)?;
        b.sub(a.this()?, whole)
    }),
    op("nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None)", finite),
    op("signbit(Tensor self)", |b, a| match a.this()? {
        x if b.dtype(x).is_float() => b.op(Special::SignBit, &[x]),
        x => b.with(Less, x, 0),
    }),
    op("copysign(Tensor self, Operand other)", |b, a| binary(b, a, Special::CopySign)),
    op("nextafter(Tensor self, Tensor other)", |b, a| paired(b, a, Special::NextAfter)),
    many("frexp(Tensor self)", |b, a| {
        b.op_with_results::<2>(Special::Frexp, &[a.this()?]).map(Vec::from)
    }),
    op("ldexp(Tensor self, Tensor other)", ldexp),
];

fn rounding(b: &mut Builder, a: &Args, op: UnaryOp) -> Result<ValueId> {
    let x = a.this()?;
    if b.dtype(x).is_integer() { Ok(x) } else { b.unary(op, x) }
}

fn round(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (decimals, dtype): (i64, _) = (a.get("decimals")?, b.dtype(a.this()?));
    if decimals == 0 {
        return rounding(b, a, Round);
    }
    ensure!(dtype.is_float(), "`decimals` is not defined for {dtype}");
    let scale = 10f64.powi(decimals.unsigned_abs().min(400) as i32);
    let (there, back) = if decimals > 0 { (Mul, Div) } else { (Div, Mul) };
    float_formula(b, a, |b, x| {
        let scaled = b.with(there, x, scale)?;
        let whole = b.unary(Round, scaled)?;
        b.with(back, whole, scale)
    })
}

/// `self · 2^other`
fn ldexp(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, exponent) = (a.this()?, a.tensor("other")?);
    if b.dtype(x).is_float() && b.dtype(exponent).is_integer() {
        return b.op(Special::Ldexp, &[x, exponent]);
    }
    widened(b, a.pair()?, floating(result_type(b, &a.pair()?)?), |b, [x, exponent]| {
        let factor = b.number_with(Pow, 2, exponent)?;
        b.mul(x, factor)
    })
}

/// NaN and the infinities become numbers: by default 0, and the greatest and least of the dtype.
fn finite(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, given): (_, [Option<f64>; 3]) =
        (a.this()?, [a.get("nan")?, a.get("posinf")?, a.get("neginf")?]);
    let Some(FloatFormat { greatest, .. }) = b.dtype(x).float_format() else { return Ok(x) };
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
