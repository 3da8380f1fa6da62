//! Arithmetic on two or more inputs.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::BinaryOp::{self, Add, Div, Equal, Less, Max, Min, Mul, NotEqual, Pow, Rem, Sub};
use poptile_ir::Builder;
use poptile_ir::composite::{Activation, Special};

use super::{binary, pair, widened};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("Add", 1, |b, a| binary(b, a, Add)),
    op("Sub", 1, |b, a| binary(b, a, Sub)),
    op("Mul", 1, |b, a| binary(b, a, Mul)),
    op("Div", 1, |b, a| binary(b, a, Div)),
    op("Mod", 10, remainder),
    op("Pow", 1, power),
    op("Max", 1, |b, a| fold(b, a, Max, a.input(0)?)),
    op("Min", 1, |b, a| fold(b, a, Min, a.input(0)?)),
    op("Sum", 1, sum),
    op("Mean", 1, mean),
    op("Clip", 1, clip),
];

fn remainder(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, y) = pair(b, a)?;
    let rest = b.binary(Rem, x, y)?;
    if a.or("fmod", false)? || !b.dtype(x).is_signed() {
        return Ok(rest);
    }
    // The result takes the sign of the divisor, even if it is zero.
    let (is_negative, should_be) = (b.with(Less, rest, 0)?, b.with(Less, y, 0)?);
    let (differs, moved) = (b.binary(NotEqual, is_negative, should_be)?, b.add(rest, y)?);
    let floored = b.select(differs, moved, rest)?;
    let zero = if b.dtype(x).is_float() { b.op(Special::CopySign, &[rest, y])? } else { rest };
    let is_zero = b.with(Equal, rest, 0)?;
    b.select(is_zero, zero, floored)
}

/// The result has the dtype of the base, whatever that of the exponent.
fn power(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, y) = pair(b, a)?;
    let dtype = match (b.dtype(x), b.dtype(y)) {
        (base, exponent) if base == exponent => base,
        (base, exponent) if base.is_integer() && exponent.is_integer() => DType::I64,
        (base, exponent) if base.is_integer() || exponent == DType::F64 => DType::F64,
        (base, _) => base.accumulator(),
    };
    let (base, exponent) = (b.cast(x, dtype)?, b.cast(y, dtype)?);
    let result = b.binary(Pow, base, exponent)?;
    b.cast(result, b.dtype(x))
}

/// Combines `first` with each input after the first.
fn fold(b: &mut Builder, a: &Args, op: BinaryOp, first: ValueId) -> Result<ValueId> {
    let is_widened = b.dtype(first) != b.dtype(a.input(0)?);
    a.inputs_from(1)?.into_iter().try_fold(first, |so_far, next| {
        let next = if is_widened { b.widen(next)? } else { next };
        b.binary(op, so_far, next)
    })
}

fn sum(b: &mut Builder, a: &Args) -> Result<ValueId> {
    widened(b, a.input(0)?, |b, first| fold(b, a, Add, first))
}

fn mean(b: &mut Builder, a: &Args) -> Result<ValueId> {
    widened(b, a.input(0)?, |b, first| {
        let total = fold(b, a, Add, first)?;
        b.with(Div, total, a.inputs_from(0)?.len() as f64)
    })
}

/// Where the bounds cross, the upper one holds.
fn clip(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let mut x = a.input(0)?;
    if a.opset() < 11 {
        let (min, max) = (a.or("min", f64::from(f32::MIN))?, a.or("max", f64::from(f32::MAX))?);
        return b.op(Activation::HardTanh { min: min.into(), max: max.into() }, &[x]);
    }
    for (index, clamp) in [(1, Activation::ClampMin), (2, Activation::ClampMax)] {
        if let Some(bound) = a.optional(index) {
            let bound = b.reshape(bound, &[])?;
            x = b.op(clamp, &[x, bound])?;
        }
    }
    Ok(x)
}
