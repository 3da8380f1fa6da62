//! Pooling to a given size, with windows that may differ in size and overlap.

use poptile_graph::{Dims, Result, ValueId, ensure};

use super::greatest::{greatest_at, with_taps};
use super::{Pooling, followed_by, multiples, split_field};
use crate::BinaryOp::{Add, Div, GreaterOrEqual, Min, Sub};
use crate::composite::resampling::sum_of_taps;
use crate::{Builder, Pads};

/// `count` windows that cover an axis of `length`.
#[derive(Clone, Copy)]
struct Cover {
    length: usize,
    count: usize,
}

impl Cover {
    fn each(field: &[usize], counts: &[usize]) -> Result<Vec<Cover>> {
        let pairs = field.iter().zip(counts).map(|(&length, &count)| Cover { length, count });
        let suits =
            |axis: Cover| axis.length > 0 && axis.length.saturating_mul(axis.count) < 1 << 62;
        ensure!(pairs.clone().all(suits), "cannot pool {} to {}", Dims(field), Dims(counts));
        Ok(pairs.collect())
    }

    /// The size of every window, if they abut.
    fn even(self) -> Option<usize> {
        self.length.is_multiple_of(self.count).then(|| self.length / self.count)
    }

    /// A size that no window exceeds.
    fn taps(self) -> usize {
        self.even().unwrap_or(self.length.div_ceil(self.count.max(1)) + 1).min(self.length)
    }

    /// Where each window starts, and just past where it ends.
    fn bounds(self, b: &mut Builder) -> Result<[ValueId; 2]> {
        let (length, count) = (self.length as i64, self.count as i64);
        let starts = multiples(b, self.count, self.length)?;
        let ends = b.with(Add, starts, length + count - 1)?;
        Ok([b.with(Div, starts, count)?, b.with(Div, ends, count)?])
    }

    /// `[taps, count]`: the elements of each window, and which only repeat its last to fill up.
    fn elements(self, b: &mut Builder) -> Result<[ValueId; 2]> {
        let [starts, ends] = self.bounds(b)?;
        let (elements, last) = (with_taps(b, starts, self.taps(), 1)?, b.with(Sub, ends, 1)?);
        Ok([b.binary(Min, elements, last)?, b.binary(GreaterOrEqual, elements, ends)?])
    }
}

/// The sum of each window.
fn sums(b: &mut Builder, mut x: ValueId, axes: &[Cover]) -> Result<ValueId> {
    let first = b.ty(x).rank() - axes.len();
    for (i, cover) in axes.iter().enumerate().filter(|(_, cover)| cover.length != cover.count) {
        let [elements, is_filler] = cover.elements(b)?;
        x = sum_of_taps(b, x, first + i, elements, None, Some(is_filler))?;
    }
    Ok(x)
}

/// Divides the element for each window by its size.
fn divide(b: &mut Builder, x: ValueId, axes: &[Cover]) -> Result<ValueId> {
    let mut divisor = b.scalar(1, b.dtype(x))?;
    for (i, cover) in axes.iter().enumerate() {
        let [starts, ends] = cover.bounds(b)?;
        let sizes = b.sub(ends, starts)?;
        let sizes = b.cast(sizes, b.dtype(x))?;
        let sizes = followed_by(b, sizes, axes.len() - 1 - i)?;
        divisor = b.mul(divisor, sizes)?;
    }
    b.div(x, divisor)
}

pub(super) fn average(b: &mut Builder, x: &[ValueId], sizes: Vec<usize>) -> Result<ValueId> {
    let axes = Cover::each(&split_field(b, x[0], sizes.len())?.1, &sizes)?;
    let sums = sums(b, x[0], &axes)?;
    divide(b, sums, &axes)
}

/// Window `i` of `m` holds element `j` of `n` if `i · n < (j + 1) · m` and `j · m < (i + 1) · n`.
/// That is symmetric, so the transpose of the sums is the sums from the one size back to the other.
pub(super) fn average_gradient(
    b: &mut Builder,
    y: &[ValueId],
    field: Vec<usize>,
) -> Result<ValueId> {
    let (_, sizes) = split_field(b, y[0], field.len())?;
    let shares = divide(b, y[0], &Cover::each(&field, &sizes)?)?;
    sums(b, shares, &Cover::each(&sizes, &field)?)
}

pub(super) fn max(b: &mut Builder, x: &[ValueId], sizes: Vec<usize>) -> Result<[ValueId; 2]> {
    let axes = Cover::each(&split_field(b, x[0], sizes.len())?.1, &sizes)?;
    let Some(window) = axes.iter().map(|cover| cover.even()).collect::<Option<Vec<_>>>() else {
        let elements = axes.iter().map(|cover| Ok(cover.elements(b)?[0]));
        let elements = elements.collect::<Result<Vec<_>>>()?;
        return greatest_at(b, x[0], &elements);
    };
    let (strides, dilations) = (window.clone(), vec![1; axes.len()]);
    let (pads, ceil) = (Pads(vec![[0, 0]; axes.len()]), false);
    let values = Pooling::MaxPool {
        window: window.clone(),
        strides: strides.clone(),
        dilations: dilations.clone(),
        pads: pads.clone(),
        ceil,
    };
    let indices = Pooling::MaxPoolIndices { window, strides, dilations, pads, ceil };
    Ok([b.op(values, x)?, b.op(indices, x)?])
}
