//! Matrix products.

use poptile_graph::{DType, Result, ValueId, ensure, invalid};
use poptile_ir::composite::{Indexing, Product, Solver};
use poptile_ir::{BinaryOp, Builder};

use crate::ops::pointwise::widened;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("MatMul", 1, |b, a| b.op(Product::MatMul, &[a.input(0)?, a.input(1)?])),
    op("Det", 11, determinant),
    op("Gemm", 6, gemm),
    op("GroupedMatMul", 29, grouped),
    op("Einsum", 12, |b, a| {
        let (first, equation) = (a.input(0)?, a.attribute::<&str>("equation")?.to_owned());
        let sums = b.op(Product::Einsum { equation, path: Vec::new() }, &a.inputs_from(0)?)?;
        b.cast(sums, b.dtype(first))
    }),
];

/// `alpha · left · right + beta · bias`
pub(in crate::ops) fn gemm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (left, right) = (a.input(0)?, a.input(1)?);
    // From opset 29 on, the left may be a vector or a batch.
    let rank = b.ty(left).rank();
    let are_matrices = (rank == 2 || a.opset() >= 29) && b.ty(right).rank() == 2;
    ensure!(are_matrices, "{} and {} must be matrices", b.ty(left), b.ty(right));
    if a.opset() < 7 {
        a.ignore("broadcast");
    }
    let is_transposed = a.or("transA", false)? && rank > 1;
    let left = if is_transposed { b.swap_axes(left, rank - 2, rank - 1)? } else { left };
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

/// Each row times the matrices that it selects, plus their biases.
fn grouped(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, groups) = (a.input(0)?, a.input(2)?);
    let suits = b.ty(x).rank() == 2 && b.ty(groups).rank() == 2;
    ensure!(suits, "{} and {} must be matrices", b.ty(x), b.ty(groups));
    let selected = |b: &mut Builder, all| {
        let picked = b.op(Indexing::Gather { axis: 0 }, &[all, groups])?;
        b.widen(picked)
    };
    let equation = if a.or("transB", false)? { "mk,msnk->msn" } else { "mk,mskn->msn" }.to_owned();
    let operands = [b.widen(x)?, selected(b, a.input(1)?)?];
    let mut y = b.op(Product::Einsum { equation, path: Vec::new() }, &operands)?;
    if let Some(biases) = a.optional(3) {
        let biases = selected(b, biases)?;
        y = b.add(y, biases)?;
    }
    b.cast(y, b.dtype(x))
}

fn determinant(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, shape) = (a.input(0)?, b.shape(a.input(0)?));
    let square = shape.split_last_chunk().filter(|(_, [rows, columns])| rows == columns);
    let (batch, &[side, _]) =
        square.ok_or_else(|| invalid!("{} are not square matrices", b.ty(x)))?;
    widened(b, x, |b, x| {
        let matrices = b.reshape(x, &[batch.iter().product(), side, side])?;
        let [lu, pivots, places] = b.op_with_results(Solver::Lu, &[matrices])?;
        let determinants = b.op(Solver::Det, &[matrices, lu, pivots, places])?;
        b.reshape(determinants, batch)
    })
}
