//! The ops that ONNX Runtime adds to the standard, which its optimizers and quantizers write.
//!
//! Most are in the domain `com.microsoft`. Each means what ONNX Runtime's CPU kernel computes.

mod attention;
mod fused;
mod integer_products;
mod normalization;
mod packed_weights;
mod quantized_pointwise;
mod quantized_spatial;

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::{Builder, ReduceOp};

use super::layers::quantization::{centred, saturated};
use super::{Args, Family};

const QUANTIZED: &str = "ONNX Runtime's quantization";

pub(super) const FAMILIES: &[Family] = &[
    ("ONNX Runtime's fusions", fused::OPS),
    ("ONNX Runtime's fusions", normalization::OPS),
    ("ONNX Runtime's attention", attention::OPS),
    (QUANTIZED, integer_products::OPS),
    (QUANTIZED, packed_weights::OPS),
    (QUANTIZED, quantized_pointwise::OPS),
    (QUANTIZED, quantized_spatial::OPS),
];

/// `x` plus a bias, if there is one. The bias may not enlarge it.
fn biased(b: &mut Builder, x: ValueId, bias: Option<ValueId>) -> Result<ValueId> {
    let Some(bias) = bias else { return Ok(x) };
    let bias = b.cast(bias, b.dtype(x))?;
    let bias = b.broadcast(bias, &b.shape(x))?;
    b.add(x, bias)
}

/// The one scale and zero point of a tensor of 8-bit integers.
#[derive(Clone, Copy)]
struct Quantization {
    scale: ValueId,
    zero_point: ValueId,
}

impl Quantization {
    /// From the inputs at `scale` and `zero_point`, for integers like those of `x`.
    fn read(
        b: &mut Builder,
        a: &Args,
        [scale, zero_point]: [usize; 2],
        x: ValueId,
    ) -> Result<Self> {
        let dtype = b.dtype(x);
        ensure!(dtype.is_integer() && dtype.bits() == 8, "{} is not quantized to bytes", b.ty(x));
        let zero_point = a.optional(zero_point).map_or_else(|| b.scalar(0, dtype), Ok)?;
        let scale = b.widen(a.input(scale)?)?;
        ensure!(b.dtype(scale).is_float(), "a scale is {}", b.ty(scale));
        Ok(Quantization { scale: b.reshape(scale, &[])?, zero_point: b.reshape(zero_point, &[])? })
    }

    /// The input at `index`, with the scale and zero point that follow it.
    fn input(b: &mut Builder, a: &Args, index: usize) -> Result<(ValueId, Self)> {
        let x = a.input(index)?;
        Ok((x, Quantization::read(b, a, [index + 1, index + 2], x)?))
    }

    /// `x - zero_point`, as floats.
    fn steps(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let (x, zero_point) = (self.float(b, x)?, self.float(b, self.zero_point)?);
        b.sub(x, zero_point)
    }

    /// The sums of `x - zero_point` over `axes`, which are exact until they become floats.
    fn sums(self, b: &mut Builder, x: ValueId, axes: &[usize]) -> Result<ValueId> {
        let steps = centred(b, x, Some(self.zero_point))?;
        let sums = b.reduce(ReduceOp::Sum, steps, axes)?;
        self.float(b, sums)
    }

    fn float(self, b: &mut Builder, integers: ValueId) -> Result<ValueId> {
        b.cast(integers, b.dtype(self.scale))
    }

    fn dequantize(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let steps = self.steps(b, x)?;
        b.mul(steps, self.scale)
    }

    fn quantize(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let steps = b.div(x, self.scale)?;
        self.round_then_shift(b, steps)
    }

    /// `round(steps) + zero_point`
    fn round_then_shift(self, b: &mut Builder, steps: ValueId) -> Result<ValueId> {
        saturated(b, steps, Some(self.zero_point), b.dtype(self.zero_point))
    }

    /// `round(steps + zero_point)`, which some kernels compute instead. It differs near ties.
    fn shift_then_round(self, b: &mut Builder, steps: ValueId) -> Result<ValueId> {
        let zero_point = self.float(b, self.zero_point)?;
        let shifted = b.add(steps, zero_point)?;
        saturated(b, shifted, None, b.dtype(self.zero_point))
    }
}
