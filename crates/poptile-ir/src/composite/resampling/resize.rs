//! Resizing, one axis at a time.

use poptile_graph::{DType, Dims, Result, Scalar, TensorType, ValueId, ensure};

use super::{Alignment, Interpolation, sum_of_taps};
use crate::BinaryOp::{Add, Equal, GreaterOrEqual, Max, Min, Mul, Sub};
use crate::{Builder, ReduceOp, UnaryOp};

/// One axis that goes from `length` elements to `count`, which lie `step` apart.
#[derive(Clone, Copy)]
struct Axis {
    index: usize,
    length: usize,
    count: usize,
    step: f64,
    alignment: Alignment,
    /// That of the coordinates.
    dtype: DType,
}

pub(super) fn resize(
    b: &mut Builder,
    x: &[ValueId],
    sizes: Vec<usize>,
    scales: Vec<Scalar>,
    mode: Interpolation,
    alignment: Alignment,
    antialias: bool,
) -> Result<ValueId> {
    let (ty, only_picks) = (b.ty(x[0]).clone(), mode.taps() == 1 && !antialias);
    let first = ty.rank().saturating_sub(sizes.len());
    let suits = sizes.len() <= ty.rank() && !ty.shape[first..].contains(&0) && !sizes.contains(&0);
    ensure!(suits, "cannot resize {ty} to {}", Dims(&sizes));
    TensorType::new(ty.dtype, [&ty.shape[..first], &sizes].concat()).check_limits()?;
    let is_scale = |scale: &Scalar| *scale == Scalar::Float(0.0) || scale.to_f64() > 1e-30;
    let suits = scales.len() == sizes.len() && scales.iter().all(is_scale);
    ensure!(suits, "there must be a positive scale, or 0.0, for each size");
    ensure!(only_picks || ty.dtype.is_float(), "cannot interpolate {}", ty.dtype);

    let dtype = if ty.dtype == DType::F64 { DType::F64 } else { DType::F32 };
    let mut result = if only_picks { x[0] } else { b.widen(x[0])? };
    for (i, &count) in sizes.iter().enumerate().rev() {
        let (index, length) = (first + i, ty.shape[first + i]);
        let step = match (alignment, scales[i].to_f64()) {
            (Alignment::Corners, _) if count == 1 => 0.0,
            (Alignment::Corners, _) => (length - 1) as f64 / (count - 1) as f64,
            (_, 0.0) => length as f64 / count as f64,
            (_, scale) => 1.0 / scale,
        };
        let step = Scalar::Float(step).cast(dtype).to_f64();
        let axis = Axis { index, length, count, step, alignment, dtype };
        result = match antialias {
            _ if count == length && step == 1.0 => result,
            true => axis.filter(b, result, mode)?,
            false if only_picks => axis.pick(b, result, mode)?,
            false => axis.interpolate(b, result, mode)?,
        };
    }
    b.cast(result, ty.dtype)
}

impl Axis {
    /// `[1, count]`: the coordinate of each element of the result, computed in `dtype`.
    fn coordinates(self, b: &mut Builder, dtype: DType) -> Result<ValueId> {
        let index = b.counting(self.count, dtype, 0)?;
        let index = b.reshape(index, &[1, self.count])?;
        if matches!(self.alignment, Alignment::Origin | Alignment::Corners) {
            return b.with(Mul, index, self.step);
        }
        let middles = b.with(Add, index, 0.5)?;
        let scaled = b.with(Mul, middles, self.step)?;
        if self.alignment == Alignment::Edges { b.with(Sub, scaled, 0.5) } else { Ok(scaled) }
    }

    /// The same, rounded once as by a fused multiply-add, which PyTorch's nearest and cubic
    /// kernels use.
    fn fused_coordinates(self, b: &mut Builder) -> Result<ValueId> {
        let exact = self.coordinates(b, DType::F64)?;
        b.cast(exact, self.dtype)
    }

