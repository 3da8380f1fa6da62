//! Arithmetic on two or more operands.

use poptile_graph::{DType, Result, Scalar, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{self, Add, Div, Equal, Gcd, Max, Min, Mul, Pow, Rem, Sub};
use poptile_ir::composite::Special::{self, ExtremeNumber};
use poptile_ir::composite::{Activation, Complex};
use poptile_ir::{Builder, UnaryOp};

use super::marks::underived;
use crate::ops::promotion::{
    Operand, check_range, floating, one_step, result_type, unify, widened,
};
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("add(Operand self, Operand other, Scalar alpha=1)", |b, a| scaled(b, a, Add, a.pair()?)),
    op("sub(Operand self, Operand other, Scalar alpha=1)", |b, a| scaled(b, a, Sub, a.pair()?)),
    op("subtract(Operand self, Operand other, Scalar alpha=1)", |b, a| {
        scaled(b, a, Sub, a.pair()?)
    }),
    op("rsub(Operand self, Operand other, Scalar alpha=1)", |b, a| {
        scaled(b, a, Sub, [a.operand("other")?, a.operand("self")?])
    }),
    op("mul(Operand self, Operand other)", multiply),
    op("multiply(Operand self, Operand other)", multiply),
    op("div(Operand self, Operand other, *, str? rounding_mode=None)", divide_in_mode),
    op("divide(Operand self, Operand other, *, str? rounding_mode=None)", divide_in_mode),
    op("true_divide(Operand self, Operand other)", |b, a| divide(b, a.pair()?, None)),
    op("floor_divide(Operand self, Operand other)", |b, a| {
        let quotient = divide(b, a.pair()?, Some("floor"))?;
        // Unlike `div`, whose gradient is zero.
        underived(b, quotient, &[])
    }),
    op("fmod(Operand self, Operand other)", |b, a| exact(b, a, Rem)),
    op("remainder(Operand self, Operand other)", |b, a| paired(b, a, Special::Remainder)),
    op("pow(Operand self, Operand exponent)", |b, a| {
        power(b, a.operand("self")?, a.operand("exponent")?)
    }),
    op("float_power(Operand self, Operand exponent)", |b, a| {
        let mut double = |name| match a.operand(name)? {
            Operand::Tensor(x) => b.cast(x, DType::F64).map(Operand::Tensor),
            number => Ok(number),
        };
        let (base, exponent) = (double("self")?, double("exponent")?);
        power(b, base, exponent)
    }),
    op("gcd(Tensor self, Tensor other)", |b, a| exact(b, a, Gcd)),
    op("lcm(Tensor self, Tensor other)", least_common_multiple),
    op("lerp(Tensor self, Tensor end, Operand weight)", |b, a| {
        let operands = [a.operand("self")?, a.operand("end")?, a.operand("weight")?];
        widened(b, operands, result_type(b, &operands)?, |b, x| b.op(Special::Lerp, &x))
    }),
    op("square(Tensor self)", |b, a| power(b, a.operand("self")?, Operand::Number(2.into()))),
    op("maximum(Tensor self, Tensor other)", |b, a| exact(b, a, Max)),
    op("minimum(Tensor self, Tensor other)", |b, a| exact(b, a, Min)),
    op("max(Tensor self, Tensor other)", |b, a| exact(b, a, Max)),
    op("min(Tensor self, Tensor other)", |b, a| exact(b, a, Min)),
    op("fmax(Tensor self, Tensor other)", |b, a| paired(b, a, ExtremeNumber { least: false })),
    op("fmin(Tensor self, Tensor other)", |b, a| paired(b, a, ExtremeNumber { least: true })),
    op("clamp(Tensor self, Operand? min=None, Operand? max=None)", clamp_both),
    op("clip(Tensor self, Operand? min=None, Operand? max=None)", clamp_both),
    op("clamp_min(Tensor self, Operand min)", |b, a| {
        clamp(b, a.this()?, [Some(a.operand("min")?), None])
    }),
    op("clamp_max(Tensor self, Operand max)", |b, a| {
        clamp(b, a.this()?, [None, Some(a.operand("max")?)])
    }),
    op("addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1)", |b, a| {
        add_combined(b, a, Mul)
    }),
    op("addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1)", |b, a| {
        add_combined(b, a, Div)
    }),
];

