//! Greedy non-maximum suppression, without a step for each box.
//!
//! The sorted boxes are decided in blocks. A block first loses the boxes that overlap one kept in an
//! earlier block. The rest start as kept, and each round then keeps those that no kept box before
//! them overlaps. After `k` rounds the first `k` are right, so this ends at the greedy result. It
//! takes as many rounds as the longest chain of overlaps has boxes, which is usually a few.

use poptile_graph::{DType, Range, Result, Tensor, TensorType, ValueId, ensure};

use crate::BinaryOp::{And, Equal, Greater, Less, Max, Min, NotEqual};
use crate::composite::{Indexing, Ordering};
use crate::{Builder, CoreOp, LoopInputs, LoopOutputs, Pads, ReduceOp, UnaryOp};

/// The pairs of boxes that are compared at once, which bounds the memory.
const PAIRS: usize = 1 << 23;

/// The least and the most boxes in a block. Each round passes over all pairs within one.
const BLOCK: [usize; 2] = [16, 1024];

pub(super) fn suppress(b: &mut Builder, x: &[ValueId]) -> Result<[ValueId; 2]> {
    let [boxes, scores, valid, threshold] = [0, 1, 2, 3].map(|i| b.ty(x[i]).clone());
    let shape = &scores.shape;
    let suits = !shape.is_empty()
        && boxes.shape == [&shape[..], &[4]].concat()
        && boxes.dtype.is_float()
        && scores.dtype.is_float();
    ensure!(suits, "{boxes} are not boxes of four floats, with one of the scores {scores} each");
    let flags = TensorType::new(DType::Bool, shape.clone());
    ensure!(valid == flags, "{valid} is not a flag for each of the scores {scores}");
    ensure!(threshold.rank() == 0, "the threshold {threshold} is not one number");
    if scores.elements() == 0 {
        return Ok([b.cast(x[2], DType::I64)?, x[2]]);
    }
    let count = shape[shape.len() - 1];
    let sets = scores.elements() / count;
    let (scores, valid) = (b.reshape(x[1], &[sets, count])?, b.reshape(x[2], &[sets, count])?);
    let lowest = b.scalar(f64::NEG_INFINITY, b.dtype(scores))?;
    let scores = b.select(valid, scores, lowest)?;
    let order = b.op(Ordering::ArgSort { axis: 1, descending: true }, &[scores])?;
    let valid = b.op(Indexing::GatherElements { axis: 1 }, &[valid, order])?;
    let boxes = b.reshape(x[0], &[sets, count, 4])?;
    let boxes = b.op(CoreOp::Lookup, &[boxes, order])?;
    let threshold = b.cast(x[3], b.dtype(boxes).accumulator())?;

    let blocks = count.div_ceil((PAIRS / (sets * count)).clamp(BLOCK[0], BLOCK[1]));
    let spare = count.next_multiple_of(blocks) - count;
    let valid = b.pad(valid, Pads(vec![[0, spare]]), false)?;
    let boxes = b.pad(boxes, Pads(vec![[0, spare], [0, 0]]), 0)?;
    let boxes = measured(b, boxes, valid)?;
    let kept = match blocks {
        1 => within_block(b, boxes, valid, threshold)?,
        _ => by_blocks(b, boxes, valid, threshold, blocks)?,
    };
    let kept = b.slice(kept, 1, Range::dense(0, count))?;
    Ok([b.reshape(order, shape)?, b.reshape(kept, shape)?])
}

/// `[5, sets, n]`: the edges and the area of each box. A unit square stands for one that is not
/// valid, so that it raises no floating-point exception.
fn measured(b: &mut Builder, boxes: ValueId, valid: ValueId) -> Result<ValueId> {
    let boxes = b.widen(boxes)?;
    let edges = b.transpose(boxes, &[2, 0, 1])?;
    let square = b.constant(Tensor::new(&[4, 1, 1], &[0.0_f32, 0.0, 1.0, 1.0])?)?;
    let square = b.cast(square, b.dtype(edges))?;
    let edges = b.select(valid, edges, square)?;
    let [left, top, right, bottom] = rows(b, edges)?;
    let (width, height) = (b.sub(right, left)?, b.sub(bottom, top)?);
    let area = b.mul(width, height)?;
    b.op(CoreOp::Concat { axis: 0 }, &[edges, area])
}

/// The first items of axis 0, which they keep.
fn rows<const N: usize>(b: &mut Builder, x: ValueId) -> Result<[ValueId; N]> {
    let mut rows = [x; N];
    for (i, row) in rows.iter_mut().enumerate() {
        *row = b.slice(x, 0, Range::dense(i, 1))?;
    }
    Ok(rows)
}