    /// The index of the element at or before each coordinate, or of the nearest that there is.
    fn indices(self, b: &mut Builder, coordinates: ValueId) -> Result<ValueId> {
        let bounded = b.clamp(coordinates, 0.0, self.length as f64)?;
        let indices = b.cast(bounded, DType::I64)?;
        b.with(Min, indices, self.length as i64 - 1)
    }

    fn pick(self, b: &mut Builder, x: ValueId, mode: Interpolation) -> Result<ValueId> {
        use {Alignment::*, Interpolation::*};
        // A power of two makes the coordinates exact, and each element is simply repeated.
        let (index, copies) = (self.index, self.count / self.length);
        if matches!((mode, self.alignment), (Floor, Origin | Middles) | (Nearest, Edges))
            && copies.is_power_of_two()
            && (copies * self.length, self.step * copies as f64) == (self.count, 1.0)
        {
            let repeated = b.copies(x, index + 1, copies)?;
            return b.regroup(repeated, index..index + 2, &[self.count]);
        }
        let coordinates = if mode == Floor {
            self.coordinates(b, self.dtype)?
        } else {
            let coordinates = self.fused_coordinates(b)?;
            b.with(Add, coordinates, 0.5)?
        };
        // PyTorch takes the floor in `f32`, which lifts an `f64` that is just below an element.
        let coordinates = b.cast(coordinates, DType::F32)?;
        let indices = self.indices(b, coordinates)?;
        sum_of_taps(b, x, index, indices, None, None)
    }

    fn interpolate(self, b: &mut Builder, x: ValueId, mode: Interpolation) -> Result<ValueId> {
        let coordinates = if mode == Interpolation::Linear {
            let coordinates = self.coordinates(b, self.dtype)?;
            b.with(Max, coordinates, 0)?
        } else {
            self.fused_coordinates(b)?
        };
        let base = b.unary(UnaryOp::Floor, coordinates)?;
        let base = b.with(Min, base, self.length as i64 - 1)?;
        let fraction = b.sub(coordinates, base)?;
        let fraction = b.with(Min, fraction, 1)?;
        let [elements, weights] = mode.around(b, base, fraction)?;
        let indices = self.indices(b, elements)?;
        sum_of_taps(b, x, self.index, indices, Some(weights), None)
    }

    /// As Pillow does it: every element under the widened filter, with weights that sum to 1.
    fn filter(self, b: &mut Builder, x: ValueId, mode: Interpolation) -> Result<ValueId> {
        let width = self.step.max(1.0);
        let reach = width * (mode.taps() / 2) as f64;
        let taps = (2.0 * reach.ceil() + 1.0).min(self.length as f64) as usize;
        let middles = Axis { alignment: Alignment::Middles, ..self }.coordinates(b, self.dtype)?;
        let mut bound = |offset: f64| {
            let edge = b.with(Add, middles, offset)?;
            let edge = b.unary(UnaryOp::Floor, edge)?;
            b.clamp(edge, 0.0, self.length as f64)
        };
        let (starts, ends) = (bound(0.5 - reach)?, bound(0.5 + reach)?);
        let offsets = b.counting(taps, b.dtype(starts), 1)?;
        let elements = b.add(starts, offsets)?;
        let is_beyond = b.binary(GreaterOrEqual, elements, ends)?;

        let distance = b.sub(elements, middles)?;
        let distance = b.with(Add, distance, 0.5)?;
        let distance = b.with(Mul, distance, 1.0 / width)?;
        let weights = mode.at(b, distance)?;
        let weights = b.masked(weights, is_beyond, 0)?;
        let total = b.reduce(ReduceOp::Sum, weights, &[0])?;
        let is_empty = b.with(Equal, total, 0)?;
        let total = b.masked(total, is_empty, 1)?;
        let (weights, indices) = (b.div(weights, total)?, self.indices(b, elements)?);
        sum_of_taps(b, x, self.index, indices, Some(weights), Some(is_beyond))
    }
}
