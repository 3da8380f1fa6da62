//! Draws from the gamma and Dirichlet distributions, and their implicit gradients.
//!
//! Such a gradient is how a draw `x` moves with a parameter while its quantile stays: `-∂F/∂α` over
//! the density at `x`. `∂F/∂α` is the integral of the density times `∂ log density / ∂α`, up to `x`
//! or, with the other sign, from `x` on. We take the side that leads away from the mode.

use poptile_graph::{DType, Result, TensorType, ValueId, ensure};
use poptile_ir::BinaryOp::{Add, And, Div, Greater, Less, Max, Min, Mul, Sub};
use poptile_ir::UnaryOp::{Abs, Exp, Expm1, Log, Log1p, Neg, Sqrt};
use poptile_ir::composite::{Annotation, Special};
use poptile_ir::{Builder, ReduceOp};

use super::continuous::normal;
use super::exact_parameter;
use super::rounds::{affine, exponential, first, repeated};
use crate::ops::Aliasing::RowMajor;
use crate::ops::pointwise::marks::underived;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("_standard_gamma(Tensor self, Generator? generator=None)", gamma).with(RowMajor),
    op("_sample_dirichlet(Tensor self, Generator? generator=None)", dirichlet).with(RowMajor),
    op("_standard_gamma_grad(Tensor self, Tensor output)", |b, a| {
        let operands = [a.this()?, a.tensor("output")?];
        let slope = gamma_slope(b, operands[0], operands[1])?;
        underived(b, slope, &operands)
    })
    .with(RowMajor),
    op("_dirichlet_grad(Tensor x, Tensor alpha, Tensor total)", |b, a| {
        let operands = [a.this()?, a.tensor("alpha")?, a.tensor("total")?];
        let slope = beta_slope(b, operands)?;
        underived(b, slope, &operands)
    })
    .with(RowMajor),
];

/// Over 95% of proposals are accepted, so all of these fail less than once in 10¹⁰ draws.
const PROPOSALS: usize = 8;

/// The trapezoid rule's first node, its step and its number of nodes.
const FIRST_NODE: f64 = -3.0;
const STEP: f64 = 0.125;
const NODES: usize = 96;

fn gamma(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (shape, dtype) = (a.this()?, b.dtype(a.this()?));
    let log = log_of_draw(b, shape)?;
    let drawn = b.unary(Exp, log)?;
    let drawn = b.with(Max, drawn, least_normal(dtype))?;
    let drawn = b.cast(drawn, dtype)?;
    let slope = gamma_slope(b, shape, drawn)?;
    let tangent = b.mul(shape, slope)?;
    b.op(Annotation::ReplaceValue, &[tangent, drawn])
}

/// Gamma draws over their sum. As in PyTorch, none is 0 or 1.
fn dirichlet(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (shapes, ty) = (a.this()?, b.ty(a.this()?).clone());
    ensure!(ty.rank() > 0, "the concentrations must have an axis");
    let (log, last) = (log_of_draw(b, shapes)?, [ty.rank() - 1]);
    let greatest = b.reduce(ReduceOp::Max, log, &last)?;
    let log = b.sub(log, greatest)?;
    let drawn = b.unary(Exp, log)?;
    let total = b.reduce(ReduceOp::Sum, drawn, &last)?;
    let shares = b.div(drawn, total)?;
    let digits = ty.dtype.float_format().map_or(0, |format| format.digits);
    let shares = b.clamp(shares, least_normal(ty.dtype), 1.0 - 0.5f64.powi(digits))?;
    let shares = b.cast(shares, ty.dtype)?;
    underived(b, shares, &[shapes])
}

fn least_normal(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::MIN_POSITIVE,
        DType::F16 => 0.5f64.powi(14),
        _ => f32::MIN_POSITIVE.into(),
    }
}

