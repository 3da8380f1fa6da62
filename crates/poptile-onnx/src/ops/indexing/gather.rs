//! Picking by index.

use poptile_graph::{Result, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::Indexing;

use super::{linearized, wrapped};
use crate::ops::axes::axis;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("Gather", 1, |b, a| along_axis(b, a, |axis| Indexing::Gather { axis })),
    op("GatherElements", 11, |b, a| along_axis(b, a, |axis| Indexing::GatherElements { axis })),
    op("GatherND", 11, |b, a| {
        let operands = linearized(b, a.input(0)?, a.input(1)?, a.or("batch_dims", 0)?)?;
        b.op(Indexing::Gather { axis: 0 }, &operands)
    }),
];

fn along_axis(b: &mut Builder, a: &Args, op: fn(usize) -> Indexing) -> Result<ValueId> {
    let data = a.input(0)?;
    let axis = axis(a.or("axis", 0)?, b.ty(data).rank())?;
    let indices = wrapped(b, a.input(1)?, b.size(data, axis)?)?;
    b.op(op(axis), &[data, indices])
}
