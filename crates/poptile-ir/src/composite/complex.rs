//! Functions of complex numbers, in terms of their parts.

use poptile_graph::{DType, Range, Result, ValueId, ensure};

use crate::BinaryOp::{self, Add, And, Atan2, Div, Equal, GreaterOrEqual, Hypot, Less, Mul, Sub};
use crate::UnaryOp::{Abs, Cos, Cosh, Exp, Imag, Log, Neg, Real, Sin, Sinh, Sqrt, Tan, Tanh};
use crate::{Backward, Builder, CoreOp};

composites! {
    /// Functions of complex numbers.
    Complex:

    /// `re - i · im`
    Conjugate, 1..=1, Own => conjugate;
    /// `|z|`, which is real.
    Modulus, 1..=1, Own => modulus, modulus_gradient;
    /// `z / |z|`, and 0 at 0.
    Direction, 1..=1, Own => direction;
    /// The angle from the positive real axis, in `[-π, π]`.
    Phase, 1..=1, Own => phase;
    /// The number with this modulus and this phase.
    Polar, 2..=2, Own => polar;
    /// `e^z`
    ComplexExp, 1..=1, Own => exp, exp_gradient;
    /// The logarithm whose imaginary part is the phase.
    ComplexLog, 1..=1, Own => log;
    /// The square root whose real part is not negative.
    ComplexSqrt, 1..=1, Own => sqrt, sqrt_gradient;
    /// `(z, w)`: `e^(w · log z)`, and 1 where `w` is 0.
    ComplexPow, 2..=2, Own => pow, pow_gradient;
    /// `sin z`, or `sinh z`.
    ComplexSin { hyperbolic: bool }, 1..=1, Own => sin;
    /// `cos z`, or `cosh z`.
    ComplexCos { hyperbolic: bool }, 1..=1, Own => cos;
    /// `tan z`, or `tanh z`.
    ComplexTan { hyperbolic: bool }, 1..=1, Own => tan, tan_gradient;
}

impl Builder<'_> {
    /// The real and the imaginary part of `z`.
    pub fn parts(&mut self, z: ValueId) -> Result<[ValueId; 2]> {
        Ok([self.unary(Real, z)?, self.unary(Imag, z)?])
    }

    /// The complex number with these parts.
    pub fn complex(&mut self, [re, im]: [ValueId; 2]) -> Result<ValueId> {
        self.binary(BinaryOp::Complex, re, im)
    }

    /// The conjugate of `x`, which is `x` itself if it is real.
    pub fn conjugate(&mut self, x: ValueId) -> Result<ValueId> {
        if self.dtype(x).is_complex() { self.op(Complex::Conjugate, &[x]) } else { Ok(x) }
    }

    /// `x` itself if it is real, or else its parts on a new last axis.
    pub fn as_real(&mut self, x: ValueId) -> Result<ValueId> {
        if !self.dtype(x).is_complex() {
            return Ok(x);
        }
        let parts = self.parts(x)?;
        self.interleave(parts)
    }

    /// The complex numbers whose parts are on the last axis.
    pub fn as_complex(&mut self, pairs: ValueId) -> Result<ValueId> {
        let parts = self.deinterleave(pairs)?;
        self.complex(parts)
    }
}

fn conjugate(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let [re, im] = b.parts(z[0])?;
    let negated = b.unary(Neg, im)?;
    b.complex([re, negated])
}

fn modulus(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let [re, im] = b.parts(z[0])?;
    b.binary(Hypot, re, im)
}

/// It is 0 at 0.
fn modulus_gradient(b: &mut Builder, g: &Backward) -> Result<ValueId> {
    let [re, im] = unit_parts(b, g.operands[0], g.results[0])?;
    let parts = [b.mul(g.gradient(), re)?, b.mul(g.gradient(), im)?];
    b.complex(parts)
}

fn direction(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let modulus = b.op(Complex::Modulus, z)?;
    let parts = unit_parts(b, z[0], modulus)?;
    b.complex(parts)
}

