//! Draws of integers and truth values.

use poptile_graph::{DType, Range, Result, Scalar, TensorType, ValueId, ensure};

use super::bits::{above_zero, below_one, more_bits, random_bits};
use super::continuous::exponential;
use crate::BinaryOp::{Add, And, GreaterOrEqual, Less, LessOrEqual, Mul, Rem, ShiftRight};
use crate::composite::{Ordering, Reduction};
use crate::{Backward, Builder, ReduceOp, UnaryOp};

const LOW_HALF: i64 = (1 << 32) - 1;

/// No value's chance is off by more than one part in 2³².
pub(super) fn integer(
    b: &mut Builder,
    x: &[ValueId],
    shape: Vec<usize>,
    first: i64,
    last: i64,
) -> Result<ValueId> {
    ensure!(first <= last, "there is no integer from {first} to {last}");
    let bits = random_bits(b, x[0], &shape)?;
    let count = last.abs_diff(first).wrapping_add(1);
    let offset = if count == 0 || count.is_power_of_two() {
        b.with(And, bits, count.wrapping_sub(1) as i64)?
    } else if count < 1 << 31 {
        let positive = b.with(And, bits, i64::MAX)?;
        b.with(Rem, positive, count as i64)?
    } else {
        scaled_to(b, bits, count)?
    };
    if first == 0 { Ok(offset) } else { b.with(Add, offset, first) }
}

/// `⌊count · u⌋` for a fraction `u` of 128 bits. A remainder of 64 would favour low values.
fn scaled_to(b: &mut Builder, bits: ValueId, count: u64) -> Result<ValueId> {
    let others = more_bits(b, bits)?;
    let (upper, lower) = (b.bitcast(bits, DType::U64)?, b.bitcast(others, DType::U64)?);
    let (whole, rest) = (high_product(b, upper, count)?, high_product(b, lower, count)?);
    let part = b.with(Mul, upper, count as i64)?;
    let parts = b.add(part, rest)?;
    let carry = b.binary(Less, parts, part)?;
    let carry = b.cast(carry, DType::U64)?;
    let sum = b.add(whole, carry)?;
    b.bitcast(sum, DType::I64)
}

/// The high 64 bits of `x · factor`, by long multiplication in halves.
fn high_product(b: &mut Builder, x: ValueId, factor: u64) -> Result<ValueId> {
    let halves = |b: &mut Builder, x| -> Result<_> {
        Ok((b.with(ShiftRight, x, 32)?, b.with(And, x, LOW_HALF)?))
    };
    let multiply_add = |b: &mut Builder, x, factor: i64, term| {
        let product = b.with(Mul, x, factor)?;
        b.add(product, term)
    };
    let (high, low) = halves(b, x)?;
    let (high_factor, low_factor) = ((factor >> 32) as i64, factor as i64 & LOW_HALF);
    let lowest = b.with(Mul, low, low_factor)?;
    let carry = b.with(ShiftRight, lowest, 32)?;
    let middle = multiply_add(b, high, low_factor, carry)?;
    let (first_carry, middle) = halves(b, middle)?;
    let middle = multiply_add(b, low, high_factor, middle)?;
    let second_carry = b.with(ShiftRight, middle, 32)?;
    let highest = multiply_add(b, high, high_factor, first_carry)?;
    b.add(highest, second_carry)
}

pub(super) fn bernoulli(b: &mut Builder, x: &[ValueId], shape: Vec<usize>) -> Result<ValueId> {
    let bits = random_bits(b, x[1], &shape)?;
    let unit = above_zero(b, bits, 63, b.dtype(x[0]))?;
    let p = b.broadcast(x[0], &shape)?;
    b.binary(LessOrEqual, unit, p)
}

pub(super) fn multinomial(
    b: &mut Builder,
    x: &[ValueId],
    count: usize,
    repeat: bool,
) -> Result<ValueId> {
    let ty = b.ty(x[0]).clone();
    ensure!(ty.shape.last().is_some_and(|&size| size > 0), "{ty} has nothing to choose from");
    let axis = ty.rank() - 1;
    if repeat && count != 1 {
        return by_running_total(b, x, axis, count);
    }
    // A race, in which each position arrives after an exponential time with its weight as the rate.
    let time = exponential(b, &x[1..], ty)?;
    let (rate, time) = (b.unary(UnaryOp::Log, x[0])?, b.unary(UnaryOp::Log, time)?);
    let lead = b.sub(rate, time)?;
    if count == 1 {
        return b.op(Reduction::ArgMax { axis, keep: true, last: false }, &[lead]);
    }
    let [_, order] = b.op_with_results(Ordering::TopK { axis, count, largest: true }, &[lead])?;
    Ok(order)
}

/// Finds uniform draws among the weights' running totals. Those are integers, so they do not depend
/// on the order of the additions, and a weight of 0 adds exactly nothing.
fn by_running_total(b: &mut Builder, x: &[ValueId], axis: usize, count: usize) -> Result<ValueId> {
    let mut shape = b.shape(x[0]);
    let size = std::mem::replace(&mut shape[axis], count);
    let greatest = b.reduce(ReduceOp::Max, x[0], &[axis])?;
    let relative = b.div(x[0], greatest)?;
    // The total stays exact in `f64`.
    let shares = b.with(Mul, relative, 2f64.powi(51 - size.ilog2() as i32))?;
    let shares = b.cast(shares, DType::I64)?;
    let totals = b.op(Reduction::CumSum { axis }, &[shares])?;
    let total = b.slice(totals, axis, Range::dense(size - 1, 1))?;
    let total = b.cast(total, DType::F64)?;

    let bits = random_bits(b, x[1], &shape)?;
    let unit = below_one(b, bits, DType::F64)?;
    let points = b.mul(unit, total)?;
    let points = b.cast(points, DType::I64)?;
    b.op(Ordering::SearchSorted { right: true }, &[totals, points])
}

pub(super) fn dropout(
    b: &mut Builder,
    x: &[ValueId],
    ratio: Scalar,
    shared: usize,
) -> Result<[ValueId; 2]> {
    let (ratio, mut shape) = (ratio.to_f64(), b.shape(x[0]));
    ensure!((0.0..=1.0).contains(&ratio), "the probability {ratio} is not in [0, 1]");
    ensure!(shared <= shape.len(), "{} has no {shared} axes", b.ty(x[0]));
    shape.iter_mut().rev().take(shared).for_each(|size| *size = 1);
    let mask = if ratio == 1.0 {
        b.full(false, &TensorType::new(DType::Bool, shape))?
    } else {
        let bits = random_bits(b, x[1], &shape)?;
        b.with(GreaterOrEqual, bits, ((ratio - 0.5) * 2f64.powi(64)) as i64)?
    };
    Ok([kept(b, x[0], mask, ratio)?, mask])
}

/// Only the mask is kept for it, at a byte for each element.
pub(super) fn dropout_gradient(
    b: &mut Builder,
    g: &Backward,
    ratio: Scalar,
    _shared: usize,
) -> Result<ValueId> {
    kept(b, g.gradient(), g.results[1], ratio.to_f64())
}

/// What is dropped is multiplied by 0, so NaN stays, as in PyTorch.
fn kept(b: &mut Builder, x: ValueId, mask: ValueId, ratio: f64) -> Result<ValueId> {
    let scale = if ratio == 1.0 { 0.0 } else { 1.0 / (1.0 - ratio) };
    let (scaled, dropped) = (b.with(Mul, x, scale)?, b.with(Mul, x, 0)?);
    b.select(mask, scaled, dropped)
}