/// `[sets, n, m]`: whether each of `n` measured boxes overlaps each of `m` others too much. The
/// roundings are torchvision's.
fn overlaps(
    b: &mut Builder,
    boxes: ValueId,
    others: ValueId,
    threshold: ValueId,
) -> Result<ValueId> {
    let (boxes, others) = (b.regroup(boxes, 3..3, &[1])?, b.regroup(others, 2..2, &[1])?);
    let (own, other) = (rows::<5>(b, boxes)?, rows::<5>(b, others)?);
    let mut side = |axis: usize| {
        let start = b.binary(Max, own[axis], other[axis])?;
        let end = b.binary(Min, own[axis + 2], other[axis + 2])?;
        let length = b.sub(end, start)?;
        b.with(Max, length, 0)
    };
    let (width, height) = (side(0)?, side(1)?);
    let (intersection, both) = (b.mul(width, height)?, b.add(own[4], other[4])?);
    let union = b.sub(both, intersection)?;
    let ratio = b.div(intersection, union)?;
    let is_above = b.binary(Greater, ratio, threshold)?;
    b.regroup(is_above, 0..1, &[])
}

/// The `candidates[sets, n]` that overlap none of the `kept[sets, m]`.
fn survivors(
    b: &mut Builder,
    candidates: ValueId,
    overlaps: ValueId,
    kept: ValueId,
) -> Result<ValueId> {
    let kept = b.regroup(kept, 1..1, &[1])?;
    let hits = b.binary(And, overlaps, kept)?;
    let is_hit = b.reduce(ReduceOp::Max, hits, &[2])?;
    let is_hit = b.regroup(is_hit, 2..3, &[])?;
    let is_free = b.unary(UnaryOp::Not, is_hit)?;
    b.binary(And, candidates, is_free)
}

/// Which of the `candidates` are kept, where only they suppress each other.
fn within_block(
    b: &mut Builder,
    boxes: ValueId,
    candidates: ValueId,
    threshold: ValueId,
) -> Result<ValueId> {
    let overlaps = overlaps(b, boxes, boxes, threshold)?;
    let size = b.size(candidates, 1)?;
    let (own, other) = (b.counting(size, DType::F32, 1)?, b.counting(size, DType::F32, 0)?);
    let is_earlier = b.binary(Less, other, own)?;
    let overlaps = b.binary(And, overlaps, is_earlier)?;
    let start = b.scalar(true, DType::Bool)?;
    let kept = b.repeat_while(start, &[candidates], &[candidates, overlaps], |b, round| {
        let next = survivors(b, round.fixed[0], round.fixed[1], round.carried[0])?;
        let changes = b.binary(NotEqual, next, round.carried[0])?;
        Ok((b.reduce(ReduceOp::Max, changes, &[0, 1])?, vec![next]))
    })?;
    Ok(kept[0])
}

/// Which boxes are kept. Those of the blocks that are still to come count as not kept.
fn by_blocks(
    b: &mut Builder,
    boxes: ValueId,
    valid: ValueId,
    threshold: ValueId,
    blocks: usize,
) -> Result<ValueId> {
    let cut = [blocks, b.size(valid, 1)? / blocks];
    let (own, own_valid) = (b.regroup(boxes, 2..3, &cut)?, b.regroup(valid, 1..2, &cut)?);
    let carried = &[b.zeros_like(own_valid)?];
    let scanned =
        &[b.transpose(own, &[2, 0, 1, 3])?, b.swap_axes(own_valid, 0, 1)?, b.iota(blocks)?];
    let operands = LoopInputs { carried, fixed: &[boxes, threshold], scanned };
    let results = b.repeat(blocks, false, operands, |b, round| {
        let (kept, own, threshold) = (round.carried[0], round.scanned[0], round.fixed[1]);
        let overlaps = overlaps(b, own, round.fixed[0], threshold)?;
        let earlier = b.regroup(kept, 1..3, &[cut[0] * cut[1]])?;
        let candidates = survivors(b, round.scanned[1], overlaps, earlier)?;
        let decided = within_block(b, own, candidates, threshold)?;
        let (decided, block) = (b.regroup(decided, 1..1, &[1])?, b.positions(kept, 1)?);
        let is_own = b.binary(Equal, block, round.scanned[2])?;
        let carried = vec![b.select(is_own, decided, kept)?];
        Ok(LoopOutputs { carried, ..LoopOutputs::default() })
    })?;
    b.reshape(results.carried[0], &b.shape(valid))
}
