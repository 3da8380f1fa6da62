//! Convolutions.

use poptile_graph::{Dims, Range, Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::composite::{Convolution, Detection};
use poptile_ir::{Builder, CoreOp, Pads, UnaryOp, Window};

use super::field;
use super::sliding::{Sliding, list};
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("Conv", 1, |b, a| convolve(b, a, &a.two_or_three()?)),
    op("ConvTranspose", 1, transposed),
    op("DeformConv", 19, deformable),
    op("Col2Im", 18, from_columns),
    many("CausalConvWithState", 27, causal),
];

/// The window of `filters`, which `kernel_shape` may repeat.
fn kernel(b: &Builder, a: &Args, filters: ValueId) -> Result<Vec<usize>> {
    let sizes = field(b, filters)?;
    let agrees = a.or("kernel_shape", sizes.clone())? == sizes;
    ensure!(agrees, "`kernel_shape` is not that of the filters {}", b.ty(filters));
    Ok(sizes)
}

/// The convolution of `(x, filters, [bias])` that the node's attributes describe.
pub(in crate::ops) fn convolve(b: &mut Builder, a: &Args, x: &[ValueId]) -> Result<ValueId> {
    let Sliding { window, pads, .. } = Sliding::over(a, kernel(b, a, x[1])?, &field(b, x[0])?)?;
    let Window { strides, dilations, .. } = window;
    b.op(Convolution::Conv { strides, dilations, pads, groups: a.or("group", 1)? }, x)
}

fn transposed(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.two_or_three()?;
    let Sliding { window, mut pads, auto_pad, .. } = Sliding::read(a, kernel(b, a, x[1])?)?;
    let (positions, rank) = (field(b, x[0])?, window.rank());
    ensure!(positions.len() == rank, "{} does not suit the filters {}", b.ty(x[0]), b.ty(x[1]));
    let extra = list(a, "output_padding", rank, 0)?;
    // Some writers list the batch and the channels too.
    let wanted: Option<Vec<usize>> = a.maybe("output_shape")?;
    let suits = wanted.as_ref().is_none_or(|shape| [rank, rank + 2].contains(&shape.len()));
    ensure!(suits, "`output_shape` must have {rank} numbers");

    let mut field = Vec::new();
    for (i, sides) in pads.0.iter_mut().enumerate() {
        let same = positions[i].saturating_mul(window.strides[i]);
        let full = same.saturating_sub(window.strides[i]).saturating_add(window.span(i) + extra[i]);
        let size = wanted.as_ref().map(|shape| shape[shape.len() - rank + i]);
        field.push(match size.or(auto_pad.is_same().then_some(same)) {
            Some(size) => {
                *sides = auto_pad.share(full.saturating_sub(size));
                size
            }
            None => full
                .checked_sub(sides[0] + sides[1])
                .ok_or_else(|| invalid!("the pads are larger than the result"))?,
        });
    }
    let (Window { strides, dilations, .. }, groups) = (window, a.or("group", 1)?);
    b.op(Convolution::ConvTranspose { strides, dilations, pads, groups, field }, &x)
}

fn deformable(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, filters) = (a.input(0)?, a.input(1)?);
    let Sliding { window, pads, .. } = Sliding::over(a, kernel(b, a, filters)?, &field(b, x)?)?;
    let channels = TensorType::new(b.dtype(x), [b.size(filters, 0)?]);
    let bias = a.optional(3).map_or_else(|| b.full(0, &channels), Ok)?;
    let operands: Vec<_> =
        [x, filters, bias, a.input(2)?].into_iter().chain(a.optional(4)).collect();
    let Window { strides, dilations, .. } = window;
    let (groups, offset_groups) = (a.or("group", 1)?, a.or("offset_group", 1)?);
    b.op(Detection::DeformConv { strides, dilations, pads, groups, offset_groups }, &operands)
}

fn from_columns(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let field: Vec<usize> = a.known(b, 1)?;
    let Sliding { window, pads, .. } = Sliding::over(a, a.known(b, 2)?, &field)?;
    let Window { sizes, strides, dilations } = window;
    b.op(Convolution::Col2Im { window: sizes, strides, dilations, pads, field }, &[a.input(0)?])
}

/// A depthwise convolution that goes on from the last inputs of the call before.
fn causal(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (mut x, dilation) = (a.two_or_three()?, a.or("dilation", 1)?);
    let &[batch, channels, length] = &b.shape(x[0])[..] else {
        return Err(invalid!("{} is not a batch of sequences", b.ty(x[0])));
    };
    let history = b.size(x[1], 2)?.saturating_sub(1).saturating_mul(dilation);
    let state = TensorType::new(b.dtype(x[0]), [batch, channels, history]);
    let past = a.optional(3).map_or_else(|| b.full(0, &state), Ok)?;
    ensure!(
        *b.ty(past) == state,
        "the state is {}, but must be {}",
        b.ty(past),
        Dims(&state.shape)
    );
    let is_gated = a.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    if length == 0 {
        return Ok(vec![x[0], past]);
    }
    x[0] = b.op(CoreOp::Concat { axis: 2 }, &[past, x[0]])?;
    let (strides, dilations, pads) = (vec![1], vec![dilation], Pads::symmetric(&[0]));
    let y = b.op(Convolution::Conv { strides, dilations, pads, groups: channels }, &x)?;
    let y = if is_gated { b.unary(UnaryOp::Swish, y)? } else { y };
    Ok(vec![y, b.slice(x[0], 2, Range::dense(length, history))?])
}
