//! Linear attention: each head keeps a matrix that maps keys to values, and updates it at each step.

use poptile_graph::{Result, TensorType, ValueId, ensure};
use poptile_ir::composite::Product;
use poptile_ir::{BinaryOp, Builder, LoopInputs, LoopOutputs, UnaryOp};

use super::{heads, repeated};
use crate::ops::{Args, Entry, many};

pub(super) const OPS: &[Entry] = &[many("LinearAttention", 27, attention)];

/// `[batch, steps, heads · size]` as `[steps, batch, heads, 1, size]`, widened.
fn rows(b: &mut Builder, x: ValueId, count: usize) -> Result<ValueId> {
    let x = heads::split(b, x, Some(count))?;
    let x = b.transpose(x, &[2, 0, 1, 3])?;
    let x = b.regroup(x, 3..3, &[1])?;
    b.widen(x)
}

fn attention(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    // It is a hint for kernels that take several steps at once.
    a.ignore("chunk_size");
    let (readers, writers): (usize, usize) =
        (a.attribute("q_num_heads")?, a.attribute("kv_num_heads")?);
    let states = a.or("v_num_heads", 0_usize)?.max(writers);
    let reads = readers.max(states);
    let suits = writers > 0
        && [readers, states]
            .iter()
            .all(|&count| count.is_multiple_of(writers) && reads.is_multiple_of(count));
    ensure!(suits, "{readers} query, {writers} key and {states} value heads do not go together");
    let rules = [
        ("gated_delta", [true, true]),
        ("linear", [false, false]),
        ("gated", [true, false]),
        ("delta", [false, true]),
    ];
    let [is_gated, is_delta] = a.choice("update_rule", &rules)?;

    let (query, key) = (rows(b, a.input(0)?, readers)?, rows(b, a.input(1)?, writers)?);
    let (query, key) =
        (repeated(b, query, 2, reads / readers)?, repeated(b, key, 2, states / writers)?);
    let (value, mut shape) = (rows(b, a.input(2)?, states)?, b.shape(query));
    let (steps, batch, size, width) = (shape[0], shape[1], shape[4], b.size(value, 4)?);
    // The queries that share a state are the rows of one matrix.
    (shape[2], shape[3]) = (states, reads / states);
    let mut scanned = vec![b.reshape(query, &shape)?, key, value];
    if is_gated {
        let decay = rows(b, a.input(4)?, states)?;
        let decay = b.swap_axes(decay, 3, 4)?;
        scanned.push(b.unary(UnaryOp::Exp, decay)?);
    }
    if is_delta {
        let rate = a.input(5)?;
        scanned.push(rows(b, rate, b.size(rate, 2)?)?);
    }
    let dtype = b.dtype(a.input(0)?);
    let past = a
        .optional(3)
        .map_or_else(|| b.full(0, &TensorType::new(dtype, [batch, states, size, width])), Ok)?;

    let operands = LoopInputs { carried: &[b.widen(past)?], fixed: &[], scanned: &scanned };
    let results = b.repeat(steps, false, operands, |b, LoopInputs { carried, scanned, .. }| {
        let (key, mut value) = (scanned[1], scanned[2]);
        let state = if is_gated { b.mul(carried[0], scanned[3])? } else { carried[0] };
        if is_delta {
            let known = b.op(Product::MatMul, &[key, state])?;
            let news = b.sub(value, known)?;
            value = b.mul(news, scanned[scanned.len() - 1])?;
        }
        let column = b.swap_axes(key, 2, 3)?;
        let change = b.mul(column, value)?;
        let state = b.add(state, change)?;
        let read = b.op(Product::MatMul, &[scanned[0], state])?;
        Ok(LoopOutputs {
            carried: vec![state],
            stacked: [read].into_iter().chain(a.wants(2).then_some(state)).collect(),
        })
    })?;

    let scale = Some(a.or("scale", 0.0)?).filter(|&scale| scale != 0.0);
    let y =
        b.with(BinaryOp::Mul, results.stacked[0], scale.unwrap_or((size as f64).sqrt().recip()))?;
    let y = b.swap_axes(y, 0, 1)?;
    let y = b.reshape(y, &[batch, steps, reads * width])?;
    let mut outputs = vec![b.cast(y, dtype)?, b.cast(results.carried[0], b.dtype(past))?];
    if let Some(&all) = results.stacked.get(1) {
        let all = b.swap_axes(all, 0, 1)?;
        outputs.push(b.cast(all, b.dtype(past))?);
    }
    Ok(outputs)
}
