//! Functions of one element.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use poptile_graph::{Result, ValueId};

use crate::BinaryOp::{Add, Max, Mul};
use crate::Builder;
use crate::UnaryOp::{Erfc, Exp, Neg, Sqrt};

pub(super) fn identity(_: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    Ok(x[0])
}

pub(super) fn relu(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    b.with(Max, x[0], 0)
}

/// `numerator / (1 + e^-x)`
fn logistic(b: &mut Builder, numerator: ValueId, x: ValueId) -> Result<ValueId> {
    let negated = b.unary(Neg, x)?;
    let decay = b.unary(Exp, negated)?;
    let denominator = b.with(Add, decay, 1)?;
    b.div(numerator, denominator)
}

pub(super) fn sigmoid(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let one = b.scalar(1, b.dtype(x[0]))?;
    logistic(b, one, x[0])
}

pub(super) fn swish(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    logistic(b, x[0], x[0])
}

/// Both forms avoid `1 + erf` and `1 + tanh`, which cancel for negative `x`.
pub(super) fn gelu(b: &mut Builder, x: &[ValueId], approximate: bool) -> Result<ValueId> {
    let x = x[0];
    if approximate {
        // (1 + tanh u) / 2 = sigmoid 2u, with u = √(2/π) · (x + 0.044715 x³).
        let scale = 2.0 * FRAC_2_PI.sqrt();
        let square = b.mul(x, x)?;
        let cubic = b.with(Mul, square, scale * 0.044715)?;
        let slope = b.with(Add, cubic, scale)?;
        let argument = b.mul(x, slope)?;
        return logistic(b, x, argument);
    }
    let scaled = b.with(Mul, x, -FRAC_1_SQRT_2)?;
    let twice_phi = b.unary(Erfc, scaled)?;
    let half = b.with(Mul, x, 0.5)?;
    b.mul(half, twice_phi)
}

pub(super) fn rsqrt(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let one = b.scalar(1, b.dtype(x[0]))?;
    let root = b.unary(Sqrt, x[0])?;
    b.div(one, root)
}
