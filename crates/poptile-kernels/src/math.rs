//! `f32` functions without branches or tables, so that loops over them vectorise.
//!
//! Each is within a few ULP of the true value over the whole range, which the tests measure.

use std::f32::consts::LOG2_E;

/// Splits `x` into `n·ln 2 + r` with `|r| <= ln 2 / 2`, and gives `n` and `e^r - 1`.
#[inline(always)]
fn reduce(x: f32) -> (i32, f32) {
    // Adding 1.5·2^23 leaves the nearest integer in the low bits of the significand.
    const SHIFT: f32 = 12_582_912.0;
    // ln 2 in two parts. The first has few bits, so its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 6] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5];

    let shifted = x.mul_add(LOG2_E, SHIFT);
    let n = shifted - SHIFT;
    let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    (
        shifted.to_bits().wrapping_sub(SHIFT.to_bits()) as i32,
        polynomial(r, TAYLOR).mul_add(r * r, r),
    )
}

/// 2^n, for the exponent of a normal number.
#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

/// Horner's rule, from the highest coefficient.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// The lesser of the two, but NaN if `x` is.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Results that round to zero are selected: computing them is slow on many processors.
    let vanishes = x < -104.0;
    let (n, fraction) = reduce(if vanishes { 0.0 } else { at_most(x, 89.0) });
    // Scaling in two steps reaches the subnormals and infinity.
    let result = (1.0 + fraction) * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1));
    if vanishes { 0.0 } else { result }
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    // tanh |x| = m / (m + 2) with m = e^2|x| - 1, which is 1 in f32 from 10 on.
    let (n, fraction) = reduce(2.0 * at_most(x.abs(), 10.0));
    let scale = power_of_two(n);
    let m = scale.mul_add(fraction, scale - 1.0);
    (m / (m + 2.0)).copysign(x)
}

/// erfc of a non-negative `x`, as `e^(-x²) · t · Q(t - 1/2)` with `t = 1 / (1 + x/2)`.
#[inline(always)]
fn upper_tail(x: f32) -> f32 {
    // Q interpolates at the Chebyshev points of 0 <= x <= 10.1, to a relative error of 6e-9.
    #[rustfmt::skip]
    const Q: [f32; 11] = [
        0.032_625_556, -0.009_867_57, -0.075_263_664, 0.052_649_688, 0.097_974_03, -0.103_556_03,
        -0.172_045_72, 0.145_765, 0.558_943_57, 0.687_160_73, 0.510_791_36,
    ];
    let x = at_most(x, 11.0);
    let t = 1.0 / x.mul_add(0.5, 1.0);
    let square = x * x;
    // What rounding dropped from the square would cost up to 60 ULP in the exponential.
    let dropped = x.mul_add(x, -square);
    let factor = t * polynomial(t - 0.5, Q);
    exp(-square) * factor.mul_add(-dropped, factor)
}

/// erf for `|x| <= 1`, as `x · P(x²)`.
#[inline(always)]
fn central(x: f32) -> f32 {
    // P interpolates at the Chebyshev points of 0 <= x² <= 1, to a relative error of 2e-9.
    #[rustfmt::skip]
    const P: [f32; 7] = [
        7.875_875e-5, -8.016_864e-4, 0.005_189_087, -0.026_854_211, 0.112_835_94, -0.376_126_26,
        std::f32::consts::FRAC_2_SQRT_PI,
    ];
    x * polynomial(x * x, P)
}

#[inline(always)]
pub(crate) fn erf(x: f32) -> f32 {
    let (near, far) = (central(x), (1.0 - upper_tail(x.abs())).copysign(x));
    if x.abs() < 1.0 { near } else { far }
}

#[inline(always)]
pub(crate) fn erfc(x: f32) -> f32 {
    let (near, tail) = (1.0 - central(x), upper_tail(x.abs()));
    let far = if x < 0.0 { 2.0 - tail } else { tail };
    if x.abs() < 0.5 { near } else { far }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The worst error in ULP over a million floats of every sign and exponent, and the specials.
    fn worst_ulp(ours: fn(f32) -> f32, exact: fn(f64) -> f64) -> f64 {
        let sweep = (0..u32::MAX).step_by(4099).map(f32::from_bits);
        let specials = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, f32::MIN];
        let error = |x: f32| {
            let (got, wanted) = (ours(x), exact(x.into()));
            let rounded = wanted as f32;
            if got == rounded || (got.is_nan() && wanted.is_nan()) {
                return 0.0;
            }
            assert!(got.is_finite() && rounded.is_finite(), "{x} gave {got}, not {wanted}");
            (f64::from(got) - wanted).abs() / f64::from(rounded.abs().next_up() - rounded.abs())
        };
        sweep.chain(specials).map(error).fold(0.0, f64::max)
    }

    #[test]
    fn each_function_is_within_a_few_ulp_of_the_f64_result() {
        let errors = [
            ("exp", worst_ulp(exp, libm::exp), 1.5),
            ("tanh", worst_ulp(tanh, libm::tanh), 3.0),
            ("erf", worst_ulp(erf, libm::erf), 3.0),
            ("erfc", worst_ulp(erfc, libm::erfc), 6.0),
        ];
        assert!(errors.iter().all(|(_, error, bound)| error <= bound), "{errors:?}");
    }
}
