//! The derivatives of `log Γ`, and the zeta function that most of them are.
//!
//! Each sums its first terms outright, and the rest by the Euler-Maclaurin formula.

use std::f64::consts::PI;

use poptile_graph::{DType, Result, ValueId, ensure};

use super::{by_precision, polynomial};
use crate::BinaryOp::{Add, And, Div, Equal, Less, LessOrEqual, Mul, NotEqual, Pow, Sub};
use crate::Builder;
use crate::UnaryOp::{Floor, Log, Neg, Round, Sin, Tan};

/// The Bernoulli numbers `B₂, B₄, ...`
const BERNOULLI: [f64; 8] = [
    1.0 / 6.0,
    -1.0 / 30.0,
    1.0 / 42.0,
    -1.0 / 30.0,
    5.0 / 66.0,
    -691.0 / 2730.0,
    7.0 / 6.0,
    -3617.0 / 510.0,
];

/// Beyond it, the factorial is not an `f64`.
const HIGHEST_ORDER: usize = 170;

/// How many terms are summed outright, and the numbers that the rest then takes.
fn plan(b: &Builder, x: ValueId) -> (i64, &'static [f64]) {
    by_precision(b, x, (5, &BERNOULLI[..4]), (10, &BERNOULLI[..]))
}

/// `ψ⁽ⁿ⁾(x) = (-1)ⁿ⁺¹ · n! · ζ(n + 1, x)` from order 1 on.
pub(super) fn polygamma(b: &mut Builder, x: &[ValueId], order: usize) -> Result<ValueId> {
    ensure!(order <= HIGHEST_ORDER, "the order is {order}, but the highest is {HIGHEST_ORDER}");
    match order {
        0 => digamma(b, x[0]),
        1 => trigamma(b, x[0]),
        _ => {
            let (s, q) = (b.scalar(order as i64 + 1, DType::F64)?, b.cast(x[0], DType::F64)?);
            let sum = zeta(b, &[s, q])?;
            let result = b.with(Mul, sum, (1..=order).fold(-1.0, |f, k| -f * k as f64))?;
            b.cast(result, b.dtype(x[0]))
        }
    }
}

/// Below 0, `ψ(x) = ψ(1 - x) - π / tan πx`.
fn digamma(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (outright, bernoulli) = plan(b, x);
    let (is_negative, mirrored) = (b.with(Less, x, 0)?, b.number_with(Sub, 1, x)?);
    let q = b.select(is_negative, mirrored, x)?;
    // ψ(w) = log w - 1 / 2w - Σ B₂ⱼ / (2j · w²ʲ)
    let w = b.with(Add, q, outright)?;
    let inverse = b.number_with(Div, 1, w)?;
    let square = b.mul(inverse, inverse)?;
    let terms = bernoulli.iter().zip(1..).map(|(number, j)| number / f64::from(2 * j));
    let series = polynomial(b, square, &[0.0].into_iter().chain(terms).collect::<Vec<_>>())?;
    let half = b.with(Mul, inverse, 0.5)?;
    let mut sum = b.add(series, half)?;
    for k in (0..outright).rev() {
        // Adding 0 would lose the sign of a zero, which is that of the pole.
        let shifted = if k == 0 { q } else { b.with(Add, q, k)? };
        let term = b.number_with(Div, 1, shifted)?;
        sum = b.add(sum, term)?;
    }
    let logarithm = b.unary(Log, w)?;
    let positive = b.sub(logarithm, sum)?;

    let nearest = b.unary(Round, x)?;
    let offset = b.sub(x, nearest)?;
    let (is_pole, angle) = (b.with(Equal, offset, 0)?, b.with(Mul, offset, PI)?);
    let tangent = b.unary(Tan, angle)?;
    let reflection = b.number_with(Div, PI, tangent)?;
    let negative = b.sub(positive, reflection)?;
    let negative = b.masked(negative, is_pole, f64::NAN)?;
    b.select(is_negative, negative, positive)
}

