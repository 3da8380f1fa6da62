//! Matrix products.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::composite::Product;
use poptile_ir::{BinaryOp, Builder};

use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("MatMul", 1, |b, a| b.op(Product::MatMul, &[a.input(0)?, a.input(1)?])),
    op("Gemm", 6, gemm),
    op("Einsum", 12, |b, a| {
        let (first, equation) = (a.input(0)?, a.attribute::<&str>("equation")?.to_owned());
        let sums = b.op(Product::Einsum { equation, path: Vec::new() }, &a.inputs_from(0)?)?;
        b.cast(sums, b.dtype(first))
    }),
];

/// `alpha · left · right + beta · bias`
fn gemm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (left, right) = (a.input(0)?, a.input(1)?);
    let are_matrices = b.ty(left).rank() == 2 && b.ty(right).rank() == 2;
    ensure!(are_matrices, "{} and {} must be matrices", b.ty(left), b.ty(right));
    if a.opset() < 7 {
        a.ignore("broadcast");
    }
    let left = if a.or("transA", false)? { b.swap_axes(left, 0, 1)? } else { left };
    let weight = if a.or("transB", false)? { right } else { b.swap_axes(right, 0, 1)? };
    let (alpha, beta): (f64, f64) = (a.or("alpha", 1.0)?, a.or("beta", 1.0)?);
    let bias = a.optional(2).filter(|_| beta != 0.0);
    if alpha == 1.0 && (beta == 1.0 || bias.is_none()) {
        return b.op(Product::Linear, &[left, weight].into_iter().chain(bias).collect::<Vec<_>>());
    }
    let dtype = b.dtype(left);
    let scaled = |b: &mut Builder, x, factor: f64| {
        let x = b.cast(x, if dtype.is_float() { dtype.accumulator() } else { DType::F64 })?;
        b.with(BinaryOp::Mul, x, factor)
    };
    let operands = [b.widen(left)?, b.widen(weight)?];
    let product = b.op(Product::Linear, &operands)?;
    let mut sum = scaled(b, product, alpha)?;
    if let Some(bias) = bias {
        let bias = scaled(b, bias, beta)?;
        let bias = b.broadcast(bias, &b.shape(sum))?;
        sum = b.add(sum, bias)?;
    }
    b.cast(sum, dtype)
}
