//! Discrete Fourier transforms of any length, in about `n log n` steps.
//!
//! A complex operand or result is two real ones: its real part, and then its imaginary part.

mod fast;
mod roots;

use poptile_graph::{Range, Result, Scalar, TensorType, ValueId, ensure};

use self::fast::Transform;
use super::convolution::taps::concat;
use crate::BinaryOp::Mul;
use crate::{Backward, Builder, Pads};

composites! {
    /// A discrete Fourier transform along one axis.
    Fourier:

    /// `(re, [im])`: `y[k] = scale · Σ x[j] · e^(-2πi·j·k / length)` for each `k` below `count`, or
    /// with `+2πi` for the `inverse`. The axis is first cut or padded with zeros to `length`. With
    /// `real`, the real part is the only result.
    Dft { axis: usize, length: usize, count: usize, inverse: bool, real: bool, scale: Scalar },
        1..=2, Float => dft, gradient;
    /// `(re, [im])`: the whole `Dft` of a sequence whose element `length - j` is the conjugate of
    /// element `j`, given its first `length / 2 + 1` elements. That is real.
    HermitianDft { axis: usize, length: usize, inverse: bool, scale: Scalar },
        1..=2, Float => hermitian;
}

#[allow(clippy::too_many_arguments, reason = "they are the op's attributes")]
fn dft(
    b: &mut Builder,
    x: &[ValueId],
    axis: usize,
    length: usize,
    count: usize,
    inverse: bool,
    real: bool,
    scale: Scalar,
) -> Result<Vec<ValueId>> {
    let (ty, size) = (b.ty(x[0]).clone(), b.size(x[0], axis)?.min(length));
    ensure!(x.iter().all(|&part| *b.ty(part) == ty), "the two parts must have one type");
    ensure!(length > 0 && count <= length, "a transform of length {length} has no {count} results");
    let (last, parts) = (ty.rank() - 1, if real { 1 } else { 2 });
    let mut shape = ty.shape.clone();
    shape[axis] = length;
    TensorType::new(ty.dtype, shape.clone()).check_limits()?;
    shape[axis] = count;
    if size == 0 || shape.contains(&0) {
        return Ok(vec![b.full(0, &TensorType::new(ty.dtype, shape))?; parts]);
    }

    shape.remove(axis);
    let rows = shape.iter().product();
    shape.push(count);
    let mut as_rows = |&part: &ValueId| {
        let part = b.slice(part, axis, Range::dense(0, size))?;
        let part = moved(b, part, axis, last)?;
        b.reshape(part, &[1, rows, size])
    };
    let signal = x.iter().map(&mut as_rows).collect::<Result<Vec<_>>>()?;
    let signal = concat(b, &signal, 0)?;
    let y = Transform { length, count, parts, inverse, scale: scale.to_f64() }.apply(b, signal)?;
    let result = |part| {
        let part = b.slice(y, 0, Range::dense(part, 1))?;
        let part = b.reshape(part, &shape)?;
        moved(b, part, last, axis)
    };
    (0..parts).map(result).collect()
}

/// The adjoint, which is the transform in the other direction.
#[allow(clippy::too_many_arguments, reason = "they are the op's attributes")]
fn gradient(
    b: &mut Builder,
    g: &Backward,
    axis: usize,
    length: usize,
    _: usize,
    inverse: bool,
    _: bool,
    scale: Scalar,
) -> Result<Vec<ValueId>> {
    let (size, real) = (b.size(g.operands[0], axis)?, g.operands.len() == 1);
    let given = if matches!(g.gradients[..], [_, Some(_)]) { 2 } else { 1 };
    let dy = (0..given).map(|part| g.gradient_or_zeros(b, part)).collect::<Result<Vec<_>>>()?;
    let count = size.min(length);
    let adjoint = Fourier::Dft { axis, length, count, inverse: !inverse, real, scale };
    let parts = b.node(adjoint.into(), &dy, Vec::new())?.to_vec();
    parts.into_iter().map(|part| padded(b, part, axis, [0, size - count])).collect()
}

/// Each element stands for its mirror image too, so it counts twice. One that is its own image
/// counts once, and as a real number.
fn hermitian(
    b: &mut Builder,
    x: &[ValueId],
    axis: usize,
    length: usize,
    inverse: bool,
    scale: Scalar,
) -> Result<ValueId> {
    ensure!(length > 0, "a transform cannot have length 0");
    let size = b.size(x[0], axis)?.min(length / 2 + 1);
    let (first, end) = (size.min(1), size.min(length.div_ceil(2)));
    let twos = b.full(2, &TensorType::new(b.dtype(x[0]), [end - first]))?;
    let weights = b.pad(twos, Pads(vec![[first, size - end]]), 1)?;
    let re = b.slice(x[0], axis, Range::dense(0, size))?;
    let weights = b.along(weights, re, axis)?;
    let mut half = vec![b.mul(re, weights)?];
    if let Some(&im) = x.get(1) {
        ensure!(b.ty(im) == b.ty(x[0]), "the two parts must have one type");
        let inner = b.slice(im, axis, Range::dense(first, end - first))?;
        let inner = b.with(Mul, inner, 2)?;
        half.push(padded(b, inner, axis, [first, size - end])?);
    }
    b.op(Fourier::Dft { axis, length, count: length, inverse, real: true, scale }, &half)
}

/// `x` with its axis `from` in the place `to`, and the others in their order.
fn moved(b: &mut Builder, x: ValueId, from: usize, to: usize) -> Result<ValueId> {
    let mut order: Vec<_> = (0..b.ty(x).rank()).filter(|&axis| axis != from).collect();
    order.insert(to, from);
    b.transpose(x, &order)
}

/// `x` with so many zeros before and after it on `axis`.
fn padded(b: &mut Builder, x: ValueId, axis: usize, sides: [usize; 2]) -> Result<ValueId> {
    let mut pads = vec![[0, 0]; b.ty(x).rank() - axis];
    pads[0] = sides;
    b.pad(x, Pads(pads), 0)
}
