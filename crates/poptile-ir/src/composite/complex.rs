//! Functions of complex numbers, in terms of their parts.

use poptile_graph::{Result, ValueId};

use crate::BinaryOp::{self, Atan2, Equal, Hypot};
use crate::Builder;
use crate::UnaryOp::{Cos, Exp, Imag, Neg, Real, Sin};

composites! {
    /// Functions of complex numbers.
    Complex:

    /// `re - i · im`
    Conjugate, 1..=1, Own => conjugate;
    /// `|z|`, which is real.
    Modulus, 1..=1, Own => modulus;
    /// The angle from the positive real axis, in `[-π, π]`.
    Phase, 1..=1, Own => phase;
    /// The number with this modulus and this phase.
    Polar, 2..=2, Own => polar;
    /// `e^z`
    ComplexExp, 1..=1, Own => exp;
}

impl Builder<'_> {
    /// The real and the imaginary part of `z`.
    pub fn parts(&mut self, z: ValueId) -> Result<[ValueId; 2]> {
        Ok([self.unary(Real, z)?, self.unary(Imag, z)?])
    }
}

fn conjugate(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let [re, im] = b.parts(z[0])?;
    let negated = b.unary(Neg, im)?;
    b.binary(BinaryOp::Complex, re, negated)
}

fn modulus(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let [re, im] = b.parts(z[0])?;
    b.binary(Hypot, re, im)
}

fn phase(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let [re, im] = b.parts(z[0])?;
    b.binary(Atan2, im, re)
}

fn cartesian(b: &mut Builder, modulus: ValueId, phase: ValueId) -> Result<[ValueId; 2]> {
    let (cosine, sine) = (b.unary(Cos, phase)?, b.unary(Sin, phase)?);
    Ok([b.mul(modulus, cosine)?, b.mul(modulus, sine)?])
}

fn polar(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let [re, im] = cartesian(b, x[0], x[1])?;
    b.binary(BinaryOp::Complex, re, im)
}

fn exp(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let [growth, phase] = b.parts(z[0])?;
    let modulus = b.unary(Exp, growth)?;
    let [re, im] = cartesian(b, modulus, phase)?;
    // A real number stays real even if it overflows.
    let is_real = b.with(Equal, phase, 0)?;
    let im = b.select(is_real, phase, im)?;
    b.binary(BinaryOp::Complex, re, im)
}
