//! The modified Bessel functions of orders 0 and 1.

use std::f64::consts::TAU;

use poptile_graph::{Result, ValueId, ensure};

use super::bits::copy_sign;
use super::{by_precision, polynomial};
use crate::BinaryOp::{Add, Div, Equal, Less, Max, Min, Mul};
use crate::Builder;
use crate::UnaryOp::{Abs, Exp, Log, Neg, Sqrt};

const EULER_GAMMA: f64 = 0.577_215_664_901_532_9;

/// The power series near 0, and the asymptotic series from where its least term is negligible.
pub(super) fn first_kind(
    b: &mut Builder,
    x: &[ValueId],
    order: usize,
    scaled: bool,
) -> Result<ValueId> {
    ensure!(order <= 1, "the order is {order}, but must be 0 or 1");
    let (border, near_terms, far_terms) = by_precision(b, x[0], (9, 18, 13), (20, 38, 26));
    let magnitude = b.unary(Abs, x[0])?;
    let near = b.with(Min, magnitude, border)?;
    let mut inner = series(b, near, order, &power_coefficients(order, near_terms))?;

    // √(2πx) · e^-x · Iₙ(x) = Σ aₖ / xᵏ, with aₖ = aₖ₋₁ · ((2k - 1)² - 4n²) / 8k.
    let far = b.with(Max, magnitude, border)?;
    let ratio = |k: f64| ((2.0 * k - 1.0).powi(2) - 4.0 * order as f64) / (8.0 * k);
    let (inverse, root) = (b.number_with(Div, 1, far)?, b.unary(Sqrt, far)?);
    let sum = polynomial(b, inverse, &products(1.0 / TAU.sqrt(), far_terms, ratio))?;
    let mut outer = b.div(sum, root)?;

    if scaled {
        inner = decayed(b, inner, near)?;
    } else {
        outer = grown(b, outer, far)?;
    }
    let is_near = b.with(Less, magnitude, border)?;
    let result = b.select(is_near, inner, outer)?;
    if order == 0 { Ok(result) } else { copy_sign(b, &[result, x[0]]) }
}

/// The power series below 1, and an integral from there on.
pub(super) fn second_kind(
    b: &mut Builder,
    x: &[ValueId],
    order: usize,
    scaled: bool,
) -> Result<ValueId> {
    ensure!(order <= 1, "the order is {order}, but must be 0 or 1");
    let (near, far) = (b.with(Min, x[0], 1)?, b.with(Max, x[0], 1)?);
    let mut inner = second_kind_near_zero(b, near, order)?;
    let mut outer = scaled_second_kind_by_integral(b, far, order)?;
    if scaled {
        inner = grown(b, inner, near)?;
    } else {
        outer = decayed(b, outer, far)?;
    }
    let (is_near, is_pole) = (b.with(Less, x[0], 1)?, b.with(Equal, x[0], 0)?);
    let result = b.select(is_near, inner, outer)?;
    b.masked(result, is_pole, f64::INFINITY)
}

/// `Kₙ(x) = n / x + (-1)ⁿ · (S - log(x/2) · Iₙ(x))`, where `S` is the series of `Iₙ` with term `k`
/// weighted by the mean of `ψ(k + 1)` and `ψ(k + n + 1)`.
fn second_kind_near_zero(b: &mut Builder, x: ValueId, order: usize) -> Result<ValueId> {
    let plain = power_coefficients(order, by_precision(b, x, 6, 11));
    let psi = |count: usize| (1..=count).map(|k| 1.0 / k as f64).sum::<f64>() - EULER_GAMMA;
    let weigh = |(k, coefficient): (usize, &f64)| coefficient * (psi(k) + psi(k + order)) / 2.0;
    let weighted = series(b, x, order, &plain.iter().enumerate().map(weigh).collect::<Vec<_>>())?;
    let (first_kind, half) = (series(b, x, order, &plain)?, b.with(Mul, x, 0.5)?);
    let logarithm = b.unary(Log, half)?;
    let singular = b.mul(logarithm, first_kind)?;
    let difference = b.sub(weighted, singular)?;
    if order == 0 {
        return Ok(difference);
    }
    let pole = b.number_with(Div, 1, x)?;
    b.sub(pole, difference)
}

/// `eˣ · Kₙ(x) = ∫ e^(-u²) · (1 + u²/x)ⁿ / √(2x + u²) du` over all `u`. The integrand is analytic
/// within `√2` of the axis, so the trapezoid rule converges exponentially.
fn scaled_second_kind_by_integral(b: &mut Builder, x: ValueId, order: usize) -> Result<ValueId> {
    let (spacing, points) = by_precision(b, x, (0.4, 12), (0.2, 33));
    let mut sum = b.scalar(0, b.dtype(x))?;
    for point in (0..points).rev() {
        let square = (spacing * f64::from(point)).powi(2);
        let sides = if point == 0 { 1.0 } else { 2.0 };
        let radicand = b.with(Add, x, square / 2.0)?;
        let root = b.unary(Sqrt, radicand)?;
        let mut term = b.number_with(Div, sides * spacing * (-square).exp() / 2f64.sqrt(), root)?;
        if order == 1 {
            let excess = b.number_with(Div, square, x)?;
            let factor = b.with(Add, excess, 1)?;
            term = b.mul(term, factor)?;
        }
        sum = b.add(sum, term)?;
    }
    Ok(sum)
}

/// `1 / (k! · (k + n)!)`, which make `Iₙ` in [`series`].
fn power_coefficients(order: usize, count: usize) -> Vec<f64> {
    products(1.0, count, |k| 1.0 / (k * (k + order as f64)))
}

/// `Σ cₖ · (x/2)²ᵏ⁺ⁿ`
fn series(b: &mut Builder, x: ValueId, order: usize, coefficients: &[f64]) -> Result<ValueId> {
    let half = b.with(Mul, x, 0.5)?;
    let square = b.mul(half, half)?;
    let sum = polynomial(b, square, coefficients)?;
    if order == 0 { Ok(sum) } else { b.mul(sum, half) }
}

/// `count` numbers from `first` on, number `k` being the one before times `ratio(k)`.
fn products(first: f64, count: usize, ratio: impl Fn(f64) -> f64) -> Vec<f64> {
    let mut numbers = vec![first];
    (1..count).for_each(|k| numbers.push(numbers[k - 1] * ratio(k as f64)));
    numbers
}

/// `value · eˣ`
fn grown(b: &mut Builder, value: ValueId, x: ValueId) -> Result<ValueId> {
    let factor = b.unary(Exp, x)?;
    b.mul(value, factor)
}

/// `value · e⁻ˣ`
fn decayed(b: &mut Builder, value: ValueId, x: ValueId) -> Result<ValueId> {
    let negated = b.unary(Neg, x)?;
    grown(b, value, negated)
}
