//! Softmax and the normalization layers.

use poptile_graph::{Dims, Result, Scalar, ValueId, ensure};

use super::per_channel;
use super::reduction::mean;
use crate::BinaryOp::Add;
use crate::UnaryOp::{Exp, Log, Sqrt};
use crate::{Builder, ReduceOp};

composites! {
    /// Softmax, or a normalization layer.
    Normalization:

    /// `e^x / Σ e^x` along `axis`.
    Softmax { axis: usize }, 1..=1, Float => softmax;
    /// `x - log Σ e^x` along `axis`.
    LogSoftmax { axis: usize }, 1..=1, Float => log_softmax;
    /// `(x, scale, bias, mean, variance)`: with stored statistics, per channel on axis 1.
    BatchNormalization { epsilon: Scalar }, 5..=5, Float => batch;
    /// `(x, [scale, [bias]])`: over the axes from `axis` on.
    LayerNormalization { axis: usize, epsilon: Scalar }, 1..=3, Float => layer;
    /// `(x, [scale, [bias]])`: over each group of channels and the axes after them.
    GroupNormalization { groups: usize, epsilon: Scalar }, 1..=3, Float => group;
}

/// `x` less its greatest element along `axis`, the exponential of that, and its sum.
fn exponentials(b: &mut Builder, x: ValueId, axis: usize) -> Result<[ValueId; 3]> {
    let greatest = b.reduce(ReduceOp::Max, x, &[axis])?;
    let shifted = b.sub(x, greatest)?;
    let powers = b.unary(Exp, shifted)?;
    Ok([shifted, powers, b.reduce(ReduceOp::Sum, powers, &[axis])?])
}

fn softmax(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let [_, powers, total] = exponentials(b, x[0], axis)?;
    b.div(powers, total)
}

fn log_softmax(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let [shifted, _, total] = exponentials(b, x[0], axis)?;
    let log_total = b.unary(Log, total)?;
    b.sub(shifted, log_total)
}

/// `x / √(variance + epsilon)`
pub(crate) fn batch_norm_factor(
    b: &mut Builder,
    x: ValueId,
    variance: ValueId,
    epsilon: Scalar,
) -> Result<ValueId> {
    let padded = b.with(Add, variance, epsilon)?;
    let deviation = b.unary(Sqrt, padded)?;
    b.div(x, deviation)
}

fn batch(b: &mut Builder, operands: &[ValueId], epsilon: Scalar) -> Result<ValueId> {
    let x = operands[0];
    let mut statistic = |index: usize| per_channel(b, operands[index], x);
    let (scale, bias, mean, variance) =
        (statistic(1)?, statistic(2)?, statistic(3)?, statistic(4)?);
    let factor = batch_norm_factor(b, scale, variance, epsilon)?;
    let centred = b.sub(x, mean)?;
    scale_and_shift(b, centred, &[factor, bias])
}

/// Zero mean and unit variance over the axes from `first` on. Taking the variance of the centred
/// values avoids the cancellation in `E[x²] - E[x]²`.
fn standardize(b: &mut Builder, x: ValueId, first: usize, epsilon: Scalar) -> Result<ValueId> {
    let axes: Vec<_> = (first..b.ty(x).rank()).collect();
    let average = mean(b, &[x], axes.clone(), true)?;
    let centred = b.sub(x, average)?;
    let squares = b.mul(centred, centred)?;
    let variance = mean(b, &[squares], axes, true)?;
    let one = b.scalar(1, b.dtype(x))?;
    let factor = batch_norm_factor(b, one, variance, epsilon)?;
    b.mul(centred, factor)
}

fn scale_and_shift(b: &mut Builder, x: ValueId, affine: &[ValueId]) -> Result<ValueId> {
    let scaled = affine.first().map_or(Ok(x), |&scale| b.mul(x, scale))?;
    affine.get(1).map_or(Ok(scaled), |&bias| b.add(scaled, bias))
}

fn layer(b: &mut Builder, x: &[ValueId], axis: usize, epsilon: Scalar) -> Result<ValueId> {
    let shape = b.shape(x[0]);
    ensure!(axis <= shape.len(), "{} has no axis {axis}", Dims(&shape));
    let standard = standardize(b, x[0], axis, epsilon)?;
    let result = scale_and_shift(b, standard, &x[1..])?;
    ensure!(b.ty(result).shape == shape, "the scale or bias is larger than {}", Dims(&shape));
    Ok(result)
}

fn group(b: &mut Builder, x: &[ValueId], groups: usize, epsilon: Scalar) -> Result<ValueId> {
    let (shape, channels) = (b.shape(x[0]), b.size(x[0], 1)?);
    let divides = groups > 0 && channels.is_multiple_of(groups);
    ensure!(divides, "{channels} channels do not divide into {groups} groups");
    let grouped =
        b.reshape(x[0], &[&[shape[0], groups, channels / groups], &shape[2..]].concat())?;
    let standard = standardize(b, grouped, 2, epsilon)?;
    let standard = b.reshape(standard, &shape)?;
    let affine: Vec<_> = x[1..].iter().map(|&v| per_channel(b, v, x[0])).collect::<Result<_>>()?;
    scale_and_shift(b, standard, &affine)
}
