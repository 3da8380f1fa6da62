//! Pooling of interpolated samples in each bin of a region.
//!
//! A sample's weight is the product of one for each axis, and none is negative. So both the sum and
//! the greatest of a bin's weighted elements can be taken one axis after the other. That pays
//! unless a region reads fewer columns than the image has.
//!
//! A bin with a fixed number of samples looks its elements up. If the number depends on the box, a
//! bin may read the whole axis, so its mean is a product with a row of weights.

use poptile_graph::{DType, Result, Scalar, ValueId};

use super::roi::Regions;
use crate::BinaryOp::{Add, And, Div, GreaterOrEqual, Less, LessOrEqual, Max, Min, Mul, Sub};
use crate::{Builder, CoreOp, ReduceOp, UnaryOp};

/// Where the box decides the number of samples, they are about an element apart. So all those within
/// an axis, and one beyond each end, are no more than its elements and so many.
const SPARE_SAMPLES: usize = 6;

#[derive(Clone, Copy)]
struct Sampling {
    op: ReduceOp,
    /// Of a bin on each axis, or 0 for as many as it is wide.
    samples: usize,
    aligned: bool,
}

/// The elements that the bins read on one axis, as `[regions, bins, taps]`.
struct Taps {
    indices: ValueId,
    weights: ValueId,
    /// If not, the weight is 0.
    is_read: ValueId,
}

impl Taps {
    /// Each bin and tap of `self` with each of those `across` an image of this width.
    fn join(self, b: &mut Builder, across: Taps, width: usize) -> Result<Taps> {
        let (own, other) = (b.shape(self.indices), b.shape(across.indices));
        let starts = b.with(Mul, self.indices, width as i64)?;
        let mut pairs = |op, x, y| {
            let x = b.regroup(x, 1..3, &[own[1], 1, own[2], 1])?;
            let y = b.regroup(y, 1..3, &[1, other[1], 1, other[2]])?;
            let pairs = b.binary(op, x, y)?;
            b.regroup(pairs, 1..5, &[own[1] * other[1], own[2] * other[2]])
        };
        Ok(Taps {
            indices: pairs(Add, starts, across.indices)?,
            weights: pairs(Mul, self.weights, across.weights)?,
            is_read: pairs(And, self.is_read, across.is_read)?,
        })
    }
}

impl Sampling {
    /// The taps of regions from `start` to `end`, which are `[regions, 1, 1]`. The coordinates are
    /// rounded as torchvision's are.
    fn taps(
        self,
        b: &mut Builder,
        [start, end]: [ValueId; 2],
        bins: usize,
        size: usize,
    ) -> Result<Taps> {
        let shift = if self.aligned { 0.5 } else { 0.0 };
        let (start, end) = (b.with(Sub, start, shift)?, b.with(Sub, end, shift)?);
        let (dtype, extent) = (b.dtype(start), b.sub(end, start)?);
        let extent = if self.aligned { extent } else { b.with(Max, extent, 1)? };
        let (width, bin) = (b.with(Div, extent, bins as f64)?, b.counting(bins, dtype, 1)?);
        let offset = b.mul(bin, width)?;
        let origin = b.add(start, offset)?;
        let count = match self.samples {
            0 => b.unary(UnaryOp::Ceil, width)?,
            samples => b.scalar(samples as f64, dtype)?,
        };
        let divisor = b.with(Max, count, 1)?;
        let mut sample = match self.samples {
            0 => samples_near_axis(b, origin, [width, divisor], size)?,
            samples => b.counting(samples, dtype, 0)?,
        };
        if self.op == ReduceOp::Max {
            // Spare samples repeat the last, which leaves the greatest as it is.
            let last = b.with(Sub, divisor, 1)?;
            sample = b.binary(Min, sample, last)?;
        }
        let middle = b.with(Add, sample, 0.5)?;
        let within = b.mul(middle, width)?;
        let within = b.div(within, divisor)?;
        let at = b.add(origin, within)?;

        let (is_after, is_before) =
            (b.with(GreaterOrEqual, at, -1)?, b.with(LessOrEqual, at, size as i64)?);
        let (is_inside, is_counted) =
            (b.binary(And, is_after, is_before)?, b.binary(Less, sample, count)?);
        let is_read = b.binary(And, is_inside, is_counted)?;
        let at = b.only_where(is_read, at)?;
        let at = b.clamp(at, 0, size as i64 - 1)?;
        let low = b.unary(UnaryOp::Floor, at)?;
        let (high, fraction) = (b.with(Add, low, 1)?, b.sub(at, low)?);
        let (high, rest) = (b.with(Min, high, size as i64 - 1)?, b.number_with(Sub, 1, fraction)?);

        let mut both = |pair: [ValueId; 2]| b.op(CoreOp::Concat { axis: 2 }, &pair);
        let (elements, weights) = (both([low, high])?, both([rest, fraction])?);
        let is_read = both([is_read; 2])?;
        let weights = if self.op == ReduceOp::Sum { b.div(weights, divisor)? } else { weights };
        let weights = b.only_where(is_read, weights)?;
        Ok(Taps { indices: b.cast(elements, DType::I64)?, weights, is_read })
    }