/// The parts of `z / modulus`. At 0 they are 0, and so are their gradients.
fn unit_parts(b: &mut Builder, z: ValueId, modulus: ValueId) -> Result<[ValueId; 2]> {
    let ([re, im], is_zero) = (b.parts(z)?, b.with(Equal, modulus, 0)?);
    let divisor = b.masked(modulus, is_zero, f64::INFINITY)?;
    Ok([b.div(re, divisor)?, b.div(im, divisor)?])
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
    let parts = cartesian(b, x[0], x[1])?;
    b.complex(parts)
}

fn exp(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let [growth, phase] = b.parts(z[0])?;
    let modulus = b.unary(Exp, growth)?;
    let [re, im] = cartesian(b, modulus, phase)?;
    // A real number stays real even if it overflows.
    let is_real = b.with(Equal, phase, 0)?;
    let im = b.select(is_real, phase, im)?;
    b.complex([re, im])
}

/// The gradient through a function that has this complex derivative.
fn chained(b: &mut Builder, g: &Backward, derivative: ValueId) -> Result<ValueId> {
    let conjugate = b.conjugate(derivative)?;
    b.mul(g.gradient(), conjugate)
}

fn exp_gradient(b: &mut Builder, g: &Backward) -> Result<ValueId> {
    chained(b, g, g.results[0])
}

fn log(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let (modulus, phase) = (modulus(b, z)?, phase(b, z)?);
    let growth = b.unary(Log, modulus)?;
    b.complex([growth, phase])
}

/// The larger part of the root is `√((|z| + |re|) / 2)`, in which nothing cancels, and the product
/// of the two is `im / 2`.
fn sqrt(b: &mut Builder, z: &[ValueId]) -> Result<ValueId> {
    let ([re, im], modulus) = (b.parts(z[0])?, modulus(b, z)?);
    let (width, height) = (b.unary(Abs, re)?, b.unary(Abs, im)?);
    let halves = [b.with(Mul, modulus, 0.5)?, b.with(Mul, width, 0.5)?];
    let mean = b.add(halves[0], halves[1])?;
    let larger = b.unary(Sqrt, mean)?;
    let (twice, is_zero) = (b.with(Mul, larger, 2)?, b.with(Equal, larger, 0)?);
    let is_endless = b.with(Equal, height, f64::INFINITY)?;
    let has_no_quotient = b.binary(BinaryOp::Or, is_zero, is_endless)?;
    let divisor = b.masked(twice, has_no_quotient, 1)?;
    let smaller = b.div(height, divisor)?;
    let larger = b.select(is_endless, height, larger)?;
    let is_left = b.with(Less, re, 0)?;
    let (across, up) = (b.select(is_left, smaller, larger)?, b.select(is_left, larger, smaller)?);
    // On the negative axis, the sign of a zero tells the two roots apart.
    let bits = b.bitcast(im, if b.dtype(im) == DType::F64 { DType::I64 } else { DType::I32 })?;
    let (is_below, down) = (b.with(Less, bits, 0)?, b.unary(Neg, up)?);
    let im = b.select(is_below, down, up)?;
    b.complex([across, im])
}

fn sqrt_gradient(b: &mut Builder, g: &Backward) -> Result<ValueId> {
    let twice = b.add(g.results[0], g.results[0])?;
    let divisor = b.conjugate(twice)?;
    b.div(g.gradient(), divisor)
}

fn pow(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let logarithm = b.op(Complex::ComplexLog, &x[..1])?;
    let exponent = b.mul(x[1], logarithm)?;
    let power = b.op(Complex::ComplexExp, &[exponent])?;
    // A power of 0 has no phase.
    let growth = b.unary(Real, exponent)?;
    let (vanishes, is_constant) =
        (b.with(Equal, growth, f64::NEG_INFINITY)?, b.with(Equal, x[1], 0)?);
    let power = b.masked(power, vanishes, 0)?;
    b.masked(power, is_constant, 1)
}

