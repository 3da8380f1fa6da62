//! Comparisons, logic and selection.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::BinaryOp::{
    self, Add, And, Equal, Greater, GreaterOrEqual, Less, LessOrEqual, Mul, NotEqual, Or,
    ShiftLeft, ShiftRight, Xor,
};
use poptile_ir::{Builder, UnaryOp};

use super::arithmetic::exact;
use super::marks::underived;
use super::math::as_float;
use crate::ops::promotion::{Operand, floating, one_step, result_type};
use crate::ops::{Aliasing, Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("eq(Operand self, Operand other)", |b, a| exact(b, a, Equal)),
    op("ne(Operand self, Operand other)", |b, a| exact(b, a, NotEqual)),
    op("lt(Operand self, Operand other)", |b, a| exact(b, a, Less)),
    op("le(Operand self, Operand other)", |b, a| exact(b, a, LessOrEqual)),
    op("gt(Operand self, Operand other)", |b, a| exact(b, a, Greater)),
    op("ge(Operand self, Operand other)", |b, a| exact(b, a, GreaterOrEqual)),
    op("not_equal(Operand self, Operand other)", |b, a| exact(b, a, NotEqual)),
    op("less(Operand self, Operand other)", |b, a| exact(b, a, Less)),
    op("less_equal(Operand self, Operand other)", |b, a| exact(b, a, LessOrEqual)),
    op("greater(Operand self, Operand other)", |b, a| exact(b, a, Greater)),
    op("greater_equal(Operand self, Operand other)", |b, a| exact(b, a, GreaterOrEqual)),
    op(
        "isclose(Tensor self, Tensor other, float rtol=1e-05, float atol=1e-08, \
         bool equal_nan=False)",
        is_close,
    ),
    op("isnan(Tensor self)", |b, a| b.binary(NotEqual, a.this()?, a.this()?)),
    op("isinf(Tensor self)", |b, a| compare_with_infinity(b, a, Equal)),
    op("isfinite(Tensor self)", |b, a| compare_with_infinity(b, a, Less)),
    op("isposinf(Tensor self)", |b, a| equals(b, a, f64::INFINITY)),
    op("isneginf(Tensor self)", |b, a| equals(b, a, f64::NEG_INFINITY)),
    op("bitwise_and(Operand self, Operand other)", |b, a| exact(b, a, And)),
    op("bitwise_or(Operand self, Operand other)", |b, a| exact(b, a, Or)),
    op("bitwise_xor(Operand self, Operand other)", |b, a| exact(b, a, Xor)),
    op("bitwise_not(Tensor self)", |b, a| b.unary(UnaryOp::Not, a.this()?)),
    op("__and__(Operand self, Operand other)", |b, a| exact(b, a, And)),
    op("__or__(Operand self, Operand other)", |b, a| exact(b, a, Or)),
    op("__xor__(Operand self, Operand other)", |b, a| exact(b, a, Xor)),
    op("bitwise_left_shift(Operand self, Operand other)", |b, a| exact(b, a, ShiftLeft)),
    op("bitwise_right_shift(Operand self, Operand other)", |b, a| exact(b, a, ShiftRight)),
    op("__lshift__(Operand self, Operand other)", |b, a| exact(b, a, ShiftLeft)),
    op("__rshift__(Operand self, Operand other)", |b, a| exact(b, a, ShiftRight)),
    op("logical_and(Tensor self, Tensor other)", |b, a| logical(b, a, And)),
    op("logical_or(Tensor self, Tensor other)", |b, a| logical(b, a, Or)),
    op("logical_xor(Tensor self, Tensor other)", |b, a| logical(b, a, Xor)),
    op("logical_not(Tensor self)", |b, a| {
        let x = b.cast(a.this()?, DType::Bool)?;
        b.unary(UnaryOp::Not, x)
    }),
    op("where(Tensor condition, Operand self, Operand other)", |b, a| {
        let [x, y] = a.pair()?;
        let dtype = result_type(b, &[x, y])?;
        let (x, y) = (x.to_exactly(b, dtype)?, y.to_exactly(b, dtype)?);
        b.select(a.tensor("condition")?, x, y)
    }),
    op("heaviside(Tensor self, Tensor values)", |b, a| {
        let x = a.this()?;
        let (is_zero, is_positive) = (b.with(Equal, x, 0)?, b.with(Greater, x, 0)?);
        let step = b.cast(is_positive, b.dtype(x))?;
        let step = b.select(is_zero, a.tensor("values")?, step)?;
        underived(b, step, &[x])
    }),
    op("masked_fill(Tensor self, Tensor mask, Operand value)", |b, a| {
        let x = a.this()?;
        let value = a.operand("value")?.to_exactly(b, b.dtype(x))?;
        ensure!(b.ty(value).rank() == 0, "the value is {}, but must be a scalar", b.ty(value));
        b.select(a.tensor("mask")?, value, x)
    })
    .with(Aliasing::RowMajor),
];

fn logical(b: &mut Builder, a: &Args, op: BinaryOp) -> Result<ValueId> {
    let (x, y) = (b.cast(a.this()?, DType::Bool)?, b.cast(a.tensor("other")?, DType::Bool)?);
    b.binary(op, x, y)
}

fn equals(b: &mut Builder, a: &Args, number: f64) -> Result<ValueId> {
    let x = as_float(b, a)?;
    b.with(Equal, x, number)
}

/// Equal, or a finite distance apart that is at most `atol + |rtol · other|`.
fn is_close(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, y) = (a.this()?, a.tensor("other")?);
    let (relative, absolute): (f64, f64) = (a.get("rtol")?, a.get("atol")?);
    ensure!(relative >= 0.0 && absolute >= 0.0, "`rtol` and `atol` must not be negative");
    let mut is_same = b.binary(Equal, x, y)?;
    if a.get("equal_nan")? {
        let (x_is_nan, y_is_nan) = (b.binary(NotEqual, x, x)?, b.binary(NotEqual, y, y)?);
        let are_nan = b.binary(And, x_is_nan, y_is_nan)?;
        is_same = b.binary(Or, is_same, are_nan)?;
    }
    if relative == 0.0 && absolute == 0.0 {
        return Ok(is_same);
    }
    // PyTorch rounds after each step, which decides the cases at the border.
    let dtype = floating(b.dtype(x));
    let (x, y) = (b.cast(x, dtype)?, b.cast(y, dtype)?);
    let (difference, size) = (b.sub(x, y)?, b.unary(UnaryOp::Abs, y)?);
    let distance = b.unary(UnaryOp::Abs, difference)?;
    let share = one_step(b, [Operand::Tensor(size), Operand::Number(relative.into())], dtype, Mul)?;
    let allowed = b.with(Add, share, absolute)?;
    let is_within = b.binary(LessOrEqual, distance, allowed)?;
    let is_finite = b.with(Less, distance, f64::INFINITY)?;
    let is_near = b.binary(And, is_within, is_finite)?;
    b.binary(Or, is_same, is_near)
}

/// `|self| op ∞`
fn compare_with_infinity(b: &mut Builder, a: &Args, op: BinaryOp) -> Result<ValueId> {
    let x = as_float(b, a)?;
    let compared = |b: &mut Builder, part| {
        let magnitude = b.unary(UnaryOp::Abs, part)?;
        b.with(op, magnitude, f64::INFINITY)
    };
    if !b.dtype(x).is_complex() {
        return compared(b, x);
    }
    // It is infinite if either part is, and finite if both are.
    let [re, im] = b.parts(x)?;
    let (re, im) = (compared(b, re)?, compared(b, im)?);
    b.binary(if op == Equal { Or } else { And }, re, im)
}
