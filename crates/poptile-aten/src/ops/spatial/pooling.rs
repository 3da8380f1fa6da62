//! Pooling over the last one to three axes.

use poptile_graph::{Range, Result, ValueId, ViewOp, ensure};
use poptile_ir::composite::{Divisor, Pooling, Reduction};
use poptile_ir::{Builder, Pads};

use crate::ops::{Args, Entry, many, op};

/// The schema of a pooling op over this many axes.
macro_rules! pool {
    ($name:literal, $axes:literal, max) => {
        pool!($name, $axes, "int[", $axes, "] dilation=1, bool ceil_mode=False")
    };
    ($name:literal, $axes:literal, average $(, $rest:literal)?) => {
        pool!($name, $axes, "bool ceil_mode=False, bool count_include_pad=True" $(, ", ", $rest)?)
    };
    ($name:literal, $axes:literal, $($rest:literal),*) => {
        concat!(
            $name, "(Tensor self, int[", $axes, "] kernel_size, int[", $axes, "] stride=[], int[",
            $axes, "] padding=0, ", $($rest),*, ")"
        )
    };
}

pub(crate) const OPS: &[Entry] = &[
    op(pool!("max_pool1d", 1, max), max::<1>),
    op(pool!("max_pool2d", 2, max), max::<2>),
    op(pool!("max_pool3d", 3, max), max::<3>),
    many(pool!("max_pool1d_with_indices", 1, max), max_with_indices::<1>),
    many(pool!("max_pool2d_with_indices", 2, max), max_with_indices::<2>),
    many(pool!("max_pool3d_with_indices", 3, max), max_with_indices::<3>),
    op(
        "max_pool2d_with_indices_backward(Tensor grad_output, Tensor self, int[2] kernel_size, \
         int[2] stride, int[2] padding, int[2] dilation, bool ceil_mode, Tensor indices)",
        |b, a| {
            let y = max::<2>(b, a)?;
            let (dy, field) = (gradient_of(b, a, y)?, field(b, a, 2)?);
            b.op(Pooling::MaxPoolGradient { field }, &[dy, a.tensor("indices")?])
        },
    ),
    op("max_unpool2d(Tensor self, Tensor indices, int[2] output_size)", unpool::<2>),
    op(
        "max_unpool3d(Tensor self, Tensor indices, int[3] output_size, int[3] ~stride, \
         int[3] ~padding)",
        unpool::<3>,
    ),
    many(
        "fractional_max_pool2d(Tensor self, int[2] kernel_size, int[2] output_size, \
         Tensor random_samples)",
        fractional::<2>,
    ),
    many(
        "fractional_max_pool3d(Tensor self, int[3] kernel_size, int[3] output_size, \
         Tensor random_samples)",
        fractional::<3>,
    ),
    op(pool!("avg_pool1d", 1, average), average::<1>),
    op(pool!("avg_pool2d", 2, average, "int? divisor_override=None"), average::<2>),
    op(pool!("avg_pool3d", 3, average, "int? divisor_override=None"), average::<3>),
    op(
        "avg_pool2d_backward(Tensor grad_output, Tensor self, int[2] kernel_size, int[2] stride, \
         int[2] padding, bool ceil_mode, bool count_include_pad, int? divisor_override)",
        |b, a| {
            let y = average::<2>(b, a)?;
            let (window, strides, pads) = geometry(a, &[1; 2])?;
            let (ceil, divisor, field) = (a.get("ceil_mode")?, divisor(a, 2)?, field(b, a, 2)?);
            let op = Pooling::AveragePoolGradient { window, strides, pads, ceil, divisor, field };
            b.op(op, &[gradient_of(b, a, y)?])
        },
    ),
    op("adaptive_avg_pool1d(Tensor self, int[1] output_size)", adaptive_average::<1>),
    op("adaptive_avg_pool2d(Tensor self, int[2] output_size)", adaptive_average::<2>),
    op("adaptive_avg_pool3d(Tensor self, int[3] output_size)", adaptive_average::<3>),
    op("_adaptive_avg_pool2d(Tensor self, int[2] output_size)", adaptive_average::<2>),
    op("_adaptive_avg_pool3d(Tensor self, int[3] output_size)", adaptive_average::<3>),
    op("_adaptive_avg_pool2d_backward(Tensor grad_output, Tensor self)", |b, a| {
        let (x, field) = (pooled(b, a, 2)?, field(b, a, 2)?);
        let dx = b.op(Pooling::AdaptiveAveragePoolGradient { field }, &[a.this()?])?;
        ensure!(b.ty(dx) == b.ty(x), "{} does not pool to {}", b.ty(x), b.ty(a.this()?));
        Ok(dx)
    }),
    many("adaptive_max_pool1d(Tensor self, int[1] output_size)", adaptive_max::<1>),
    many("adaptive_max_pool2d(Tensor self, int[2] output_size)", adaptive_max::<2>),
    many("adaptive_max_pool3d(Tensor self, int[3] output_size)", adaptive_max::<3>),
];

/// `self`, which has channels before the pooled axes and may have a batch axis.
fn pooled(b: &Builder, a: &Args, axes: usize) -> Result<ValueId> {
    let ty = b.ty(a.tensor("self")?);
    let suits =
        (axes + 1..=axes + 2).contains(&ty.rank()) && !ty.shape[ty.rank() - axes..].contains(&0);
    ensure!(suits, "cannot pool {axes} axes of {ty}");
    a.tensor("self")
}

