//! Linear quantization: an integer or an 8-bit float `q` stands for `(q - zero_point) · scale`.

use poptile_graph::{DType, Range, Result, Scalar, ValueId, ensure};
use poptile_ir::BinaryOp::{Div, Equal, Greater, Max, Min};
use poptile_ir::composite::Product;
use poptile_ir::{Builder, ReduceOp, UnaryOp};

use super::repeated;
use crate::ops::axes::axis;
use crate::ops::pointwise::conversion::within_range;
use crate::ops::spatial::convolve;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("QuantizeLinear", 10, |b, a| quantize(b, a, a.input(1)?)),
    op("DequantizeLinear", 10, dequantize),
    many("DynamicQuantizeLinear", 11, |b, a| dynamic(b, a.input(0)?).map(Vec::from)),
    op("MatMulInteger", 10, |b, a| matmul(b, a, [0, 2], [1, 3])),
    op("ConvInteger", 10, |b, a| conv(b, a, (a.input(0)?, 2), (a.input(1)?, 3), None)),
    op("QLinearMatMul", 10, |b, a| {
        let sums = matmul(b, a, [0, 2], [3, 5])?;
        let (left, right) = (per_row(b, a.input(1)?)?, per_column(b, a.input(4)?)?);
        requantize(b, a, sums, [left, right])
    }),
    op("QLinearConv", 10, |b, a| quantized_conv(b, a, a.input(0)?)),
];

/// A dtype attribute, of which 0 means none.
fn chosen_dtype(a: &Args, name: &str) -> Result<Option<DType>> {
    if a.or(name, 0_i64)? == 0 { Ok(None) } else { a.maybe(name) }
}

/// One number, or one for each position along `axis` of `x`.
fn per_axis(b: &mut Builder, numbers: ValueId, x: ValueId, axis: usize) -> Result<ValueId> {
    if b.ty(numbers).elements() == 1 { b.reshape(numbers, &[]) } else { b.along(numbers, x, axis) }
}

/// Numbers for the left operand of a product, of which a vector has one for each row.
fn per_row(b: &mut Builder, numbers: ValueId) -> Result<ValueId> {
    match b.shape(numbers)[..] {
        [rows] if rows != 1 => b.reshape(numbers, &[rows, 1]),
        _ => per_column(b, numbers),
    }
}

pub(in crate::ops) fn per_column(b: &mut Builder, numbers: ValueId) -> Result<ValueId> {
    if b.ty(numbers).elements() == 1 { b.reshape(numbers, &[]) } else { Ok(numbers) }
}

/// A scale or a zero point of the whole of `x`, of each position on an axis, or of each block.
fn spread(b: &mut Builder, a: &Args, numbers: ValueId, x: ValueId) -> Result<ValueId> {
    let (given, block): (i64, usize) = (a.or("axis", 1)?, a.or("block_size", 0)?);
    if b.ty(numbers).elements() == 1 {
        return b.reshape(numbers, &[]);
    }
    let axis = axis(given, b.ty(x).rank())?;
    if block == 0 { b.along(numbers, x, axis) } else { per_block(b, numbers, x, axis, block) }
}

/// Numbers for each block along `axis` of `x`, repeated for each element.
pub(in crate::ops) fn per_block(
    b: &mut Builder,
    numbers: ValueId,
    x: ValueId,
    axis: usize,
    block: usize,
) -> Result<ValueId> {
    let (mut shape, size) = (b.shape(x), b.size(x, axis)?);
    shape[axis] = size.div_ceil(block);
    ensure!(
        b.shape(numbers) == shape,
        "{} is not one for each block of {}",
        b.ty(numbers),
        b.ty(x)
    );
    let each = repeated(b, numbers, axis, block.min(size))?;
    b.slice(each, axis, Range::dense(0, size))
}