/// An op on the operands as their common dtype holds them.
pub(crate) fn exact(b: &mut Builder, a: &Args, op: BinaryOp) -> Result<ValueId> {
    let [x, y] = unify(b, a.pair()?)?;
    b.binary(op, x, y)
}

fn multiply(b: &mut Builder, a: &Args) -> Result<ValueId> {
    one_step(b, a.pair()?, result_type(b, &a.pair()?)?, Mul)
}

/// A composite on the operands in their common dtype.
pub(super) fn paired(b: &mut Builder, a: &Args, op: Special) -> Result<ValueId> {
    let pair = unify(b, a.pair()?)?;
    b.op(op, &pair)
}

fn least_common_multiple(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [x, y] = unify(b, a.pair()?)?;
    let divisor = b.binary(Gcd, x, y)?;
    let are_zero = b.with(Equal, divisor, 0)?;
    let divisor = b.masked(divisor, are_zero, 1)?;
    let rest = b.div(x, divisor)?;
    let multiple = b.mul(rest, y)?;
    b.unary(UnaryOp::Abs, multiple)
}

/// `x ± alpha · y`
fn scaled(b: &mut Builder, a: &Args, op: BinaryOp, pair: [Operand; 2]) -> Result<ValueId> {
    let (dtype, alpha) = (result_type(b, &pair)?, a.get::<Scalar>("alpha")?);
    if alpha.to_f64() == 1.0 {
        return one_step(b, pair, dtype, op);
    }
    let is_whole = !matches!(alpha, Scalar::Float(_));
    ensure!(dtype.part().is_float() || is_whole, "alpha must be an integer");
    widened(b, pair, dtype, |b, [x, y]| {
        let y = b.with(Mul, y, alpha)?;
        b.binary(op, x, y)
    })
}

/// `self + value · (tensor1 op tensor2)`
fn add_combined(b: &mut Builder, a: &Args, op: BinaryOp) -> Result<ValueId> {
    let operands = [a.operand("self")?, a.operand("tensor1")?, a.operand("tensor2")?];
    let (dtype, value) = (result_type(b, &operands)?, a.get::<Scalar>("value")?);
    ensure!(dtype.part().is_float() || op != Div, "is not defined for {dtype}");
    widened(b, operands, dtype, |b, [x, y, z]| {
        let y = b.with(Mul, y, value)?;
        let term = b.binary(op, y, z)?;
        b.add(x, term)
    })
}

fn divide_in_mode(b: &mut Builder, a: &Args) -> Result<ValueId> {
    divide(b, a.pair()?, a.get::<Option<String>>("rounding_mode")?.as_deref())
}

fn divide(b: &mut Builder, pair: [Operand; 2], rounding: Option<&str>) -> Result<ValueId> {
    let dtype = result_type(b, &pair)?;
    ensure!(rounding.is_none() || !dtype.is_complex(), "a complex quotient cannot be rounded");
    match (rounding, dtype.is_float()) {
        (None, _) => one_step(b, pair, floating(dtype), Div),
        (Some("trunc"), false) => one_step(b, pair, dtype, Div),
        (Some("trunc"), true) => {
            widened(b, pair, dtype, |b, x| b.op(Special::TruncateDivide { precision: dtype }, &x))
        }
        (Some("floor"), _) => widened(b, pair, dtype, |b, x| b.op(Special::FloorDivide, &x)),
        (Some(other), _) => Err(invalid!("there is no rounding mode `{other}`")),
    }
}

