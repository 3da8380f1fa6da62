//! Scaled dot-product attention. Where its scores are changed or shown, it computes in `f32` at the
//! least, and rounds once.

use poptile_graph::{DType, Result, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Div, Greater, GreaterOrEqual, Mul, Sub};
use poptile_ir::composite::{Normalization, Product};
use poptile_ir::{Builder, CoreOp, Pads, UnaryOp};

use super::heads;
use crate::ops::{Args, Entry, many, op};
use crate::walk::Value;

pub(super) const OPS: &[Entry] =
    &[many("Attention", 23, attention), op("ai.onnx.preview.FlexAttention", 1, flexible)];

/// How far the scores have got. The order is that of `qk_matmul_output_mode`.
#[derive(Clone, Copy)]
pub(in crate::ops) enum Stage {
    Scaled,
    Capped,
    Biased,
    Weights,
}

/// Query, key and value with the same heads, in one dtype.
pub(in crate::ops) struct Operands {
    query: ValueId,
    key: ValueId,
    value: ValueId,
    scale: f64,
}

impl Operands {
    /// As the node of a standard op asks. With `widens`, 16-bit floats become `f32`.
    fn read(b: &mut Builder, a: &Args, x: [ValueId; 3], widens: bool) -> Result<Operands> {
        let is_double = a.maybe("softmax_precision")? == Some(DType::F64);
        let dtype = if is_double { DType::F64 } else { b.dtype(x[0]) };
        Operands::new(b, x, if widens { dtype.accumulator() } else { dtype }, a.maybe("scale")?)
    }

    pub fn new(
        b: &mut Builder,
        [query, key, value]: [ValueId; 3],
        dtype: DType,
        scale: Option<f64>,
    ) -> Result<Operands> {
        let scale = scale.unwrap_or((b.size(query, 3)? as f64).sqrt().recip());
        let (query, key, value) =
            (b.cast(query, dtype)?, b.cast(key, dtype)?, b.cast(value, dtype)?);
        Ok(Operands {
            query,
            key: heads::shared(b, key, query)?,
            value: heads::shared(b, value, query)?,
            scale,
        })
    }

    fn scores(&self, b: &mut Builder) -> Result<ValueId> {
        let (queries, keys) = (b.widen(self.query)?, b.widen(self.key)?);
        let keys = b.swap_axes(keys, 2, 3)?;
        let products = b.op(Product::MatMul, &[queries, keys])?;
        b.with(Mul, products, self.scale)
    }

    /// The mixed values, and the scores at the stage that is `shown`. A positive `cap` bounds the
    /// scores before they get their bias.
    pub fn attend(
        &self,
        b: &mut Builder,
        bias: Option<ValueId>,
        cap: f64,
        shown: Option<Stage>,
    ) -> Result<(ValueId, Option<ValueId>)> {
        if cap <= 0.0 && shown.is_none() {
            let operands =
                Vec::from_iter([self.query, self.key, self.value].into_iter().chain(bias));
            return Ok((b.op(Product::Attention { scale: self.scale.into() }, &operands)?, None));
        }
        let scores = self.scores(b)?;
        let mut capped = scores;
        if cap > 0.0 {
            capped = b.with(Div, capped, cap)?;
            capped = b.unary(UnaryOp::Tanh, capped)?;
            capped = b.with(Mul, capped, cap)?;
        }
        let biased = bias.map_or(Ok(capped), |bias| b.add(capped, bias))?;
        let weights = b.op(Normalization::SafeSoftmax { axis: 3 }, &[biased])?;
        let (values, dtype) = (b.widen(self.value)?, b.dtype(self.query));
        let mixed = b.op(Product::MatMul, &[weights, values])?;
        let shown = shown.map(|at| b.cast([scores, capped, biased, weights][at as usize], dtype));
        let shown = shown.transpose()?;
        Ok((b.cast(mixed, dtype)?, shown))
    }
}

fn attention(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let query = heads::split(b, a.input(0)?, a.maybe("q_num_heads")?)?;
    let mut present = [a.input(1)?, a.input(2)?];
    for (new, past) in present.iter_mut().zip([a.optional(4), a.optional(5)]) {
        *new = heads::split(b, *new, a.maybe("kv_num_heads")?)?;
        if let Some(past) = past {
            *new = b.op(CoreOp::Concat { axis: 2 }, &[past, *new])?;
        }
    }
    let cap = a.or("softcap", 0.0)?;
    let is_plain = cap <= 0.0 && !a.wants(3);
    let is_mixed = b.dtype(present[1]) != b.dtype(query);
    let x = Operands::read(b, a, [query, present[0], present[1]], !is_plain || is_mixed)?;
    let bias = bias(b, a, &x)?;
    let mode: usize = a.or("qk_matmul_output_mode", 0)?;
    let stage = [Stage::Scaled, Stage::Capped, Stage::Biased, Stage::Weights].get(mode).copied();
    let stage = stage.ok_or_else(|| invalid!("there is no qk_matmul_output_mode {mode}"))?;
    let (mixed, shown) = x.attend(b, bias, cap, a.wants(3).then_some(stage))?;
    let shown = shown.map(|scores| b.cast(scores, b.dtype(query))).transpose()?;
    let y = b.cast(mixed, b.dtype(query))?;
    Ok([heads::join(b, y, a.input(0)?)?].into_iter().chain(present).chain(shown).collect())
}

