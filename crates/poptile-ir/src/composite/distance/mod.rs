//! Norms and distances.

mod norm;

use poptile_graph::{DType, Range, Result, Scalar, ValueId, broadcast_shapes, ensure};

use super::{Annotation, Indexing, Product, Reduction};
use crate::BinaryOp::{Add, Div, LessOrEqual, Max, Mul, NotEqual, Sub};
use crate::UnaryOp::{Abs, Sqrt};
use crate::{Builder, LoopInputs, LoopOutputs};

composites! {
    /// A norm or a distance.
    Distance:

    /// `(Σ |x|^order)^(1 / order)` over `axes`, which stay with size 1 if `keep` is set. Order 0
    /// counts what is not 0, and the infinite orders give the extreme magnitudes.
    ReduceLp { axes: Vec<usize>, keep: bool, order: Scalar }, 1..=1,
        Float => norm::norm, norm::gradient;
    /// `(x, y)`, which broadcast: `Σ x̂ · ŷ` along `axis`, where `x̂ = x / max(‖x‖, epsilon)`.
    CosineSimilarity { axis: usize, epsilon: Scalar }, 2..=2, Float => cosine_similarity;
    /// `(x, y)`, which broadcast: the norm of `x - y + epsilon` along the last axis.
    PairwiseDistance { order: Scalar, epsilon: Scalar, keep: bool }, 2..=2, Float => pairwise;
    /// `(x[..., p, m], y[..., r, m])`: the distance of each row of `x` from each of `y`.
    CrossDistance { order: Scalar }, 2..=2, Float => cross;
    /// `CrossDistance` of order 2 by a matrix product: faster, but less exact for close rows.
    EuclideanDistance, 2..=2, Float => euclidean;
    /// `x[n, m]`: the distance of each row from each later one, as a vector.
    CondensedDistance { order: Scalar }, 1..=1, Float => condensed;
}

/// The most elements that a table of all pairs may have. A larger one is made row by row.
const MOST_AT_ONCE: usize = 1 << 22;

/// `formula(items, fixed)`, which must treat the items along axis 0 of `items` apart, and whose
/// intermediate values have about as many elements for each as `per_item`.
pub(super) fn for_each_item(
    b: &mut Builder,
    items: ValueId,
    fixed: &[ValueId],
    per_item: usize,
    formula: impl Fn(&mut Builder, ValueId, &[ValueId]) -> Result<ValueId>,
) -> Result<ValueId> {
    let count = b.size(items, 0)?;
    if count.saturating_mul(per_item) <= MOST_AT_ONCE {
        return formula(b, items, fixed);
    }
    let operands = LoopInputs { fixed, scanned: &[items], ..LoopInputs::default() };
    let results = b.repeat(count, false, operands, |b, round| {
        let stacked = vec![formula(b, round.scanned[0], round.fixed)?];
        Ok(LoopOutputs { carried: Vec::new(), stacked })
    })?;
    Ok(results.stacked[0])
}

/// The norm along the last axis, if there is one.
fn row_norm(b: &mut Builder, x: ValueId, order: Scalar, keep: bool) -> Result<ValueId> {
    let axes = b.ty(x).rank().checked_sub(1).into_iter().collect();
    b.op(Distance::ReduceLp { axes, keep, order }, &[x])
}

fn cosine_similarity(
    b: &mut Builder,
    x: &[ValueId],
    axis: usize,
    epsilon: Scalar,
) -> Result<ValueId> {
    let shape = broadcast_shapes(&b.shape(x[0]), &b.shape(x[1]))?;
    let mut direction = |x| {
        let x = b.broadcast(x, &shape)?;
        let length = Distance::ReduceLp { axes: vec![axis], keep: true, order: 2.0.into() };
        let length = b.op(length, &[x])?;
        // PyTorch hides this bound from the gradient.
        let bounded = b.with(Max, length, epsilon)?;
        let length = b.op(Annotation::ReplaceValue, &[length, bounded])?;
        b.div(x, length)
    };
    let (x, y) = (direction(x[0])?, direction(x[1])?);
    let products = b.mul(x, y)?;
    b.op(Reduction::ReduceSum { axes: vec![axis], keep: false }, &[products])
}

fn pairwise(
    b: &mut Builder,
    x: &[ValueId],
    order: Scalar,
    epsilon: Scalar,
    keep: bool,
) -> Result<ValueId> {
    let difference = b.sub(x[0], x[1])?;
    let difference = b.with(Add, difference, epsilon)?;
    row_norm(b, difference, order, keep)
}

/// The common batch axes of two matrices whose rows have one length.
fn batch_of_rows(b: &Builder, x: &[ValueId]) -> Result<Vec<usize>> {
    let (x, y) = (b.ty(x[0]), b.ty(x[1]));
    let suits = x.rank() >= 2 && y.rank() >= 2 && x.shape.last() == y.shape.last();
    ensure!(suits, "{x} and {y} are not matrices with rows of one length");
    broadcast_shapes(&x.shape[..x.rank() - 2], &y.shape[..y.rank() - 2])
}

