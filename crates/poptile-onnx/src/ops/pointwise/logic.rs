//! Comparisons, and ops on truth values and bits.

use poptile_graph::{DType, Result, TensorType, ValueId};
use poptile_ir::BinaryOp::{
    And, Equal, Greater, GreaterOrEqual, Less, LessOrEqual, NotEqual, Or, ShiftLeft, ShiftRight,
    Xor,
};
use poptile_ir::Builder;
use poptile_ir::UnaryOp::{Abs, Not};

use super::{binary, unary};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("Equal", 1, |b, a| binary(b, a, Equal)),
    op("Less", 1, |b, a| binary(b, a, Less)),
    op("LessOrEqual", 12, |b, a| binary(b, a, LessOrEqual)),
    op("Greater", 1, |b, a| binary(b, a, Greater)),
    op("GreaterOrEqual", 12, |b, a| binary(b, a, GreaterOrEqual)),
    op("IsNaN", 9, |b, a| b.binary(NotEqual, a.input(0)?, a.input(0)?)),
    op("IsInf", 10, is_infinite),
    op("Not", 1, |b, a| unary(b, a, Not)),
    op("And", 1, |b, a| binary(b, a, And)),
    op("Or", 1, |b, a| binary(b, a, Or)),
    op("Xor", 1, |b, a| binary(b, a, Xor)),
    op("BitwiseNot", 18, |b, a| unary(b, a, Not)),
    op("BitwiseAnd", 18, |b, a| binary(b, a, And)),
    op("BitwiseOr", 18, |b, a| binary(b, a, Or)),
    op("BitwiseXor", 18, |b, a| binary(b, a, Xor)),
    op("BitShift", 11, shift),
    op("Where", 9, |b, a| b.select(a.input(0)?, a.input(1)?, a.input(2)?)),
];

fn is_infinite(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    match (a.or("detect_negative", true)?, a.or("detect_positive", true)?) {
        (true, true) => {
            let magnitude = b.unary(Abs, x)?;
            b.with(Equal, magnitude, f64::INFINITY)
        }
        (true, false) => b.with(Equal, x, f64::NEG_INFINITY),
        (false, true) => b.with(Equal, x, f64::INFINITY),
        (false, false) => b.full(false, &TensorType::new(DType::Bool, b.shape(x))),
    }
}

fn shift(b: &mut Builder, a: &Args) -> Result<ValueId> {
    // It has no default.
    a.attribute::<&str>("direction")?;
    binary(b, a, a.choice("direction", &[("LEFT", ShiftLeft), ("RIGHT", ShiftRight)])?)
}