/// What is added to the scores: the mask, and -inf for each key that a query may not see.
fn bias(b: &mut Builder, a: &Args, x: &Operands) -> Result<Option<ValueId>> {
    let (dtype, queries, keys) = (b.dtype(x.query), b.size(x.query, 2)?, b.size(x.key, 2)?);
    // A mask of another dtype may not fit 16 bits.
    let fits = a.optional(3).is_none_or(|mask| [DType::Bool, dtype].contains(&b.dtype(mask)));
    let dtype = if fits { dtype } else { dtype.accumulator() };
    let (zero, hidden) = (b.scalar(0, dtype)?, b.scalar(f64::NEG_INFINITY, dtype)?);
    let mut bias = None;
    if let Some(mask) = a.optional(3) {
        ensure!(b.ty(mask).rank() <= 4, "the mask is {}", b.ty(mask));
        let is_flags = b.dtype(mask) == DType::Bool;
        let mut mask = if is_flags { b.select(mask, zero, hidden)? } else { b.cast(mask, dtype)? };
        // From opset 24 on, the keys beyond a short mask are hidden.
        let missing = b.shape(mask).last().map_or(0, |&size| keys.saturating_sub(size));
        if missing > 0 && (a.opset() >= 24 || missing + 1 < keys) {
            mask = b.pad(mask, Pads(vec![[0, missing]]), f64::NEG_INFINITY)?;
        }
        bias = Some(mask);
    }

    let lengths = a.optional(6).map(|lengths| b.reshape(lengths, &[b.size(x.query, 0)?, 1, 1, 1]));
    let lengths = lengths.transpose()?;
    // The position of the first query among the keys.
    let first = match (a.optional(4), lengths) {
        (Some(_), Some(_)) => return Err(invalid!("cannot take both a past and lengths")),
        (Some(past), None) => b.scalar(b.size(past, 2)? as i64, DType::I64)?,
        (None, Some(lengths)) => b.with(Sub, lengths, queries as i64)?,
        (None, None) => b.scalar(0, DType::I64)?,
    };
    let (rows, columns) = (b.positions(x.query, 2)?, b.iota(keys)?);
    let rows = b.add(rows, first)?;
    let (ahead, behind) = (b.sub(columns, rows)?, b.sub(rows, columns)?);
    let limits = [
        (ahead, if a.or("is_causal", false)? { 0 } else { -1 }),
        (ahead, a.or("right_window_size", -1_i64)?),
        (behind, a.or("left_window_size", -1_i64)?),
    ];
    let mut unseen = Vec::new();
    for (distance, limit) in limits.into_iter().filter(|&(_, limit)| limit != -1) {
        ensure!(limit >= 0, "a window's size is {limit}");
        unseen.push(b.with(Greater, distance, limit)?);
    }
    unseen.extend(lengths.map(|lengths| b.binary(GreaterOrEqual, columns, lengths)).transpose()?);
    for is_unseen in unseen {
        bias = Some(b.select(is_unseen, hidden, bias.unwrap_or(zero))?);
    }
    Ok(bias)
}

/// Attention with graphs that change the scores and the weights.
fn flexible(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let mut input = |index| heads::split(b, a.input(index)?, None);
    let inputs = [input(0)?, input(1)?, input(2)?];
    let x = Operands::read(b, a, inputs, true)?;
    let declared = a.or("softmax_precision", b.dtype(x.query))?;
    let modified = |b: &mut Builder, name: &str, value: ValueId| {
        let Some(graph) = a.maybe_subgraph(name)? else { return Ok(value) };
        let argument = b.cast(value, declared)?;
        match graph.inline(b, &[Value::Tensor(argument)])?[..] {
            [Value::Tensor(result)] if b.ty(result) == b.ty(argument) => {
                b.cast(result, b.dtype(value))
            }
            _ => Err(invalid!("`{name}` must return one {}", b.ty(argument))),
        }
    };
    let scores = x.scores(b)?;
    let scores = modified(b, "score_mod", scores)?;
    let weights = b.op(Normalization::Softmax { axis: 3 }, &[scores])?;
    let weights = modified(b, "prob_mod", weights)?;
    let mixed = b.op(Product::MatMul, &[weights, x.value])?;
    b.cast(mixed, b.dtype(inputs[2]))
}
