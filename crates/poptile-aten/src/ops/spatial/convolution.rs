//! Convolutions of one to three spatial axes, and their windows as columns.

use poptile_graph::{Range, Result, ValueId, ViewOp, ensure, invalid};
use poptile_ir::composite::{Convolution, Reduction};
use poptile_ir::{Builder, Pads, Window};

use crate::ops::Aliasing::RowMajor;
use crate::ops::{Args, Entry, many, op};

/// An op whose `padding` is of this type and default, and whose other sizes are of this one.
macro_rules! conv {
    ($name:literal, $padding:literal, $sizes:literal, $rule:expr) => {
        op(
            concat!(
                $name,
                "(Tensor input, Tensor weight, Tensor? bias=None, ",
                $sizes,
                " stride=1, ",
                $padding,
                ", ",
                $sizes,
                " dilation=1, int groups=1)"
            ),
            $rule,
        )
    };
}

pub(crate) const OPS: &[Entry] = &[
    conv!("conv1d", "int[1] padding=0", "int[1]", padded_by_size),
    conv!("conv2d", "int[2] padding=0", "int[2]", padded_by_size),
    conv!("conv3d", "int[3] padding=0", "int[3]", padded_by_size),
    conv!("conv1d", "str padding", "int[1]", padded_by_name),
    conv!("conv2d", "str padding", "int[2]", padded_by_name),
    conv!("conv3d", "str padding", "int[3]", padded_by_name),
    conv!("_convolution_mode", "str padding", "int[1]", padded_by_name),
    op(
        "convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, \
         int[] dilation, bool transposed, int[] output_padding, int groups)",
        general,
    ),
    op(
        "_convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, \
         int[] dilation, bool transposed, int[] output_padding, int groups, bool ~benchmark, \
         bool ~deterministic, bool ~cudnn_enabled, bool ~allow_tf32)",
        general,
    ),
    op(
        "conv_transpose1d(Tensor input, Tensor weight, Tensor? bias=None, int[1] stride=1, \
         int[1] padding=0, int[1] output_padding=0, int groups=1, int[1] dilation=1)",
        transposed,
    ),
    op(
        "conv_transpose2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, \
         int[2] padding=0, int[2] output_padding=0, int groups=1, int[2] dilation=1)",
        transposed,
    ),
    op(
        "conv_transpose3d(Tensor input, Tensor weight, Tensor? bias=None, int[3] stride=1, \
         int[3] padding=0, int[3] output_padding=0, int groups=1, int[3] dilation=1)",
        transposed,
    ),
    op("conv_tbc(Tensor self, Tensor weight, Tensor bias, int pad=0)", time_first).with(RowMajor),
    many(
        "convolution_backward(Tensor grad_output, Tensor input, Tensor weight, int[]? ~bias_sizes, \
         int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, \
         int groups, bool[3] ~output_mask)",
        backward,
    ),
    op(
        "im2col(Tensor self, int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride)",
        |b, a| {
            let (window, (strides, dilations, pads)) = (a.sizes("kernel_size", 2)?, sliding(a, 2)?);
            let op = Convolution::Im2Col { window, strides, dilations, pads };
            batched(b, a.this()?, 4, |b, x| b.op(op, &[x]))
        },
    )
    .with(RowMajor),
    op(
        "col2im(Tensor self, int[2] output_size, int[2] kernel_size, int[2] dilation, \
         int[2] padding, int[2] stride)",
        |b, a| {
            let (window, (strides, dilations, pads)) = (a.sizes("kernel_size", 2)?, sliding(a, 2)?);
            let field = a.sizes("output_size", 2)?;
            let op = Convolution::Col2Im { window, strides, dilations, pads, field };
            batched(b, a.this()?, 3, |b, x| b.op(op, &[x]))
        },
    )
    .with(RowMajor),
];

fn general(b: &mut Builder, a: &Args) -> Result<ValueId> {
    if a.get("transposed")? {
        return transposed(b, a);
    }
    // Only a transposed convolution has a use for it.
    a.get::<Vec<usize>>("output_padding")?;
    padded_by_size(b, a)
}

fn padded_by_size(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let pads = Pads::symmetric(&a.sizes("padding", window(b, a)?.len())?);
    convolve(b, a, pads)
}

fn padded_by_name(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let window = window(b, a)?;
    let pads = match a.get::<String>("padding")?.as_str() {
        "valid" => vec![[0, 0]; window.len()],
        "same" => {
            let strides = a.sizes("stride", window.len())?;
            ensure!(strides.iter().all(|&stride| stride == 1), "`same` padding needs strides of 1");
            let reach = window.iter().zip(a.sizes("dilation", window.len())?);
            let reach =
                reach.map(|(taps, dilation)| taps.saturating_sub(1).saturating_mul(dilation));
            reach.map(|total| [total / 2, total - total / 2]).collect()
        }
        other => return Err(invalid!("there is no padding `{other}`")),
    };
    convolve(b, a, Pads(pads))
}

fn window(b: &Builder, a: &Args) -> Result<Vec<usize>> {
    let filters = b.ty(a.tensor("weight")?);
    ensure!(filters.rank() >= 3, "the weight is {filters}, but must have at least three axes");
    Ok(filters.shape[2..].to_vec())
}

