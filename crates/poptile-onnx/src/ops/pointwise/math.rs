//! Mathematical functions of one input.

use poptile_graph::{Result, ValueId};
use poptile_ir::BinaryOp::{Div, NotEqual};
use poptile_ir::{Builder, UnaryOp};

use super::unary;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("Neg", 1, |b, a| unary(b, a, UnaryOp::Neg)),
    op("Abs", 1, |b, a| unary(b, a, UnaryOp::Abs)),
    op("Floor", 1, |b, a| unary(b, a, UnaryOp::Floor)),
    op("Ceil", 1, |b, a| unary(b, a, UnaryOp::Ceil)),
    op("Round", 11, |b, a| unary(b, a, UnaryOp::Round)),
    op("Sqrt", 1, |b, a| unary(b, a, UnaryOp::Sqrt)),
    op("Exp", 1, |b, a| unary(b, a, UnaryOp::Exp)),
    op("Expm1", 29, |b, a| unary(b, a, UnaryOp::Expm1)),
    op("Log", 1, |b, a| unary(b, a, UnaryOp::Log)),
    op("Log1p", 29, |b, a| unary(b, a, UnaryOp::Log1p)),
    op("Erf", 9, |b, a| unary(b, a, UnaryOp::Erf)),
    op("Sin", 7, |b, a| unary(b, a, UnaryOp::Sin)),
    op("Cos", 7, |b, a| unary(b, a, UnaryOp::Cos)),
    op("Tan", 7, |b, a| unary(b, a, UnaryOp::Tan)),
    op("Asin", 7, |b, a| unary(b, a, UnaryOp::Asin)),
    op("Acos", 7, |b, a| unary(b, a, UnaryOp::Acos)),
    op("Atan", 7, |b, a| unary(b, a, UnaryOp::Atan)),
    op("Sinh", 9, |b, a| unary(b, a, UnaryOp::Sinh)),
    op("Cosh", 9, |b, a| unary(b, a, UnaryOp::Cosh)),
    op("Tanh", 1, |b, a| unary(b, a, UnaryOp::Tanh)),
    op("Asinh", 9, |b, a| unary(b, a, UnaryOp::Asinh)),
    op("Acosh", 9, |b, a| unary(b, a, UnaryOp::Acosh)),
    op("Atanh", 9, |b, a| unary(b, a, UnaryOp::Atanh)),
    op("Reciprocal", 1, |b, a| b.number_with(Div, 1, a.input(0)?)),
    op("Sign", 9, sign),
];

/// NaN stays NaN.
fn sign(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, sign) = (a.input(0)?, unary(b, a, UnaryOp::Sign)?);
    if !b.dtype(x).is_float() {
        return Ok(sign);
    }
    let is_nan = b.binary(NotEqual, x, x)?;
    b.select(is_nan, x, sign)
}
