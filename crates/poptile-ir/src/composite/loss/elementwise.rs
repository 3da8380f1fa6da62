//! Losses with one term for each element.

use std::f64::consts::TAU;

use poptile_graph::{Result, Scalar, ValueId, ensure};

use super::{LossReduction, weighted};
use crate::BinaryOp::{Add, Equal, Less, LessOrEqual, Max, Mul, Sub};
use crate::Builder;
use crate::UnaryOp::{Abs, Exp, Log, Log1p, Neg};
use crate::composite::Activation;

/// The least logarithm of a probability that `BceLoss` uses.
const LEAST_LOG: f64 = -100.0;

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
    let scaled = b.with(Mul, distance, 0.5 * slope / knee)?;
    let parabola = b.mul(scaled, distance)?;
    let line = b.with(Sub, distance, 0.5 * knee)?;
    let line = b.with(Mul, line, slope)?;
    let is_near = b.with(Less, distance, knee)?;
    b.select(is_near, parabola, line)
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

pub(super) fn bce(b: &mut Builder, x: &[ValueId], reduction: LossReduction) -> Result<ValueId> {
    let negated = b.unary(Neg, x[0])?;
    let (log_yes, log_no) = (b.unary(Log, x[0])?, b.unary(Log1p, negated)?);
    let (log_yes, log_no) = (b.with(Max, log_yes, LEAST_LOG)?, b.with(Max, log_no, LEAST_LOG)?);
    let lack = b.with(Sub, x[1], 1)?;
    let (no, yes) = (b.mul(lack, log_no)?, b.mul(x[1], log_yes)?);
    let terms = b.sub(no, yes)?;
    let terms = weighted(b, terms, x.get(2).copied())?;
    reduction.apply(b, terms)
}

/// `(1 - target) · x - (1 + (positive_weight - 1) · target) · log sigmoid(x)`
pub(super) fn bce_with_logits(
    b: &mut Builder,
    x: &[ValueId],
    reduction: LossReduction,
) -> Result<ValueId> {
    let mut log_yes = b.op(Activation::LogSigmoid, &[x[0]])?;
    if let Some(&positive_weight) = x.get(3) {
        let excess = b.with(Sub, positive_weight, 1)?;
        let excess = b.mul(excess, x[1])?;
        let factor = b.with(Add, excess, 1)?;
        log_yes = weighted(b, log_yes, Some(factor))?;
    }
    let no = b.number_with(Sub, 1, x[1])?;
    let no = b.mul(no, x[0])?;
    let terms = b.sub(no, log_yes)?;
    let terms = weighted(b, terms, x.get(2).copied())?;
    reduction.apply(b, terms)
}

pub(super) fn kl_div(
    b: &mut Builder,
    x: &[ValueId],
    log_target: bool,
    reduction: LossReduction,
) -> Result<ValueId> {
    let (target, log) = if log_target {
        (b.unary(Exp, x[1])?, x[1])
    } else {
        // 0 · log 0 counts as 0.
        let is_zero = b.with(Equal, x[1], 0)?;
        let safe = b.masked(x[1], is_zero, 1)?;
        (x[1], b.unary(Log, safe)?)
    };
    let log_ratio = b.sub(log, x[0])?;
    let terms = b.mul(target, log_ratio)?;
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
