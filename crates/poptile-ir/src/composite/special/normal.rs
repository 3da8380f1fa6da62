//! The normal distribution and the error function: their tails and their inverses.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, SQRT_2};

use poptile_graph::{Result, ValueId};

use super::bits::copy_sign;
use super::{by_precision, gaussian};
use crate::BinaryOp::{Div, Equal, Less, Max, Min, Mul, Sub};
use crate::Builder;
use crate::UnaryOp::{Abs, Erf, Erfc, Exp, Log, Log1p, Neg, Sqrt, Trunc};

/// From here on, `erfcx` is a continued fraction. `erfc` has not underflowed yet.
const FAR: f64 = 8.0;

pub(super) fn erfcx(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    // The result is infinite well before -30.
    let near = b.with(Min, x[0], FAR)?;
    let near = b.with(Max, near, -30)?;
    // The exponential would magnify the rounding of x², so it is h² + (x - h)(x + h) for a short h.
    let scaled = b.with(Mul, near, 64)?;
    let whole = b.unary(Trunc, scaled)?;
    let head = b.with(Mul, whole, 1.0 / 64.0)?;
    let (difference, sum) = (b.sub(near, head)?, b.add(near, head)?);
    let mut product = b.unary(Erfc, near)?;
    for exponent in [b.mul(difference, sum)?, b.mul(head, head)?] {
        let factor = b.unary(Exp, exponent)?;
        product = b.mul(product, factor)?;
    }

    // √π · erfcx x = 1 / (x + (1/2) / (x + (2/2) / (x + (3/2) / ...)))
    let far = b.with(Max, x[0], FAR)?;
    let mut denominator = far;
    for depth in (1..=by_precision(b, far, 5, 13)).rev() {
        let rest = b.number_with(Div, f64::from(depth) / 2.0, denominator)?;
        denominator = b.add(far, rest)?;
    }
    let fraction = b.number_with(Div, FRAC_2_SQRT_PI / 2.0, denominator)?;
    let is_near = b.with(Less, x[0], FAR)?;
    b.select(is_near, product, fraction)
}

/// `log(1 - Φ(-x))`, or in the lower tail `log(erfcx(t) / 2) - t²` with `t = -x / √2`.
pub(super) fn log_ndtr(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let high = b.with(Max, x[0], -1)?;
    let mirrored = b.unary(Neg, high)?;
    let above = gaussian::ndtr(b, &[mirrored])?;
    let lack = b.unary(Neg, above)?;
    let upper = b.unary(Log1p, lack)?;

    let low = b.with(Min, x[0], -1)?;
    let t = b.with(Mul, low, -FRAC_1_SQRT_2)?;
    let scaled = erfcx(b, &[t])?;
    let half = b.with(Mul, scaled, 0.5)?;
    let (logarithm, square) = (b.unary(Log, half)?, b.mul(t, t)?);
    let (is_low, lower) = (b.with(Less, x[0], -1)?, b.sub(logarithm, square)?);
    b.select(is_low, lower, upper)
}

pub(super) fn erf_inv(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let magnitude = b.unary(Abs, x[0])?;
    let tail = b.number_with(Sub, 1, magnitude)?;
    invert(b, x[0], tail)
}

/// `√2 · erfinv(2p - 1)`, with the tail taken from `p` itself.
pub(super) fn ndtri(b: &mut Builder, p: &[ValueId]) -> Result<ValueId> {
    let twice = b.with(Mul, p[0], 2)?;
    let (y, rest) = (b.with(Sub, twice, 1)?, b.number_with(Sub, 2, twice)?);
    let tail = b.binary(Min, twice, rest)?;
    let root = invert(b, y, tail)?;
    b.with(Mul, root, SQRT_2)
}

/// The `x` with `erf x = y`, by Newton's method. `tail` is `1 - |y|`, and may be more precise.
fn invert(b: &mut Builder, y: ValueId, tail: ValueId) -> Result<ValueId> {
    // Both starts are within 0.08 of the root, and each round squares that at least.
    let rounds = by_precision(b, y, 3, 4);
    let magnitude = b.unary(Abs, y)?;
    let central = b.with(Min, magnitude, 0.5)?;
    let central = invert_erf(b, central, rounds)?;
    let (is_end, outer) = (b.with(Equal, tail, 0)?, b.with(Min, tail, 0.5)?);
    let outer = b.masked(outer, is_end, 0.5)?;
    let outer = invert_erfc(b, outer, rounds)?;
    let outer = b.masked(outer, is_end, f64::INFINITY)?;
    let is_central = b.with(Less, magnitude, 0.5)?;
    let root = b.select(is_central, central, outer)?;
    copy_sign(b, &[root, y])
}

/// It starts on the tangent at 0.
fn invert_erf(b: &mut Builder, y: ValueId, rounds: usize) -> Result<ValueId> {
    let start = b.with(Div, y, FRAC_2_SQRT_PI)?;
    (0..rounds).try_fold(start, |x, _| {
        let (value, square) = (b.unary(Erf, x)?, b.mul(x, x)?);
        let (lack, run) = (b.sub(y, value)?, b.unary(Exp, square)?);
        step(b, x, lack, run)
    })
}

/// It solves `x² - log erfcx x = u` for `u = -log tail`, starting from `x² = u - log(πu) / 2`.
fn invert_erfc(b: &mut Builder, tail: ValueId, rounds: usize) -> Result<ValueId> {
    let logarithm = b.unary(Log, tail)?;
    let u = b.unary(Neg, logarithm)?;
    let scaled = b.with(Mul, u, PI)?;
    let correction = b.unary(Log, scaled)?;
    let correction = b.with(Mul, correction, 0.5)?;
    let square = b.sub(u, correction)?;
    let start = b.unary(Sqrt, square)?;
    (0..rounds).try_fold(start, |x, _| {
        let (run, square) = (erfcx(b, &[x])?, b.mul(x, x)?);
        let (rest, logarithm) = (b.sub(u, square)?, b.unary(Log, run)?);
        let lack = b.add(rest, logarithm)?;
        step(b, x, lack, run)
    })
}

/// Newton's step for a function that falls short by `lack`, and whose slope is `2 / (√π · run)`.
fn step(b: &mut Builder, x: ValueId, lack: ValueId, run: ValueId) -> Result<ValueId> {
    let product = b.mul(lack, run)?;
    let change = b.with(Mul, product, 1.0 / FRAC_2_SQRT_PI)?;
    b.add(x, change)
}
