//! The fused ops that PyTorch's Transformer modules run as when no gradient is wanted.

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::Mul;
use poptile_ir::Builder;
use poptile_ir::composite::{Activation, Normalization, Product, Reduction};

use crate::ops::Aliasing::RowMajor;
use crate::ops::{Args, Entry, many, op};

pub(crate) const OPS: &[Entry] = &[
    many(
        "_native_multi_head_attention(Tensor query, Tensor key, Tensor value, int embed_dim, \
         int num_head, Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, \
         Tensor? mask=None, bool need_weights=True, bool average_attn_weights=True, \
         int? mask_type=None)",
        multi_head_attention,
    )
    .with(RowMajor),
    op(
        "_transformer_encoder_layer_fwd(Tensor src, int embed_dim, int num_heads, \
         Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, bool use_gelu, \
         bool norm_first, float eps, Tensor norm_weight_1, Tensor norm_bias_1, \
         Tensor norm_weight_2, Tensor norm_bias_2, Tensor ffn_weight_1, Tensor ffn_bias_1, \
         Tensor ffn_weight_2, Tensor ffn_bias_2, Tensor? mask=None, int? mask_type=None)",
        encoder_layer,
    )
    .with(RowMajor),
];

/// The `mask_type` of a mask `[batch, keys]`. Any other mask broadcasts to the scores.
const PADDING_MASK: i64 = 1;

fn multi_head_attention(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let inputs = [a.this()?, a.tensor("key")?, a.tensor("value")?];
    let (wants_weights, is_averaged) = (a.get("need_weights")?, a.get("average_attn_weights")?);
    let (output, weights) = attend(b, a, inputs, a.get("num_head")?, wants_weights)?;
    let weights = match weights.filter(|_| wants_weights) {
        Some(weights) if is_averaged => {
            b.op(Reduction::ReduceMean { axes: vec![1], keep: false }, &[weights])?
        }
        Some(weights) => weights,
        None => a.unused(b, 1, "absent weights", TensorType::new(b.dtype(output), [0]))?,
    };
    Ok(vec![output, weights])
}

/// The projected attention of a query, a key and a value, and its weights if they were needed.
fn attend(
    b: &mut Builder,
    a: &Args,
    inputs: [ValueId; 3],
    heads: usize,
    wants_weights: bool,
) -> Result<(ValueId, Option<ValueId>)> {
    let ty = b.ty(inputs[0]).clone();
    let [batch, length, width] = ty.shape[..] else {
        return Err(invalid!("{ty} is not a batch of sequences"));
    };
    ensure!(inputs.iter().all(|&x| *b.ty(x) == ty), "the query, key and value must be alike");
    let suits = width == a.get::<usize>("embed_dim")? && heads > 0 && width.is_multiple_of(heads);
    ensure!(suits, "{ty} does not have `embed_dim` features in {heads} equal heads");
    let (weight, bias) = (a.tensor("qkv_weight")?, a.tensor("qkv_bias")?);
    let suits = b.shape(weight) == [3 * width, width] && b.shape(bias) == [3 * width];
    ensure!(suits, "{} and {} are not three projections of {ty}", b.ty(weight), b.ty(bias));
    let mut project = |part: usize| {
        let rows = Range::dense(part * width, width);
        let (weight, bias) = (b.slice(weight, 0, rows)?, b.slice(bias, 0, rows)?);
        let projected = b.op(Product::Linear, &[inputs[part], weight, bias])?;
        let by_head = b.reshape(projected, &[batch, length, heads, width / heads])?;
        b.swap_axes(by_head, 1, 2)
    };
    let [query, key, value] = [project(0)?, project(1)?, project(2)?];

    let (scale, hidden) = (1.0 / ((width / heads) as f64).sqrt(), hidden_keys(b, a)?);
    let (mixed, weights) = if hidden.is_none() && !wants_weights {
        (b.op(Product::Attention { scale: scale.into() }, &[query, key, value])?, None)
    } else {
        // Here a row that is hidden whole gives NaN, unlike in `Attention`.
        let (query, keys) = (b.with(Mul, query, scale)?, b.swap_axes(key, 2, 3)?);
        let mut scores = b.op(Product::MatMul, &[query, keys])?;
        if let Some(hidden) = hidden {
            let hidden = b.broadcast(hidden, &b.shape(scores))?;
            scores = b.masked(scores, hidden, f64::NEG_INFINITY)?;
        }
        let weights = b.op(Normalization::Softmax { axis: 3 }, &[scores])?;
        (b.op(Product::MatMul, &[weights, value])?, Some(weights))
    };
    let mixed = b.swap_axes(mixed, 1, 2)?;
    let mixed = b.reshape(mixed, &ty.shape)?;
    Ok((linear(b, a, mixed, ["proj_weight", "proj_bias"])?, weights))
}

/// Any element of the mask that is not 0 hides a key, even if it is a finite float.
fn hidden_keys(b: &mut Builder, a: &Args) -> Result<Option<ValueId>> {
    let is_padding = a.get::<Option<i64>>("mask_type")? == Some(PADDING_MASK);
    let Some(mask) = a.optional("mask")? else { return Ok(None) };
    let hidden = b.cast(mask, DType::Bool)?;
    match b.shape(hidden)[..] {
        [batch, keys] if is_padding => b.reshape(hidden, &[batch, 1, 1, keys]).map(Some),
        _ => Ok(Some(hidden)),
    }
}

fn linear(b: &mut Builder, a: &Args, x: ValueId, [weight, bias]: [&str; 2]) -> Result<ValueId> {
    b.op(Product::Linear, &[x, a.tensor(weight)?, a.tensor(bias)?])
}

fn encoder_layer(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = residual(b, a, a.this()?, ["norm_weight_1", "norm_bias_1"], |b, x| {
        Ok(attend(b, a, [x; 3], a.get("num_heads")?, false)?.0)
    })?;
    residual(b, a, x, ["norm_weight_2", "norm_bias_2"], |b, x| {
        let wide = linear(b, a, x, ["ffn_weight_1", "ffn_bias_1"])?;
        let gelu = Activation::Gelu { approximate: false };
        let active = b.op(if a.get("use_gelu")? { gelu } else { Activation::Relu }, &[wide])?;
        linear(b, a, active, ["ffn_weight_2", "ffn_bias_2"])
    })
}

/// `x + block(norm(x))` with `norm_first`, or else `norm(x + block(x))`.
fn residual(
    b: &mut Builder,
    a: &Args,
    x: ValueId,
    [scale, bias]: [&str; 2],
    block: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let norm = |b: &mut Builder, x| {
        let op = Normalization::LayerNormalization { axis: 2, epsilon: a.real("eps")? };
        b.op(op, &[x, a.tensor(scale)?, a.tensor(bias)?])
    };
    let is_norm_first: bool = a.get("norm_first")?;
    let input = if is_norm_first { norm(b, x)? } else { x };
    let change = block(b, input)?;
    let sum = b.add(x, change)?;
    if is_norm_first { Ok(sum) } else { norm(b, sum) }
}