/// `round(x) + zero_point`, saturated to `dtype`. Ties go to even.
///
/// NaN becomes the lowest integer, as in ONNX Runtime on x86-64. Its quantizer gives a mask of -inf an
/// infinite scale, so its files do meet NaN.
pub(in crate::ops) fn saturated(
    b: &mut Builder,
    x: ValueId,
    zero_point: Option<ValueId>,
    dtype: DType,
) -> Result<ValueId> {
    ensure!(dtype.is_integer() && dtype.bits() <= 16, "cannot quantize to {dtype}");
    let x = b.widen(x)?;
    let mut steps = b.unary(UnaryOp::Round, x)?;
    if let Some(zero_point) = zero_point {
        let zero_point = b.cast(zero_point, b.dtype(x))?;
        steps = b.add(steps, zero_point)?;
    }
    let lowest = b.scalar(Scalar::lowest(dtype), b.dtype(steps))?;
    let is_above = b.binary(Greater, steps, lowest)?;
    let steps = b.with(Min, steps, Scalar::highest(dtype))?;
    let steps = b.select(is_above, steps, lowest)?;
    b.cast(steps, dtype)
}

/// The division is in the dtype of `scale`, unless the node names another.
pub(in crate::ops) fn quantize(b: &mut Builder, a: &Args, scale: ValueId) -> Result<ValueId> {
    let x = a.input(0)?;
    let scale = spread(b, a, scale, x)?;
    let zero_point = a.optional(2).map(|numbers| spread(b, a, numbers, x)).transpose()?;
    let (wanted, given) = (chosen_dtype(a, "output_dtype")?, zero_point.map(|zero| b.dtype(zero)));
    let dtype = given.or(wanted).unwrap_or(DType::U8);
    ensure!(wanted.is_none_or(|wanted| wanted == dtype), "`output_dtype` is not the zero point's");
    let default = if b.dtype(scale).is_float() { b.dtype(scale) } else { DType::F64 };
    let precision = chosen_dtype(a, "precision")?.unwrap_or(default);
    let (x, scale) = (b.cast(x, precision)?, b.cast(scale, precision)?);
    let steps = b.div(x, scale)?;
    if dtype.float8().is_none() {
        a.ignore("saturate");
        return saturated(b, steps, zero_point, dtype);
    }
    let mut steps = b.cast(steps, DType::F32)?;
    if let Some(zero_point) = zero_point {
        let zero_point = b.widen(zero_point)?;
        steps = b.add(steps, zero_point)?;
    }
    let steps = within_range(b, a, steps, dtype)?;
    b.cast(steps, dtype)
}

/// `x - zero_point` in `i32`.
pub(in crate::ops) fn centred(
    b: &mut Builder,
    x: ValueId,
    zero_point: Option<ValueId>,
) -> Result<ValueId> {
    ensure!(b.dtype(x).is_integer(), "{} is not quantized", b.ty(x));
    let x = b.cast(x, DType::I32)?;
    let Some(zero_point) = zero_point else { return Ok(x) };
    let zero_point = b.cast(zero_point, DType::I32)?;
    let zero_point = b.broadcast(zero_point, &b.shape(x))?;
    b.sub(x, zero_point)
}

pub(in crate::ops) fn dequantize(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let scale = spread(b, a, a.input(1)?, x)?;
    let zero_point = a.optional(2).map(|numbers| spread(b, a, numbers, x)).transpose()?;
    let dtype = chosen_dtype(a, "output_dtype")?.unwrap_or(b.dtype(scale));
    restored(b, x, zero_point, scale, dtype)
}

/// `(x - zero_point) · scale`, rounded once to `dtype`.
pub(in crate::ops) fn restored(
    b: &mut Builder,
    x: ValueId,
    zero_point: Option<ValueId>,
    scale: ValueId,
    dtype: DType,
) -> Result<ValueId> {
    let (scale, bits) = (b.widen(scale)?, b.dtype(x).bits());
    let steps = if bits > 16 {
        centred(b, x, zero_point)?
    } else {
        // The difference is exact in floats too, which the chip takes several at a time.
        let is_small = b.dtype(x).is_integer() && bits <= 8 && dtype == DType::F16;
        let exact = if is_small { DType::F16 } else { DType::F32 };
        let x = b.cast(x, exact)?;
        match zero_point.map(|zero| b.cast(zero, exact)).transpose()? {
            Some(zero_point) => b.sub(x, zero_point)?,
            None => x,
        }
    };
    let steps = b.cast(steps, b.dtype(scale))?;
    let values = b.mul(steps, scale)?;
    b.cast(values, dtype)
}

