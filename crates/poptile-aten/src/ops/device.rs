//! Control flow and effects: mostly Poptile's own ops, which the functions that PopTorch offers
//! inside `forward` record.

use poptile_graph::{DType, Range, Result, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Equal, Max, Min, Mul, NotEqual};
use poptile_ir::composite::{Activation, Annotation, Indexing, Product};
use poptile_ir::{Builder, CoreOp, Graph, Loop, Op};

use super::Aliasing::{AnyLayout, RowMajor, View};
use super::pointwise::marks::regardless;
use super::positions::leading;
use super::{Args, Entry, many, op};

pub(crate) const HOST_CALL: &str = "poptile.host_call";

/// The ops that are effects without writing to a tensor.
pub(crate) const EFFECTS: &[&str] = &[
    HOST_CALL,
    "poptile.objective",
    "poptile.forbid_gradient",
    "_assert_async",
    "_linalg_check_errors",
];

pub(super) const OPS: &[Entry] = &[
    // The body takes all the operands, and returns the next values of the first few.
    many("poptile.for_loop(Tensor[] operands, int count)", |b, a| {
        let (op, [body]) = (Op::Repeat(Loop::times(a.get("count")?)), a.regions()?);
        Ok(b.node(op, &a.tensors("operands")?, vec![body.clone()])?.to_vec())
    })
    .with(AnyLayout),
    // The body takes all the operands, and returns the next condition and then the next values of
    // the first few.
    many("poptile.while_loop(Tensor condition, Tensor[] operands)", while_loop).with(AnyLayout),
    many("poptile.cond(Tensor condition, Tensor[] then, Tensor[] otherwise)", branch).with(AnyLayout),
    many("poptile.host_call(Tensor[] operands, str function, Type[] results)", |b, a| {
        let op = Op::HostCall { function: a.get("function")?, results: a.get("results")? };
        Ok(b.node(op, &a.tensors("operands")?, Vec::new())?.to_vec())
    })
    .with(AnyLayout),
    // `values` come back with the region as their gradient.
    many("poptile.custom_gradient(Tensor[] values, Tensor[] inputs, Tensor[] saved)", |b, a| {
        let (values, [backward]) = (a.tensors("values")?, a.regions()?);
        let operands = [&values[..], &a.tensors("inputs")?, &a.tensors("saved")?].concat();
        let op = Op::CustomGradient { results: values.len() };
        Ok(b.node(op, &operands, vec![backward.clone()])?.to_vec())
    })
    .with(AnyLayout),
    many("_assert_async(Tensor self, str assert_msg='an assertion has failed')", |b, a| {
        let fails = b.with(Equal, a.this()?, 0)?;
        b.check(fails, &a.get::<String>("assert_msg")?).map(|()| Vec::new())
    }),
    many("poptile.objective(Tensor self)", |b, a| {
        Ok(b.node(Op::Objective, &[a.this()?], Vec::new())?.to_vec())
    }),
    op("poptile.loss(Tensor self)", |b, a| b.op(Annotation::ComposedLoss, &[a.this()?])).with(View),
    // The check never fails. As an effect, it keeps the annotation in the graph.
    many("poptile.forbid_gradient(Tensor self, str message)", |b, a| {
        let message: String = a.get("message")?;
        let fault = b.op(Annotation::ForbidGradient { message: message.clone() }, &[a.this()?])?;
        Ok(b.node(Op::Check { message }, &[fault], Vec::new())?.to_vec())
    }),
    many("poptile.all_or_no_gradients(Tensor[] values, str message)", |b, a| {
        let op = Annotation::AllOrNoGradients { message: a.get("message")? };
        Ok(b.node(op.into(), &a.tensors("values")?, Vec::new())?.to_vec())
    })
    .with(AnyLayout),
    op("poptile.replace_value(Tensor self, Tensor value)", |b, a| {
        b.op(Annotation::ReplaceValue, &[a.this()?, a.tensor("value")?])
    }),
    op("poptile.regardless(Tensor self, Tensor source)", |b, a| {
        regardless(b, a.this()?, a.tensor("source")?)
    }),
    op("poptile.nop(Tensor self)", |b, a| b.op(Activation::Identity, &[a.this()?])),
    op("poptile.checkpoint(Tensor self)", |b, a| b.op(CoreOp::Checkpoint, &[a.this()?])).with(View),
    op("poptile.set_available_memory(Tensor self, Scalar proportion)", |b, a| {
        b.op(Annotation::AvailableMemory { proportion: a.get("proportion")? }, &[a.this()?])
    })
    .with(View),
    op("poptile.dynamic_slice(Tensor self, int dim, Tensor start, int size, int step)", slice).with(AnyLayout),
    op("poptile.dynamic_update(Tensor self, Tensor src, int dim, Tensor start, int size)", update),
    op(
        "poptile.serialized_matmul(Tensor self, Tensor other, str mode, int factor, bool keep_precision)",
        serialized_product,
    )
    .with(RowMajor),
];

/// Each side has operands of its own, where `If` gives all of them to both.
fn branch(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (then, otherwise, [first, second]) =
        (a.tensors("then")?, a.tensors("otherwise")?, a.regions()?);
    let all = [&then[..], &otherwise].concat();
    let widened = |side: &Graph, taken: std::ops::Range<usize>| {
        b.region(&all, |b, inputs| b.inline(side, &inputs[taken]))
    };
    let regions = vec![widened(first, 0..then.len())?, widened(second, then.len()..all.len())?];
    let condition = truth(b, a.this()?)?;
    Ok(b.node(Op::If, &[&[condition], &all[..]].concat(), regions)?.to_vec())
}

