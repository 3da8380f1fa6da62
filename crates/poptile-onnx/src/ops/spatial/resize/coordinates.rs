//! Where each element of a resized axis lies on the original one.
//!
//! The arithmetic is ONNX Runtime's, in `f32` and in its order. A scale such as 1/3 is not exact in
//! a file, so more precision would put a coordinate just below the element that was meant.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::BinaryOp::{Add, Div, Mul, Sub};
use poptile_ir::Builder;

use crate::ops::Args;

/// The change of one axis.
pub(super) struct Stretch {
    pub axis: usize,
    pub from: usize,
    pub to: usize,
    pub scale: f32,
    /// The start and the end of the part to crop, from 0 to 1, in `f32`.
    pub region: Option<[ValueId; 2]>,
}

/// A `coordinate_transformation_mode`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transform {
    HalfPixel,
    Symmetric,
    PytorchHalfPixel,
    Corners,
    Asymmetric,
    Middles,
    Crop,
}

impl Transform {
    pub fn read(a: &Args) -> Result<Transform> {
        let choices = [
            ("half_pixel", Transform::HalfPixel),
            ("half_pixel_symmetric", Transform::Symmetric),
            ("pytorch_half_pixel", Transform::PytorchHalfPixel),
            ("align_corners", Transform::Corners),
            ("asymmetric", Transform::Asymmetric),
            ("tf_half_pixel_for_nn", Transform::Middles),
            ("tf_crop_and_resize", Transform::Crop),
        ];
        a.choice("coordinate_transformation_mode", &choices)
    }

    /// The coordinate of each element of the result, in `f32`.
    pub fn coordinates(self, b: &mut Builder, stretch: &Stretch) -> Result<ValueId> {
        let (from, to, scale) = (stretch.from as f32, stretch.to as f32, f64::from(stretch.scale));
        let [last, steps] = [from - 1.0, to - 1.0].map(f64::from);
        let index = b.counting(stretch.to, DType::F32, 0)?;
        let middles = |b: &mut Builder, index| {
            let middle = b.with(Add, index, 0.5)?;
            b.with(Div, middle, scale)
        };
        match self {
            Transform::PytorchHalfPixel | Transform::Corners if stretch.to == 1 => Ok(index),
            Transform::Asymmetric => b.with(Div, index, scale),
            Transform::Middles => middles(b, index),
            Transform::HalfPixel | Transform::PytorchHalfPixel => {
                let at = middles(b, index)?;
                b.with(Sub, at, 0.5)
            }
            // This one alone is finished in `f64`.
            Transform::Symmetric => {
                let offset = from / 2.0 * (1.0 - to / (stretch.scale * from));
                let index = b.cast(index, DType::F64)?;
                let at = middles(b, index)?;
                let at = b.with(Add, at, f64::from(offset))?;
                let at = b.with(Sub, at, 0.5)?;
                b.cast(at, DType::F32)
            }
            Transform::Corners => {
                let spread = b.with(Mul, index, last)?;
                b.with(Div, spread, steps)
            }
            Transform::Crop => {
                let [start, end] = match stretch.region {
                    Some(region) => region,
                    None => [b.scalar(0, DType::F32)?, b.scalar(1, DType::F32)?],
                };
                if stretch.to == 1 {
                    let sum = b.add(start, end)?;
                    let middle = b.with(Mul, sum, last / 2.0)?;
                    return b.reshape(middle, &[1]);
                }
                let (extent, origin) = (b.sub(end, start)?, b.with(Mul, start, last)?);
                let part = b.mul(index, extent)?;
                let spread = b.with(Mul, part, last)?;
                let within = b.with(Div, spread, steps)?;
                b.add(origin, within)
            }
        }
    }
}
