//! Weights of narrow integers that are packed in bytes, in blocks that each have a scale.

use poptile_graph::{
    DType, Range, Result, Tensor, TensorType, ValueId, ViewOp, ensure, unsupported,
};
use poptile_ir::BinaryOp::{Div, GreaterOrEqual, Less, Or, Rem};
use poptile_ir::Builder;
use poptile_ir::composite::{Indexing, Product};

use crate::ops::axes::axis;
use crate::ops::indexing::wrapped;
use crate::ops::layers::quantization::{per_block, restored};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("com.microsoft.MatMulNBits", 1, matmul),
    op("com.microsoft.MatMulBnb4", 1, coded_matmul),
    op("com.microsoft.GatherBlockQuantized", 1, gather),
];

/// What the codes 0 to 7 of bitsandbytes' FP4 stand for. The codes 8 to 15 are their negatives.
const FP4: [f32; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];

/// What the codes of NF4 stand for: quantiles of the normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

fn bits(a: &Args) -> Result<usize> {
    match a.or("bits", 4)? {
        bits @ (2 | 4 | 8) => Ok(bits),
        bits => Err(unsupported!("weights of {bits} bits are not supported; use 2, 4 or 8")),
    }
}

fn checked_block(block: usize) -> Result<usize> {
    ensure!(block >= 16 && block.is_power_of_two(), "a block is a power of two, from 16");
    Ok(block)
}

/// The integers in each byte of the last axis, the lowest bits first.
fn unpacked(b: &mut Builder, bytes: ValueId, bits: usize) -> Result<ValueId> {
    ensure!(b.dtype(bytes) == DType::U8, "{} is not packed in bytes", b.ty(bytes));
    match bits {
        8 => Ok(bytes),
        4 => b.nibbles(bytes, DType::U4),
        _ => {
            let rank = b.ty(bytes).rank();
            let (size, copies) = (b.size(bytes, axis(-1, rank)?)?, b.copies(bytes, rank, 4)?);
            let units = b.constant(Tensor::new(&[4], &[1_u8, 4, 16, 64])?)?;
            let shifted = b.div(copies, units)?;
            let digits = b.with(Rem, shifted, 4)?;
            b.regroup(digits, rank - 1..rank + 1, &[4 * size])
        }
    }
}

/// A zero point for each of `shape`. Each row of packed ones starts a new byte. The default is the
/// middle of the range.
fn zero_points(
    b: &mut Builder,
    given: Option<ValueId>,
    shape: &[usize],
    bits: usize,
) -> Result<ValueId> {
    let Some(given) = given else {
        return b.full(1_i64 << (bits - 1), &TensorType::new(DType::U8, shape));
    };
    if b.dtype(given).is_float() {
        return b.reshape(given, shape);
    }
    let last = axis(-1, shape.len())?;
    let bytes = b.reshape(given, &[&shape[..last], &[shape[last].div_ceil(8 / bits)]].concat())?;
    let rows = unpacked(b, bytes, bits)?;
    b.slice(rows, last, Range::dense(0, shape[last]))
}

fn matmul(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (depth, columns): (usize, usize) = (a.attribute("K")?, a.attribute("N")?);
    let (bits, block) = (bits(a)?, checked_block(a.attribute("block_size")?)?);
    // It allows the other operand to be rounded, and asks for nothing.
    a.ignore("accuracy_level");
    a.only("weight_prepacked", 0_i64, "the weight is laid out for a GPU; quantize it for the CPU")?;
    if a.optional(4).is_some() {
        return Err(unsupported!("`g_idx` is not supported; quantize without reordering the rows"));
    }
    let (x, blocks) = (a.input(0)?, depth.div_ceil(block));
    let bytes = b.reshape(a.input(1)?, &[columns, blocks, block / 8 * bits])?;
    let steps = unpacked(b, bytes, bits)?;
    let zero_points = zero_points(b, a.optional(3), &[columns, blocks], bits)?;
    let each = [columns, blocks, 1];
    let (scales, zero_points) = (b.reshape(a.input(2)?, &each)?, b.reshape(zero_points, &each)?);
    let weight = restored(b, steps, Some(zero_points), scales, b.dtype(x))?;
    let weight = b.regroup(weight, 1..3, &[blocks * block])?;
    let weight = b.slice(weight, 1, Range::dense(0, depth))?;
    b.op(Product::Linear, &Vec::from_iter([x, weight].into_iter().chain(a.optional(5))))
}

