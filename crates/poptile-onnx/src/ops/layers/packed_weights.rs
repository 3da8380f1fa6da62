//! ONNX Runtime's product with a weight of narrow integers, in blocks that each have a scale.

use poptile_graph::{DType, Range, Result, ValueId, ensure, unsupported};
use poptile_ir::Builder;
use poptile_ir::composite::Product;

use super::quantization::restored;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("com.microsoft.MatMulNBits", 1, matmul)];

fn matmul(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (depth, columns): (usize, usize) = (a.attribute("K")?, a.attribute("N")?);
    let (bits, block): (usize, usize) = (a.or("bits", 4)?, a.attribute("block_size")?);
    if !matches!(bits, 4 | 8) {
        return Err(unsupported!("weights of {bits} bits are not supported; 4 and 8 are"));
    }
    ensure!(block >= 16 && block.is_power_of_two(), "a block is a power of two, from 16");
    // It allows the other operand to be rounded, and asks for nothing.
    a.ignore("accuracy_level");
    let (x, blocks) = (a.input(0)?, depth.div_ceil(block));
    let unpacked = |b: &mut Builder, bytes: ValueId, shape: &[usize]| {
        ensure!(b.dtype(bytes) == DType::U8, "{} is not packed in bytes", b.ty(bytes));
        let bytes = b.reshape(bytes, shape)?;
        if bits == 4 { b.nibbles(bytes, DType::U4) } else { Ok(bytes) }
    };
    let steps = unpacked(b, a.input(1)?, &[columns, blocks, block / 8 * bits])?;
    let zero_points = match a.optional(3) {
        None => b.full(
            1_i64 << (bits - 1),
            &poptile_graph::TensorType::new(DType::U8, [columns, blocks]),
        )?,
        Some(numbers) if b.dtype(numbers).is_float() => numbers,
        Some(bytes) => {
            let rows = unpacked(b, bytes, &[columns, blocks.div_ceil(8 / bits)])?;
            b.slice(rows, 1, Range::dense(0, blocks))?
        }
    };
    let each = [columns, blocks, 1];
    let (scales, zero_points) = (b.reshape(a.input(2)?, &each)?, b.reshape(zero_points, &each)?);
    let weight = restored(b, steps, Some(zero_points), scales, b.dtype(x))?;
    let weight = b.regroup(weight, 1..3, &[blocks * block])?;
    let weight = b.slice(weight, 1, Range::dense(0, depth))?;
    b.op(Product::Linear, &Vec::from_iter([x, weight].into_iter().chain(a.optional(5))))
}
