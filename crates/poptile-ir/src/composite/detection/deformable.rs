//! Deformable convolution: the taps are sampled into channels, for a convolution without a window.

use poptile_graph::{Range, Result, TensorType, ValueId, ensure};

use crate::BinaryOp::{Mul, Sub};
use crate::composite::Convolution;
use crate::composite::resampling::grid::interpolate_linearly;
use crate::{Builder, CoreOp, Pads};

pub(super) fn convolve(
    b: &mut Builder,
    x: &[ValueId],
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Pads,
    groups: usize,
    offset_groups: usize,
) -> Result<ValueId> {
    let (input, filters) = (b.ty(x[0]).clone(), b.ty(x[1]).clone());
    ensure!(input.dtype.is_float(), "is not defined for {}", input.dtype);
    let (steps, gaps) = (strides.clone(), dilations.clone());
    let plain = CoreOp::Convolve { strides, dilations, pads: pads.clone(), groups };
    let result = plain.infer(&[&input, &filters])?.shape;
    let (batch, channels, field) = (input.shape[0], input.shape[1], &input.shape[2..]);
    let suits = (1..=channels).contains(&offset_groups) && channels.is_multiple_of(offset_groups);
    ensure!(suits, "{channels} channels do not make {offset_groups} groups of offsets");
    let (window, positions, rank) = (&filters.shape[2..], &result[2..], field.len());
    let (taps, places): (usize, usize) = (window.iter().product(), positions.iter().product());
    for (&given, (what, each)) in x[3..].iter().zip([("offsets", rank), ("mask", 1)]) {
        let count = (offset_groups * each).saturating_mul(taps);
        let wanted = TensorType::new(input.dtype, [&[batch, count], positions].concat());
        ensure!(*b.ty(given) == wanted, "the {what} must be {wanted}, not {}", b.ty(given));
    }

    // Each group of offsets counts as an image of its own.
    let (images, depth) = (batch * offset_groups, channels / offset_groups);
    let (image, offsets) = (b.widen(x[0])?, b.widen(x[3])?);
    let image = b.regroup(image, 0..2, &[images, depth])?;
    let offsets = b.reshape(offsets, &[&[images], window, &[rank], positions].concat())?;
    let mut samples = interpolate_linearly(b, image, |b, axis| {
        let dtype = b.dtype(offsets);
        let tap = b.counting(window[axis], dtype, 2 * rank - axis)?;
        let position = b.counting(positions[axis], dtype, rank - 1 - axis)?;
        let within = b.with(Mul, tap, gaps[axis] as f64)?;
        let start = b.with(Mul, position, steps[axis] as f64)?;
        let start = b.with(Sub, start, pads.0[axis][0] as f64)?;
        let unmoved = b.add(start, within)?;
        let offset = b.slice(offsets, 1 + rank, Range::dense(axis, 1))?;
        let moved = b.add(unmoved, offset)?;
        // All that lies further out reads zeros too, and an infinite offset would give NaN.
        let moved = b.clamp(moved, -2, field[axis] as i64 + 1)?;
        b.reshape(moved, &[images, 1, taps * places])
    })?;
    if let Some(&mask) = x.get(4) {
        let mask = b.widen(mask)?;
        let mask = b.reshape(mask, &[images, 1, taps * places, 1])?;
        samples = b.mul(samples, mask)?;
    }

    let samples = b.cast(samples, input.dtype)?;
    let samples = b.reshape(samples, &[images, taps, places, depth])?;
    let columns = b.transpose(samples, &[0, 3, 1, 2])?;
    let columns = b.reshape(columns, &[batch, channels * taps, places])?;
    let filters = b.reshape(x[1], &[result[1], filters.shape[1] * taps, 1])?;
    let (strides, dilations, pads) = (vec![1], vec![1], Pads::symmetric(&[0]));
    let y =
        b.op(Convolution::Conv { strides, dilations, pads, groups }, &[columns, filters, x[2]])?;
    b.reshape(y, &result)
}
