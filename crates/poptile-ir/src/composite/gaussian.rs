//! The standard normal distribution, for activations and special functions.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

use poptile_graph::{Result, ValueId};

use crate::BinaryOp::Mul;
use crate::Builder;
use crate::UnaryOp::{Erfc, Exp};

/// `scale · e^(rate · x²)`
pub(super) fn bell(b: &mut Builder, x: ValueId, scale: f64, rate: f64) -> Result<ValueId> {
    let square = b.mul(x, x)?;
    let exponent = b.with(Mul, square, rate)?;
    let power = b.unary(Exp, exponent)?;
    b.with(Mul, power, scale)
}

/// `φ(x)`, the slope of `Φ`.
pub(super) fn density(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    bell(b, x, 1.0 / TAU.sqrt(), -0.5)
}

/// `erfc(-x / √2) / 2`
pub(super) fn ndtr(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let scaled = b.with(Mul, x[0], -FRAC_1_SQRT_2)?;
    let twice = b.unary(Erfc, scaled)?;
    b.with(Mul, twice, 0.5)
}