/// Quantizes to `u8`, with the range of `x` and 0 as the whole range. Gives the scale and zero point too.
pub(in crate::ops) fn dynamic(b: &mut Builder, x: ValueId) -> Result<[ValueId; 3]> {
    let axes: Vec<_> = (0..b.ty(x).rank()).collect();
    let (least, most) = (b.reduce(ReduceOp::Min, x, &axes)?, b.reduce(ReduceOp::Max, x, &axes)?);
    let (least, most) = (b.with(Min, least, 0)?, b.with(Max, most, 0)?);
    let range = b.sub(most, least)?;
    let (scale, is_flat) = (b.with(Div, range, 255)?, b.with(Equal, range, 0)?);
    let scale = b.masked(scale, is_flat, 1)?;
    let depth = b.unary(UnaryOp::Neg, least)?;
    let (zero, steps) = (b.div(depth, scale)?, b.div(x, scale)?);
    let zero_point = saturated(b, zero, None, DType::U8)?;
    let y = saturated(b, steps, Some(zero_point), DType::U8)?;
    Ok([y, b.reshape(scale, &[])?, b.reshape(zero_point, &[])?])
}

/// The product in `i32`. Each operand is given by the positions of its integers and its zero point.
pub(in crate::ops) fn matmul(
    b: &mut Builder,
    a: &Args,
    left: [usize; 2],
    right: [usize; 2],
) -> Result<ValueId> {
    let rows = a.optional(left[1]).map(|zero| per_row(b, zero)).transpose()?;
    let columns = a.optional(right[1]).map(|zero| per_column(b, zero)).transpose()?;
    let operands = [centred(b, a.input(left[0])?, rows)?, centred(b, a.input(right[0])?, columns)?];
    b.op(Product::MatMul, &operands)
}

/// `QLinearConv` of `x`.
pub(in crate::ops) fn quantized_conv(b: &mut Builder, a: &Args, x: ValueId) -> Result<ValueId> {
    let sums = conv(b, a, (x, 2), (a.input(3)?, 5), a.optional(8))?;
    let scales = [b.reshape(a.input(1)?, &[])?, per_axis(b, a.input(4)?, sums, 1)?];
    requantize(b, a, sums, scales)
}

/// A convolution in `i32`, whose padding holds the zero point. Each operand comes with the position
/// of its zero point.
fn conv(
    b: &mut Builder,
    a: &Args,
    x: (ValueId, usize),
    filters: (ValueId, usize),
    bias: Option<ValueId>,
) -> Result<ValueId> {
    let mut operands = Vec::new();
    for ((integers, zero), axis) in [(x, 1), (filters, 0)] {
        let zero = a.optional(zero).map(|zero| per_axis(b, zero, integers, axis)).transpose()?;
        operands.push(centred(b, integers, zero)?);
    }
    operands.extend(bias);
    convolve(b, a, &operands)
}

/// Sums of products of integers of two `scales`, in the scale and zero point of inputs 6 and 7.
fn requantize(b: &mut Builder, a: &Args, sums: ValueId, scales: [ValueId; 2]) -> Result<ValueId> {
    let (scale, zero_point) = (per_row(b, a.input(6)?)?, per_row(b, a.input(7)?)?);
    let (left, right, scale) = (b.widen(scales[0])?, b.widen(scales[1])?, b.widen(scale)?);
    let product = b.mul(left, right)?;
    let factor = b.div(product, scale)?;
    let sums = b.cast(sums, b.dtype(factor))?;
    let steps = b.mul(sums, factor)?;
    saturated(b, steps, Some(zero_point), b.dtype(zero_point))
}
