//! Reductions over axes.

use poptile_graph::{Range, Result, Scalar, ValueId};

use crate::{BinaryOp, Builder, CoreOp, Pads, ReduceOp};

composites! {
    /// A reduction over axes.
    Reduction:

    /// The sum over `axes`, which stay with size 1 if `keep` is set.
    ReduceSum { axes: Vec<usize>, keep: bool }, 1..=1, Widened => sum;
    /// The mean, likewise.
    ReduceMean { axes: Vec<usize>, keep: bool }, 1..=1, Float => mean;
    /// The product, likewise.
    ReduceProd { axes: Vec<usize>, keep: bool }, 1..=1, Widened => product;
    /// The greatest element, likewise.
    ReduceMax { axes: Vec<usize>, keep: bool }, 1..=1, Own => max;
    /// The least element, likewise.
    ReduceMin { axes: Vec<usize>, keep: bool }, 1..=1, Own => min;
    /// The running sum along `axis`.
    CumSum { axis: usize }, 1..=1, Widened => running_sum;
}

fn reduce(
    b: &mut Builder,
    op: ReduceOp,
    x: ValueId,
    axes: &[usize],
    keep: bool,
) -> Result<ValueId> {
    let reduced = b.reduce(op, x, axes)?;
    let shape = b.shape(reduced).into_iter().enumerate();
    let shape = shape.filter(|(axis, _)| keep || !axes.contains(axis)).map(|(_, size)| size);
    b.reshape(reduced, &shape.collect::<Vec<_>>())
}

fn sum(b: &mut Builder, x: &[ValueId], axes: Vec<usize>, keep: bool) -> Result<ValueId> {
    reduce(b, ReduceOp::Sum, x[0], &axes, keep)
}

fn product(b: &mut Builder, x: &[ValueId], axes: Vec<usize>, keep: bool) -> Result<ValueId> {
    reduce(b, ReduceOp::Prod, x[0], &axes, keep)
}

fn max(b: &mut Builder, x: &[ValueId], axes: Vec<usize>, keep: bool) -> Result<ValueId> {
    reduce(b, ReduceOp::Max, x[0], &axes, keep)
}

fn min(b: &mut Builder, x: &[ValueId], axes: Vec<usize>, keep: bool) -> Result<ValueId> {
    reduce(b, ReduceOp::Min, x[0], &axes, keep)
}

pub(super) fn mean(
    b: &mut Builder,
    x: &[ValueId],
    axes: Vec<usize>,
    keep: bool,
) -> Result<ValueId> {
    let total = reduce(b, ReduceOp::Sum, x[0], &axes, keep)?;
    let count: usize = axes.iter().map(|&axis| b.ty(x[0]).shape[axis]).product();
    b.with(BinaryOp::Div, total, count as f64)
}

/// In rounds that double the distance: after each, an element holds the sum of twice as many.
fn running_sum(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let (mut sums, length) = (x[0], b.size(x[0], axis)?);
    for distance in
        (0..usize::BITS).map(|round| 1 << round).take_while(|&distance| distance < length)
    {
        let mut pads = Pads(vec![[0, 0]; b.ty(sums).rank() - axis]);
        pads.0[0] = [distance, 0];
        let earlier = b.slice(sums, axis, Range::dense(0, length - distance))?;
        let shifted = b.op(CoreOp::Pad { pads, value: Scalar::Int(0) }, &[earlier])?;
        sums = b.add(sums, shifted)?;
    }
    Ok(sums)
}
