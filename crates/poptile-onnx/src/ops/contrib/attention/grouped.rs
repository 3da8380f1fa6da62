//! `GroupQueryAttention`: causal attention on a cache, in which each sample has its own length.
//!
//! The total length fixes the size of the cache that is returned. The samples' lengths are data.

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure};
use poptile_ir::BinaryOp::{Add, Greater, GreaterOrEqual, Less, Min, Mul, Or, Sub};
use poptile_ir::composite::Indexing;
use poptile_ir::{Builder, CoreOp, Pads};

use super::{scale, sizes};
use crate::ops::Args;
use crate::ops::indexing::check_below;
use crate::ops::layers::attention::Operands;
use crate::ops::layers::heads;
use crate::ops::layers::rotary::Rotation;
use crate::ops::shape::parts;

pub(super) fn attention(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    refuse_other_forms(a)?;
    let (input, mut x) = (a.input(0)?, split(b, a)?);
    let ([batch, steps, _], total): (_, usize) = (sizes(b, input)?, a.known(b, 6)?);
    ensure!(steps > 0 && total >= steps, "{steps} steps do not suit a total length of {total}");
    let past = [a.optional(3), a.optional(4)];
    let kept = past[0].map_or(Ok(0), |keys| b.size(keys, 2))?;
    let capacity = total.max(kept);
    TensorType::new(DType::I64, [batch, capacity]).check_limits()?;

    // A prompt starts at 0, and may be padded on the right. Later steps end at the sample's length.
    let last = b.cast(a.input(5)?, DType::I64)?;
    let last = b.reshape(last, &[batch, 1, 1, 1])?;
    let message = "`seqlens_k` does not suit the lengths of the query and the cache";
    check_below(b, last, capacity, message)?;
    let first =
        if total == steps { b.zeros_like(last)? } else { b.with(Sub, last, steps as i64 - 1)? };
    check_below(b, first, kept + 1, message)?;
    let offsets = b.positions(x[0], 2)?;
    let rows = b.add(first, offsets)?;

    let is_interleaved = a.or("rotary_interleaved", false)?;
    // Without `do_rotary`, the tables and the positions have no effect.
    let [_, _, given] = [7, 8, 9].map(|index| a.optional(index));
    if a.or("do_rotary", false)? {
        let positions = match given {
            // Of a prompt's positions, only the very first is read.
            Some(given) if total == steps => {
                let all = b.reshape(given, &[b.ty(given).elements()])?;
                let start = b.slice(all, 0, Range::dense(0, 1))?;
                b.add(start, rows)?
            }
            given => given.unwrap_or(rows),
        };
        let positions = Some(b.reshape(positions, &[batch, steps])?);
        let (tables, size) = ([a.input(7)?, a.input(8)?], 2 * b.size(a.input(7)?, 1)?);
        for part in &mut x[..2] {
            *part = Rotation { tables, positions, size, is_interleaved }.apply(b, *part)?;
        }
    }
    for (part, past) in x[1..].iter_mut().zip(past) {
        *part = appended(b, past, *part, first, capacity)?;
    }

    let bias = bias(b, a, [rows, last], capacity)?;
    let (operands, bias) = with_sinks(b, a, x, bias)?;
    let operands = Operands::new(b, operands, b.dtype(x[0]), scale(a)?)?;
    let (y, _) = operands.attend(b, Some(bias), a.or("softcap", 0.0)?, None)?;
    Ok(vec![heads::join(b, y, input)?, x[1], x[2]])
}

fn refuse_other_forms(a: &Args) -> Result<()> {
    let advice = "export the model with a plain cache of floats";
    a.only("k_quant_type", "NONE", advice)?;
    a.only("v_quant_type", "NONE", advice)?;
    a.only("sliding_window_cache", false, advice)?;
    a.only("qk_output", 0_i64, "export the model without its scores")?;
    // It bears only on the inputs that normalize queries and keys, which are refused.
    a.ignore("qk_norm_epsilon");
    Ok(())
}

/// The heads of queries, keys and values. Without keys, all three lie in the first input.
fn split(b: &mut Builder, a: &Args) -> Result<[ValueId; 3]> {
    let (count, shared): (usize, usize) = (a.attribute("num_heads")?, a.attribute("kv_num_heads")?);
    let counts = [count, shared, shared];
    let mut x = Vec::new();
    if a.optional(1).is_some() {
        for (index, count) in counts.into_iter().enumerate() {
            x.push(heads::split(b, a.input(index)?, Some(count))?);
        }
    } else {
        let total = counts.into_iter().fold(0, usize::saturating_add);
        let all = heads::split(b, a.input(0)?, Some(total))?;
        x = parts(b, all, 1, &counts)?;
    }
    let is_self = b.size(x[0], 2)? == b.size(x[1], 2)? && b.ty(x[1]) == b.ty(x[2]);
    ensure!(is_self, "queries, keys and values must have the same steps");
    Ok([x[0], x[1], x[2]])
}

