//! Matrix products and attention.

use poptile_graph::{DType, Result, Scalar, ValueId, ensure};
use poptile_ir::BinaryOp::{LessOrEqual, Mul};
use poptile_ir::Builder;
use poptile_ir::composite::Product;

use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::promotion::{Operand, unify, widened};
use crate::ops::shape::assembly::diagonal_mask;
use crate::ops::shape::view::unsqueeze;
use crate::ops::{Args, Entry, in_training_mode, op};

pub(crate) const OPS: &[Entry] = &[
    op("linear(Tensor input, Tensor weight, Tensor? bias=None)", |b, a| {
        let operands = [a.this()?, a.tensor("weight")?].into_iter().chain(a.optional("bias")?);
        b.op(Product::Linear, &operands.collect::<Vec<_>>())
    })
    .with(RowMajor),
    op("matmul(Tensor self, Tensor other)", |b, a| {
        b.op(Product::MatMul, &[a.this()?, a.tensor("other")?])
    })
    .with(RowMajor),
    op("mm(Tensor self, Tensor mat2)", |b, a| product(b, a, [("self", 2), ("mat2", 2)]))
        .with(RowMajor),
    op("bmm(Tensor self, Tensor mat2)", |b, a| product(b, a, [("self", 3), ("mat2", 3)]))
        .with(RowMajor),
    op("mv(Tensor self, Tensor vec)", |b, a| product(b, a, [("self", 2), ("vec", 1)])),
    op("dot(Tensor self, Tensor tensor)", |b, a| product(b, a, [("self", 1), ("tensor", 1)])),
    op("outer(Tensor self, Tensor vec2)", |b, a| {
        let [x, y] = factors(b, a, [("self", 1), ("vec2", 1)])?;
        let column = unsqueeze(b, x, 1)?;
        let [x, y] = unify(b, [column, y].map(Operand::Tensor))?;
        b.mul(x, y)
    }),
    op("addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1)", |b, a| {
        add_product(b, a, [("mat1", 2), ("mat2", 2)])
    })
    .with(RowMajor),
    op(
        "baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1)",
        |b, a| add_product(b, a, [("batch1", 3), ("batch2", 3)]),
    )
    .with(RowMajor),
    op(
        "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, \
         Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, float? scale=None, \
         bool enable_gqa=False)",
        attention,
    )
    .with(AnyLayout),
];

/// The names of two arguments, each with the rank that it must have.
type Factors = [(&'static str, usize); 2];

fn factors(b: &Builder, a: &Args, names: Factors) -> Result<[ValueId; 2]> {
    let factor = |(name, rank): (&str, usize)| {
        let x = a.tensor(name)?;
        ensure!(b.ty(x).rank() == rank, "`{name}` is {}, but must have {rank} axes", b.ty(x));
        Ok(x)
    };
    Ok([factor(names[0])?, factor(names[1])?])
}

fn product(b: &mut Builder, a: &Args, names: Factors) -> Result<ValueId> {
    b.op(Product::MatMul, &factors(b, a, names)?)
}

/// `beta · self + alpha · product`. With a `beta` of 0, not even a NaN in `self` counts.
fn add_product(b: &mut Builder, a: &Args, names: Factors) -> Result<ValueId> {
    let (bias, [x, y]) = (a.this()?, factors(b, a, names)?);
    let (beta, alpha): (Scalar, Scalar) = (a.get("beta")?, a.get("alpha")?);
    let (dtype, is_plain) = (b.dtype(x), beta.to_f64() == 1.0 && alpha.to_f64() == 1.0);
    if is_plain && b.ty(y).rank() == 2 && dtype != dtype.accumulator() {
        // `Linear` adds the bias before it rounds.
        let weight = b.transpose(y, &[1, 0])?;
        return b.op(Product::Linear, &[x, weight, bias]);
    }
    ensure!(b.dtype(bias) == dtype, "cannot add {} to a product of {dtype}", b.ty(bias));
    let product = b.op(Product::MatMul, &[x, y])?;
    let sum = widened(b, [bias, product].map(Operand::Tensor), dtype, |b, [bias, product]| {
        let mut scale = |x, by: Scalar| if by.to_f64() == 1.0 { Ok(x) } else { b.with(Mul, x, by) };
        let product = scale(product, alpha)?;
        if beta.to_f64() == 0.0 {
            return Ok(product);
        }
        let bias = scale(bias, beta)?;
        b.add(product, bias)
    })?;
    ensure!(b.ty(sum) == b.ty(product), "{} is larger than the product", b.ty(bias));
    Ok(sum)
}

fn attention(b: &mut Builder, a: &Args) -> Result<ValueId> {
    if a.get::<f64>("dropout_p")? != 0.0 {
        return Err(in_training_mode());
    }
    let (query, mut key, mut value) = (a.this()?, a.tensor("key")?, a.tensor("value")?);
    let dtype = b.dtype(query);
    let suits = |x| b.ty(x).rank() >= 2 && b.dtype(x) == dtype;
    ensure!([query, key, value].into_iter().all(suits), "takes matrices of one dtype");
    let from_end = |b: &Builder, x, back: usize| b.ty(x).shape[b.ty(x).rank() - back];
    if a.get("enable_gqa")? {
        (key, value) = (share_heads(b, key, query)?, share_heads(b, value, query)?);
    }

    let mut mask = a.optional("attn_mask")?;
    if a.get("is_causal")? {
        ensure!(mask.is_none(), "takes a mask or is causal, not both");
        let lengths = [from_end(b, query, 2), from_end(b, key, 2)];
        mask = Some(diagonal_mask(b, lengths, LessOrEqual, 0)?);
    }
    if let Some(visible) = mask.filter(|&mask| b.dtype(mask) == DType::Bool) {
        let (zero, hidden) = (b.scalar(0, dtype)?, b.scalar(f64::NEG_INFINITY, dtype)?);
        mask = Some(b.select(visible, zero, hidden)?);
    }
    let scale = a.get::<Option<f64>>("scale")?;
    let scale = scale.unwrap_or(1.0 / (from_end(b, query, 1) as f64).sqrt()).into();
    b.op(
        Product::Attention { scale },
        &[query, key, value].into_iter().chain(mask).collect::<Vec<_>>(),
    )
}

/// Repeats each head of `x` for the heads of `query` that share it.
fn share_heads(b: &mut Builder, x: ValueId, query: ValueId) -> Result<ValueId> {
    let (mut shape, wanted) = (b.shape(x), b.shape(query));
    ensure!(shape.len() >= 3 && wanted.len() >= 3, "grouped attention needs an axis of heads");
    let (axis, heads) = (shape.len() - 3, wanted[wanted.len() - 3]);
    let groups = shape[axis];
    ensure!(
        groups > 0 && heads.is_multiple_of(groups),
        "{heads} heads do not make {groups} groups"
    );
    let spaced = unsqueeze(b, x, axis + 1)?;
    let mut repeated = b.shape(spaced);
    repeated[axis + 1] = heads / groups;
    let repeated = b.broadcast(spaced, &repeated)?;
    shape[axis] = heads;
    b.reshape(repeated, &shape)
}
