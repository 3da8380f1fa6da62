//! Pooling of regions of interest.

use poptile_graph::{Result, Scalar, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::Detection;

use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("RoiAlign", 10, align)];

fn align(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let op = Detection::RoiAlign {
        bins: vec![a.or("output_height", 1)?, a.or("output_width", 1)?],
        scale: Scalar::Float(a.or("spatial_scale", 1.0)?),
        samples: a.or("sampling_ratio", 0)?,
        aligned: a.opset() >= 16 && a.choice("coordinate_transformation_mode", &modes)?,
        greatest: a.choice("mode", &[("avg", false), ("max", true)])?,
    };
    b.op(op, &[a.input(0)?, a.input(1)?, a.input(2)?])
}
