//! Non-maximum suppression.

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure};
use poptile_ir::BinaryOp::{And, Greater, LessOrEqual, Max, Min, Mul};
use poptile_ir::composite::{Compaction, Detection, Indexing, Reduction};
use poptile_ir::{Builder, CoreOp};

use crate::ops::{Args, Entry, op};
use crate::walk::{Need, Selection};

pub(super) const OPS: &[Entry] = &[op("NonMaxSuppression", 10, suppress)];

/// A row for each box that is kept: its image, its class and its position.
fn suppress(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (boxes, scores) = (a.input(0)?, a.input(1)?);
    let shape = b.shape(scores);
    let suits = shape.len() == 3 && b.shape(boxes) == [shape[0], shape[2], 4];
    ensure!(suits, "{} are not boxes for the scores {}", b.ty(boxes), b.ty(scores));
    let mut number = |input, dtype| match a.optional(input) {
        Some(x) => b.reshape(x, &[]),
        None => b.scalar(0, dtype),
    };
    let (most, overlap) = (number(2, DType::I64)?, number(3, DType::F32)?);
    let is_valid = match a.optional(4) {
        Some(least) => b.reshape(least, &[]).and_then(|least| b.binary(Greater, scores, least))?,
        None => b.full(true, &TensorType::new(DType::Bool, shape.clone()))?,
    };
    let boxes = corners(b, boxes, a.or("center_point_box", false)?)?;
    let boxes = b.copies(boxes, 1, shape[1])?;
    let [order, kept] =
        b.op_with_results(Detection::NonMaxSuppression, &[boxes, scores, is_valid, overlap])?;

    let ones = b.cast(kept, DType::I64)?;
    let so_far = b.op(Reduction::CumSum { axis: 2 }, &[ones])?;
    let is_early = b.binary(LessOrEqual, so_far, most)?;
    let kept = b.binary(And, kept, is_early)?;
    let all = [b.ty(kept).elements()];
    let (kept, order) = (b.reshape(kept, &all)?, b.reshape(order, &all)?);
    let [places, count] = b.op_with_results(Compaction::TruePositions, &[kept])?;
    let most = a.evaluate(b, most, Need::Stored).ok().and_then(|x| x.scalars().next());
    let most = most.map(|most| (most.to_i64().max(0) as usize).saturating_mul(shape[0] * shape[1]));
    a.select(Selection { count, axes: vec![(0, 0)], most });

    let mut columns = b.unravel(places, &shape)?;
    columns[2] = b.op(Indexing::Gather { axis: 0 }, &[order, places])?;
    let columns =
        columns.into_iter().map(|x| b.regroup(x, 1..1, &[1])).collect::<Result<Vec<_>>>()?;
    b.op(CoreOp::Concat { axis: 1 }, &columns)
}

/// The least corner of each box and then the greatest, from any two that are opposite, or from the
/// centre and the sides.
fn corners(b: &mut Builder, boxes: ValueId, is_centred: bool) -> Result<ValueId> {
    let (first, second) =
        (b.slice(boxes, 2, Range::dense(0, 2))?, b.slice(boxes, 2, Range::dense(2, 2))?);
    let corners = if is_centred {
        let reach = b.with(Mul, second, 0.5)?;
        [b.sub(first, reach)?, b.add(first, reach)?]
    } else {
        [b.binary(Min, first, second)?, b.binary(Max, first, second)?]
    };
    b.op(CoreOp::Concat { axis: 2 }, &corners)
}