/// A cache of `capacity`: the past before `first`, then `new`, and then zeros.
fn appended(
    b: &mut Builder,
    past: Option<ValueId>,
    new: ValueId,
    first: ValueId,
    capacity: usize,
) -> Result<ValueId> {
    let (steps, mut shape) = (b.size(new, 2)?, b.shape(new));
    let all = b.op(CoreOp::Concat { axis: 2 }, &Vec::from_iter(past.into_iter().chain([new])))?;
    let (kept, places) = (b.size(all, 2)? - steps, b.counting(capacity, DType::I64, 1)?);
    let (is_past, offsets) = (b.binary(Less, places, first)?, b.sub(places, first)?);
    // The row after the new ones holds zeros.
    let offsets = b.with(Min, offsets, steps as i64)?;
    let later = b.with(Add, offsets, kept as i64)?;
    let sources = b.select(is_past, places, later)?;
    // Whole rows are picked, from the rows of all samples and heads.
    let all = b.pad(all, Pads(vec![[0, 1], [0, 0]]), 0)?;
    let (lists, length) = (shape[0] * shape[1], kept + steps + 1);
    let (table, starts) = (b.regroup(all, 0..3, &[lists * length])?, b.iota(lists)?);
    let starts = b.with(Mul, starts, length as i64)?;
    let starts = b.reshape(starts, &[shape[0], shape[1], 1, 1])?;
    let sources = b.add(starts, sources)?;
    let rows = b.op(Indexing::Gather { axis: 0 }, &[table, sources])?;
    shape[2] = capacity;
    b.reshape(rows, &shape)
}

/// The node's bias, and -inf for the keys that a query may not see. `rows` has the position of each
/// query, and `last` that of each sample's last key.
fn bias(b: &mut Builder, a: &Args, [rows, last]: [ValueId; 2], keys: usize) -> Result<ValueId> {
    let mut bias = b.scalar(0, DType::F32)?;
    if let Some(given) = a.optional(10) {
        let (given, size) = (b.cast(given, DType::F32)?, b.size(given, 3)?.min(keys));
        let given = b.slice(given, 3, Range::dense(0, size))?;
        let message = "`seqlens_k` is beyond the attention bias";
        check_below(b, last, size, message)?;
        bias = b.pad(given, Pads(vec![[0, keys - size]]), 0)?;
    }
    let (is_causal, window) = (a.or("causal", true)?, a.or("local_window_size", -1_i64)?);
    ensure!(window == -1 || (is_causal && window > 0), "`local_window_size` is {window}");
    let (columns, newest) =
        (b.iota(keys)?, if is_causal { b.binary(Min, rows, last)? } else { last });
    let mut is_hidden = b.binary(Greater, columns, newest)?;
    if window > 0 {
        let age = b.sub(rows, columns)?;
        let is_old = b.with(GreaterOrEqual, age, window)?;
        is_hidden = b.binary(Or, is_hidden, is_old)?;
    }
    b.masked(bias, is_hidden, f64::NEG_INFINITY)
}

/// A sink takes a share of each softmax and gives nothing. So it is one more key and value of zeros,
/// with its logit as the bias. That of `smooth_softmax` is 0.
fn with_sinks(
    b: &mut Builder,
    a: &Args,
    mut x: [ValueId; 3],
    bias: ValueId,
) -> Result<([ValueId; 3], ValueId)> {
    let logits = match (a.optional(11), a.or("smooth_softmax", -1_i64)?) {
        (Some(logits), _) => b.along(logits, x[0], 1)?,
        (None, 1) => b.scalar(0, DType::F32)?,
        (None, _) => return Ok((x, bias)),
    };
    let (logits, mut shape) = (b.cast(logits, DType::F32)?, b.shape(x[0]));
    let mut columns = Vec::new();
    for (part, count) in [(bias, b.size(x[1], 2)?), (logits, 1)] {
        shape[3] = count;
        columns.push(b.broadcast(part, &shape)?);
    }
    for part in &mut x[1..] {
        *part = b.pad(*part, Pads(vec![[0, 1], [0, 0]]), 0)?;
    }
    Ok((x, b.op(CoreOp::Concat { axis: 3 }, &columns)?))
}
