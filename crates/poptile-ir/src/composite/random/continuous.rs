//! Draws of floats.

use std::f64::consts::PI;

use poptile_graph::{DType, Result, Scalar, TensorType, ValueId, ensure};

use super::bits::{above_zero, below_one, more_bits, random_bits};
use crate::BinaryOp::{Add, And, Equal, GreaterOrEqual, Max, Mul};
use crate::composite::special::polynomial;
use crate::{Builder, UnaryOp};

/// The least positive `f16`.
const LEAST_F16: f64 = 1.0 / (1 << 24) as f64;

/// The bits for a tensor of floats, and the dtype to compute it in.
fn start(b: &mut Builder, key: ValueId, ty: &TensorType) -> Result<(ValueId, DType)> {
    ensure!(ty.dtype.is_float(), "is not defined for {}", ty.dtype);
    Ok((random_bits(b, key, &ty.shape)?, ty.dtype.accumulator()))
}

/// `offset + scale · x`
fn stretched(b: &mut Builder, x: ValueId, offset: f64, scale: f64) -> Result<ValueId> {
    let x = if scale == 1.0 { x } else { b.with(Mul, x, scale)? };
    if offset == 0.0 { Ok(x) } else { b.with(Add, x, offset) }
}

pub(super) fn uniform(
    b: &mut Builder,
    x: &[ValueId],
    ty: TensorType,
    low: Scalar,
    high: Scalar,
) -> Result<ValueId> {
    let (bits, wide) = start(b, x[0], &ty)?;
    let (low, high) = (low.to_f64(), high.to_f64());
    let fits = |number: f64, dtype| Scalar::Float(number).cast(dtype).to_f64().is_finite();
    let is_range = low <= high && fits(low, ty.dtype) && fits(high, ty.dtype);
    ensure!(is_range && fits(high - low, wide), "{low} to {high} is no range of {}", ty.dtype);
    let unit = below_one(b, bits, wide)?;
    let drawn = stretched(b, unit, low, high - low)?;
    let drawn = b.cast(drawn, ty.dtype)?;
    if drawn == unit {
        return Ok(drawn);
    }
    // Rounding leaves each end half a step's share, so the lower end takes both.
    let is_at_end = b.with(GreaterOrEqual, drawn, high)?;
    b.masked(drawn, is_at_end, low)
}

/// Box and Muller's `√(-2 log u) · sin θ`, with `θ` uniform in `±π/2`. In `f32`, the 40 bits of `u`
/// reach 7.4 deviations.
pub(super) fn normal(
    b: &mut Builder,
    x: &[ValueId],
    ty: TensorType,
    mean: Scalar,
    scale: Scalar,
) -> Result<ValueId> {
    let (bits, wide) = start(b, x[0], &ty)?;
    ensure!(scale.to_f64() >= 0.0, "the deviation is {scale}, but must not be negative");
    let (count, others) = if wide == DType::F64 { (63, more_bits(b, bits)?) } else { (40, bits) };
    let (u, v) = (above_zero(b, bits, count, wide)?, below_one(b, others, wide)?);
    let log = b.unary(UnaryOp::Log, u)?;
    let square = b.with(Mul, log, -2)?;
    let angle = stretched(b, v, -PI / 2.0, PI)?;
    let (radius, sine) = (b.unary(UnaryOp::Sqrt, square)?, small_sine(b, angle)?);
    let z = b.mul(radius, sine)?;
    let drawn = stretched(b, z, mean.to_f64(), scale.to_f64())?;
    b.cast(drawn, ty.dtype)
}

/// The sine within `±π/2` by Taylor's series, at a hundredth of the cycles of the general one.
fn small_sine(b: &mut Builder, angle: ValueId) -> Result<ValueId> {
    let last = if b.dtype(angle) == DType::F64 { 10 } else { 5 };
    let term = |k: i32| (-1f64).powi(k) / (1..=2 * k + 1).map(f64::from).product::<f64>();
    let square = b.mul(angle, angle)?;
    let sum = polynomial(b, square, &(0..=last).map(term).collect::<Vec<_>>())?;
    b.mul(sum, angle)
}

/// One bit chooses between `-log u` and `-log(1 - u)` for `u` up to ½, so both tails are fine.
pub(super) fn exponential(b: &mut Builder, x: &[ValueId], ty: TensorType) -> Result<ValueId> {
    let (bits, wide) = start(b, x[0], &ty)?;
    let unit = above_zero(b, bits, 63, wide)?;
    let (half, negated) = (b.with(Mul, unit, 0.5)?, b.with(Mul, unit, -0.5)?);
    let (far, near) = (b.unary(UnaryOp::Log, half)?, b.unary(UnaryOp::Log1p, negated)?);
    let side = b.with(And, bits, 1)?;
    let is_far = b.with(Equal, side, 0)?;
    let log = b.select(is_far, far, near)?;
    let mut drawn = b.unary(UnaryOp::Neg, log)?;
    if ty.dtype == DType::F16 {
        drawn = b.with(Max, drawn, LEAST_F16)?;
    }
    b.cast(drawn, ty.dtype)
}