/// PyTorch works out the common exponents with products and roots.
pub(crate) fn power(b: &mut Builder, base: Operand, exponent: Operand) -> Result<ValueId> {
    let dtype = result_type(b, &[base, exponent])?;
    let Operand::Number(number) = exponent else {
        let [x, y] = unify(b, [base, exponent])?;
        return raised(b, x, y);
    };
    let exponent = number.to_f64();
    ensure!(dtype.part().is_float() || exponent >= 0.0, "an integer has no negative powers");
    // Its steps are one op, which a floating-point trap should name.
    let location = b.location().within("Pow");
    widened(&mut b.at(location), [base], dtype, |b, [x]| {
        let root = exponent == -0.5;
        let x = if exponent.abs() == 0.5 && dtype == DType::F16 { as_base(b, x)? } else { x };
        if dtype.is_float() && (root || exponent == -2.0) {
            return b.op(Special::InversePower { root }, &[x]);
        }
        let positive = match exponent.abs() {
            0.5 if dtype.is_complex() => b.op(Complex::ComplexSqrt, &[x])?,
            0.5 => b.unary(UnaryOp::Sqrt, x)?,
            1.0 => x,
            2.0 => b.mul(x, x)?,
            3.0 if exponent > 0.0 => by_products(b, x, 3)?,
            // The chip's `pow` takes as long as a few hundred products.
            4.0 | 5.0 | 6.0 | 7.0 | 8.0 if exponent > 0.0 && dtype.part().is_float() => {
                by_products(b, x, exponent as u32)?
            }
            _ => {
                let y = b.scalar(number.cast(dtype), b.dtype(x))?;
                return raised(b, x, y);
            }
        };
        if exponent > 0.0 { Ok(positive) } else { b.number_with(Div, 1, positive) }
    })
}

fn raised(b: &mut Builder, x: ValueId, y: ValueId) -> Result<ValueId> {
    if b.dtype(x).is_complex() { b.op(Complex::ComplexPow, &[x, y]) } else { b.binary(Pow, x, y) }
}

/// `x` to a positive power, by squaring.
fn by_products(b: &mut Builder, x: ValueId, exponent: u32) -> Result<ValueId> {
    if exponent == 1 {
        return Ok(x);
    }
    let half = by_products(b, x, exponent / 2)?;
    let square = b.mul(half, half)?;
    if exponent.is_multiple_of(2) { Ok(square) } else { b.mul(square, x) }
}

/// `x` with -0 and -inf made positive. In `f16` PyTorch takes a root by `pow`, which does that.
fn as_base(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (is_lowest, x) = (b.with(Equal, x, f64::NEG_INFINITY)?, b.with(Add, x, 0)?);
    b.masked(x, is_lowest, f64::INFINITY)
}

fn clamp_both(b: &mut Builder, a: &Args) -> Result<ValueId> {
    clamp(b, a.this()?, [a.optional_operand("min")?, a.optional_operand("max")?])
}

/// A lower bound, for `Max`, or an upper one, as `dtype` holds it. One beyond that end of the
/// integers' range cuts nothing off. One beyond the other end is an error, and does not wrap.
pub(super) fn held_bound(bound: Scalar, op: BinaryOp, dtype: DType) -> Result<Scalar> {
    if dtype.is_integer() {
        let (lowest, highest) = (Scalar::lowest(dtype), Scalar::highest(dtype));
        if op == Max && bound.to_f64() < lowest.to_f64() {
            return Ok(lowest);
        }
        if op == Min && dtype.bits() < 64 && bound.to_f64() > highest.to_f64() {
            return Ok(highest);
        }
    }
    ensure!(dtype.is_signed() || bound.to_f64() >= 0.0, "a negative bound does not fit {dtype}");
    check_range(bound, dtype).map(|()| bound)
}

pub(crate) fn clamp(b: &mut Builder, x: ValueId, bounds: [Option<Operand>; 2]) -> Result<ValueId> {
    let operands: Vec<_> = bounds.into_iter().flatten().chain([Operand::Tensor(x)]).collect();
    ensure!(operands.len() > 1, "`min` or `max` must be given");
    let dtype = result_type(b, &operands)?;
    let mut result = b.cast(x, dtype)?;
    if let [Some(low @ Operand::Tensor(_)), Some(high @ Operand::Tensor(_))] = bounds {
        let operands = [result, low.to(b, dtype)?, high.to(b, dtype)?];
        return b.op(Activation::Clamp, &operands);
    }
    // At a tie, a tensor shares the gradient, whereas a number takes all of it.
    let ops = [(Max, Activation::ClampMin), (Min, Activation::ClampMax)];
    for ((by_tensor, by_number), bound) in ops.into_iter().zip(bounds) {
        let Some(bound) = bound else { continue };
        result = match bound {
            Operand::Tensor(limit) => {
                let limit = b.cast(limit, dtype)?;
                b.binary(by_tensor, result, limit)?
            }
            Operand::Number(number) => {
                let limit = b.scalar(held_bound(number, by_tensor, dtype)?, dtype)?;
                b.op(by_number, &[result, limit])?
            }
        };
    }
    Ok(result)
}
