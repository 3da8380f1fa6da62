//! Pooling. An index is a position in the whole tensor, and not in one field as the IR's is.

use poptile_graph::{Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Div, Mul, Pow, Rem};
use poptile_ir::composite::{Divisor, Pooling, Reduction};
use poptile_ir::{Builder, ReduceOp, UnaryOp, Window};

use super::field;
use super::sliding::Sliding;
use crate::ops::pointwise::widened;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    many("MaxPool", 1, max),
    op("MaxUnpool", 9, unpool),
    op("AveragePool", 1, average),
    op("LpPool", 2, |b, a| {
        let sliding = Sliding::of_pooling(a, &field(b, a.input(0)?)?)?;
        norm(b, a, |b, powers| sliding.sums(b, powers))
    }),
    op("GlobalMaxPool", 1, |b, a| {
        b.op(Reduction::ReduceMax { axes: spatial_axes(b, a)?, keep: true }, &[a.input(0)?])
    }),
    op("GlobalAveragePool", 1, |b, a| {
        b.op(Reduction::ReduceMean { axes: spatial_axes(b, a)?, keep: true }, &[a.input(0)?])
    }),
    op("GlobalLpPool", 2, |b, a| {
        let axes = spatial_axes(b, a)?;
        norm(b, a, |b, powers| b.reduce(ReduceOp::Sum, powers, &axes))
    }),
];

fn spatial_axes(b: &Builder, a: &Args) -> Result<Vec<usize>> {
    Ok((2..2 + field(b, a.input(0)?)?.len()).collect())
}

pub(in crate::ops) fn max_pool(b: &mut Builder, a: &Args, x: ValueId) -> Result<ValueId> {
    let Sliding { window, pads, ceil, .. } = Sliding::of_pooling(a, &field(b, x)?)?;
    let Window { sizes: window, strides, dilations } = window;
    b.op(Pooling::MaxPool { window, strides, dilations, pads, ceil }, &[x])
}

fn max(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let x = a.input(0)?;
    let (field, values) = (field(b, x)?, max_pool(b, a, x)?);
    let is_column_major = a.or("storage_order", false)?;
    if !a.wants(1) {
        return Ok(vec![values]);
    }
    let Sliding { window, pads, ceil, .. } = Sliding::of_pooling(a, &field)?;
    let Window { sizes: window, strides, dilations } = window;
    let within = b.op(Pooling::MaxPoolIndices { window, strides, dilations, pads, ceil }, &[x])?;
    let within = if is_column_major { column_major(b, within, &field)? } else { within };
    let mut outer = b.shape(x);
    outer[2..].fill(1);
    let fields = b.counting(outer[0] * outer[1], b.dtype(within), 0)?;
    let fields = b.reshape(fields, &outer)?;
    let starts = b.with(Mul, fields, field.iter().product::<usize>() as i64)?;
    Ok(vec![values, b.add(starts, within)?])
}

/// Row-major positions in `field`, as positions with the first axis fastest.
fn column_major(b: &mut Builder, mut rest: ValueId, field: &[usize]) -> Result<ValueId> {
    let mut position = b.zeros_like(rest)?;
    for &size in field.iter().rev() {
        let (digit, shifted) =
            (b.with(Rem, rest, size as i64)?, b.with(Mul, position, size as i64)?);
        position = b.add(shifted, digit)?;
        rest = b.with(Div, rest, size as i64)?;
    }
    Ok(position)
}

fn unpool(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, indices) = (a.input(0)?, a.input(1)?);
    ensure!(b.shape(x) == b.shape(indices), "{} are no indices for {}", b.ty(indices), b.ty(x));
    let Sliding { window, pads, .. } =
        Sliding::over(a, a.attribute("kernel_shape")?, &field(b, x)?)?;
    let mut shape = b.shape(x);
    for (i, (size, [before, after])) in shape[2..].iter_mut().zip(pads.0).enumerate() {
        let last_start = size.saturating_sub(1).saturating_mul(window.strides[i]);
        let unpadded = last_start.saturating_add(window.span(i)).checked_sub(before + after);
        *size = unpadded.ok_or_else(|| invalid!("the pads are larger than the result"))?;
    }
    let ty = TensorType::new(b.dtype(x), a.maybe_known(b, 2)?.unwrap_or(shape));
    ty.check_limits()?;
    let count = b.ty(x).elements();
    let flat = [b.reshape(x, &[count])?, b.reshape(indices, &[count])?];
    let result = b.op(Pooling::MaxUnpool { field: vec![ty.elements()] }, &flat)?;
    b.reshape(result, &ty.shape)
}

/// ONNX does not say whether the overhang of `ceil_mode` counts as padding. To PyTorch and ONNX
/// Runtime it does not, which plain windows follow. To `onnx.reference` it does, which dilated ones
/// follow: PyTorch has none, and the standard's cases expect that of them.
fn average(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, counts_pads) = (a.input(0)?, a.or("count_include_pad", false)?);
    let field = field(b, x)?;
    let sliding = Sliding::of_pooling(a, &field)?;
    if sliding.window.dilations.iter().all(|&dilation| dilation == 1) {
        let Sliding { window: Window { sizes: window, strides, .. }, pads, ceil, .. } = sliding;
        let divisor = if counts_pads { Divisor::Padded } else { Divisor::Unpadded };
        return b.op(Pooling::AveragePool { window, strides, pads, ceil, divisor }, &[x]);
    }
    widened(b, x, |b, x| sliding.means(b, x, counts_pads))
}

/// `sum(|x|^p)^(1/p)`
fn norm(
    b: &mut Builder,
    a: &Args,
    sum: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let order: i64 = a.or("p", 2)?;
    ensure!(order > 0, "`p` must be positive");
    widened(b, a.input(0)?, |b, x| {
        let magnitudes = b.unary(UnaryOp::Abs, x)?;
        let powers = b.with(Pow, magnitudes, order)?;
        let sums = sum(b, powers)?;
        b.with(Pow, sums, 1.0 / order as f64)
    })
}