fn cross(b: &mut Builder, x: &[ValueId], order: Scalar) -> Result<ValueId> {
    let batch = batch_of_rows(b, x)?;
    let (axis, shape) = (batch.len(), b.shape(x[0]));
    let (count, length) = (shape[shape.len() - 2], shape[shape.len() - 1]);
    let rows = b.broadcast(x[0], &[&batch[..], &[count, length]].concat())?;
    let rows_first: Vec<_> = [axis].into_iter().chain(0..axis).chain([axis + 1]).collect();
    let rows = b.transpose(rows, &rows_first)?;
    let rows = b.reshape(rows, &[&[count], &batch[..], &[1, length]].concat())?;
    let others = b.size(x[1], b.ty(x[1]).rank() - 2)?;
    let per_row = batch.iter().chain([&others, &length]).fold(1usize, |n, &s| n.saturating_mul(s));
    let distances = for_each_item(b, rows, &x[1..], per_row, |b, rows, others| {
        let differences = b.sub(rows, others[0])?;
        let norms = row_norm(b, differences, order, false)?;
        if order.to_f64() == f64::INFINITY {
            to_every_tie(b, differences, norms)
        } else {
            Ok(norms)
        }
    })?;
    b.transpose(distances, &(1..=axis).chain([0, axis + 1]).collect::<Vec<_>>())
}

/// `greatest`, which holds the greatest magnitude of each row of `x`. Each element of that magnitude
/// gets the whole gradient, as in PyTorch's `cdist`, where in a norm they would share it.
fn to_every_tie(b: &mut Builder, x: ValueId, greatest: ValueId) -> Result<ValueId> {
    let column = b.reshape(greatest, &[b.shape(greatest), vec![1]].concat())?;
    let magnitudes = b.unary(Abs, x)?;
    let is_less = b.binary(NotEqual, magnitudes, column)?;
    let ties = b.masked(magnitudes, is_less, 0)?;
    let sum = Reduction::ReduceSum { axes: vec![b.ty(greatest).rank()], keep: false };
    let sloped = b.op(sum, &[ties])?;
    b.op(Annotation::ReplaceValue, &[sloped, greatest])
}

/// `√(‖x‖² - 2 x · y + ‖y‖²)`
fn euclidean(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    batch_of_rows(b, x)?;
    let squared_lengths = |b: &mut Builder, x, back: usize| {
        let (squares, axes) = (b.mul(x, x)?, vec![b.ty(x).rank() - back]);
        b.op(Reduction::ReduceSum { axes, keep: true }, &[squares])
    };
    let rank = b.ty(x[1]).rank();
    let columns = b.swap_axes(x[1], rank - 2, rank - 1)?;
    let products = b.op(Product::MatMul, &[x[0], columns])?;
    let mut total = b.with(Mul, products, -2)?;
    for (side, back) in [(x[0], 1), (columns, 2)] {
        let lengths = squared_lengths(b, side, back)?;
        total = b.add(total, lengths)?;
    }
    // Rows that coincide get no gradient.
    let is_zero = b.with(LessOrEqual, total, 0)?;
    let total = b.masked(total, is_zero, 0)?;
    b.unary(Sqrt, total)
}

fn condensed(b: &mut Builder, x: &[ValueId], order: Scalar) -> Result<ValueId> {
    ensure!(b.ty(x[0]).rank() == 2, "{} is not a matrix", b.ty(x[0]));
    let n = b.size(x[0], 0)?;
    if n < 2 {
        // An empty part of `x`, so that its gradient is zeros rather than missing.
        let none = b.slice(x[0], 0, Range::dense(0, 0))?;
        return b.reshape(none, &[0]);
    }
    let table = b.op(Distance::CrossDistance { order }, &[x[0], x[0]])?;
    let table = b.reshape(table, &[n * n])?;

    // Pair `k` is in row `i = ⌊h - √(h² - 2k - 1)⌋`, with `h = n - ½`; `f32` is too coarse for it.
    let (pairs, h) = (b.iota(n * (n - 1) / 2)?, n as f64 - 0.5);
    let twice = b.with(Mul, pairs, 2)?;
    let twice = b.cast(twice, DType::F64)?;
    let square = b.number_with(Sub, h * h - 1.0, twice)?;
    let root = b.unary(Sqrt, square)?;
    let row = b.number_with(Sub, h, root)?;
    let row = b.cast(row, DType::I64)?;
    // Up to that row, `(i + 1)(i + 2) / 2` entries are on or under the diagonal.
    let (first, second) = (b.with(Add, row, 1)?, b.with(Add, row, 2)?);
    let skipped = b.mul(first, second)?;
    let skipped = b.with(Div, skipped, 2)?;
    let positions = b.add(pairs, skipped)?;
    b.op(Indexing::Gather { axis: 0 }, &[table, positions])
}
