//! Linear quantization: an integer or an 8-bit float `q` stands for `(q - zero_point) · scale`.

use poptile_graph::{DType, Range, Result, Scalar, ValueId, ensure};
use poptile_ir::BinaryOp::{Div, Equal, Max, Min};
use poptile_ir::composite::Product;
use poptile_ir::{Builder, ReduceOp, UnaryOp};

use super::repeated;
use crate::ops::axes::axis;
use crate::ops::pointwise::conversion::within_range;
use crate::ops::spatial::convolve;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("QuantizeLinear", 10, quantize),
    op("DequantizeLinear", 10, dequantize),
    many("DynamicQuantizeLinear", 11, dynamic),
    op("MatMulInteger", 10, |b, a| matmul(b, a, [0, 2], [1, 3])),
    op("ConvInteger", 10, |b, a| conv(b, a, [0, 2], [1, 3], None)),
    op("QLinearMatMul", 10, |b, a| {
        let sums = matmul(b, a, [0, 2], [3, 5])?;
        let (left, right) = (per_row(b, a.input(1)?)?, per_column(b, a.input(4)?)?);
        requantize(b, a, sums, [left, right])
    }),
    op("QLinearConv", 10, |b, a| {
        let sums = conv(b, a, [0, 2], [3, 5], a.optional(8))?;
        let scales = [b.reshape(a.input(1)?, &[])?, per_axis(b, a.input(4)?, sums, 1)?];
        requantize(b, a, sums, scales)
    }),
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

fn per_column(b: &mut Builder, numbers: ValueId) -> Result<ValueId> {
    if b.ty(numbers).elements() == 1 { b.reshape(numbers, &[]) } else { Ok(numbers) }
}

/// A scale or a zero point of the whole of `x`, of each position on an axis, or of each block.
fn spread(b: &mut Builder, a: &Args, numbers: ValueId, x: ValueId) -> Result<ValueId> {
    let (given, block): (i64, usize) = (a.or("axis", 1)?, a.or("block_size", 0)?);
    if b.ty(numbers).elements() == 1 {
        return b.reshape(numbers, &[]);
    }
    let mut shape = b.shape(x);
    let axis = axis(given, shape.len())?;
    if block == 0 {
        return b.along(numbers, x, axis);
    }
    let size = shape[axis];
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
fn saturated(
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
    let steps = b.clamp(steps, Scalar::lowest(dtype), Scalar::highest(dtype))?;
    b.cast(steps, dtype)
}

fn quantize(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let scale = spread(b, a, a.input(1)?, x)?;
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
fn centred(b: &mut Builder, x: ValueId, zero_point: Option<ValueId>) -> Result<ValueId> {
    ensure!(b.dtype(x).is_integer(), "{} is not quantized", b.ty(x));
    let x = b.cast(x, DType::I32)?;
    let Some(zero_point) = zero_point else { return Ok(x) };
    let zero_point = b.cast(zero_point, DType::I32)?;
    let zero_point = b.broadcast(zero_point, &b.shape(x))?;
    b.sub(x, zero_point)
}

fn dequantize(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let scale = spread(b, a, a.input(1)?, x)?;
    let zero_point = a.optional(2).map(|numbers| spread(b, a, numbers, x)).transpose()?;
    let dtype = chosen_dtype(a, "output_dtype")?.unwrap_or(b.dtype(scale));
    restored(b, x, zero_point, scale, dtype)
}

/// `(x - zero_point) · scale`, rounded once to `dtype`.
pub(super) fn restored(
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

/// Quantizes to `u8`, with the range of `x` and 0 as the whole range.
fn dynamic(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let x = a.input(0)?;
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
    Ok(vec![y, b.reshape(scale, &[])?, b.reshape(zero_point, &[])?])
}

/// The product in `i32`. Each operand is given by the positions of its integers and its zero point.
fn matmul(b: &mut Builder, a: &Args, left: [usize; 2], right: [usize; 2]) -> Result<ValueId> {
    let rows = a.optional(left[1]).map(|zero| per_row(b, zero)).transpose()?;
    let columns = a.optional(right[1]).map(|zero| per_column(b, zero)).transpose()?;
    let operands = [centred(b, a.input(left[0])?, rows)?, centred(b, a.input(right[0])?, columns)?];
    b.op(Product::MatMul, &operands)
}

/// The same for a convolution, whose padding holds the zero point.
fn conv(
    b: &mut Builder,
    a: &Args,
    x: [usize; 2],
    filters: [usize; 2],
    bias: Option<ValueId>,
) -> Result<ValueId> {
    let mut operands = Vec::new();
    for ([integers, zero], axis) in [(x, 1), (filters, 0)] {
        let integers = a.input(integers)?;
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
