//! The layers that draw in training mode alone: the dropouts and RReLU.

use poptile_graph::{DType, Result, TensorType, ValueId, ensure};
use poptile_ir::BinaryOp::{LessOrEqual, Mul};
use poptile_ir::Builder;
use poptile_ir::composite::{Activation, Random};

use super::continuous::uniform;
use crate::ops::Aliasing::View;
use crate::ops::pointwise::activation::{SELU_ALPHA, SELU_SCALE};
use crate::ops::promotion::{floating, result_type, widened};
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("dropout(Tensor input, float p, bool train)", |b, a| layer(b, a, Unit::Element, zeroed))
        .with(View),
    op("feature_dropout(Tensor input, float p, bool train)", |b, a| {
        layer(b, a, Unit::Channel, zeroed)
    })
    .with(View),
    op("alpha_dropout(Tensor input, float p, bool train)", |b, a| {
        layer(b, a, Unit::Element, saturated)
    })
    .with(View),
    op("feature_alpha_dropout(Tensor input, float p, bool train)", |b, a| {
        layer(b, a, Unit::Channel, saturated)
    })
    .with(View),
    many("native_dropout(Tensor input, float p, bool? train)", |b, a| {
        let (x, p) = (a.this()?, a.get("p")?);
        if a.get::<Option<bool>>("train")? == Some(false) {
            return Ok(vec![x, b.full(true, &TensorType::new(DType::Bool, b.shape(x)))?]);
        }
        with_mask(b, x, p, 0).map(Vec::from)
    }),
    op("native_dropout_backward(Tensor grad_output, Tensor mask, float scale)", |b, a| {
        let operands = [a.operand("grad_output")?, a.operand("mask")?];
        widened(b, operands, floating(result_type(b, &operands)?), |b, [gradient, mask]| {
            let kept = b.mul(gradient, mask)?;
            b.with(Mul, kept, a.real("scale")?)
        })
    }),
    op(
        "rrelu(Tensor self, Scalar lower=0.125, Scalar upper=0.3333333333333333, \
         bool training=False, Generator? generator=None)",
        |b, a| Ok(rrelu(b, a)?.0),
    ),
    op(
        "rrelu_with_noise(Tensor self, Tensor noise, Scalar lower=0.125, \
         Scalar upper=0.3333333333333333, bool training=False, Generator? generator=None)",
        |b, a| {
            let ((result, slopes), noise) = (rrelu(b, a)?, a.tensor("noise")?);
            let slopes = slopes.unwrap_or(noise);
            ensure!(b.ty(slopes) == b.ty(noise), "`noise` must be {}", b.ty(slopes));
            a.update("noise", slopes).map(|()| result)
        },
    )
    .updating(),
];

/// What is kept or dropped as a whole.
enum Unit {
    Element,
    Channel,
}

/// A formula of the input, the probability, and how many of the last axes share a draw.
type Formula = fn(&mut Builder, ValueId, f64, usize) -> Result<ValueId>;

/// When it drops nothing, PyTorch returns the operand itself.
fn layer(b: &mut Builder, a: &Args, unit: Unit, formula: Formula) -> Result<ValueId> {
    let (x, p, is_training): (_, f64, bool) = (a.this()?, a.get("p")?, a.get("train")?);
    ensure!((0.0..=1.0).contains(&p), "the probability {p} is not in [0, 1]");
    if !is_training || p == 0.0 || b.ty(x).elements() == 0 {
        return Ok(x);
    }
    match unit {
        _ if p == 1.0 => zeroed(b, x, p, 0),
        Unit::Element => formula(b, x, p, 0),
        Unit::Channel => {
            ensure!(b.ty(x).rank() >= 2, "{} has no axis of channels", b.ty(x));
            formula(b, x, p, b.ty(x).rank() - 2)
        }
    }
}

fn with_mask(b: &mut Builder, x: ValueId, p: f64, shared: usize) -> Result<[ValueId; 2]> {
    b.draw(Random::Dropout { ratio: p.into(), shared }, &[x])
}

/// `x` after plain dropout, within a larger op.
pub(crate) fn dropped(b: &mut Builder, x: ValueId, p: f64) -> Result<ValueId> {
    if p == 0.0 { Ok(x) } else { zeroed(b, x, p, 0) }
}

fn zeroed(b: &mut Builder, x: ValueId, p: f64, shared: usize) -> Result<ValueId> {
    Ok(with_mask(b, x, p, shared)?[0])
}

/// What is dropped takes SELU's least value, `-s`. Then `gain · (x + s p)` restores a mean of 0 and
/// a variance of 1.
fn saturated(b: &mut Builder, x: ValueId, p: f64, shared: usize) -> Result<ValueId> {
    let s = SELU_ALPHA * SELU_SCALE;
    let gain = ((1.0 + s * s * p) * (1.0 - p)).sqrt().recip();
    let wide = b.widen(x)?;
    let [kept, mask] = with_mask(b, wide, p, shared)?;
    let scaled = b.with(Mul, kept, gain * (1.0 - p))?;
    let of_dropped = b.scalar(gain * s * (p - 1.0), b.dtype(wide))?;
    let shift = b.masked(of_dropped, mask, gain * s * p)?;
    let sum = b.add(scaled, shift)?;
    b.cast(sum, b.dtype(x))
}

/// The result and, in training, each element's slope. In eval mode the slope is their mean.
fn rrelu(b: &mut Builder, a: &Args) -> Result<(ValueId, Option<ValueId>)> {
    let (x, lower, upper): (_, f64, f64) = (a.this()?, a.get("lower")?, a.get("upper")?);
    ensure!(lower <= upper, "`lower` is {lower}, which is above `upper`, {upper}");
    if !a.get::<bool>("training")? {
        let slope = ((lower + upper) / 2.0).into();
        return Ok((b.op(Activation::LeakyRelu { slope }, &[x])?, None));
    }
    let drawn = uniform(b, b.ty(x).clone(), lower, upper)?;
    let (is_leaking, one) = (b.with(LessOrEqual, x, 0)?, b.scalar(1, b.dtype(x))?);
    let slopes = b.select(is_leaking, drawn, one)?;
    Ok((b.mul(x, slopes)?, Some(slopes)))
}
