//! Mathematical functions beyond the scalar ops.
//!
//! Series are summed to the precision of the operand's dtype, with coefficients worked out from
//! their definitions. Where a function has two ranges, each formula sees only operands in its own.

mod bessel;
mod bits;
mod division;
mod elementary;
mod gamma;
mod gradient;
mod normal;

use poptile_graph::{DType, Result, ValueId};

use super::gaussian;
use crate::BinaryOp::Add;
use crate::Builder;

composites! {
    /// Mathematical functions beyond the scalar ops.
    Special:

    /// `log(e^a + e^b)`, or the same in base 2.
    LogAddExp { binary: bool }, 2..=2, Float => elementary::log_add_exp, gradient::log_add_exp;
    /// `x · log y`, which is 0 where `x` is, unless `y` is NaN.
    Xlogy, 2..=2, Float => elementary::xlogy, gradient::xlogy;
    /// `x · log(1 + y)`, likewise.
    Xlog1py, 2..=2, Float => elementary::xlog1py, gradient::xlog1py;
    /// `-x · log x`, which is 0 at 0 and minus infinity below.
    Entropy, 1..=1, Float => elementary::entropy, gradient::entropy;
    /// `log(x / (1 - x))`
    Logit, 1..=1, Float => elementary::logit, gradient::logit;
    /// `sin(x) / x`, and 1 at 0.
    Sinc, 1..=1, Float => elementary::sinc, gradient::sinc;
    /// `start + weight · (end - start)`, which is exact at both ends.
    Lerp, 3..=3, Float => elementary::lerp;
    /// `1 / x²`, or with `root` `1 / √x`, whose gradient is that of a power.
    InversePower { root: bool }, 1..=1, Float => elementary::inverse_power, gradient::inverse_power;
    /// The greater operand, or the `least`; but if one is NaN, the other.
    ExtremeNumber { least: bool }, 2..=2, Own => elementary::extreme_number, gradient::extreme_number;
    /// Python's `//`.
    FloorDivide, 2..=2, Widened => division::floor_divide, gradient::floor_divide;
    /// The quotient, rounded to the nearest number of `precision` and then towards 0.
    TruncateDivide { precision: DType }, 2..=2,
        Float => division::truncate_divide, gradient::truncate_divide;
    /// Python's `%`, which has the sign of the divisor.
    Remainder, 2..=2, Own => division::remainder, gradient::remainder;
    /// Whether the sign bit is set.
    SignBit, 1..=1, Own => bits::sign_bit;
    /// The magnitude of the first operand with the sign of the second.
    CopySign, 2..=2, Own => bits::copy_sign, gradient::copy_sign;
    /// The neighbour of the first operand in the direction of the second.
    NextAfter, 2..=2, Own => bits::next_after, gradient::next_after;
    /// The fraction, of magnitude in `[1/2, 1)`, and the `i32` power of two that make the operand.
    Frexp, 1..=1, Float => bits::frexp, gradient::frexp;
    /// `x · 2^n` for an integer `n`.
    Ldexp, 2..=2, Float => bits::ldexp;
    /// The derivative of `log Γ` of order `order + 1`.
    Polygamma { order: usize }, 1..=1, Float => gamma::polygamma, gradient::polygamma;
    /// Hurwitz's `ζ(s, q)`, the sum of `(q + k)^-s` over `k ≥ 0`.
    Zeta, 2..=2, Float => gamma::zeta, gradient::zeta;
    /// `e^(x²) · erfc x`
    Erfcx, 1..=1, Float => normal::erfcx, gradient::erfcx;
    /// The inverse of `erf`.
    ErfInv, 1..=1, Float => normal::erf_inv, gradient::erf_inv;
    /// `Φ(x)`, the standard normal distribution function.
    Ndtr, 1..=1, Float => gaussian::ndtr, gradient::ndtr;
    /// `log Φ(x)`
    LogNdtr, 1..=1, Float => normal::log_ndtr, gradient::log_ndtr;
    /// The inverse of `Φ`.
    Ndtri, 1..=1, Float => normal::ndtri, gradient::ndtri;
    /// The modified Bessel function of the first kind, of order 0 or 1; times `e^-|x|` if scaled.
    BesselI { order: usize, scaled: bool }, 1..=1, Float => bessel::first_kind, gradient::bessel_i;
    /// That of the second kind; times `e^x` if scaled.
    BesselK { order: usize, scaled: bool }, 1..=1, Float => bessel::second_kind, gradient::bessel_k;
}

/// `single` if `x` is an `f32`, or `double` if it is an `f64`.
fn by_precision<T>(b: &Builder, x: ValueId, single: T, double: T) -> T {
    if b.dtype(x) == DType::F64 { double } else { single }
}

/// The polynomial in `x` with these coefficients, the constant first.
pub(super) fn polynomial(b: &mut Builder, x: ValueId, coefficients: &[f64]) -> Result<ValueId> {
    let (&highest, rest) = coefficients.split_last().unwrap_or((&0.0, &[]));
    let highest = b.scalar(highest, b.dtype(x))?;
    rest.iter().rev().try_fold(highest, |sum, &coefficient| {
        let product = b.mul(sum, x)?;
        b.with(Add, product, coefficient)
    })
}
