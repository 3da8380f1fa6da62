//! Pooling of regions of interest.
//!
//! A sample's weight is the product of one for each axis, and none is negative. So both the sum and
//! the greatest of a bin's weighted elements can be taken one axis after the other.

use poptile_graph::{DType, Range, Result, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Add, Div, Greater, GreaterOrEqual, Less, Max, Min, Mul, Or, Sub};
use poptile_ir::{Builder, CoreOp, ReduceOp, UnaryOp};

use crate::ops::pointwise::widened;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("RoiAlign", 10, align)];

/// Without a `sampling_ratio` a bin has as many samples as it is wide. There is room for those of a
/// region this many times the size of the image.
const LARGEST_REGION: usize = 2;

#[derive(Clone, Copy)]
struct Sampling {
    op: ReduceOp,
    ratio: usize,
    half_pixel: bool,
}

/// The elements that the bins read on one axis, and their weights, as `[regions, bins, taps]`.
struct Taps {
    indices: ValueId,
    weights: ValueId,
}

impl Sampling {
    /// The taps of regions from `start` to `end`, which are `[regions, 1, 1]`.
    fn taps(
        self,
        b: &mut Builder,
        [start, end]: [ValueId; 2],
        bins: usize,
        size: usize,
    ) -> Result<Taps> {
        let extent = b.sub(end, start)?;
        let extent = if self.half_pixel { extent } else { b.with(Max, extent, 1)? };
        let width = b.with(Div, extent, bins as i64)?;
        let (room, count) = if self.ratio > 0 {
            (self.ratio, b.scalar(self.ratio as i64, b.dtype(width))?)
        } else {
            let (room, count) =
                ((LARGEST_REGION * size).div_ceil(bins), b.unary(UnaryOp::Ceil, width)?);
            let is_too_large = b.with(Greater, count, room as i64)?;
            b.check(
                is_too_large,
                "a region is over twice the image's size; give a sampling_ratio",
            )?;
            (room, count)
        };
        // Spare samples repeat the last, which leaves the greatest as it is.
        let (numbers, divisor) = (b.counting(room, b.dtype(width), 0)?, b.with(Max, count, 1)?);
        let last = b.with(Sub, divisor, 1)?;
        let sample = b.binary(Min, numbers, last)?;
        let middle = b.with(Add, sample, 0.5)?;
        let within = b.mul(middle, width)?;
        let within = b.div(within, divisor)?;
        let bin = b.counting(bins, b.dtype(width), 1)?;
        let offset = b.mul(bin, width)?;
        let origin = b.add(start, offset)?;
        let at = b.add(origin, within)?;

        let (is_before, is_after) = (b.with(Less, at, -1)?, b.with(Greater, at, size as i64)?);
        let counted = if self.op == ReduceOp::Sum { numbers } else { sample };
        let is_spare = b.binary(GreaterOrEqual, counted, count)?;
        let is_outside = b.binary(Or, is_before, is_after)?;
        let is_skipped = b.binary(Or, is_outside, is_spare)?;
        let at = b.clamp(at, 0, size as i64 - 1)?;
        let (low, high) = (b.unary(UnaryOp::Floor, at)?, b.unary(UnaryOp::Ceil, at)?);
        let fraction = b.sub(at, low)?;
        let rest = b.number_with(Sub, 1, fraction)?;
        let weights = [b.masked(rest, is_skipped, 0)?, b.masked(fraction, is_skipped, 0)?];
        let weights = b.op(CoreOp::Concat { axis: 2 }, &weights)?;
        let weights = if self.op == ReduceOp::Sum { b.div(weights, divisor)? } else { weights };
        let elements = b.op(CoreOp::Concat { axis: 2 }, &[low, high])?;
        Ok(Taps { indices: b.cast(elements, DType::I64)?, weights })
    }

    /// Pools the rows of `table[1 or regions, rows, columns]` to `[regions, bins, 1, columns]`.
    fn pool(
        self,
        b: &mut Builder,
        table: ValueId,
        Taps { indices, weights }: Taps,
    ) -> Result<ValueId> {
        let (shape, tables) = (b.shape(indices), b.size(table, 0)?);
        let indices = b.reshape(indices, &[tables, b.ty(indices).elements() / tables.max(1)])?;
        let rows = b.op(CoreOp::Lookup, &[table, indices])?;
        let rows = b.reshape(rows, &[&shape[..], &[b.size(table, 2)?]].concat())?;
        let weights = b.reshape(weights, &[&shape[..], &[1]].concat())?;
        let terms = b.mul(rows, weights)?;
        b.reduce(self.op, terms, &[2])
    }
}

fn align(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, boxes, images) = (a.input(0)?, a.input(1)?, a.input(2)?);
    let (&[batch, channels, height, width], &[regions, 4]) = (&b.shape(x)[..], &b.shape(boxes)[..])
    else {
        return Err(invalid!("{} are no regions of the images {}", b.ty(boxes), b.ty(x)));
    };
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let sampling = Sampling {
        op: a.choice("mode", &[("avg", ReduceOp::Sum), ("max", ReduceOp::Max)])?,
        ratio: a.or("sampling_ratio", 0)?,
        half_pixel: a.opset() >= 16 && a.choice("coordinate_transformation_mode", &modes)?,
    };
    let (rows, columns): (usize, usize) = (a.or("output_height", 1)?, a.or("output_width", 1)?);
    ensure!(![rows, columns, height, width].contains(&0), "the image or the result is empty");
    widened(b, x, |b, x| {
        let boxes = b.cast(boxes, b.dtype(x))?;
        let boxes = b.with(Mul, boxes, a.or("spatial_scale", 1.0)?)?;
        let boxes = b.with(Sub, boxes, if sampling.half_pixel { 0.5 } else { 0.0 })?;
        let boxes = b.reshape(boxes, &[regions, 4, 1])?;
        let mut edge = |i| b.slice(boxes, 1, Range::dense(i, 1));
        let (across, down) = ([edge(0)?, edge(2)?], [edge(1)?, edge(3)?]);

        let mut taps = sampling.taps(b, down, rows, height)?;
        let images = b.reshape(images, &[regions, 1, 1])?;
        let first_rows = b.with(Mul, images, height as i64)?;
        taps.indices = b.add(taps.indices, first_rows)?;
        let table = b.transpose(x, &[0, 2, 3, 1])?;
        let table = b.reshape(table, &[1, batch * height, width * channels])?;
        let strips = sampling.pool(b, table, taps)?;

        let taps = sampling.taps(b, across, columns, width)?;
        let strips = b.reshape(strips, &[regions, rows, width, channels])?;
        let table = b.swap_axes(strips, 1, 2)?;
        let table = b.reshape(table, &[regions, width, rows * channels])?;
        let bins = sampling.pool(b, table, taps)?;
        let bins = b.reshape(bins, &[regions, columns, rows, channels])?;
        b.swap_axes(bins, 1, 3)
    })
}
