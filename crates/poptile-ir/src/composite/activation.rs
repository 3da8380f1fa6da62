//! Functions of one element.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use poptile_graph::{Result, Scalar, ValueId};

use crate::BinaryOp::{Add, Div, Greater, Max, Min, Mul};
use crate::Builder;
use crate::UnaryOp::{Erfc, Exp, Expm1, Log1p, Neg, Sqrt, Tanh};

composites! {
    /// A function of one element.
    Activation:

    /// `max(x, 0)`
    Relu, 1..=1, Own => relu;
    /// `1 / (1 + e^-x)`
    Sigmoid, 1..=1, Float => sigmoid;
    /// `x · sigmoid(x)`
    Swish, 1..=1, Float => swish;
    /// `x · Φ(x)`, or its tanh approximation.
    Gelu { approximate: bool }, 1..=1, Float => gelu;
    /// `x` where it is positive, or else `slope · x`.
    LeakyRelu { slope: Scalar }, 1..=1, Float => leaky_relu;
    /// `scale · x` where `x` is positive, or else `scale · alpha · (e^(input_scale · x) - 1)`.
    Elu { alpha: Scalar, scale: Scalar, input_scale: Scalar }, 1..=1, Float => elu;
    /// `log(1 + e^(beta · x)) / beta`, or `x` where `beta · x` is over the threshold.
    Softplus { beta: Scalar, threshold: Scalar }, 1..=1, Float => softplus;
    /// `x · tanh(log(1 + e^x))`
    Mish, 1..=1, Float => mish;
    /// `clamp(x + 3, 0, 6) / 6`
    HardSigmoid, 1..=1, Float => hard_sigmoid;
    /// `x · clamp(x + 3, 0, 6) / 6`
    HardSwish, 1..=1, Float => hard_swish;
    /// `1 / √x`
    Rsqrt, 1..=1, Float => rsqrt;
    /// The operand.
    Identity, 1..=1, Own => identity;
    /// The operand, through which no gradient flows.
    StopGradient, 1..=1, Own => identity;
}

fn identity(_: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    Ok(x[0])
}

fn relu(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    b.with(Max, x[0], 0)
}

/// `numerator / (1 + e^-x)`
fn logistic(b: &mut Builder, numerator: ValueId, x: ValueId) -> Result<ValueId> {
    let negated = b.unary(Neg, x)?;
    let decay = b.unary(Exp, negated)?;
    let denominator = b.with(Add, decay, 1)?;
    b.div(numerator, denominator)
}

fn sigmoid(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let one = b.scalar(1, b.dtype(x[0]))?;
    logistic(b, one, x[0])
}

fn swish(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    logistic(b, x[0], x[0])
}

/// Both forms avoid `1 + erf` and `1 + tanh`, which cancel for negative `x`.
fn gelu(b: &mut Builder, x: &[ValueId], approximate: bool) -> Result<ValueId> {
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

fn leaky_relu(b: &mut Builder, x: &[ValueId], slope: Scalar) -> Result<ValueId> {
    let (is_positive, leak) = (b.with(Greater, x[0], 0)?, b.with(Mul, x[0], slope)?);
    b.select(is_positive, x[0], leak)
}

fn elu(
    b: &mut Builder,
    x: &[ValueId],
    alpha: Scalar,
    scale: Scalar,
    input_scale: Scalar,
) -> Result<ValueId> {
    let exponent = b.with(Mul, x[0], input_scale)?;
    let curve = b.unary(Expm1, exponent)?;
    let curve = b.with(Mul, curve, alpha.to_f64() * scale.to_f64())?;
    let (is_positive, line) = (b.with(Greater, x[0], 0)?, b.with(Mul, x[0], scale)?);
    b.select(is_positive, line, curve)
}

/// `log(1 + e^x)`
fn log1p_exp(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let growth = b.unary(Exp, x)?;
    b.unary(Log1p, growth)
}

fn softplus(b: &mut Builder, x: &[ValueId], beta: Scalar, threshold: Scalar) -> Result<ValueId> {
    let scaled = b.with(Mul, x[0], beta)?;
    let curve = log1p_exp(b, scaled)?;
    let (is_linear, curve) = (b.with(Greater, scaled, threshold)?, b.with(Div, curve, beta)?);
    b.select(is_linear, x[0], curve)
}

fn mish(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let soft = log1p_exp(b, x[0])?;
    let gate = b.unary(Tanh, soft)?;
    b.mul(x[0], gate)
}

fn hard_sigmoid(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let shifted = b.with(Add, x[0], 3)?;
    let floored = b.with(Max, shifted, 0)?;
    let clamped = b.with(Min, floored, 6)?;
    b.with(Div, clamped, 6)
}

fn hard_swish(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let gate = hard_sigmoid(b, x)?;
    b.mul(x[0], gate)
}

fn rsqrt(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let one = b.scalar(1, b.dtype(x[0]))?;
    let root = b.unary(Sqrt, x[0])?;
    b.div(one, root)
}
