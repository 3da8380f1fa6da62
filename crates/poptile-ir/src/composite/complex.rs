//! Functions of complex numbers, in terms of their parts.

use poptile_graph::{Range, Result, ValueId, ensure};

use crate::BinaryOp::{self, Atan2, Equal, Hypot};
use crate::UnaryOp::{Cos, Exp, Imag, Neg, Real, Sin};
use crate::{Builder, CoreOp};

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

impl Builder<'_> {
    /// Two tensors of one type, joined on a new last axis.
    pub fn interleave(&mut self, [first, second]: [ValueId; 2]) -> Result<ValueId> {
        let axis = self.ty(first).rank();
        let shape = [self.shape(first), vec![1]].concat();
        let columns = [self.reshape(first, &shape)?, self.reshape(second, &shape)?];
        self.op(CoreOp::Concat { axis }, &columns)
    }

    /// The two items of the last axis.
    pub fn deinterleave(&mut self, pairs: ValueId) -> Result<[ValueId; 2]> {
        let mut shape = self.shape(pairs);
        let is_paired = shape.pop() == Some(2);
        ensure!(is_paired, "the last axis of {} must have size 2", self.ty(pairs));
        let mut column = |part| {
            let column = self.slice(pairs, shape.len(), Range::dense(part, 1))?;
            self.reshape(column, &shape)
        };
        Ok([column(0)?, column(1)?])
    }
}
