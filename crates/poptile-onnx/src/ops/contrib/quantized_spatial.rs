//! Pools and convolutions of bytes, whose channels may be the last axis.

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::BinaryOp::Mul;
use poptile_ir::Builder;

use super::Quantization;
use crate::ops::layers::quantization::quantized_conv;
use crate::ops::spatial::{Sliding, field, max_pool};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("com.microsoft.QLinearConv", 1, |b, a| in_layout(b, a, is_last(a)?, quantized_conv)),
    op("com.microsoft.QLinearAveragePool", 1, |b, a| in_layout(b, a, is_last(a)?, average)),
    op("com.microsoft.QLinearGlobalAveragePool", 1, |b, a| in_layout(b, a, is_last(a)?, global)),
    op("com.microsoft.NhwcMaxPool", 1, |b, a| in_layout(b, a, true, max_pool)),
];

fn is_last(a: &Args) -> Result<bool> {
    a.or("channels_last", false)
}

/// `rule` of the first input, which it gets with the channels on axis 1.
fn in_layout(
    b: &mut Builder,
    a: &Args,
    is_channels_last: bool,
    rule: fn(&mut Builder, &Args, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let x = a.input(0)?;
    let rank = b.ty(x).rank();
    ensure!(rank > 2, "{} is not a batch of images", b.ty(x));
    if !is_channels_last {
        return rule(b, a, x);
    }
    let (mut there, mut back) = (Vec::from_iter(0..rank), Vec::from_iter(0..rank));
    there[1..].rotate_right(1);
    back[1..].rotate_left(1);
    let x = b.transpose(x, &there)?;
    let y = rule(b, a, x)?;
    b.transpose(y, &back)
}

fn quantizations(b: &mut Builder, a: &Args, x: ValueId) -> Result<[Quantization; 2]> {
    Ok([Quantization::read(b, a, [1, 2], x)?, Quantization::read(b, a, [3, 4], x)?])
}

fn global(b: &mut Builder, a: &Args, x: ValueId) -> Result<ValueId> {
    let ([from, to], field) = (quantizations(b, a, x)?, field(b, x)?);
    let sums = from.sums(b, x, &Vec::from_iter(2..2 + field.len()))?;
    let divisor = b.with(Mul, to.scale, field.iter().product::<usize>() as f64)?;
    let factor = b.div(from.scale, divisor)?;
    let steps = b.mul(sums, factor)?;
    to.round_then_shift(b, steps)
}

/// Unlike in `AveragePool`, the overhang of `ceil_mode` counts as padding.
fn average(b: &mut Builder, a: &Args, x: ValueId) -> Result<ValueId> {
    let (field, counts_pads) = (field(b, x)?, a.or("count_include_pad", false)?);
    let sliding = Sliding::of_pooling(a, &field)?;
    ensure!(sliding.window.dilations.iter().all(|&step| step == 1), "it cannot be dilated");
    if sliding.window.sizes == field && sliding.pads.is_zero() {
        return global(b, a, x);
    }
    let [from, to] = quantizations(b, a, x)?;
    let numbers = from.dequantize(b, x)?;
    let means = sliding.means(b, numbers, counts_pads)?;
    let steps = b.div(means, to.scale)?;
    to.shift_then_round(b, steps)
}
