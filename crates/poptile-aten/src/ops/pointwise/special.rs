//! Special functions, most of which are in `torch.special`.

use std::f64::consts::PI;

use poptile_graph::{DType, Result, Scalar, ValueId, ensure};
use poptile_ir::BinaryOp::{Add, Equal, Greater, Less, Mul};
use poptile_ir::UnaryOp::{Abs, Erf, Erfc, Lgamma};
use poptile_ir::composite::Activation;
use poptile_ir::composite::Special::{
    self, BesselI, BesselK, ErfInv, Erfcx, LogAddExp, LogNdtr, Logit, Ndtr, Ndtri, Polygamma, Sinc,
    Xlog1py, Xlogy, Zeta,
};
use poptile_ir::{Builder, ReduceOp};

use super::arithmetic::paired;
use super::math::{as_float, float_formula, float_pair, real, unary};
use crate::ops::pointwise::marks::kept_wide;
use crate::ops::promotion::floating;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("erf(Tensor self)", |b, a| real(b, a, Erf)),
    op("special_erf(Tensor self)", |b, a| real(b, a, Erf)),
    op("erfc(Tensor self)", |b, a| real(b, a, Erfc)),
    op("special_erfc(Tensor self)", |b, a| real(b, a, Erfc)),
    op("special_erfcx(Tensor self)", |b, a| unary(b, a, Erfcx)),
    op("erfinv(Tensor self)", |b, a| unary(b, a, ErfInv)),
    op("special_erfinv(Tensor self)", |b, a| unary(b, a, ErfInv)),
    op("special_ndtr(Tensor self)", |b, a| unary(b, a, Ndtr)),
    op("special_log_ndtr(Tensor self)", |b, a| unary(b, a, LogNdtr)),
    op("special_ndtri(Tensor self)", |b, a| unary(b, a, Ndtri)),
    op("lgamma(Tensor self)", |b, a| real(b, a, Lgamma)),
    op("special_gammaln(Tensor self)", |b, a| real(b, a, Lgamma)),
    op("mvlgamma(Tensor self, int p)", multivariate_lgamma),
    op("special_multigammaln(Tensor self, int p)", multivariate_lgamma),
    op("digamma(Tensor self)", digamma),
    op("special_digamma(Tensor self)", digamma),
    op("special_psi(Tensor self)", digamma),
    op("polygamma(int n, Tensor self)", polygamma),
    op("special_polygamma(int n, Tensor self)", polygamma),
    op("special_zeta(Operand self, Operand other)", |b, a| binary(b, a, Zeta)),
    op("logaddexp(Tensor self, Tensor other)", |b, a| paired(b, a, LogAddExp { binary: false })),
    op("logaddexp2(Tensor self, Tensor other)", |b, a| paired(b, a, LogAddExp { binary: true })),
    op("xlogy(Operand self, Operand other)", |b, a| binary(b, a, Xlogy)),
    op("special_xlogy(Operand self, Operand other)", |b, a| binary(b, a, Xlogy)),
    op("special_xlog1py(Operand self, Operand other)", |b, a| binary(b, a, Xlog1py)),
    op("special_entr(Tensor self)", |b, a| unary(b, a, Special::Entropy)),
    op("logit(Tensor self, float? eps=None)", logit),
    op("special_logit(Tensor self, float? eps=None)", logit),
    op("sinc(Tensor self)", sinc),
    op("special_sinc(Tensor self)", sinc),
    op("special_spherical_bessel_j0(Tensor x)", spherical_bessel),
    op("i0(Tensor self)", |b, a| unary(b, a, BesselI { order: 0, scaled: false })),
    op("special_i0(Tensor self)", |b, a| unary(b, a, BesselI { order: 0, scaled: false })),
    op("special_i0e(Tensor self)", |b, a| unary(b, a, BesselI { order: 0, scaled: true })),
    op("special_i1(Tensor self)", |b, a| unary(b, a, BesselI { order: 1, scaled: false })),
    op("special_i1e(Tensor self)", |b, a| unary(b, a, BesselI { order: 1, scaled: true })),
    op("special_modified_bessel_i0(Tensor self)", |b, a| {
        unary(b, a, BesselI { order: 0, scaled: false })
    }),
    op("special_modified_bessel_i1(Tensor self)", |b, a| {
        unary(b, a, BesselI { order: 1, scaled: false })
    }),
    op("special_modified_bessel_k0(Tensor self)", |b, a| {
        unary(b, a, BesselK { order: 0, scaled: false })
    }),
    op("special_modified_bessel_k1(Tensor self)", |b, a| {
        unary(b, a, BesselK { order: 1, scaled: false })
    }),
    op("special_scaled_modified_bessel_k0(Tensor x)", |b, a| {
        detached(b, a, BesselK { order: 0, scaled: true })
    }),
    op("special_scaled_modified_bessel_k1(Tensor x)", |b, a| {
        detached(b, a, BesselK { order: 1, scaled: true })
    }),
];

