//! Convolutions of one to three spatial axes.

use poptile_graph::{Result, ValueId, ensure, invalid, unsupported};
use poptile_ir::composite::Convolution;
use poptile_ir::{Builder, Pads};

use crate::ops::shape::view::unsqueeze;
use crate::ops::{Args, Entry, op};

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
];

fn general(b: &mut Builder, a: &Args) -> Result<ValueId> {
    if a.get("transposed")? {
        return Err(unsupported!("transposed convolutions are not supported"));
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

fn convolve(b: &mut Builder, a: &Args, pads: Pads) -> Result<ValueId> {
    let (x, axes) = (a.this()?, pads.0.len());
    let (strides, dilations) = (a.sizes("stride", axes)?, a.sizes("dilation", axes)?);
    let is_batched = b.ty(x).rank() != axes + 1;
    let batch = if is_batched { x } else { unsqueeze(b, x, 0)? };
    let operands: Vec<_> =
        [batch, a.tensor("weight")?].into_iter().chain(a.optional("bias")?).collect();
    let result =
        b.op(Convolution::Conv { strides, dilations, pads, groups: a.get("groups")? }, &operands)?;
    if is_batched { Ok(result) } else { b.reshape(result, &b.shape(result)[1..]) }
}
