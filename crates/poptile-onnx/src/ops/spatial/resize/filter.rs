//! How the value at a coordinate is made of the elements around it.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::BinaryOp::{Add, Greater, Mul, NotEqual, Sub};
use poptile_ir::composite::{Indexing, Interpolation};
use poptile_ir::{Builder, ReduceOp, UnaryOp};

use super::coordinates::Stretch;
use crate::ops::Args;

/// ONNX Runtime takes a coordinate that is this near a half for that half.
const NEAR_HALF: f64 = 1e-6;

#[derive(Clone, Copy)]
pub(super) enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Down when enlarging and up when shrinking, as before opset 11.
    Inwards,
}

#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Nearest(Rounding),
    Linear,
    /// Keys' cubic with this coefficient.
    Cubic(f64),
}

#[derive(Clone, Copy)]
pub(super) struct Filter {
    pub kernel: Kernel,
    /// Whether the kernel widens as the axis shrinks.
    pub antialias: bool,
    /// Whether taps beyond the edges are dropped, rather than repeating the edge.
    pub exclude_outside: bool,
}

impl Filter {
    pub fn read(a: &Args) -> Result<Filter> {
        let roundings = [
            ("round_prefer_floor", Rounding::HalfDown),
            ("round_prefer_ceil", Rounding::HalfUp),
            ("floor", Rounding::Down),
            ("ceil", Rounding::Up),
        ];
        let kernels = [
            ("nearest", Kernel::Nearest(a.choice("nearest_mode", &roundings)?)),
            ("linear", Kernel::Linear),
            ("cubic", Kernel::Cubic(a.or("cubic_coeff_a", -0.75)?)),
        ];
        Ok(Filter {
            kernel: a.choice("mode", &kernels)?,
            antialias: a.or("antialias", false)?,
            exclude_outside: a.or("exclude_outside", false)?,
        })
    }

    /// `x` at the coordinates `at` of the stretched axis.
    pub fn sample(
        self,
        b: &mut Builder,
        x: ValueId,
        stretch: &Stretch,
        at: ValueId,
    ) -> Result<ValueId> {
        let at = b.cast(at, DType::F64)?;
        let reach = match self.kernel {
            Kernel::Nearest(rounding) => return nearest(b, x, stretch, at, rounding),
            Kernel::Linear => 1.0,
            Kernel::Cubic(_) => 2.0,
        };
        let widens = self.antialias && stretch.to > 0;
        let scale = if widens { f64::from(stretch.scale).min(1.0) } else { 1.0 };
        let side = (reach / scale).ceil() as usize;
        // `[taps, to]`
        let (base, offsets) =
            (b.unary(UnaryOp::Floor, at)?, b.counting(side.saturating_mul(2), b.dtype(at), 1)?);
        let offsets = b.with(Sub, offsets, side as i64 - 1)?;
        let elements = b.add(base, offsets)?;
        let distance = b.sub(elements, at)?;
        let distance = b.unary(UnaryOp::Abs, distance)?;
        let distance = b.with(Mul, distance, scale)?;
        let weights = match self.kernel {
            Kernel::Cubic(a) => Interpolation::cubic(b, distance, a)?,
            _ => b.number_with(Sub, 1, distance)?,
        };
        let is_beyond = b.with(Greater, distance, reach)?;
        let mut weights = b.masked(weights, is_beyond, 0)?;
        let inside = b.clamp(elements, 0, stretch.from as i64 - 1)?;
        if self.exclude_outside {
            let is_outside = b.binary(NotEqual, inside, elements)?;
            weights = b.masked(weights, is_outside, 0)?;
        }
        if self.exclude_outside || self.antialias {
            let total = b.reduce(ReduceOp::Sum, weights, &[0])?;
            weights = b.div(weights, total)?;
        }

        let (axis, mut shape) = (stretch.axis, b.shape(x));
        let (indices, weights) = (b.cast(inside, DType::I64)?, b.cast(weights, b.dtype(x))?);
        let weights =
            b.reshape(weights, &[b.shape(weights), vec![1; shape.len() - 1 - axis]].concat())?;
        let taps = b.op(Indexing::Gather { axis }, &[x, indices])?;
        let terms = b.mul(taps, weights)?;
        let sums = b.reduce(ReduceOp::Sum, terms, &[axis])?;
        shape[axis] = stretch.to;
        b.reshape(sums, &shape)
    }
}

fn nearest(
    b: &mut Builder,
    x: ValueId,
    stretch: &Stretch,
    at: ValueId,
    rounding: Rounding,
) -> Result<ValueId> {
    let (shift, whole) = match rounding {
        Rounding::HalfDown => (-0.5 - NEAR_HALF, UnaryOp::Ceil),
        Rounding::HalfUp => (0.5 + NEAR_HALF, UnaryOp::Floor),
        Rounding::Inwards if stretch.scale < 1.0 => (0.0, UnaryOp::Ceil),
        Rounding::Down | Rounding::Inwards => (0.0, UnaryOp::Floor),
        Rounding::Up => (0.0, UnaryOp::Ceil),
    };
    let shifted = b.with(Add, at, shift)?;
    let elements = b.unary(whole, shifted)?;
    let elements = b.clamp(elements, 0, stretch.from as i64 - 1)?;
    let indices = b.cast(elements, DType::I64)?;
    b.op(Indexing::Gather { axis: stretch.axis }, &[x, indices])
}
