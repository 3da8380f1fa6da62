//! The weights that interpolation gives to the elements around a coordinate.

use std::f64::consts::PI;

use poptile_graph::{Result, ValueId, invalid};

use super::Interpolation;
use crate::BinaryOp::{Div, Equal, GreaterOrEqual, Less, Mul, Sub};
use crate::composite::special::polynomial;
use crate::{Builder, UnaryOp};

impl Interpolation {
    /// How many elements the filter spans.
    pub(super) fn taps(self) -> usize {
        match self {
            Interpolation::Floor | Interpolation::Nearest => 1,
            Interpolation::Linear => 2,
            Interpolation::Cubic => 4,
            Interpolation::Lanczos => 6,
        }
    }

    /// The coordinates of the elements around `base + fraction`, and their weights. Both operands
    /// are `[..., 1, points]`, and both results `[..., taps, points]`.
    pub(super) fn around(
        self,
        b: &mut Builder,
        base: ValueId,
        fraction: ValueId,
    ) -> Result<[ValueId; 2]> {
        let offsets = b.counting(self.taps(), b.dtype(base), 1)?;
        let offsets = b.with(Sub, offsets, self.taps() as i64 / 2 - 1)?;
        // The side is told by the tap, so that the derivative is right at a fraction of 0 too.
        let (ahead, behind) = (b.sub(offsets, fraction)?, b.sub(fraction, offsets)?);
        let is_ahead = b.with(GreaterOrEqual, offsets, 1)?;
        let distance = b.select(is_ahead, ahead, behind)?;
        let weights = match self {
            Interpolation::Linear => {
                let rest = b.number_with(Sub, 1, fraction)?;
                b.select(is_ahead, fraction, rest)?
            }
            Interpolation::Cubic => Self::cubic(b, distance, -0.75)?,
            _ => return Err(invalid!("{self:?} interpolation must be antialiased")),
        };
        Ok([b.add(base, offsets)?, weights])
    }

    /// The antialiasing filter at `x`.
    pub(super) fn at(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let distance = b.unary(UnaryOp::Abs, x)?;
        let weights = match self {
            Interpolation::Linear => b.number_with(Sub, 1, distance)?,
            Interpolation::Cubic => Self::cubic(b, distance, -0.5)?,
            Interpolation::Lanczos => {
                let third = b.with(Div, distance, 3)?;
                let (lobes, envelope) = (sinc(b, distance)?, sinc(b, third)?);
                b.mul(lobes, envelope)?
            }
            _ => return Err(invalid!("{self:?} interpolation cannot be antialiased")),
        };
        let is_beyond = b.with(GreaterOrEqual, distance, self.taps() as i64 / 2)?;
        b.masked(weights, is_beyond, 0)
    }

    /// Keys' kernel at distances from 0 to 2.
    pub fn cubic(b: &mut Builder, distance: ValueId, a: f64) -> Result<ValueId> {
        let near = polynomial(b, distance, &[1.0, 0.0, -(a + 3.0), a + 2.0])?;
        let far = polynomial(b, distance, &[-4.0 * a, 8.0 * a, -5.0 * a, a])?;
        let is_near = b.with(Less, distance, 1)?;
        b.select(is_near, near, far)
    }
}

/// `sin(πx) / πx`
fn sinc(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (angle, is_zero) = (b.with(Mul, x, PI)?, b.with(Equal, x, 0)?);
    let sine = b.unary(UnaryOp::Sin, angle)?;
    let ratio = b.div(sine, angle)?;
    b.masked(ratio, is_zero, 1)
}
