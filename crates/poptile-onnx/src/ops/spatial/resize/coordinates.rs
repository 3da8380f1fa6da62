//! Where each element of a resized axis lies on the original one.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::BinaryOp::{Add, Div, Mul};
use poptile_ir::Builder;

use crate::ops::Args;

/// The change of one axis.
pub(super) struct Stretch {
    pub axis: usize,
    pub from: usize,
    pub to: usize,
    /// The scale as a fraction, so that a coordinate that is whole comes out whole.
    pub ratio: [f64; 2],
    /// The start and the end of the part to crop, from 0 to 1, in `f64`.
    pub region: Option<[ValueId; 2]>,
}

impl Stretch {
    pub fn scale(&self) -> f64 {
        self.ratio[0] / self.ratio[1]
    }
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

    /// The coordinate of each element of the result, in `f64`.
    pub fn coordinates(self, b: &mut Builder, stretch: &Stretch) -> Result<ValueId> {
        let (from, to) = (stretch.from as f64, stretch.to as f64);
        let index = b.iota(stretch.to)?;
        let index = b.cast(index, DType::F64)?;
        // Each is `(index + before) / ratio + after`.
        let (before, ratio, after) = match self {
            Transform::Crop if stretch.to == 1 => (0.5, [1.0, from - 1.0], 0.0),
            Transform::PytorchHalfPixel | Transform::Corners if stretch.to == 1 => {
                (0.0, [1.0; 2], 0.0)
            }
            Transform::HalfPixel | Transform::PytorchHalfPixel => (0.5, stretch.ratio, -0.5),
            Transform::Symmetric => (0.5, stretch.ratio, (from - to / stretch.scale()) / 2.0 - 0.5),
            Transform::Corners | Transform::Crop => (0.0, [to - 1.0, from - 1.0], 0.0),
            Transform::Asymmetric => (0.0, stretch.ratio, 0.0),
            Transform::Middles => (0.5, stretch.ratio, 0.0),
        };
        let at = b.with(Add, index, before)?;
        let at = b.with(Mul, at, ratio[1])?;
        let at = b.with(Div, at, ratio[0])?;
        let Some([start, end]) = stretch.region else { return b.with(Add, at, after) };
        let (extent, origin) = (b.sub(end, start)?, b.with(Mul, start, from - 1.0)?);
        let within = b.mul(at, extent)?;
        b.add(origin, within)
    }
}
