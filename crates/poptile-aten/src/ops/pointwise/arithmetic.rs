//! Arithmetic on two or more operands.

use poptile_graph::{DType, Result, Scalar, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{
    self, Add, And, Div, Equal, Gcd, Greater, GreaterOrEqual, Less, LessOrEqual, Max, Min, Mul,
    NotEqual, Or, Pow, Rem, Sub,
};
use poptile_ir::composite::{Activation, Special};
use poptile_ir::{Builder, UnaryOp};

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
    op("floor_divide(Operand self, Operand other)", |b, a| divide(b, a.pair()?, Some("floor"))),
    op("fmod(Operand self, Operand other)", |b, a| exact(b, a, Rem)),
    op("remainder(Operand self, Operand other)", |b, a| {
        let [x, y] = unify(b, a.pair()?)?;
        let rest = b.binary(Rem, x, y)?;
        let (is_off, shifted) = (has_other_sign(b, rest, y)?, b.add(rest, y)?);
        b.select(is_off, shifted, rest)
    }),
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
    op("fmax(Tensor self, Tensor other)", |b, a| prefer_numbers(b, a, GreaterOrEqual)),
    op("fmin(Tensor self, Tensor other)", |b, a| prefer_numbers(b, a, LessOrEqual)),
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

/// `self` if it `beats` `other` or that is NaN, or else `other`.
fn prefer_numbers(b: &mut Builder, a: &Args, beats: BinaryOp) -> Result<ValueId> {
    let [x, y] = unify(b, a.pair()?)?;
    let (wins, is_alone) = (b.binary(beats, x, y)?, b.binary(NotEqual, y, y)?);
    let is_taken = b.binary(Or, wins, is_alone)?;
    b.select(is_taken, x, y)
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
            let quotient = one_step(b, pair, dtype, Div)?;
            b.unary(UnaryOp::Trunc, quotient)
        }
        (Some("floor"), false) => widened(b, pair, dtype, |b, [x, y]| {
            let (quotient, rest) = (b.div(x, y)?, b.binary(Rem, x, y)?);
            round_down(b, quotient, rest, y)
        }),
        (Some("floor"), true) => widened(b, pair, dtype, floor_divide_floats),
        (Some(other), _) => Err(invalid!("there is no rounding mode `{other}`")),
    }
}

/// Python's `//`. Flooring the rounded quotient would make `1 // 0.1` ten rather than nine.
fn floor_divide_floats(b: &mut Builder, [x, y]: [ValueId; 2]) -> Result<ValueId> {
    let rest = b.binary(Rem, x, y)?;
    let multiple = b.sub(x, rest)?;
    let near = b.div(multiple, y)?;
    let near = round_down(b, near, rest, y)?;
    let floor = b.unary(UnaryOp::Floor, near)?;
    let excess = b.sub(near, floor)?;
    let (is_short, next) = (b.with(Greater, excess, 0.5)?, b.with(Add, floor, 1)?);
    let whole = b.select(is_short, next, floor)?;
    // A zero takes the sign of the true quotient, and a zero divisor gives that quotient.
    let quotient = b.div(x, y)?;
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

/// PyTorch works out the common exponents with products and roots.
pub(crate) fn power(b: &mut Builder, base: Operand, exponent: Operand) -> Result<ValueId> {
    let dtype = result_type(b, &[base, exponent])?;
    let Operand::Number(number) = exponent else {
        let [x, y] = unify(b, [base, exponent])?;
        return b.binary(Pow, x, y);
    };
    let exponent = number.to_f64();
    ensure!(dtype.part().is_float() || exponent >= 0.0, "an integer has no negative powers");
    widened(b, [base], dtype, |b, [x]| {
        let positive = match exponent.abs() {
            0.5 if dtype != DType::F16 => b.unary(UnaryOp::Sqrt, x)?,
            1.0 => x,
            2.0 => b.mul(x, x)?,
            3.0 if exponent > 0.0 => {
                let square = b.mul(x, x)?;
                b.mul(square, x)?
            }
            _ => return b.with(Pow, x, number.cast(dtype)),
        };
        if exponent > 0.0 { Ok(positive) } else { super::math::reciprocal(b, positive) }
    })
}

fn clamp_both(b: &mut Builder, a: &Args) -> Result<ValueId> {
    clamp(b, a.this()?, [a.optional_operand("min")?, a.optional_operand("max")?])
}

/// A bound that wrapped around would cut off what it should leave alone.
pub(super) fn check_bound(bound: Scalar, dtype: DType) -> Result<()> {
    ensure!(dtype.is_signed() || bound.to_f64() >= 0.0, "a negative bound does not fit {dtype}");
    check_range(bound, dtype)
}

pub(crate) fn clamp(b: &mut Builder, x: ValueId, bounds: [Option<Operand>; 2]) -> Result<ValueId> {
    let operands: Vec<_> = bounds.into_iter().flatten().chain([Operand::Tensor(x)]).collect();
    ensure!(operands.len() > 1, "`min` or `max` must be given");
    let dtype = result_type(b, &operands)?;
    let mut result = b.cast(x, dtype)?;
    for (op, bound) in [Activation::ClampMin, Activation::ClampMax].into_iter().zip(bounds) {
        if let Some(bound) = bound {
            if let Operand::Number(number) = bound {
                check_bound(number, dtype)?;
            }
            let bound = bound.to(b, dtype)?;
            result = b.op(op, &[result, bound])?;
        }
    }
    Ok(result)
}
