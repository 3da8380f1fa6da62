//! Products, convolutions and activations with a neighbour folded in.

use poptile_graph::{Result, ValueId, ensure, invalid};
use poptile_ir::composite::{Activation, Product};
use poptile_ir::{BinaryOp, Builder};

use super::biased;
use crate::ops::layers::named_activation::Function;
use crate::ops::layers::product::gemm;
use crate::ops::pointwise::{selu, swish, widened};
use crate::ops::spatial::convolve;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("com.microsoft.FusedConv", 1, conv),
    op("com.microsoft.FusedGemm", 1, fused_gemm),
    op("com.microsoft.FusedMatMul", 1, matmul),
    op("com.microsoft.TransposeMatMul", 1, matmul),
    op("com.microsoft.Gelu", 1, |b, a| gelu(b, a, None, false)),
    op("com.microsoft.BiasGelu", 1, |b, a| gelu(b, a, Some(a.input(1)?), false)),
    op("com.microsoft.FastGelu", 1, |b, a| gelu(b, a, a.optional(1), true)),
    op("com.microsoft.QuickGelu", 1, |b, a| swish(b, a.input(0)?, a.or("alpha", 1.702)?)),
];

fn gelu(b: &mut Builder, a: &Args, bias: Option<ValueId>, approximate: bool) -> Result<ValueId> {
    widened(b, a.input(0)?, |b, x| {
        let x = biased(b, x, bias)?;
        b.op(Activation::Gelu { approximate }, &[x])
    })
}

/// The activation of a convolution plus the fourth input.
fn conv(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let y = convolve(b, a, &a.two_or_three()?)?;
    let y = biased(b, y, a.optional(3))?;
    let numbers: Vec<f64> = a.or("activation_params", Vec::new())?;
    match (a.maybe("activation")?, &numbers[..]) {
        (None, []) => Ok(y),
        (None, _) => Err(invalid!("`activation_params` needs an activation")),
        (Some("Clip"), &[min, max]) => {
            b.op(Activation::HardTanh { min: min.into(), max: max.into() }, &[y])
        }
        (Some("HardSwish"), []) => b.op(Activation::HardSwish, &[y]),
        (Some(name), _) => {
            ensure!(numbers.len() <= 2, "`activation_params` has too many numbers");
            activated(b, y, name, [numbers.first().copied(), numbers.get(1).copied()])
        }
    }
}

fn fused_gemm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (y, alpha) = (gemm(b, a)?, a.maybe("activation_alpha")?);
    match a.maybe("activation")? {
        None => Ok(y),
        Some("Selu") => b.op(selu(alpha, a.maybe("activation_gamma")?), &[y]),
        Some(name) => activated(b, y, name, [alpha, a.maybe("activation_beta")?]),
    }
}

fn activated(
    b: &mut Builder,
    x: ValueId,
    name: &str,
    numbers: [Option<f64>; 2],
) -> Result<ValueId> {
    let [mut alphas, mut betas] = numbers.map(Option::into_iter);
    let function = Function::named(name, &mut alphas, &mut betas)?;
    ensure!(alphas.chain(betas).next().is_none(), "the activation `{name}` has too many numbers");
    widened(b, x, |b, x| function.apply(b, x))
}

/// `alpha · left · right`. With `transBatch`, an operand's first axis is that of its rows.
fn matmul(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let mut operands = [a.input(0)?, a.input(1)?];
    for (x, side) in operands.iter_mut().zip(["A", "B"]) {
        let mut order: Vec<_> = (0..b.ty(*x).rank()).collect();
        let rank = order.len();
        if a.or(&format!("transBatch{side}"), false)? {
            ensure!(rank > 2, "{} has no batch to transpose", b.ty(*x));
            order[..rank - 1].rotate_left(1);
        }
        if a.or(&format!("trans{side}"), false)? && rank > 1 {
            order.swap(rank - 2, rank - 1);
        }
        *x = b.transpose(*x, &order)?;
    }
    let alpha = a.or("alpha", 1.0)?;
    if alpha == 1.0 {
        return b.op(Product::MatMul, &operands);
    }
    // The product alone might overflow 16 bits.
    widened(b, operands[0], |b, left| {
        let right = b.widen(operands[1])?;
        let product = b.op(Product::MatMul, &[left, right])?;
        b.with(BinaryOp::Mul, product, alpha)
    })
}
