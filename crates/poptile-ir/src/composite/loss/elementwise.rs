//! Losses with one term for each element.

use std::f64::consts::TAU;

use poptile_graph::{Result, Scalar, ValueId, ensure};

use super::LossReduction;
use crate::BinaryOp::{Add, GreaterOrEqual, LessOrEqual, Mul, Sub};
use crate::Builder;
use crate::UnaryOp::{Abs, Exp, Log, Log1p, Neg};
use crate::composite::Special;

fn distance(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let difference = b.sub(x[0], x[1])?;
    b.unary(Abs, difference)
}

pub(super) fn l1(b: &mut Builder, x: &[ValueId], reduction: LossReduction) -> Result<ValueId> {
    let terms = distance(b, x)?;
    reduction.apply(b, terms)
}

pub(super) fn mse(b: &mut Builder, x: &[ValueId], reduction: LossReduction) -> Result<ValueId> {
    let difference = b.sub(x[0], x[1])?;
    let terms = b.mul(difference, difference)?;
    reduction.apply(b, terms)
}

/// A parabola of the distance up to `knee`, which goes on as a line of this slope.
fn parabola_then_line(b: &mut Builder, x: &[ValueId], knee: f64, slope: f64) -> Result<ValueId> {
    let distance = distance(b, x)?;
    let is_far = b.with(GreaterOrEqual, distance, knee)?;
    let near = b.masked(distance, is_far, 0)?;
    let scaled = b.with(Mul, near, 0.5 * slope / knee)?;
    let parabola = b.mul(scaled, near)?;
    let line = b.with(Sub, distance, 0.5 * knee)?;
    let line = b.with(Mul, line, slope)?;
    b.select(is_far, line, parabola)
}

pub(super) fn huber(
    b: &mut Builder,
    x: &[ValueId],
    delta: Scalar,
    reduction: LossReduction,
) -> Result<ValueId> {
    ensure!(delta.to_f64() > 0.0, "`delta` is {delta}, but must be positive");
    let terms = parabola_then_line(b, x, delta.to_f64(), delta.to_f64())?;
    reduction.apply(b, terms)
}

pub(super) fn smooth_l1(
    b: &mut Builder,
    x: &[ValueId],
    beta: Scalar,
    reduction: LossReduction,
) -> Result<ValueId> {
    let knee = beta.to_f64();
    ensure!(knee >= 0.0, "`beta` is {beta}, but must not be negative");
    let terms = if knee == 0.0 { distance(b, x)? } else { parabola_then_line(b, x, knee, 1.0)? };
    reduction.apply(b, terms)
}

pub(super) fn kl_div(
    b: &mut Builder,
    x: &[ValueId],
    log_target: bool,
    reduction: LossReduction,
) -> Result<ValueId> {
    let terms = if log_target {
        let (target, log_ratio) = (b.unary(Exp, x[1])?, b.sub(x[1], x[0])?);
        b.mul(target, log_ratio)?
    } else {
        let (entropy, cross) = (b.op(Special::Xlogy, &[x[1], x[1]])?, b.mul(x[1], x[0])?);
        b.sub(entropy, cross)?
    };
    reduction.apply(b, terms)
}

pub(super) fn poisson_nll(
    b: &mut Builder,
    x: &[ValueId],
    log_input: bool,
    full: bool,
    epsilon: Scalar,
    reduction: LossReduction,
) -> Result<ValueId> {
    let (rate, log_rate) = if log_input {
        (b.unary(Exp, x[0])?, x[0])
    } else {
        let raised = b.with(Add, x[0], epsilon)?;
        (x[0], b.unary(Log, raised)?)
    };
    let gain = b.mul(x[1], log_rate)?;
    let mut terms = b.sub(rate, gain)?;
    if full {
        let log_factorial = stirling(b, x[1])?;
        terms = b.add(terms, log_factorial)?;
    }
    reduction.apply(b, terms)
}

/// `n log n - n + log(2πn) / 2`, or 0 up to 1.
fn stirling(b: &mut Builder, n: ValueId) -> Result<ValueId> {
    let is_small = b.with(LessOrEqual, n, 1)?;
    let n = b.masked(n, is_small, 1)?;
    let (log, circle) = (b.unary(Log, n)?, b.with(Mul, n, TAU)?);
    let (main, correction) = (b.mul(n, log)?, b.unary(Log, circle)?);
    let (main, correction) = (b.sub(main, n)?, b.with(Mul, correction, 0.5)?);
    let total = b.add(main, correction)?;
    b.masked(total, is_small, 0)
}

pub(super) fn soft_margin(
    b: &mut Builder,
    x: &[ValueId],
    reduction: LossReduction,
) -> Result<ValueId> {
    let agreement = b.mul(x[0], x[1])?;
    let negated = b.unary(Neg, agreement)?;
    let decay = b.unary(Exp, negated)?;
    let terms = b.unary(Log1p, decay)?;
    reduction.apply(b, terms)
}