/// Each four bits are the code of a number, the high ones first. Blocks run on from row to row.
fn coded_matmul(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, block) = (a.input(0)?, checked_block(a.attribute("block_size")?)?);
    let ty = TensorType::new(b.dtype(x), [a.attribute("N")?, a.attribute("K")?]);
    ty.check_limits()?;
    a.only("transB", true, "that is for training")?;
    a.only("training_mode", false, "export the model for inference")?;
    let numbers = match a.attribute::<i64>("quant_type")? {
        0 => [FP4, FP4.map(|number| -number)].concat(),
        1 => NF4.to_vec(),
        other => return Err(unsupported!("`quant_type` is {other}, but must be 0 or 1")),
    };
    let pairs = b.reshape(a.input(1)?, &[ty.elements().div_ceil(2), 1])?;
    let codes = unpacked(b, pairs, 4)?;
    let codes = b.view(codes, ViewOp::Reverse(vec![1]))?;
    let codes = b.reshape(codes, &[b.ty(codes).elements()])?;
    let codes = b.slice(codes, 0, Range::dense(0, ty.elements()))?;
    let operands = [b.constant(Tensor::new(&[16], &numbers)?)?, b.cast(codes, DType::I32)?];
    let weight = b.op(Indexing::Gather { axis: 0 }, &operands)?;
    let scales = b.cast(a.input(2)?, DType::F32)?;
    let scales = per_block(b, scales, weight, 0, block)?;
    let weight = b.mul(weight, scales)?;
    let weight = b.cast(weight, ty.dtype)?;
    let weight = b.reshape(weight, &ty.shape)?;
    b.op(Product::Linear, &[x, weight])
}

/// A `Gather` that dequantizes what it picks. An index that is out of range gives zeros.
fn gather(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (data, scales) = (a.input(0)?, a.input(2)?);
    let (bits, block) = (bits(a)?, checked_block(a.or("block_size", 128)?)?);
    let (rank, is_packed) = (b.ty(data).rank(), b.dtype(data) == DType::U8);
    let along = axis(a.or("gather_axis", 0)?, rank)?;
    let across = axis(a.or("quantize_axis", 1)?, rank)?;
    let suits = !is_packed || (along == 0 && across + 1 == rank && rank > 1);
    ensure!(suits, "packed bytes must be gathered on the first axis, and quantized on the last");
    ensure!(b.ty(scales).rank() == rank, "{} are no scales for {}", b.ty(scales), b.ty(data));

    let (size, indices) = (b.size(data, along)?, a.input(1)?);
    let flat = b.reshape(indices, &[b.ty(indices).elements()])?;
    let flat = wrapped(b, flat, size)?;
    let (is_low, is_high) = (b.with(Less, flat, 0)?, b.with(GreaterOrEqual, flat, size as i64)?);
    let is_outside = b.binary(Or, is_low, is_high)?;
    let flat = b.masked(flat, is_outside, 0)?;
    let blocks = if along == across { b.with(Div, flat, block as i64)? } else { flat };
    let pick = |b: &mut Builder, x, at| b.op(Indexing::Gather { axis: along }, &[x, at]);

    let (mut steps, scales) = (pick(b, data, flat)?, pick(b, scales, blocks)?);
    let mut zeros = a.optional(3).map(|all| pick(b, all, blocks)).transpose()?;
    if is_packed {
        steps = unpacked(b, steps, bits)?;
        zeros = Some(zero_points(b, zeros, &b.shape(scales), bits)?);
    }
    let block = if along == across { 1 } else { block };
    let scales = per_block(b, scales, steps, across, block)?;
    let zeros = zeros.map(|zeros| per_block(b, zeros, steps, across, block)).transpose()?;
    let y = restored(b, steps, zeros, scales, b.dtype(scales))?;
    let is_outside = b.along(is_outside, y, along)?;
    let y = b.masked(y, is_outside, 0)?;
    b.regroup(y, along..along + 1, &b.shape(indices))
}