/// Below 1/2, `ψ'(x) = (π / sin πx)² - ψ'(1 - x)`.
fn trigamma(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (is_low, mirrored) = (b.with(Less, x, 0.5)?, b.number_with(Sub, 1, x)?);
    let (two, q) = (b.scalar(2, b.dtype(x))?, b.select(is_low, mirrored, x)?);
    let high = zeta_of_positive(b, two, q)?;
    let angle = b.with(Mul, x, PI)?;
    let sine = b.unary(Sin, angle)?;
    let ratio = b.number_with(Div, PI, sine)?;
    let reflection = b.mul(ratio, ratio)?;
    let low = b.sub(reflection, high)?;
    b.select(is_low, low, high)
}

/// For `q < 0`, with fractional part `f`, the terms with a negative base make
/// `(-1)ˢ · (ζ(s, 1 - f) - ζ(s, 1 - q))`. They cancel against `ζ(s, f)`, so all is in `f64`.
pub(super) fn zeta(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let (s, q) = (b.cast(x[0], DType::F64)?, b.cast(x[1], DType::F64)?);
    let (is_low, floor) = (b.with(LessOrEqual, q, 0)?, b.unary(Floor, q)?);
    let fraction = b.sub(q, floor)?;
    let first = b.select(is_low, fraction, q)?;
    let above = zeta_of_positive(b, s, first)?;

    let (near, far) = (b.number_with(Sub, 1, fraction)?, b.number_with(Sub, 1, q)?);
    let (near, far) = (zeta_of_positive(b, s, near)?, zeta_of_positive(b, s, far)?);
    // The sign is NaN unless `s` is whole.
    let (sign, between) = (b.number_with(Pow, -1, s)?, b.sub(near, far)?);
    let below = b.mul(sign, between)?;
    let both = b.add(above, below)?;
    let sum = b.select(is_low, both, above)?;

    let is_whole = b.binary(Equal, q, floor)?;
    let is_pole = b.binary(And, is_low, is_whole)?;
    let (is_harmonic, diverges) = (b.with(Equal, s, 1)?, b.with(Less, s, 1)?);
    let sum = b.masked(sum, is_pole, f64::INFINITY)?;
    let sum = b.masked(sum, is_harmonic, f64::INFINITY)?;
    let sum = b.masked(sum, diverges, f64::NAN)?;
    b.cast(sum, b.dtype(x[0]))
}

/// From `w` on, the sum is `w¹⁻ˢ / (s - 1) + w⁻ˢ / 2 + Σ B₂ⱼ / (2j)! · s ⋯ (s + 2j - 2) · w¹⁻ˢ⁻²ʲ`.
fn zeta_of_positive(b: &mut Builder, s: ValueId, q: ValueId) -> Result<ValueId> {
    let (outright, bernoulli) = plan(b, q);
    let (w, less) = (b.with(Add, q, outright)?, b.with(Sub, s, 1)?);
    let exponent = b.unary(Neg, less)?;
    let mut term = b.binary(Pow, w, exponent)?;
    let (integral, last) = (b.div(term, less)?, b.div(term, w)?);
    let half = b.with(Mul, last, 0.5)?;
    let mut sum = b.add(integral, half)?;
    // An infinite `s` leaves no rest, and must not make one from 0 · ∞.
    let is_finite = b.with(NotEqual, s, f64::INFINITY)?;
    let finite = b.select(is_finite, s, w)?;
    term = b.div(last, w)?;
    term = b.mul(term, finite)?;
    let mut factorial = 1.0;
    for (number, j) in bernoulli.iter().zip(1i64..) {
        factorial *= (2 * j * (2 * j - 1)) as f64;
        let correction = b.with(Mul, term, number / factorial)?;
        sum = b.add(sum, correction)?;
        for step in [2 * j - 1, 2 * j] {
            let (factor, lower) = (b.with(Add, finite, step)?, b.div(term, w)?);
            term = b.mul(lower, factor)?;
        }
    }
    let exponent = b.unary(Neg, s)?;
    (0..outright).rev().try_fold(sum, |sum, k| {
        let base = b.with(Add, q, k)?;
        let term = b.binary(Pow, base, exponent)?;
        b.add(sum, term)
    })
}
