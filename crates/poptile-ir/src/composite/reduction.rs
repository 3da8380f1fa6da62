//! Reductions over axes.

use poptile_graph::{Result, ValueId};

use crate::{BinaryOp, Builder, ReduceOp};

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

pub(super) fn sum(b: &mut Builder, x: &[ValueId], axes: Vec<usize>, keep: bool) -> Result<ValueId> {
    reduce(b, ReduceOp::Sum, x[0], &axes, keep)
}

pub(super) fn product(
    b: &mut Builder,
    x: &[ValueId],
    axes: Vec<usize>,
    keep: bool,
) -> Result<ValueId> {
    reduce(b, ReduceOp::Prod, x[0], &axes, keep)
}

pub(super) fn max(b: &mut Builder, x: &[ValueId], axes: Vec<usize>, keep: bool) -> Result<ValueId> {
    reduce(b, ReduceOp::Max, x[0], &axes, keep)
}

pub(super) fn min(b: &mut Builder, x: &[ValueId], axes: Vec<usize>, keep: bool) -> Result<ValueId> {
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
