//! Softmax and the normalization layers.

use poptile_graph::{Dims, Result, Scalar, ValueId, ensure};

use super::{Activation, Reduction, per_channel};
use crate::BinaryOp::{Add, Equal};
use crate::UnaryOp::{Exp, Log, Sqrt};
use crate::{Builder, ReduceOp};

composites! {
    /// Softmax, or a normalization layer.
    Normalization:

    /// `e^x / Σ e^x` along `axis`.
    Softmax { axis: usize }, 1..=1, Float => softmax;
    /// The same, but zeros where every element along `axis` is -inf.
    SafeSoftmax { axis: usize }, 1..=1, Float => safe_softmax;
    /// `x - log Σ e^x` along `axis`.
    LogSoftmax { axis: usize }, 1..=1, Float => log_softmax;
    /// `(x, scale, bias, mean, variance)`: with stored statistics, per channel on axis 1.
    BatchNormalization { epsilon: Scalar }, 5..=5, Float => batch;
    /// `(x, [scale, [bias]])`: with the statistics of each channel on axis 1. The results are the
    /// normalized `x`, and the means and the biased variances in the accumulator type.
    BatchNormalizationTraining { epsilon: Scalar }, 1..=3, Own => batch_training;
    /// `(x, [scale, [bias]])`: over the axes from `axis` on.
    LayerNormalization { axis: usize, epsilon: Scalar }, 1..=3, Float => layer;
    /// `(x, [scale])`: `x / √(mean(x²) + epsilon)` over the axes from `axis` on.
    RmsNormalization { axis: usize, epsilon: Scalar }, 1..=2, Float => root_mean_square;
    /// `(x, [scale, [bias]])`: over each group of channels and the axes after them.
    GroupNormalization { groups: usize, epsilon: Scalar }, 1..=3, Float => group;
    /// The mean and the biased variance over `axes`, which stay with size 1, in the accumulator
    /// type. It expands as the layers do, so beside one of them it costs nothing.
    Moments { axes: Vec<usize> }, 1..=1, Own => moments;
}

/// The greatest element along `axis`. Softmax does not change with the shift that it serves for.
fn greatest(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let greatest = b.reduce(ReduceOp::Max, x, &[axis])?;
    b.op(Activation::StopGradient, &[greatest])
}

/// `x - shift`, the exponential of that, and its sum.
fn exponentials(b: &mut Builder, x: ValueId, shift: ValueId, axis: usize) -> Result<[ValueId; 3]> {
    let shifted = b.sub(x, shift)?;
    let powers = b.unary(Exp, shifted)?;
    Ok([shifted, powers, b.reduce(ReduceOp::Sum, powers, &[axis])?])
}

fn softmax(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let shift = greatest(b, x[0], axis)?;
    let [_, powers, total] = exponentials(b, x[0], shift, axis)?;
    b.div(powers, total)
}

fn safe_softmax(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let shift = greatest(b, x[0], axis)?;
    let is_hidden = b.with(Equal, shift, f64::NEG_INFINITY)?;
    let shift = b.masked(shift, is_hidden, 0)?;
    let [_, powers, total] = exponentials(b, x[0], shift, axis)?;
    let total = b.masked(total, is_hidden, 1)?;
    b.div(powers, total)
}