/// The strides, the dilations and the padding.
fn sliding(a: &Args, axes: usize) -> Result<(Vec<usize>, Vec<usize>, Pads)> {
    let pads = Pads::symmetric(&a.sizes("padding", axes)?);
    Ok((a.sizes("stride", axes)?, a.sizes("dilation", axes)?, pads))
}

/// Applies a layer for operands of this rank to `x`, which may lack the batch axis.
fn batched(
    b: &mut Builder,
    x: ValueId,
    rank: usize,
    layer: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    if b.ty(x).rank() + 1 != rank {
        return layer(b, x);
    }
    let batch = b.reshape(x, &[vec![1], b.shape(x)].concat())?;
    let result = layer(b, batch)?;
    b.reshape(result, &b.shape(result)[1..])
}

fn with_filters(b: &mut Builder, a: &Args, op: Convolution) -> Result<ValueId> {
    let (filters, bias) = (a.tensor("weight")?, a.optional("bias")?);
    batched(b, a.this()?, b.ty(filters).rank(), |b, x| {
        b.op(op, &[x, filters].into_iter().chain(bias).collect::<Vec<_>>())
    })
}

fn convolve(b: &mut Builder, a: &Args, pads: Pads) -> Result<ValueId> {
    let axes = pads.0.len();
    let (strides, dilations) = (a.sizes("stride", axes)?, a.sizes("dilation", axes)?);
    with_filters(b, a, Convolution::Conv { strides, dilations, pads, groups: a.get("groups")? })
}

fn transposed(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let field = transposed_field(b, a)?;
    let op = transposed_onto(a, field)?;
    with_filters(b, a, op)
}

fn transposed_onto(a: &Args, field: Vec<usize>) -> Result<Convolution> {
    let (strides, dilations, pads) = sliding(a, field.len())?;
    Ok(Convolution::ConvTranspose { strides, dilations, pads, groups: a.get("groups")?, field })
}

/// All that the windows reach, less the padding, and with the output padding after it.
fn transposed_field(b: &Builder, a: &Args) -> Result<Vec<usize>> {
    let (sizes, input) = (window(b, a)?, b.ty(a.tensor("input")?));
    let (strides, dilations, pads) = sliding(a, sizes.len())?;
    let extra = a.sizes("output_padding", sizes.len())?;
    let window = Window { sizes, strides, dilations };
    window.check()?;
    ensure!(input.rank() > window.rank(), "a {window} window does not suit {input}");
    let axis = |(i, &positions): (usize, &usize)| {
        let (stride, dilation) = (window.strides[i], window.dilations[i]);
        ensure!(
            extra[i] < stride.max(dilation),
            "the output padding must be less than the stride or the dilation"
        );
        let starts = positions.saturating_sub(1).saturating_mul(stride);
        let reach = starts.saturating_add(window.span(i) + extra[i]);
        let size = reach.saturating_sub(pads.0[i][0].saturating_mul(2));
        ensure!(size > 0, "the padding leaves nothing of the result");
        Ok(size)
    };
    input.shape[input.rank() - window.rank()..].iter().enumerate().map(axis).collect()
}

/// `[time, batch, channels]` with filters `[taps, channels, outputs]`.
fn time_first(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = b.transpose(a.this()?, &[1, 2, 0])?;
    let filters = b.transpose(a.tensor("weight")?, &[2, 1, 0])?;
    let pads = Pads::symmetric(&[a.get("pad")?]);
    let op = Convolution::Conv { strides: vec![1], dilations: vec![1], pads, groups: 1 };
    let result = b.op(op, &[x, filters, a.tensor("bias")?])?;
    b.transpose(result, &[2, 0, 1])
}

/// The gradients for the input, the weight and the bias.
fn backward(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (dy, x, filters) = (a.this()?, a.tensor("input")?, a.tensor("weight")?);
    let (window, groups, is_transposed) = (window(b, a)?, a.get("groups")?, a.get("transposed")?);
    let (shape, (strides, dilations, pads)) = (b.shape(x), sliding(a, window.len())?);
    let conv = Convolution::Conv {
        strides: strides.clone(),
        dilations: dilations.clone(),
        pads: pads.clone(),
        groups,
    };
    a.get::<Vec<usize>>("output_padding")?;
    let forward =
        if is_transposed { transposed_onto(a, transposed_field(b, a)?)? } else { conv.clone() };
    let y = b.op(forward, &[x, filters])?;
    ensure!(b.ty(y) == b.ty(dy), "the gradient is {}, but must be {}", b.ty(dy), b.ty(y));

    let (dx, operands) = if is_transposed {
        // Output padding may leave room for more windows than the input has elements.
        let all = b.op(conv, &[dy, filters])?;
        (b.view(all, ViewOp::Slice(Range::covering(&shape)))?, [dy, x])
    } else {
        (b.op(transposed_onto(a, shape[2..].to_vec())?, &[dy, filters])?, [x, dy])
    };
    let for_filters = Convolution::ConvWeightGradient { strides, dilations, pads, groups, window };
    let axes = (0..shape.len()).filter(|&axis| axis != 1).collect();
    let for_bias = Reduction::ReduceSum { axes, keep: false };
    Ok(vec![dx, b.op(for_filters, &operands)?, b.op(for_bias, &[dy])?])
}