/// By Marsaglia and Tsang's method, in `f64`. A shape `α` below 1 takes a draw for `α + 1`, times
/// `u^(1/α)`, which only a logarithm can hold.
fn log_of_draw(b: &mut Builder, shape: ValueId) -> Result<ValueId> {
    let shape = exact_parameter(b, shape)?;
    let is_small = b.with(Less, shape, 1)?;
    let raised = b.cast(is_small, DType::F64)?;
    let raised = b.add(shape, raised)?;
    let d = b.with(Sub, raised, 1.0 / 3.0)?;
    let root = b.unary(Sqrt, d)?;
    let (c, start) = (b.number_with(Div, 1.0 / 3.0, root)?, b.zeros_like(d)?);
    // The draw is `d v`, with `v = (1 + c z)³` for a normal `z`.
    let log_v = repeated(b, PROPOSALS, &[start, c, d], |b, inputs| {
        let [kept, c, d] = first(inputs);
        let z = normal(b, b.ty(d).clone(), 0.0, 1.0)?;
        let step = b.mul(c, z)?;
        let is_positive = b.with(Greater, step, -1)?;
        let step = b.only_where(is_positive, step)?;
        let log_v = b.unary(Log1p, step)?;
        let log_v = b.with(Mul, log_v, 3)?;
        let excess = b.unary(Expm1, log_v)?;
        let excess = b.sub(excess, log_v)?;
        let (excess, square) = (b.mul(d, excess)?, b.mul(z, z)?);
        let half = b.with(Mul, square, 0.5)?;
        let (needed, time) = (b.sub(excess, half)?, exponential(b, d)?);
        let is_likely = b.binary(Greater, time, needed)?;
        let is_accepted = b.binary(And, is_positive, is_likely)?;
        Ok(vec![b.select(is_accepted, log_v, kept)?])
    })?;
    let (log_d, time) = (b.unary(Log, d)?, exponential(b, d)?);
    let (log, drop) = (b.add(log_d, log_v)?, b.div(time, shape)?);
    let drop = b.only_where(is_small, drop)?;
    b.sub(log, drop)
}

/// `∂x/∂α` of a gamma draw. The integral is over `u = log(t / x)`.
fn gamma_slope(b: &mut Builder, shape: ValueId, x: ValueId) -> Result<ValueId> {
    let ty = same_types(b, &[shape, x])?;
    let (shape, x) = (exact_parameter(b, shape)?, exact_parameter(b, x)?);
    let (log, mean) = (b.unary(Log, x)?, digamma(b, shape)?);
    let (score, fall) = (b.sub(log, mean)?, b.sub(x, shape)?);
    let width = width(b, fall, x)?;
    let (is_below, negated) = (b.with(Less, fall, 0)?, b.unary(Neg, width)?);
    let width = b.select(is_below, negated, width)?;
    let sum = integral(b, ty.dtype, width, [shape, x, score], |b, u, [shape, x, score]| {
        // Beyond this the density is 0, and `e^u` would overflow.
        let u = b.with(Min, u, 60)?;
        let growth = b.unary(Expm1, u)?;
        let (gain, loss) = (b.mul(shape, u)?, b.mul(x, growth)?);
        Ok((b.sub(gain, loss)?, b.add(score, u)?))
    })?;
    let slope = b.mul(sum, x)?;
    b.cast(slope, ty.dtype)
}

