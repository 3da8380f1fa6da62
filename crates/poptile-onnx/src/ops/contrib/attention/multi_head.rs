//! `MultiHeadAttention`, and the two ops that first project one input to queries, keys and values.

use poptile_graph::{Range, Result, ValueId, ensure, unsupported};
use poptile_ir::composite::Product;
use poptile_ir::{Builder, CoreOp};

use super::mask::Scores;
use super::{scale, sizes};
use crate::ops::Args;
use crate::ops::contrib::biased;
use crate::ops::contrib::integer_products::scaled;
use crate::ops::layers::attention::{Operands, Stage};
use crate::ops::layers::heads;
use crate::ops::layers::quantization::matmul;
use crate::ops::shape::parts;

/// What a node has besides its queries, keys and values.
struct Extras {
    past: Option<[ValueId; 2]>,
    mask: Option<ValueId>,
    bias: Option<ValueId>,
}

/// `Attention`
pub(super) fn projected(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let weight = b.swap_axes(a.input(1)?, 0, 1)?;
    let operands = Vec::from_iter([a.input(0)?, weight].into_iter().chain(a.optional(2)));
    let joined = b.op(Product::Linear, &operands)?;
    packed(b, a, joined, [a.optional(3), a.optional(4), a.optional(5)])
}

/// `QAttention`, of which only the projection is quantized.
pub(super) fn quantized(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let sums = matmul(b, a, [0, 6], [1, 7])?;
    let joined = scaled(b, sums, [a.input(3)?, a.input(4)?], Some(a.input(2)?))?;
    packed(b, a, joined, [a.optional(5), a.optional(8), None])
}

/// Queries, keys and values lie side by side in `joined`. The past stacks its keys on its values,
/// and so does the second result.
fn packed(
    b: &mut Builder,
    a: &Args,
    joined: ValueId,
    [mask, past, bias]: [Option<ValueId>; 3],
) -> Result<Vec<ValueId>> {
    let advice = "ONNX Runtime has that for GPUs alone; optimize the model for the CPU";
    a.only("do_rotary", false, advice)?;
    a.only("past_present_share_buffer", false, advice)?;
    let widths: Vec<usize> = a.or("qkv_hidden_sizes", vec![sizes(b, joined)?[2] / 3; 3])?;
    ensure!(widths.len() == 3, "`qkv_hidden_sizes` must have three numbers");
    let x = parts(b, joined, 2, &widths)?;
    let mut unstacked = |past: ValueId| -> Result<_> {
        ensure!(b.ty(past).rank() == 5, "the past is {}, but must have five axes", b.ty(past));
        let halves = parts(b, past, 0, &[1, 1])?;
        Ok([b.regroup(halves[0], 0..1, &[])?, b.regroup(halves[1], 0..1, &[])?])
    };
    let extras = Extras { past: past.map(&mut unstacked).transpose()?, mask, bias };
    let mut results = attend(b, a, [x[0], x[1], x[2]], extras, None)?;
    let present = results.split_off(1);
    if a.wants(1) {
        let halves = [b.copies(present[0], 0, 1)?, b.copies(present[1], 0, 1)?];
        results.push(b.op(CoreOp::Concat { axis: 0 }, &halves)?);
    }
    Ok(results)
}

/// `MultiHeadAttention`. Keys and values of four axes are a cache, which has its bias already.
pub(super) fn separate(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let is_packed = (0..2).filter_map(|index| a.optional(index)).any(|x| b.ty(x).rank() == 5);
    if is_packed {
        return Err(unsupported!("packed inputs are for GPUs; optimize the model for the CPU"));
    }
    let mut x = [a.input(0)?, a.input(1)?, a.input(2)?];
    let width = sizes(b, x[0])?[2];
    if let Some(bias) = a.optional(3) {
        let rest = b.size(bias, 0)?.saturating_sub(2 * width);
        for (index, size) in [width, width, rest].into_iter().enumerate() {
            if b.ty(x[index]).rank() == 3 {
                let part = b.slice(bias, 0, Range::dense(index * width, size))?;
                x[index] = biased(b, x[index], Some(part))?;
            }
        }
    }
    let past = a.optional(6).map(|keys| a.input(7).map(|values| [keys, values])).transpose()?;
    let extras = Extras { past, mask: a.optional(4), bias: a.optional(5) };
    attend(b, a, x, extras, a.wants(3).then_some(Stage::Biased))
}

/// The result, all keys, all values, and the scores if they are `shown`.
fn attend(
    b: &mut Builder,
    a: &Args,
    inputs: [ValueId; 3],
    Extras { past, mask, bias }: Extras,
    shown: Option<Stage>,
) -> Result<Vec<ValueId>> {
    let mut x = inputs;
    for part in &mut x {
        *part = heads::split(b, *part, Some(a.attribute("num_heads")?))?;
    }
    let new = b.size(x[1], 2)?;
    for (part, past) in x[1..].iter_mut().zip(past.into_iter().flatten()) {
        *part = b.op(CoreOp::Concat { axis: 2 }, &[past, *part])?;
    }
    let ([batch, queries, _], keys) = (sizes(b, inputs[0])?, b.size(x[1], 2)?);
    let bias = Scores { batch, queries, keys, past: keys - new }.bias(b, a, mask, bias)?;
    let (y, scores) = Operands::new(b, x, b.dtype(x[0]), scale(a)?)?.attend(b, bias, 0.0, shown)?;
    Ok([heads::join(b, y, inputs[0])?, x[1], x[2]].into_iter().chain(scores).collect())
}