fn while_loop(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (operands, [body]) = (a.tensors("operands")?, a.regions()?);
    let body = b.region(&operands, |b, inputs| {
        let mut outputs = b.inline(body, inputs)?;
        if let Some(next) = outputs.first_mut() {
            *next = truth(b, *next)?;
        }
        Ok(outputs)
    })?;
    let condition = truth(b, a.this()?)?;
    Ok(b.node(Op::While, &[&[condition], &operands[..]].concat(), vec![body])?.to_vec())
}

/// Whether a condition of any dtype is not 0.
fn truth(b: &mut Builder, condition: ValueId) -> Result<ValueId> {
    if b.dtype(condition) == DType::Bool { Ok(condition) } else { b.with(NotEqual, condition, 0) }
}

/// The axis, and `start` as a scalar. A window that does not lie on the axis stops the call.
fn window(b: &mut Builder, a: &Args) -> Result<(usize, ValueId, usize)> {
    let (x, start, size) = (a.this()?, a.tensor("start")?, a.get("size")?);
    let axis = a.axis("dim", b.ty(x).rank())?;
    let is_index = b.dtype(start).is_integer() && b.ty(start).elements() == 1;
    ensure!(is_index, "`start` is {}, but must be one integer", b.ty(start));
    let last = b.size(x, axis)?.checked_sub(size);
    let last = last
        .ok_or_else(|| invalid!("{size} elements are more than axis {axis} of {} has", b.ty(x)))?;
    let (starts, start) = (b.iota(last + 1)?, b.reshape(start, &[])?);
    Ok((axis, b.op(Indexing::Gather { axis: 0 }, &[starts, start])?, size))
}

fn slice(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let ((axis, start, size), step) = (window(b, a)?, a.get::<usize>("step")?);
    ensure!(step > 0, "`step` must be positive");
    let counts = b.iota(size.div_ceil(step))?;
    let offsets = b.with(Mul, counts, step as i64)?;
    let positions = b.add(offsets, start)?;
    b.op(Indexing::Gather { axis }, &[a.this()?, positions])
}

fn update(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, source, (axis, start, size)) = (a.this()?, a.tensor("src")?, window(b, a)?);
    let mut wanted = b.ty(x).clone();
    let length = std::mem::replace(&mut wanted.shape[axis], size);
    ensure!(*b.ty(source) == wanted, "`src` is {}, but must be {wanted}", b.ty(source));
    if size == 0 {
        return Ok(x);
    }
    // Each position takes the nearest element of `src`, and keeps it if it is within the window.
    let positions = b.iota(length)?;
    let offsets = b.sub(positions, start)?;
    let nearest = b.with(Max, offsets, 0)?;
    let nearest = b.with(Min, nearest, size as i64 - 1)?;
    let spread = b.op(Indexing::Gather { axis }, &[source, nearest])?;
    let is_inside = b.binary(Equal, nearest, offsets)?;
    let is_inside = leading(b, is_inside, wanted.rank() - axis)?;
    b.select(is_inside, spread, x)
}

/// A product in `factor` pieces, one after another, so that each needs less temporary memory.
fn serialized_product(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mut x, mut y, mode) = (a.this()?, a.tensor("other")?, a.get::<String>("mode")?);
    let (factor, keep_precision) = (a.get::<usize>("factor")?, a.get::<bool>("keep_precision")?);
    if mode == "none" || factor <= 1 {
        return b.op(Product::MatMul, &[x, y]);
    }
    let (dtype, [x_rank, y_rank]) = (b.dtype(x), [x, y].map(|v| b.ty(v).rank()));
    ensure!(
        x_rank >= 2 && y_rank >= 2 && dtype == b.dtype(y),
        "cannot serialize {} times {}",
        b.ty(x),
        b.ty(y)
    );
    let (k, other_k) = (b.size(x, x_rank - 1)?, b.size(y, y_rank - 2)?);
    ensure!(k == other_k, "cannot multiply {} by {}", b.ty(x), b.ty(y));
    // The axis that is cut in each factor, and in the result, counted from the end.
    let (cuts, joined) = match mode.as_str() {
        "input_channels" => ([Some(x_rank - 2), None], Some(2)),
        "output_channels" => ([None, Some(y_rank - 1)], Some(1)),
        "reducing_dim" => ([Some(x_rank - 1), Some(y_rank - 2)], None),
        _ => return Err(invalid!("there is no mode `{mode}`")),
    };
    if joined.is_none() && keep_precision {
        (x, y) = (b.widen(x)?, b.widen(y)?);
    }
    let length = cuts[0].map_or_else(|| b.size(y, y_rank - 1), |axis| b.size(x, axis))?;
    ensure!(
        length > 0 && length.is_multiple_of(factor),
        "the factor {factor} does not divide an axis of {length}"
    );
    let mut pieces = Vec::new();
    for range in (0..factor).map(|piece| Range::dense(piece * (length / factor), length / factor)) {
        let left = cuts[0].map_or(Ok(x), |axis| b.slice(x, axis, range))?;
        let right = cuts[1].map_or(Ok(y), |axis| b.slice(y, axis, range))?;
        let piece = b.op(Product::MatMul, &[left, right])?;
        let so_far = pieces.pop_if(|_| joined.is_none());
        pieces.push(so_far.map_or(Ok(piece), |sum| b.add(sum, piece))?);
    }
    match joined {
        Some(back) => b.op(CoreOp::Concat { axis: x_rank.max(y_rank) - back }, &pieces),
        None => b.cast(pieces[0], dtype),
    }
}