fn log_softmax(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let shift = greatest(b, x[0], axis)?;
    let [shifted, _, total] = exponentials(b, x[0], shift, axis)?;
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

fn mean(b: &mut Builder, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    b.op(Reduction::ReduceMean { axes: axes.to_vec(), keep: true }, &[x])
}

/// `x` less its mean, that mean, and the variance. Taking the variance of the centred values avoids
/// the cancellation in `E[x²] - E[x]²`.
fn centre(b: &mut Builder, x: ValueId, axes: &[usize]) -> Result<[ValueId; 3]> {
    let average = mean(b, x, axes)?;
    let centred = b.sub(x, average)?;
    let squares = b.mul(centred, centred)?;
    Ok([centred, average, mean(b, squares, axes)?])
}

fn moments(b: &mut Builder, x: &[ValueId], axes: Vec<usize>) -> Result<[ValueId; 2]> {
    let x = b.widen(x[0])?;
    centre(b, x, &axes).map(|[_, mean, variance]| [mean, variance])
}

/// `x / √(variance + epsilon)`, with one division for each variance.
fn rescale(b: &mut Builder, x: ValueId, variance: ValueId, epsilon: Scalar) -> Result<ValueId> {
    let one = b.scalar(1, b.dtype(x))?;
    let factor = batch_norm_factor(b, one, variance, epsilon)?;
    b.mul(x, factor)
}

/// Zero mean and unit variance over the axes from `first` on.
fn standardize(b: &mut Builder, x: ValueId, first: usize, epsilon: Scalar) -> Result<ValueId> {
    let [centred, _, variance] = centre(b, x, &axes_from(b, x, first)?)?;
    rescale(b, centred, variance, epsilon)
}

fn axes_from(b: &Builder, x: ValueId, first: usize) -> Result<Vec<usize>> {
    ensure!(first <= b.ty(x).rank(), "{} has no axis {first}", b.ty(x));
    Ok((first..b.ty(x).rank()).collect())
}

fn scale_and_shift(b: &mut Builder, x: ValueId, affine: &[ValueId]) -> Result<ValueId> {
    let scaled = affine.first().map_or(Ok(x), |&scale| b.mul(x, scale))?;
    let result = affine.get(1).map_or(Ok(scaled), |&bias| b.add(scaled, bias))?;
    let shape = b.shape(x);
    ensure!(b.shape(result) == shape, "the scale or bias is larger than {}", Dims(&shape));
    Ok(result)
}

fn scale_and_shift_channels(b: &mut Builder, x: ValueId, affine: &[ValueId]) -> Result<ValueId> {
    let affine: Vec<_> = affine.iter().map(|&v| per_channel(b, v, x)).collect::<Result<_>>()?;
    scale_and_shift(b, x, &affine)
}

fn batch_training(b: &mut Builder, operands: &[ValueId], epsilon: Scalar) -> Result<[ValueId; 3]> {
    let x: Vec<_> = operands.iter().map(|&v| b.widen(v)).collect::<Result<_>>()?;
    let channels = b.size(x[0], 1)?;
    let axes = [vec![0], axes_from(b, x[0], 2)?].concat();
    let [centred, mean, variance] = centre(b, x[0], &axes)?;
    let standard = rescale(b, centred, variance, epsilon)?;
    let result = scale_and_shift_channels(b, standard, &x[1..])?;
    let result = b.cast(result, b.dtype(operands[0]))?;
    Ok([result, b.reshape(mean, &[channels])?, b.reshape(variance, &[channels])?])
}

fn layer(b: &mut Builder, x: &[ValueId], axis: usize, epsilon: Scalar) -> Result<ValueId> {
    let standard = standardize(b, x[0], axis, epsilon)?;
    scale_and_shift(b, standard, &x[1..])
}

fn root_mean_square(
    b: &mut Builder,
    x: &[ValueId],
    axis: usize,
    epsilon: Scalar,
) -> Result<ValueId> {
    let squares = b.mul(x[0], x[0])?;
    let power = mean(b, squares, &axes_from(b, x[0], axis)?)?;
    let standard = rescale(b, x[0], power, epsilon)?;
    scale_and_shift(b, standard, &x[1..])
}

fn group(b: &mut Builder, x: &[ValueId], groups: usize, epsilon: Scalar) -> Result<ValueId> {
    let (shape, channels) = (b.shape(x[0]), b.size(x[0], 1)?);
    let divides = groups > 0 && channels.is_multiple_of(groups);
    ensure!(divides, "{channels} channels do not divide into {groups} groups");
    let grouped =
        b.reshape(x[0], &[&[shape[0], groups, channels / groups], &shape[2..]].concat())?;
    let standard = standardize(b, grouped, 2, epsilon)?;
    let standard = b.reshape(standard, &shape)?;
    scale_and_shift_channels(b, standard, &x[1..])
}
