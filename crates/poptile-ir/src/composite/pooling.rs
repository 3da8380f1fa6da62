//! Pooling over sliding windows.

use poptile_graph::{Result, ValueId, ensure};

use crate::BinaryOp::{Add, Div, Max, Min, Mul};
use crate::{Builder, CoreOp, Pads, ReduceOp, Window};

composites! {
    /// Pooling over windows.
    Pooling:

    /// The greatest element of each window over the last axes. With `ceil`, a last window that
    /// overhangs the padding counts, if it starts before the padding after.
    MaxPool { window: Vec<usize>, strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, ceil: bool },
        1..=1, Own => max;
    /// The mean of each window. Padding counts towards the divisor if `count_pads` is set.
    AveragePool { window: Vec<usize>, strides: Vec<usize>, pads: Pads, ceil: bool, count_pads: bool },
        1..=1, Float => average;
}

/// Reduces each window. With `ceil`, more padding is added after each axis for PyTorch's last one.
fn pool(
    b: &mut Builder,
    op: ReduceOp,
    x: ValueId,
    window: &Window,
    pads: &Pads,
    ceil: bool,
) -> Result<ValueId> {
    window.check()?;
    let shape = b.shape(x);
    ensure!(window.rank() <= shape.len(), "a {window} window does not suit {}", b.ty(x));
    let mut pads = pads.clone();
    let sizes = &shape[shape.len() - window.rank()..];
    for (axis, (&size, [before, after])) in sizes.iter().zip(&mut pads.0).enumerate() {
        let (span, stride) = (window.span(axis), window.strides[axis]);
        ensure!(
            *before < span && *after < span,
            "a {window} window could hold nothing but padding"
        );
        let padded = *before + size + *after;
        if ceil && padded + stride > span {
            let last_start = (padded + stride - 1 - span) / stride * stride;
            if last_start < *before + size {
                *after += (last_start + span).saturating_sub(padded);
            }
        }
    }
    b.op(CoreOp::ReduceWindow { op, window: window.clone(), pads }, &[x])
}

fn max(
    b: &mut Builder,
    x: &[ValueId],
    sizes: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Pads,
    ceil: bool,
) -> Result<ValueId> {
    pool(b, ReduceOp::Max, x[0], &Window { sizes, strides, dilations }, &pads, ceil)
}

fn average(
    b: &mut Builder,
    x: &[ValueId],
    sizes: Vec<usize>,
    strides: Vec<usize>,
    pads: Pads,
    ceil: bool,
    count_pads: bool,
) -> Result<ValueId> {
    let window = Window { dilations: vec![1; sizes.len()], sizes, strides };
    let sums = pool(b, ReduceOp::Sum, x[0], &window, &pads, ceil)?;
    let (input, output) = (b.shape(x[0]), b.shape(sums));

    // A window's divisor is the product over the axes of how many of its taps count.
    let (mut constant, mut varying) = (1.0, None);
    for (i, &[before, after]) in pads.0.iter().enumerate() {
        let axis = input.len() - window.rank() + i;
        let (taps, stride) = (window.sizes[i], window.strides[i]);
        let end = before + input[axis];
        let counted = if count_pads { 0..end + after } else { before..end };
        if counted.start == 0 && (output[axis] - 1) * stride + taps <= counted.end {
            constant *= taps as f64;
            continue;
        }
        let index = b.iota(output[axis])?;
        let starts = b.with(Mul, index, stride as i64)?;
        let ends = b.with(Add, starts, taps as i64)?;
        let starts = b.with(Max, starts, counted.start as i64)?;
        let ends = b.with(Min, ends, counted.end as i64)?;
        let counts = b.sub(ends, starts)?;
        let mut shape = vec![1; window.rank() - i];
        shape[0] = output[axis];
        let counts = b.reshape(counts, &shape)?;
        varying = Some(varying.map_or(Ok(counts), |others| b.mul(others, counts))?);
    }
    let Some(varying) = varying else { return b.with(Div, sums, constant) };
    let varying = b.cast(varying, b.dtype(sums))?;
    let divisor = b.with(Mul, varying, constant)?;
    b.div(sums, divisor)
}
