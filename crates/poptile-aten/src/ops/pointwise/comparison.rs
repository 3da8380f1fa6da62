//! Comparisons, logic and selection.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::BinaryOp::{
    self, And, Equal, Greater, GreaterOrEqual, Less, LessOrEqual, NotEqual, Or, Xor,
};
use poptile_ir::{Builder, UnaryOp};

use super::arithmetic::exact;
use crate::ops::promotion::result_type;
use crate::ops::{Aliasing, Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("eq(Operand self, Operand other)", |b, a| exact(b, a, Equal)),
    op("ne(Operand self, Operand other)", |b, a| exact(b, a, NotEqual)),
    op("lt(Operand self, Operand other)", |b, a| exact(b, a, Less)),
    op("le(Operand self, Operand other)", |b, a| exact(b, a, LessOrEqual)),
    op("gt(Operand self, Operand other)", |b, a| exact(b, a, Greater)),
    op("ge(Operand self, Operand other)", |b, a| exact(b, a, GreaterOrEqual)),
    op("isnan(Tensor self)", |b, a| b.binary(NotEqual, a.this()?, a.this()?)),
    op("isinf(Tensor self)", |b, a| compare_with_infinity(b, a, Equal)),
    op("isfinite(Tensor self)", |b, a| compare_with_infinity(b, a, Less)),
    op("bitwise_and(Operand self, Operand other)", |b, a| exact(b, a, And)),
    op("bitwise_or(Operand self, Operand other)", |b, a| exact(b, a, Or)),
    op("bitwise_xor(Operand self, Operand other)", |b, a| exact(b, a, Xor)),
    op("bitwise_not(Tensor self)", |b, a| b.unary(UnaryOp::Not, a.this()?)),
    op("__and__(Operand self, Operand other)", |b, a| exact(b, a, And)),
    op("__or__(Operand self, Operand other)", |b, a| exact(b, a, Or)),
    op("__xor__(Operand self, Operand other)", |b, a| exact(b, a, Xor)),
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

/// `|self| op ∞`
fn compare_with_infinity(b: &mut Builder, a: &Args, op: BinaryOp) -> Result<ValueId> {
    let x = super::math::as_float(b, a)?;
    let magnitude = b.unary(UnaryOp::Abs, x)?;
    b.with(op, magnitude, f64::INFINITY)
}
