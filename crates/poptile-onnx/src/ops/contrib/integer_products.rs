//! Products of bytes whose sums become floats or bytes again.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::BinaryOp::{Mul, NotEqual};
use poptile_ir::Builder;
use poptile_ir::composite::Product;

use super::{Quantization, biased};
use crate::ops::layers::quantization::{centred, dynamic, matmul, per_column, restored};
use crate::ops::layers::recurrent::{Kind, Operands, layer};
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("com.microsoft.QGemm", 1, gemm),
    op("com.microsoft.MatMulIntegerToFloat", 1, |b, a| {
        let sums = matmul(b, a, [0, 4], [1, 5])?;
        scaled(b, sums, [a.input(2)?, a.input(3)?], a.optional(6))
    }),
    op("com.microsoft.DynamicQuantizeMatMul", 1, |b, a| {
        let [x, scale, zero_point] = dynamic(b, a.input(0)?)?;
        let zero_points = a.optional(3).map(|zero| per_column(b, zero)).transpose()?;
        let operands = [centred(b, x, Some(zero_point))?, centred(b, a.input(1)?, zero_points)?];
        let sums = b.op(Product::MatMul, &operands)?;
        scaled(b, sums, [scale, a.input(2)?], a.optional(4))
    }),
    many("com.microsoft.DynamicQuantizeLSTM", 1, lstm),
];

/// `sums · scales + bias`, in the dtype of the scales.
pub(super) fn scaled(
    b: &mut Builder,
    sums: ValueId,
    scales: [ValueId; 2],
    bias: Option<ValueId>,
) -> Result<ValueId> {
    let (left, right) = (b.widen(scales[0])?, b.widen(scales[1])?);
    let factor = b.mul(left, right)?;
    let factor = per_column(b, factor)?;
    let sums = b.cast(sums, b.dtype(factor))?;
    let y = b.mul(sums, factor)?;
    let y = biased(b, y, bias)?;
    b.cast(y, b.dtype(scales[0]))
}

/// The bias is in the units of the sums. Without a scale of its own, the result is floats.
fn gemm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let matrix = |b: &mut Builder, index: usize, flag: &str| {
        let x = a.input(index)?;
        ensure!(b.ty(x).rank() == 2, "{} must be a matrix", b.ty(x));
        let x = if a.or(flag, false)? { b.swap_axes(x, 0, 1)? } else { x };
        let zero_points = per_column(b, a.input(index + 2)?)?;
        centred(b, x, Some(zero_points))
    };
    let operands = [matrix(b, 0, "transA")?, matrix(b, 3, "transB")?];
    let sums = b.op(Product::MatMul, &operands)?;
    let sums = biased(b, sums, a.optional(6))?;
    let left = b.reshape(a.input(1)?, &[])?;
    let left = b.with(Mul, left, a.or("alpha", 1.0)?)?;
    if a.optional(7).is_none() {
        return scaled(b, sums, [left, a.input(4)?], None);
    }
    let to = Quantization::read(b, a, [7, 8], a.input(0)?)?;
    let (factor, sums) = (b.mul(left, a.input(4)?)?, to.float(b, sums)?);
    let factor = b.div(factor, to.scale)?;
    let steps = b.mul(sums, factor)?;
    to.round_then_shift(b, steps)
}

/// An `LSTM` whose weights are transposed bytes. The whole input is quantized before its product, and
/// so is the hidden state at each step.
fn lstm(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let x = a.input(0)?;
    // With other lengths, the kernel's ranges depend on how it lays out the padding.
    if let Some(lengths) = a.optional(4) {
        let lengths = b.cast(lengths, DType::I64)?;
        let is_short = b.with(NotEqual, lengths, b.size(x, 0)? as i64)?;
        b.check(is_short, "a quantized LSTM needs sequences of full length; leave it in floats")?;
    }
    let weight = |b: &mut Builder, index: usize, scale: usize| {
        let bytes = b.swap_axes(a.input(index)?, 1, 2)?;
        let mut per_row = |numbers: ValueId| {
            let rows = if b.ty(numbers).rank() > 1 { b.size(bytes, 1)? } else { 1 };
            b.reshape(numbers, &[b.size(bytes, 0)?, rows, 1])
        };
        let (scales, zero_points) = (per_row(a.input(scale)?)?, per_row(a.input(scale + 1)?)?);
        restored(b, bytes, Some(zero_points), scales, b.dtype(x))
    };
    let weights = [weight(b, 1, 8)?, weight(b, 2, 10)?];
    let kind = Kind::Lstm { is_coupled: a.or("input_forget", false)? };
    layer(b, a, kind, Operands { weights, lengths: None, before_product: Some(rounded) })
}

/// The numbers that `x` stands for once it is quantized to its own range.
fn rounded(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let [bytes, scale, zero_point] = dynamic(b, x)?;
    Quantization { scale, zero_point }.dequantize(b, bytes)
}