/// The sizes of the pooled axes.
fn field(b: &Builder, a: &Args, axes: usize) -> Result<Vec<usize>> {
    let shape = b.shape(pooled(b, a, axes)?);
    Ok(shape[shape.len() - axes..].to_vec())
}

/// `grad_output`, which must be of the type of `y`.
fn gradient_of(b: &Builder, a: &Args, y: ValueId) -> Result<ValueId> {
    let dy = a.tensor("grad_output")?;
    ensure!(b.ty(dy) == b.ty(y), "the gradient is {}, but must be {}", b.ty(dy), b.ty(y));
    Ok(dy)
}

/// The window, the strides and the padding. Without strides, the windows abut.
fn geometry(a: &Args, dilations: &[usize]) -> Result<(Vec<usize>, Vec<usize>, Pads)> {
    let axes = dilations.len();
    let (window, padding) = (a.sizes("kernel_size", axes)?, a.sizes("padding", axes)?);
    let reach = |i: usize| window[i].saturating_sub(1).saturating_mul(dilations[i]);
    let suits = (0..axes).all(|i| padding[i] <= reach(i).div_ceil(2));
    ensure!(suits, "the padding must be at most half of what the window spans");
    let abut = a.get::<Vec<usize>>("stride")?.is_empty();
    let strides = if abut { window.clone() } else { a.sizes("stride", axes)? };
    Ok((window, strides, Pads::symmetric(&padding)))
}

fn max<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (dilations, ceil) = (a.sizes("dilation", AXES)?, a.get("ceil_mode")?);
    let (window, strides, pads) = geometry(a, &dilations)?;
    b.op(Pooling::MaxPool { window, strides, dilations, pads, ceil }, &[pooled(b, a, AXES)?])
}

fn max_with_indices<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (dilations, ceil) = (a.sizes("dilation", AXES)?, a.get("ceil_mode")?);
    let (window, strides, pads) = geometry(a, &dilations)?;
    let indices = Pooling::MaxPoolIndices { window, strides, dilations, pads, ceil };
    Ok(vec![max::<AXES>(b, a)?, b.op(indices, &[a.this()?])?])
}

fn unpool<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let field = a.sizes("output_size", AXES)?;
    b.op(Pooling::MaxUnpool { field }, &[pooled(b, a, AXES)?, a.tensor("indices")?])
}

fn fractional<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (x, mut samples) = (pooled(b, a, AXES)?, a.tensor("random_samples")?);
    let outer = b.shape(x)[..b.ty(x).rank() - AXES].to_vec();
    // The samples always have a batch axis, which may be longer than the input's.
    let batch = if outer.len() == 2 { outer[0] } else { 1 };
    ensure!(b.ty(samples).rank() == 3, "the samples are {}, but must have 3 axes", b.ty(samples));
    samples = b.slice(samples, 0, Range::dense(0, batch))?;
    if outer.len() == 1 {
        samples = b.reshape(samples, &b.shape(samples)[1..])?;
    }
    // An image's samples have the width's first, unlike a volume's.
    if AXES == 2 {
        samples = b.view(samples, ViewOp::Reverse(vec![outer.len()]))?;
    }
    let (window, sizes) = (a.sizes("kernel_size", AXES)?, a.sizes("output_size", AXES)?);
    let op = Pooling::FractionalMaxPool { window, sizes };
    b.op_with_results::<2>(op, &[x, samples]).map(Vec::from)
}

fn divisor(a: &Args, axes: usize) -> Result<Divisor> {
    let counted = if a.get("count_include_pad")? { Divisor::Padded } else { Divisor::Unpadded };
    let fixed: Option<i64> = if axes > 1 { a.get("divisor_override")? } else { None };
    Ok(fixed.map_or(counted, Divisor::Fixed))
}

fn average<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (window, strides, pads) = geometry(a, &[1; AXES])?;
    let (ceil, divisor) = (a.get("ceil_mode")?, divisor(a, AXES)?);
    b.op(Pooling::AveragePool { window, strides, pads, ceil, divisor }, &[pooled(b, a, AXES)?])
}

fn adaptive_average<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, field, sizes) = (a.this()?, field(b, a, AXES)?, a.sizes("output_size", AXES)?);
    let rank = b.ty(x).rank();
    ensure!(b.dtype(x).is_float(), "is not defined for {}", b.dtype(x));
    if sizes == field {
        return Ok(x);
    }
    if sizes == [1; AXES] {
        return b
            .op(Reduction::ReduceMean { axes: (rank - AXES..rank).collect(), keep: true }, &[x]);
    }
    let pairs = field.iter().zip(&sizes);
    let even = pairs.map(|(&from, &to)| from.is_multiple_of(to).then(|| from / to));
    let Some(window) = even.collect::<Option<Vec<_>>>() else {
        return b.op(Pooling::AdaptiveAveragePool { sizes }, &[x]);
    };
    let (strides, pads, divisor) = (window.clone(), Pads::symmetric(&[0; AXES]), Divisor::Padded);
    b.op(Pooling::AveragePool { window, strides, pads, ceil: false, divisor }, &[x])
}

fn adaptive_max<const AXES: usize>(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let op = Pooling::AdaptiveMaxPool { sizes: a.sizes("output_size", AXES)? };
    b.op_with_results::<2>(op, &[pooled(b, a, AXES)?]).map(Vec::from)
}