    fn multiplies(self) -> bool {
        self.samples == 0 && self.op == ReduceOp::Sum
    }

    /// Pools the rows of `table[1 or regions, rows, columns]`, to `columns` elements for each bin.
    fn pool(self, b: &mut Builder, table: ValueId, taps: Taps) -> Result<ValueId> {
        let (tables, rows, columns) = (b.size(table, 0)?, b.size(table, 1)?, b.size(table, 2)?);
        let shape = b.shape(taps.indices);
        let (bins, count) = (shape[0] * shape[1], shape[2]);
        let weights = b.reshape(taps.weights, &[bins, count, 1])?;
        if self.multiplies() {
            let indices = b.reshape(taps.indices, &[bins, count])?;
            let matrix = b.op(CoreOp::Scatter { op: ReduceOp::Sum, rows }, &[weights, indices])?;
            let matrix = b.reshape(matrix, &[tables, bins / tables, rows])?;
            return b.op(CoreOp::Dot, &[matrix, table]);
        }
        let indices = b.reshape(taps.indices, &[tables, bins / tables * count])?;
        let values = b.op(CoreOp::Lookup, &[table, indices])?;
        let values = b.reshape(values, &[bins, count, columns])?;
        let is_read = b.reshape(taps.is_read, &[bins, count, 1])?;
        let values = b.only_where(is_read, values)?;
        let terms = b.mul(values, weights)?;
        b.reduce(self.op, terms, &[1])
    }
}

/// The numbers of a run of samples, for bins that start at `origin` and have `count` in their `width`.
/// It holds all that lie within an axis of this size, however far a bin reaches beyond it.
fn samples_near_axis(
    b: &mut Builder,
    origin: ValueId,
    [width, count]: [ValueId; 2],
    size: usize,
) -> Result<ValueId> {
    // Only a bin of one sample has a shorter step.
    let step = b.div(width, count)?;
    let step = b.with(Max, step, 0.5)?;
    let distance = b.number_with(Sub, -2, origin)?;
    let before = b.div(distance, step)?;
    let first = b.unary(UnaryOp::Floor, before)?;
    let first = b.with(Max, first, 0)?;
    let run = b.counting(size + SPARE_SAMPLES, b.dtype(origin), 0)?;
    b.add(first, run)
}

pub(super) fn align(
    b: &mut Builder,
    x: &[ValueId],
    bins: Vec<usize>,
    scale: Scalar,
    samples: usize,
    aligned: bool,
    greatest: bool,
) -> Result<ValueId> {
    let regions = Regions::new(b, x, &bins, scale)?;
    let ([batch, channels, height, width], [count, _, rows, columns]) =
        (regions.shape, regions.pooled);
    if let Some(empty) = regions.empty_result(b, x[0])? {
        return Ok(empty);
    }
    let op = if greatest { ReduceOp::Max } else { ReduceOp::Sum };
    let sampling = Sampling { op, samples, aligned };
    if sampling.multiplies() {
        ensure_finite(b, x[0])?;
    }
    let mut down = sampling.taps(b, regions.down, rows, height)?;
    down.indices = b.add(down.indices, regions.first_rows)?;
    let across = sampling.taps(b, regions.across, columns, width)?;
    let table = b.transpose(x[0], &[0, 2, 3, 1])?;
    if columns * b.size(across.indices, 2)? < width {
        let table = b.reshape(table, &[1, batch * height * width, channels])?;
        let taps = down.join(b, across, width)?;
        let pooled = sampling.pool(b, table, taps)?;
        let pooled = b.reshape(pooled, &[count, rows, columns, channels])?;
        return b.transpose(pooled, &[0, 3, 1, 2]);
    }
    let table = b.reshape(table, &[1, batch * height, width * channels])?;
    let strips = sampling.pool(b, table, down)?;
    let strips = b.reshape(strips, &[count, rows, width, channels])?;
    let table = b.swap_axes(strips, 1, 2)?;
    let table = b.reshape(table, &[count, width, rows * channels])?;
    let pooled = sampling.pool(b, table, across)?;
    let pooled = b.reshape(pooled, &[count, columns, rows, channels])?;
    b.swap_axes(pooled, 1, 3)
}

/// A product would spread an element that is not finite to the bins that do not read it.
fn ensure_finite(b: &mut Builder, x: ValueId) -> Result<()> {
    let sizes = b.unary(UnaryOp::Abs, x)?;
    let is_finite = b.with(Less, sizes, f64::INFINITY)?;
    let faults = b.unary(UnaryOp::Not, is_finite)?;
    b.check(faults, "regions of features that are not finite need a `sampling_ratio`")
}