/// `w · z^(w - 1)`, which is 0 where `w` is; and `y · log z`, which is 0 where `z` is and `w` is real
/// and not negative.
fn pow_gradient(b: &mut Builder, g: &Backward) -> Result<[ValueId; 2]> {
    let (z, w) = (g.operands[0], g.operands[1]);
    let lower = b.with(Sub, w, 1)?;
    let lower = b.op(Complex::ComplexPow, &[z, lower])?;
    let (slope, is_constant) = (b.mul(w, lower)?, b.with(Equal, w, 0)?);
    let slope = b.masked(slope, is_constant, 0)?;

    let ([re, im], logarithm) = (b.parts(w)?, b.op(Complex::ComplexLog, &[z])?);
    let (is_rising, is_real) = (b.with(GreaterOrEqual, re, 0)?, b.with(Equal, im, 0)?);
    let (is_tame, is_zero) = (b.binary(And, is_rising, is_real)?, b.with(Equal, z, 0)?);
    let (growth, is_flat) = (b.mul(g.results[0], logarithm)?, b.binary(And, is_tame, is_zero)?);
    let growth = b.masked(growth, is_flat, 0)?;
    Ok([chained(b, g, slope)?, chained(b, g, growth)?])
}

/// The parts in the other order for a circular function. Exchanging them in both the operand and the
/// result turns `sinh` into `sin`, and `tanh` into `tan`.
fn oriented([first, second]: [ValueId; 2], hyperbolic: bool) -> [ValueId; 2] {
    if hyperbolic { [first, second] } else { [second, first] }
}

/// `sinh(x + iy) = sinh x · cos y + i · cosh x · sin y`
fn sin(b: &mut Builder, z: &[ValueId], hyperbolic: bool) -> Result<ValueId> {
    let [x, y] = oriented(b.parts(z[0])?, hyperbolic);
    let growths = [b.unary(Sinh, x)?, b.unary(Cosh, x)?];
    let parts = turned(b, growths, y)?;
    b.complex(oriented(parts, hyperbolic))
}

/// `cosh(x + iy) = cosh x · cos y + i · sinh x · sin y`, and `cos z = cosh(iz)`.
fn cos(b: &mut Builder, z: &[ValueId], hyperbolic: bool) -> Result<ValueId> {
    let [x, y] = oriented(b.parts(z[0])?, hyperbolic);
    let x = if hyperbolic { x } else { b.unary(Neg, x)? };
    let growths = [b.unary(Cosh, x)?, b.unary(Sinh, x)?];
    let parts = turned(b, growths, y)?;
    b.complex(parts)
}

/// `p · cos y` and `q · sin y`. The second is 0 where `y` is, even if `q` has overflowed.
fn turned(b: &mut Builder, [p, q]: [ValueId; 2], y: ValueId) -> Result<[ValueId; 2]> {
    let (size, is_straight) = (b.unary(Abs, q)?, b.with(Equal, y, 0)?);
    let is_endless = b.with(Equal, size, f64::INFINITY)?;
    let is_undefined = b.binary(And, is_straight, is_endless)?;
    let (q, cosine, sine) = (b.masked(q, is_undefined, 0)?, b.unary(Cos, y)?, b.unary(Sin, y)?);
    Ok([b.mul(p, cosine)?, b.mul(q, sine)?])
}

/// With `t = tanh x` and `s = tan y`: `tanh(x + iy) = (t · (1 + s²) + i · s / cosh² x) / (1 + t²s²)`.
fn tan(b: &mut Builder, z: &[ValueId], hyperbolic: bool) -> Result<ValueId> {
    let [x, y] = oriented(b.parts(z[0])?, hyperbolic);
    let (t, s, cosh) = (b.unary(Tanh, x)?, b.unary(Tan, y)?, b.unary(Cosh, x)?);
    let (ts, sech) = (b.mul(t, s)?, b.number_with(Div, 1, cosh)?);
    let (tss, square, damping) = (b.mul(ts, s)?, b.mul(ts, ts)?, b.mul(sech, sech)?);
    let (re, im, divisor) = (b.add(t, tss)?, b.mul(s, damping)?, b.with(Add, square, 1)?);
    let parts = [b.div(re, divisor)?, b.div(im, divisor)?];
    b.complex(oriented(parts, hyperbolic))
}

/// `1 + y²`, or `1 - y²`.
fn tan_gradient(b: &mut Builder, g: &Backward, hyperbolic: bool) -> Result<ValueId> {
    let square = b.mul(g.results[0], g.results[0])?;
    let slope = b.number_with(if hyperbolic { Sub } else { Add }, 1, square)?;
    chained(b, g, slope)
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
