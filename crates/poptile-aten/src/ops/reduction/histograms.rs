//! Histograms. The last bin holds its upper edge too, and elements outside all bins are left out.

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{And, Div, Equal, GreaterOrEqual, Less, LessOrEqual, Min, Mul, Sub};
use poptile_ir::composite::{Indexing, Ordering};
use poptile_ir::{Builder, ReduceOp, UnaryOp};

use super::calculus::difference;
use crate::ops::Aliasing::RowMajor;
use crate::ops::pointwise::marks::underived;
use crate::ops::positions::flattened;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0)", |b, a| {
        let (x, bins) = (samples(b, a)?, a.get::<usize>("bins")?);
        let given = Some([a.get("min")?, a.get("max")?]).filter(|[low, high]| low != high);
        let [low, high] = bounds(b, x, given, 1.0)?;
        let (offsets, width) = (b.sub(x, low)?, b.sub(high, low)?);
        let scaled = b.with(Mul, offsets, bins as i64)?;
        let (positions, one) = (b.div(scaled, width)?, b.scalar(1, DType::I64)?);
        let positions = b.cast(positions, DType::I64)?;
        let counts = tally(b, x, [low, high], positions, bins, one)?;
        b.cast(counts, b.dtype(a.this()?))
    })
    .with(RowMajor),
    many(
        "histogram(Tensor self, Tensor bins, *, Tensor? weight=None, bool density=False)",
        |b, a| {
            let (x, edges) = (samples(b, a)?, a.tensor("bins")?);
            let suits = b.ty(edges).rank() == 1 && b.dtype(edges) == b.dtype(a.this()?);
            ensure!(suits, "{} cannot be the edges for {}", b.ty(edges), b.ty(a.this()?));
            let edges = b.widen(edges)?;
            between_edges(b, a, x, edges)
        },
    )
    .with(RowMajor),
    many(
        "histogram(Tensor self, int bins=100, *, float[]? range=None, Tensor? weight=None, \
         bool density=False)",
        |b, a| {
            let (x, range) = (samples(b, a)?, a.get::<Option<Vec<f64>>>("range")?);
            let range = range.map(TryInto::try_into).transpose();
            let bounds = bounds(b, x, range.map_err(|_| invalid!("`range` must be a pair"))?, 0.5)?;
            let edges = even_edges(b, bounds, a.get("bins")?)?;
            between_edges(b, a, x, edges)
        },
    )
    .with(RowMajor),
];

fn samples(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = flattened(b, a.this()?)?;
    ensure!(b.dtype(x).is_float(), "is not defined for {}", b.dtype(x));
    b.widen(x)
}

/// The given bounds or else those of `x`, moved apart by `margin` each if they are equal. They must
/// be finite.
fn bounds(
    b: &mut Builder,
    x: ValueId,
    given: Option<[f64; 2]>,
    margin: f64,
) -> Result<[ValueId; 2]> {
    let dtype = b.dtype(x);
    let (low, high) = match given.or((b.ty(x).elements() == 0).then_some([0.0, 1.0])) {
        Some([low, high]) => {
            ensure!(
                low <= high && (high - low).is_finite(),
                "{low} to {high} is not a finite range"
            );
            (b.scalar(low, dtype)?, b.scalar(high, dtype)?)
        }
        None => (b.reduce(ReduceOp::Min, x, &[0])?, b.reduce(ReduceOp::Max, x, &[0])?),
    };
    let (width, zero) = (b.sub(high, low)?, b.scalar(0, dtype)?);
    let (is_finite, is_point) = (b.with(Less, width, f64::INFINITY)?, b.with(Equal, width, 0)?);
    let (is_unbounded, margin) =
        (b.unary(UnaryOp::Not, is_finite)?, b.masked(zero, is_point, margin)?);
    b.check(is_unbounded, "the range of the elements is not finite")?;
    Ok([b.sub(low, margin)?, b.add(high, margin)?])
}

/// Each is measured from the nearer bound, so both bounds are met exactly.
fn even_edges(b: &mut Builder, [low, high]: [ValueId; 2], bins: usize) -> Result<ValueId> {
    let (width, steps) = (b.sub(high, low)?, b.iota(bins + 1)?);
    let (step, is_low) =
        (b.with(Div, width, bins as i64)?, b.with(Less, steps, bins.div_ceil(2) as i64)?);
    let from_high = b.with(Sub, steps, bins as i64)?;
    let (bound, steps) = (b.select(is_low, low, high)?, b.select(is_low, steps, from_high)?);
    let steps = b.cast(steps, b.dtype(step))?;
    let offsets = b.mul(steps, step)?;
    b.add(bound, offsets)
}

/// The histogram by the arguments `weight` and `density`, and its edges.
fn between_edges(b: &mut Builder, a: &Args, x: ValueId, edges: ValueId) -> Result<Vec<ValueId>> {
    let (given, bins) = (b.ty(a.this()?).clone(), b.size(edges, 0)?.saturating_sub(1));
    let weights = match a.optional("weight")? {
        Some(weights) => {
            ensure!(*b.ty(weights) == given, "`weight` is {}, but must be {given}", b.ty(weights));
            let weights = flattened(b, weights)?;
            b.widen(weights)?
        }
        None => b.scalar(1, DType::I64)?,
    };
    let bounds =
        [b.slice(edges, 0, Range::dense(0, 1))?, b.slice(edges, 0, Range::dense(bins, 1))?];
    let passed = b.op(Ordering::SearchSorted { right: true }, &[edges, x])?;
    let positions = b.with(Sub, passed, 1)?;
    let totals = tally(b, x, bounds, positions, bins, weights)?;
    let mut totals = b.cast(totals, b.dtype(x))?;
    if a.get("density")? {
        let (whole, widths) = (b.reduce(ReduceOp::Sum, totals, &[0])?, difference(b, edges, 0)?);
        totals = b.div(totals, whole)?;
        totals = b.div(totals, widths)?;
    }
    let finish = |result| {
        let result = b.cast(result, given.dtype)?;
        underived(b, result, &[x, edges])
    };
    [totals, edges].into_iter().map(finish).collect()
}

/// Adds `weights` up at `positions`. Those of elements outside the bounds go to a spare bin.
fn tally(
    b: &mut Builder,
    x: ValueId,
    [low, high]: [ValueId; 2],
    positions: ValueId,
    bins: usize,
    weights: ValueId,
) -> Result<ValueId> {
    ensure!(bins > 0, "there must be a bin");
    let (positions, spare) =
        (b.with(Min, positions, bins as i64 - 1)?, b.scalar(bins as i64, DType::I64)?);
    let (above, below) = (b.binary(GreaterOrEqual, x, low)?, b.binary(LessOrEqual, x, high)?);
    let is_inside = b.binary(And, above, below)?;
    let positions = b.select(is_inside, positions, spare)?;
    let zeros = b.full(0, &TensorType::new(b.dtype(weights), [bins + 1]))?;
    let scatter = Indexing::ReduceIntoSlices { axis: 0, op: ReduceOp::Sum };
    let totals = b.op(scatter, &[zeros, positions, weights])?;
    b.slice(totals, 0, Range::dense(0, bins))
}
