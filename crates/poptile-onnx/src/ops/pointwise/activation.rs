//! Activations.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::BinaryOp::{Add, Greater, Mul};
use poptile_ir::Builder;
use poptile_ir::UnaryOp::{Abs, Sigmoid, Swish};
use poptile_ir::composite::Activation;

use super::{aligned, applied, widened};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("Relu", 1, |b, a| applied(b, a, Activation::Relu)),
    op("LeakyRelu", 1, |b, a| {
        applied(b, a, Activation::LeakyRelu { slope: a.or("alpha", 0.01)?.into() })
    }),
    op("PRelu", 1, prelu),
    op("ThresholdedRelu", 10, thresholded_relu),
    op("Elu", 1, |b, a| applied(b, a, elu(a.or("alpha", 1.0)?, 1.0, 1.0))),
    op("Selu", 6, |b, a| applied(b, a, selu(a.maybe("alpha")?, a.maybe("gamma")?))),
    op("Celu", 12, |b, a| {
        let alpha = a.or("alpha", 1.0)?;
        applied(b, a, elu(alpha, 1.0, 1.0 / alpha))
    }),
    op("Gelu", 20, |b, a| gelu(b, a, a.input(0)?)),
    op("GeGLU", 29, |b, a| gated(b, a, gelu)),
    op("Sigmoid", 1, |b, a| b.unary(Sigmoid, a.input(0)?)),
    op("HardSigmoid", 1, hard_sigmoid),
    op("Swish", 24, |b, a| swish(b, a.input(0)?, a.or("alpha", 1.0)?)),
    op("SwiGLU", 28, |b, a| gated(b, a, |b, a, x| swish(b, x, a.or("alpha", 1.0)?))),
    op("HardSwish", 14, |b, a| applied(b, a, Activation::HardSwish)),
    op("Mish", 18, |b, a| applied(b, a, Activation::Mish)),
    // Beyond the threshold, the result rounds to the input even in `f64`.
    op("Softplus", 1, |b, a| {
        applied(b, a, Activation::Softplus { beta: 1.0.into(), threshold: 40.0.into() })
    }),
    op("Softsign", 1, |b, a| widened(b, a.input(0)?, softsign)),
    op("Shrink", 9, shrink),
];

fn elu(alpha: f64, scale: f64, input_scale: f64) -> Activation {
    Activation::Elu { alpha: alpha.into(), scale: scale.into(), input_scale: input_scale.into() }
}

pub(in crate::ops) fn selu(alpha: Option<f64>, gamma: Option<f64>) -> Activation {
    elu(alpha.unwrap_or(1.673_263_192_176_818_8), gamma.unwrap_or(1.050_701_022_148_132_3), 1.0)
}

/// Before opset 7, a vector has one slope for each channel.
fn prelu(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, mut slope) = (a.input(0)?, a.input(1)?);
    if a.opset() < 7 && b.ty(slope).rank() == 1 && b.ty(x).rank() > 1 {
        slope = aligned(b, slope, x, 1)?;
    }
    b.op(Activation::PRelu, &[x, slope])
}

/// NaN is not above the threshold, so it gives 0.
fn thresholded_relu(b: &mut Builder, a: &Args) -> Result<ValueId> {
    widened(b, a.input(0)?, |b, x| {
        let is_above = b.with(Greater, x, a.or("alpha", 1.0)?)?;
        b.only_where(is_above, x)
    })
}

fn gelu(b: &mut Builder, a: &Args, x: ValueId) -> Result<ValueId> {
    let approximate = a.choice("approximate", &[("none", false), ("tanh", true)])?;
    b.op(Activation::Gelu { approximate }, &[x])
}

/// `x · sigmoid(alpha · x)`
pub(in crate::ops) fn swish(b: &mut Builder, x: ValueId, alpha: f64) -> Result<ValueId> {
    if alpha == 1.0 {
        return b.unary(Swish, x);
    }
    widened(b, x, |b, x| {
        let scaled = b.with(Mul, x, alpha)?;
        let gate = b.unary(Sigmoid, scaled)?;
        b.mul(x, gate)
    })
}

/// The activation of the first input, times the second.
fn gated(
    b: &mut Builder,
    a: &Args,
    activation: fn(&mut Builder, &Args, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let (x, y) = (a.input(0)?, a.input(1)?);
    ensure!(b.ty(x) == b.ty(y), "the gate is {}, but the value is {}", b.ty(x), b.ty(y));
    widened(b, x, |b, x| {
        let (gate, value) = (activation(b, a, x)?, b.widen(y)?);
        b.mul(gate, value)
    })
}

/// `clamp(alpha · x + beta, 0, 1)`
fn hard_sigmoid(b: &mut Builder, a: &Args) -> Result<ValueId> {
    widened(b, a.input(0)?, |b, x| {
        let scaled = b.with(Mul, x, a.or("alpha", 0.2)?)?;
        let line = b.with(Add, scaled, a.or("beta", 0.5)?)?;
        b.op(Activation::HardTanh { min: 0.0.into(), max: 1.0.into() }, &[line])
    })
}

/// `x / (1 + |x|)`
pub(in crate::ops) fn softsign(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let magnitude = b.unary(Abs, x)?;
    let denominator = b.with(Add, magnitude, 1)?;
    b.div(x, denominator)
}

fn shrink(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, limit, bias) = (a.input(0)?, a.or("lambd", 0.5)?.into(), a.or("bias", 0.0)?.into());
    let real = if b.dtype(x).is_float() { x } else { b.cast(x, DType::F64)? };
    let shrunk = b.op(Activation::Shrink { limit, bias }, &[real])?;
    b.cast(shrunk, b.dtype(x))
}
