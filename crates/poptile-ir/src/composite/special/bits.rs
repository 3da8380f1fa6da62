//! Functions of a float's sign, exponent and significand.

use poptile_graph::{DType, Result, ValueId, ensure, invalid};

use super::by_precision;
use crate::BinaryOp::{
    Add, And, Div, Equal, Greater, Less, Max, Mul, NotEqual, Or, ShiftLeft, ShiftRight, Sub,
};
use crate::Builder;
use crate::UnaryOp::{Abs, Neg, Not};

/// The bits of a float as a signed integer.
fn bits(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let integer = match b.dtype(x) {
        DType::F16 | DType::BF16 => DType::I16,
        DType::F32 => DType::I32,
        DType::F64 => DType::I64,
        other => return Err(invalid!("is not defined for {other}")),
    };
    b.bitcast(x, integer)
}

/// How many bits of the significand an `f32` or `f64` stores, and the bias of its exponent.
fn format(b: &Builder, x: ValueId) -> (i64, i64) {
    by_precision(b, x, (23, 127), (52, 1023))
}

pub(super) fn sign_bit(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let bits = bits(b, x[0])?;
    b.with(Less, bits, 0)
}

pub(super) fn copy_sign(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let (is_negative, magnitude) = (sign_bit(b, &x[1..])?, b.unary(Abs, x[0])?);
    let negated = b.unary(Neg, magnitude)?;
    b.select(is_negative, negated, magnitude)
}

/// The magnitudes of floats are in the order of their bits.
pub(super) fn next_after(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let (from, to) = (x[0], x[1]);
    // A zero leaves on the side of its target.
    let (is_zero, signed) = (b.with(Equal, from, 0)?, copy_sign(b, x)?);
    let start = b.select(is_zero, signed, from)?;
    let (rises, is_negative) = (b.binary(Less, from, to)?, sign_bit(b, &[start])?);
    let (grows, bits) = (b.binary(NotEqual, rises, is_negative)?, bits(b, start)?);
    let (outer, inner) = (b.with(Add, bits, 1)?, b.with(Sub, bits, 1)?);
    let moved = b.select(grows, outer, inner)?;
    let moved = b.bitcast(moved, b.dtype(from))?;
    let falls = b.binary(Greater, from, to)?;
    // Otherwise the two are equal, or one is NaN.
    let (differ, same) = (b.binary(Or, rises, falls)?, b.binary(Max, to, from)?);
    b.select(differ, moved, same)
}

pub(super) fn frexp(b: &mut Builder, x: &[ValueId]) -> Result<[ValueId; 2]> {
    let (x, (digits, bias)) = (x[0], format(b, x[0]));
    let magnitude = b.unary(Abs, x)?;
    // A subnormal is scaled up first.
    let is_tiny = b.with(Less, magnitude, 2f64.powi(1 - bias as i32))?;
    let scaled = b.with(Mul, x, 2f64.powi(digits as i32))?;
    let normal = b.select(is_tiny, scaled, x)?;
    let (bits, field) = (bits(b, normal)?, (2 * bias + 1) << digits);
    let rest = b.with(And, bits, !field)?;
    let fraction = b.with(Or, rest, (bias - 1) << digits)?;
    let fraction = b.bitcast(fraction, b.dtype(x))?;
    let exponent = b.with(And, bits, field)?;
    let exponent = b.with(ShiftRight, exponent, digits)?;
    let exponent = b.with(Sub, exponent, bias - 1)?;
    let lowered = b.with(Sub, exponent, digits)?;
    let exponent = b.select(is_tiny, lowered, exponent)?;
    // Zeros, infinities and NaN stay as they are.
    let (is_zero, is_finite) = (b.with(Equal, x, 0)?, b.with(Less, magnitude, f64::INFINITY)?);
    let is_not_finite = b.unary(Not, is_finite)?;
    let stays = b.binary(Or, is_zero, is_not_finite)?;
    let exponent = b.masked(exponent, stays, 0)?;
    Ok([b.select(stays, x, fraction)?, b.cast(exponent, DType::I32)?])
}

/// In three factors, since `2^n` may be beyond the dtype where the result is not.
pub(super) fn ldexp(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    ensure!(b.dtype(x[1]).is_integer(), "the exponent is {}, not an integer", b.dtype(x[1]));
    let (digits, bias) = format(b, x[0]);
    let limit = 3 * (bias - 1);
    let n = b.cast(x[1], DType::I64)?;
    let n = b.clamp(n, -limit, limit)?;
    let (mut result, mut left) = (x[0], b.cast(n, by_precision(b, x[0], DType::I32, DType::I64))?);
    for factors in [3, 2, 1] {
        let share = b.with(Div, left, factors)?;
        let biased = b.with(Add, share, bias)?;
        let factor = b.with(ShiftLeft, biased, digits)?;
        let factor = b.bitcast(factor, b.dtype(result))?;
        (result, left) = (b.mul(result, factor)?, b.sub(left, share)?);
    }
    Ok(result)
}
