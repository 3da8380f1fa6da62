//! Short formulas that need care at their edges.

use std::f64::consts::{LN_2, LOG2_E};

use poptile_graph::{Result, ValueId};

use crate::BinaryOp::{
    And, Div, Equal, GreaterOrEqual, Less, LessOrEqual, Max, Mul, NotEqual, Or, Sub,
};
use crate::Builder;
use crate::UnaryOp::{self, Abs, Exp, Log, Log1p, Neg, Sin};

/// `max(a, b) + log(1 + e^-|a - b|)`
pub(super) fn log_add_exp(b: &mut Builder, x: &[ValueId], binary: bool) -> Result<ValueId> {
    // Equal infinities have no difference.
    let (are_equal, larger) = (b.binary(Equal, x[0], x[1])?, b.binary(Max, x[0], x[1])?);
    let difference = b.sub(x[0], x[1])?;
    let difference = b.masked(difference, are_equal, 0)?;
    let gap = b.unary(Abs, difference)?;
    let exponent = b.with(Mul, gap, if binary { -LN_2 } else { -1.0 })?;
    let ratio = b.unary(Exp, exponent)?;
    let excess = b.unary(Log1p, ratio)?;
    let excess = if binary { b.with(Mul, excess, LOG2_E)? } else { excess };
    b.add(larger, excess)
}

pub(super) fn xlogy(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    times_logarithm(b, x[0], Log, x[1])
}

pub(super) fn xlog1py(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    times_logarithm(b, x[0], Log1p, x[1])
}

fn times_logarithm(b: &mut Builder, x: ValueId, log: UnaryOp, y: ValueId) -> Result<ValueId> {
    let (is_zero, is_number) = (b.with(Equal, x, 0)?, b.binary(Equal, y, y)?);
    let vanishes = b.binary(And, is_zero, is_number)?;
    let y = b.masked(y, vanishes, 1)?;
    let logarithm = b.unary(log, y)?;
    b.mul(x, logarithm)
}

pub(super) fn entropy(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let (is_negative, negated) = (b.with(Less, x[0], 0)?, b.unary(Neg, x[0])?);
    let magnitude = b.unary(Abs, x[0])?;
    let entropy = xlogy(b, &[negated, magnitude])?;
    b.masked(entropy, is_negative, f64::NEG_INFINITY)
}

pub(super) fn logit(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let rest = b.number_with(Sub, 1, x[0])?;
    let odds = b.div(x[0], rest)?;
    b.unary(Log, odds)
}

pub(super) fn sinc(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let is_zero = b.with(Equal, x[0], 0)?;
    let angle = b.masked(x[0], is_zero, 1)?;
    let sine = b.unary(Sin, angle)?;
    let ratio = b.div(sine, angle)?;
    b.masked(ratio, is_zero, 1)
}

/// It steps from the nearer end.
pub(super) fn lerp(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let (start, end, weight) = (x[0], x[1], x[2]);
    let size = b.unary(Abs, weight)?;
    let (is_near_start, from_end) = (b.with(Less, size, 0.5)?, b.with(Sub, weight, 1)?);
    let base = b.select(is_near_start, start, end)?;
    let (fraction, span) = (b.select(is_near_start, weight, from_end)?, b.sub(end, start)?);
    let step = b.mul(fraction, span)?;
    b.add(base, step)
}

pub(super) fn inverse_power(b: &mut Builder, x: &[ValueId], root: bool) -> Result<ValueId> {
    let power = if root { b.unary(UnaryOp::Sqrt, x[0])? } else { b.mul(x[0], x[0])? };
    b.number_with(Div, 1, power)
}

pub(super) fn extreme_number(b: &mut Builder, x: &[ValueId], least: bool) -> Result<ValueId> {
    let is_first = takes_first(b, x, least)?;
    b.select(is_first, x[0], x[1])
}

/// Whether the first operand is at least as extreme as the second, or that is NaN.
pub(super) fn takes_first(b: &mut Builder, x: &[ValueId], least: bool) -> Result<ValueId> {
    let wins = b.binary(if least { LessOrEqual } else { GreaterOrEqual }, x[0], x[1])?;
    let is_alone = b.binary(NotEqual, x[1], x[1])?;
    b.binary(Or, wins, is_alone)
}