/// A function whose result PyTorch does not track for gradients.
fn detached(b: &mut Builder, a: &Args, function: Special) -> Result<ValueId> {
    let y = unary(b, a, function)?;
    b.op(Activation::StopGradient, &[y])
}

pub(super) fn binary(b: &mut Builder, a: &Args, function: Special) -> Result<ValueId> {
    let pair = float_pair(b, a)?;
    b.op(function, &pair)
}

fn digamma(b: &mut Builder, a: &Args) -> Result<ValueId> {
    unary(b, a, Polygamma { order: 0 })
}

fn polygamma(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.tensor("self")?;
    let x = b.cast(x, floating(b.dtype(x)))?;
    b.op(Polygamma { order: a.get("n")? }, &[x])
}

/// `p(p - 1)/4 · log π + Σ lgamma(x - j/2)` over `j < p`.
fn multivariate_lgamma(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let p: usize = a.get("p")?;
    ensure!(p >= 1, "`p` must be at least 1");
    ensure!(b.dtype(a.this()?) != DType::Bool, "is not defined for bool");
    float_formula(b, a, |b, x| {
        let shape = b.shape(x);
        let (column, steps) = (b.reshape(x, &[&shape[..], &[1]].concat())?, b.iota(p)?);
        let steps = b.cast(steps, b.dtype(x))?;
        let offsets = b.with(Mul, steps, -0.5)?;
        let arguments = b.add(column, offsets)?;
        let terms = b.unary(Lgamma, arguments)?;
        let sum = b.reduce(ReduceOp::Sum, terms, &[shape.len()])?;
        let sum = b.reshape(sum, &shape)?;
        b.with(Add, sum, p as f64 * (p - 1) as f64 / 4.0 * LOG_PI)
    })
}

const LOG_PI: f64 = 1.144_729_885_849_400_2;

/// The operand is first brought within `eps` of 0 and 1, unless that is negative.
fn logit(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let margin = a.get::<Option<f64>>("eps")?.filter(|&eps| eps >= 0.0);
    let is_half = b.dtype(a.this()?) == DType::F16;
    float_formula(b, a, |b, x| {
        let Some(low) = margin else { return b.op(Logit, &[x]) };
        let high = 1.0 - Scalar::Float(low).cast(b.dtype(x)).to_f64();
        let (is_low, is_high) = (b.with(Less, x, low)?, b.with(Greater, x, high)?);
        let x = b.masked(x, is_high, high)?;
        let x = b.masked(x, is_low, low)?;
        let result = b.op(Logit, &[x])?;
        if is_half && low > 0.0 && low <= 0.5 {
            // `high` has lost most of a small margin's digits, which would cost over an ULP.
            return b.masked(result, is_high, ((1.0 - low) / low).ln());
        }
        Ok(result)
    })
}

fn sinc(b: &mut Builder, a: &Args) -> Result<ValueId> {
    float_formula(b, a, |b, x| {
        let x = kept_wide(b, x)?;
        let angle = b.with(Mul, x, PI)?;
        b.op(Sinc, &[angle])
    })
}

/// `sin(x) / x`, with its limits at 0 and at the infinities.
fn spherical_bessel(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = as_float(b, a)?;
    let (magnitude, ratio) = (b.unary(Abs, x)?, detached(b, a, Sinc)?);
    let is_infinite = b.with(Equal, magnitude, f64::INFINITY)?;
    b.masked(ratio, is_infinite, 0)
}
