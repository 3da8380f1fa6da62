//! Whole quotients and remainders.

use poptile_graph::{DType, Result, ValueId};

use crate::BinaryOp::{Add, And, Equal, Greater, Less, Mul, NotEqual, Rem, Sub};
use crate::{Builder, UnaryOp};

pub(super) fn truncate_divide(b: &mut Builder, x: &[ValueId], precision: DType) -> Result<ValueId> {
    let quotient = b.div(x[0], x[1])?;
    let quotient = b.cast(quotient, precision)?;
    b.unary(UnaryOp::Trunc, quotient)
}

pub(super) fn remainder(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let rest = b.binary(Rem, x[0], x[1])?;
    let (is_off, shifted) = (has_other_sign(b, rest, x[1])?, b.add(rest, x[1])?);
    b.select(is_off, shifted, rest)
}

/// Flooring the rounded quotient would make `1 // 0.1` ten rather than nine.
pub(super) fn floor_divide(b: &mut Builder, operands: &[ValueId]) -> Result<ValueId> {
    let (x, y) = (operands[0], operands[1]);
    let (quotient, rest) = (b.div(x, y)?, b.binary(Rem, x, y)?);
    if !b.dtype(x).is_float() {
        return round_down(b, quotient, rest, y);
    }
    let multiple = b.sub(x, rest)?;
    let near = b.div(multiple, y)?;
    let near = round_down(b, near, rest, y)?;
    let floor = b.unary(UnaryOp::Floor, near)?;
    let excess = b.sub(near, floor)?;
    let (is_short, next) = (b.with(Greater, excess, 0.5)?, b.with(Add, floor, 1)?);
    let whole = b.select(is_short, next, floor)?;
    // A zero takes the sign of the true quotient, and a zero divisor gives that quotient.
    let (is_zero, signed_zero) = (b.with(Equal, near, 0)?, b.with(Mul, quotient, 0)?);
    let whole = b.select(is_zero, signed_zero, whole)?;
    let by_zero = b.with(Equal, y, 0)?;
    b.select(by_zero, quotient, whole)
}

/// Turns a quotient that was rounded towards zero, leaving `rest`, into one rounded down.
fn round_down(b: &mut Builder, quotient: ValueId, rest: ValueId, y: ValueId) -> Result<ValueId> {
    let (is_off, lower) = (has_other_sign(b, rest, y)?, b.with(Sub, quotient, 1)?);
    b.select(is_off, lower, quotient)
}

/// Whether `rest` is not zero and its sign is not that of `y`.
fn has_other_sign(b: &mut Builder, rest: ValueId, y: ValueId) -> Result<ValueId> {
    let (rest_is_negative, y_is_negative) = (b.with(Less, rest, 0)?, b.with(Less, y, 0)?);
    let differ = b.binary(NotEqual, rest_is_negative, y_is_negative)?;
    let is_inexact = b.with(NotEqual, rest, 0)?;
    b.binary(And, is_inexact, differ)
}
