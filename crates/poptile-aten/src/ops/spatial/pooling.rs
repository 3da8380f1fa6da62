//! Pooling over the last one to three axes.

use poptile_graph::{DType, Dims, Result, TensorType, ValueId, ensure, unsupported};
use poptile_ir::composite::{Pooling, Reduction};
use poptile_ir::{Builder, Pads};

use crate::ops::{Args, Entry, many, op};

/// The schema of a pooling op over this many axes.
macro_rules! pool {
    ($name:literal, $axes:literal, $($rest:literal),*) => {
        concat!(
            $name, "(Tensor self, int[", $axes, "] kernel_size, int[", $axes, "] stride=[], int[",
            $axes, "] padding=0, ", $($rest),*, ")"
        )
    };
}

pub(crate) const OPS: &[Entry] = &[
    op(pool!("max_pool1d", 1, "int[1] dilation=1, bool ceil_mode=False"), max::<1>),
    op(pool!("max_pool2d", 2, "int[2] dilation=1, bool ceil_mode=False"), max::<2>),
    op(pool!("max_pool3d", 3, "int[3] dilation=1, bool ceil_mode=False"), max::<3>),
    many(
        pool!("max_pool2d_with_indices", 2, "int[2] dilation=1, bool ceil_mode=False"),
        max_with_indices::<2>,
    ),
    many(
        pool!("max_pool3d_with_indices", 3, "int[3] dilation=1, bool ceil_mode=False"),
        max_with_indices::<3>,
    ),
    op(pool!("avg_pool1d", 1, "bool ceil_mode=False, bool count_include_pad=True"), average::<1>),
    op(
        pool!(
            "avg_pool2d",
            2,
            "bool ceil_mode=False, bool count_include_pad=True, ",
            "int? divisor_override=None"
        ),
        average::<2>,
    ),
    op(
        pool!(
            "avg_pool3d",
            3,
            "bool ceil_mode=False, bool count_include_pad=True, ",
            "int? divisor_override=None"
        ),
        average::<3>,
    ),
    op("adaptive_avg_pool1d(Tensor self, int[1] output_size)", adaptive::<1>),
    op("adaptive_avg_pool2d(Tensor self, int[2] output_size)", adaptive::<2>),
    op("adaptive_avg_pool3d(Tensor self, int[3] output_size)", adaptive::<3>),
    op("_adaptive_avg_pool2d(Tensor self, int[2] output_size)", adaptive::<2>),
    op("_adaptive_avg_pool3d(Tensor self, int[3] output_size)", adaptive::<3>),
];

/// The first argument, which has channels before the pooled axes and may have a batch axis.
fn pooled(b: &Builder, a: &Args, axes: usize) -> Result<ValueId> {
    let ty = b.ty(a.this()?);
    ensure!((axes + 1..=axes + 2).contains(&ty.rank()), "cannot pool {axes} axes of {ty}");
    a.this()
}

/// The window, the strides and the padding. Without strides, the windows abut.
fn geometry(a: &Args, axes: usize) -> Result<(Vec<usize>, Vec<usize>, Pads)> {
    let window = a.sizes("kernel_size", axes)?;
    let abut = a.get::<Vec<usize>>("stride")?.is_empty();
    let strides = if abut { window.clone() } else { a.sizes("stride", axes)? };
    Ok((window, strides, Pads::symmetric(&a.sizes("padding", axes)?)))
}

fn max<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (window, strides, pads) = geometry(a, AXES)?;
    let (dilations, ceil) = (a.sizes("dilation", AXES)?, a.get("ceil_mode")?);
    b.op(Pooling::MaxPool { window, strides, dilations, pads, ceil }, &[pooled(b, a, AXES)?])
}

/// Decompositions turn every max pool into this one, and leave the indices unused.
fn max_with_indices<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let values = max::<AXES>(b, a)?;
    Ok(vec![values, a.unused(b, 1, "indices", TensorType::new(DType::I64, b.shape(values)))?])
}

fn average<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (window, strides, pads) = geometry(a, AXES)?;
    let (ceil, count_pads) = (a.get("ceil_mode")?, a.get("count_include_pad")?);
    b.op(Pooling::AveragePool { window, strides, pads, ceil, count_pads }, &[pooled(b, a, AXES)?])
}

fn adaptive<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, output) = (pooled(b, a, AXES)?, a.sizes("output_size", AXES)?);
    let shape = b.shape(x);
    let first = shape.len() - AXES;
    if output == shape[first..] {
        return Ok(x);
    }
    if output.iter().all(|&size| size == 1) {
        return b
            .op(Reduction::ReduceMean { axes: (first..shape.len()).collect(), keep: true }, &[x]);
    }
    let pairs = shape[first..].iter().zip(&output);
    let window = pairs.map(|(&from, &to)| from.checked_div(to).filter(|size| size * to == from));
    let window: Vec<_> = window.collect::<Option<_>>().ok_or_else(|| {
        let (from, to) = (Dims(&shape[first..]), Dims(&output));
        unsupported!("pooling {from} to {to} needs uneven windows, which are not supported")
    })?;
    let (strides, pads) = (window.clone(), Pads::symmetric(&[0; AXES]));
    b.op(Pooling::AveragePool { window, strides, pads, ceil: false, count_pads: true }, &[x])
}
