//! The gradients of the layers that standardize.
//!
//! Each repeats the first steps of its expansion, with which they merge. The centred input is then
//! the only large tensor that lives from the forward pass to the backward one.

use poptile_graph::{Result, Scalar, ValueId, unsupported};

use super::{
    Normalization, axes_from, axes_of_channel, centre, in_groups, inverse_deviation, mean,
};
use crate::BinaryOp::Div;
use crate::composite::per_channel;
use crate::{Backward, Builder, ReduceOp};

/// `x` less its mean over `axes`, and the factor that then gives it unit variance.
fn statistics(
    b: &mut Builder,
    x: ValueId,
    axes: &[usize],
    epsilon: Scalar,
) -> Result<[ValueId; 2]> {
    let [centred, _, variance] = centre(b, x, axes)?;
    Ok([centred, inverse_deviation(b, variance, epsilon)?])
}

/// `dz` less its part that is constant and its part along `centred`, given the means of `dz` and of
/// `dz · centred`. Standardizing is blind to both.
fn residual(
    b: &mut Builder,
    [dz, centred, factor]: [ValueId; 3],
    [offset, covariance]: [ValueId; 2],
) -> Result<ValueId> {
    let slope = b.mul(covariance, factor)?;
    let slope = b.mul(slope, factor)?;
    let (level, trend) = (b.sub(dz, offset)?, b.mul(centred, slope)?);
    b.sub(level, trend)
}

pub(super) fn standardization(b: &mut Builder, x: &[ValueId], axes: Vec<usize>) -> Result<ValueId> {
    let products = b.mul(x[0], x[1])?;
    let means = [mean(b, x[0], &axes)?, mean(b, products, &axes)?];
    let residual = residual(b, [x[0], x[1], x[2]], means)?;
    b.mul(residual, x[2])
}

/// PyTorch's takes the statistics for functions of the input, which the operands do not show.
pub(super) fn second(_: &mut Builder, _: &Backward, _axes: Vec<usize>) -> Result<ValueId> {
    Err(unsupported!("the gradient of a normalization layer cannot be differentiated again"))
}

/// The gradient of the input, and the terms of that of the scale, which broadcasts to `x`.
fn scaled(
    b: &mut Builder,
    [x, dy]: [ValueId; 2],
    scale: Option<ValueId>,
    first: usize,
    epsilon: Scalar,
) -> Result<[ValueId; 2]> {
    let axes = axes_from(b, x, first)?;
    let [centred, factor] = statistics(b, x, &axes, epsilon)?;
    let dz = scale.map_or(Ok(dy), |scale| b.mul(dy, scale))?;
    let dx = b.op(Normalization::StandardizationGradient { axes }, &[dz, centred, factor])?;
    let products = b.mul(dy, centred)?;
    Ok([dx, b.mul(products, factor)?])
}

pub(super) fn layer(
    b: &mut Builder,
    g: &Backward,
    axis: usize,
    epsilon: Scalar,
) -> Result<[ValueId; 3]> {
    let (x, scale, dy) = (g.operands[0], g.operands.get(1).copied(), g.gradient());
    scaled(b, [x, dy], scale, axis, epsilon).map(|[dx, of_scale]| [dx, of_scale, dy])
}

pub(super) fn group(
    b: &mut Builder,
    g: &Backward,
    groups: usize,
    epsilon: Scalar,
) -> Result<Vec<ValueId>> {
    let (x, dy, shape) = (g.operands[0], g.gradient(), b.shape(g.operands[0]));
    let grouped = [in_groups(b, x, groups)?, in_groups(b, dy, groups)?];
    let mut each = vec![1; shape.len()];
    (each[0], each[1]) = (groups, shape[1] / groups);
    let scale = g.operands.get(1).map(|&scale| b.reshape(scale, &each)).transpose()?;
    let [dx, of_scale] = scaled(b, grouped, scale, 2, epsilon)?;
    let mut gradients = vec![b.reshape(dx, &shape)?];
    for terms in [b.reshape(of_scale, &shape)?, dy] {
        let sums = b.reduce(ReduceOp::Sum, terms, &axes_of_channel(b, x)?)?;
        gradients.push(b.reshape(sums, &shape[1..2])?);
    }
    Ok(gradients)
}

/// The scale is constant over the axes of the statistics, so two sums serve all three gradients.
pub(super) fn batch(b: &mut Builder, g: &Backward, epsilon: Scalar) -> Result<[ValueId; 3]> {
    let g = g.widened(b)?;
    let (x, dy) = (g.operands[0], g.gradient_or_zeros(b, 0)?);
    let (axes, shape) = (axes_of_channel(b, x)?, b.shape(x));
    let count = axes.iter().map(|&axis| shape[axis] as f64).product::<f64>();
    let [centred, factor] = statistics(b, x, &axes, epsilon)?;
    let products = b.mul(dy, centred)?;
    let sums = [b.reduce(ReduceOp::Sum, dy, &axes)?, b.reduce(ReduceOp::Sum, products, &axes)?];
    let means = [b.with(Div, sums[0], count)?, b.with(Div, sums[1], count)?];
    let residual = residual(b, [dy, centred, factor], means)?;
    let scale = g.operands.get(1).map(|&scale| per_channel(b, scale, x)).transpose()?;
    let gain = scale.map_or(Ok(factor), |scale| b.mul(factor, scale))?;
    let (dx, of_scale) = (b.mul(residual, gain)?, b.mul(sums[1], factor)?);
    Ok([dx, b.reshape(of_scale, &shape[1..2])?, b.reshape(sums[0], &shape[1..2])?])
}