/// `∂x/∂α / (1 - x)` of a draw from `Beta(α, total - α)`. The integral is over the logit of `t`,
/// less that of `x`. Above the mode, `1 - t` takes the place of `t`, so that it always runs down.
fn beta_slope(b: &mut Builder, operands: [ValueId; 3]) -> Result<ValueId> {
    let ty = same_types(b, &operands)?;
    let [x, shape, total] = operands.map(|operand| exact_parameter(b, operand));
    let (x, shape, total) = (x?, shape?, total?);
    let (log, own, all) = (b.unary(Log, x)?, digamma(b, shape)?, digamma(b, total)?);
    let mean = b.sub(own, all)?;
    let (score, share, rest) = (b.sub(log, mean)?, b.mul(x, total)?, b.number_with(Sub, 1, x)?);
    let (fall, curvature) = (b.sub(share, shape)?, b.mul(share, rest)?);
    let (width, is_below) = (width(b, fall, curvature)?, b.with(Less, fall, 0)?);
    let (width, other_shape) = (b.unary(Neg, width)?, b.sub(total, shape)?);
    let (near, far) = (b.select(is_below, x, rest)?, b.select(is_below, rest, x)?);
    let (shape, below) = (b.select(is_below, shape, other_shape)?, b.cast(is_below, DType::F64)?);
    let given = [near, far, shape, total, score, below];
    let sum =
        integral(b, ty.dtype, width, given, |b, u, [near, far, shape, total, score, below]| {
            // `log(far + near e^u)`, by the form that loses no digits.
            let (change, power) = (b.unary(Expm1, u)?, b.unary(Exp, u)?);
            let (change, part) = (b.mul(near, change)?, b.mul(near, power)?);
            let (is_slight, whole) = (b.with(Greater, change, -0.5)?, b.add(far, part)?);
            let change = b.only_where(is_slight, change)?;
            let (slight, large) = (b.unary(Log1p, change)?, b.unary(Log, whole)?);
            let log = b.select(is_slight, slight, large)?;
            let (gain, loss, shift) = (b.mul(shape, u)?, b.mul(total, log)?, b.mul(below, u)?);
            let shift = b.sub(shift, log)?;
            Ok((b.sub(gain, loss)?, b.add(score, shift)?))
        })?;
    let sign = affine(b, below, 2.0, -1.0)?;
    let signed = b.mul(sum, sign)?;
    let slope = b.mul(signed, x)?;
    b.cast(slope, ty.dtype)
}

fn same_types(b: &Builder, operands: &[ValueId]) -> Result<TensorType> {
    let ty = b.ty(operands[0]);
    for &other in operands {
        ensure!(b.ty(other) == ty, "the operands must have one type, not {ty} and {}", b.ty(other));
    }
    Ok(ty.clone())
}

fn digamma(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    b.op(Special::Polygamma { order: 0 }, &[x])
}

/// About how far a density reaches, whose logarithm has this slope and curvature.
fn width(b: &mut Builder, slope: ValueId, curvature: ValueId) -> Result<ValueId> {
    let (slope, root) = (b.unary(Abs, slope)?, b.unary(Sqrt, curvature)?);
    let rate = b.add(slope, root)?;
    b.number_with(Div, 1, rate)
}

/// `∫ e^f(u) g(u) du` from 0 to infinity on the side of `width`, where `integrand` gives `f` and `g`.
/// It takes and gives `f64`, but sums in the accumulator of `dtype`.
///
/// After the substitution `u = width · exp(τ - e^-τ)`, the trapezoid rule converges exponentially.
fn integral<const N: usize>(
    b: &mut Builder,
    dtype: DType,
    width: ValueId,
    given: [ValueId; N],
    integrand: impl FnOnce(&mut Builder, ValueId, [ValueId; N]) -> Result<(ValueId, ValueId)>,
) -> Result<ValueId> {
    let dtype = dtype.accumulator();
    let width = b.own_cast(width, dtype)?;
    let mut operands = vec![b.zeros_like(width)?, b.scalar(FIRST_NODE, dtype)?, width];
    for value in given {
        operands.push(b.own_cast(value, dtype)?);
    }
    let sum = repeated(b, NODES, &operands, |b, inputs| {
        let [sum, node, width] = first(inputs);
        let negated = b.unary(Neg, node)?;
        let decay = b.unary(Exp, negated)?;
        let (log, stretch) = (b.sub(node, decay)?, affine(b, decay, STEP, STEP)?);
        let distance = b.unary(Exp, log)?;
        let u = b.mul(width, distance)?;
        let (log, factor) = integrand(b, u, first(&inputs[3..]))?;
        let (density, weight) = (b.unary(Exp, log)?, b.mul(u, stretch)?);
        let term = b.mul(density, factor)?;
        let term = b.mul(term, weight)?;
        Ok(vec![b.add(sum, term)?, b.with(Add, node, STEP)?])
    })?;
    b.cast(sum, DType::F64)
}
