//! The greatest and least elements, and where they are. NaN counts as either.

use poptile_graph::{Result, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::Reduction;

use super::over::{Lines, MAX, MIN, Over};
use crate::ops::Aliasing::RowMajor;
use crate::ops::positions::{along, like_this};
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("amax(Tensor self, int[1] dim=[], bool keepdim=False)", |b, a| {
        Over::read(b, a)?.extreme(b, MAX, a.this()?)
    }),
    op("amin(Tensor self, int[1] dim=[], bool keepdim=False)", |b, a| {
        Over::read(b, a)?.extreme(b, MIN, a.this()?)
    }),
    many("aminmax(Tensor self, *, int[1]? dim=None, bool keepdim=False)", |b, a| {
        let (x, over) = (a.this()?, Over::read(b, a)?);
        Ok(vec![over.extreme(b, MIN, x)?, over.extreme(b, MAX, x)?])
    }),
    op("max(Tensor self)", |b, a| Over::all(b, a.this()?).extreme(b, MAX, a.this()?)),
    op("min(Tensor self)", |b, a| Over::all(b, a.this()?).extreme(b, MIN, a.this()?)),
    many("max(Tensor self, int dim, bool keepdim=False)", |b, a| with_position(b, a, ARG_MAX)),
    many("min(Tensor self, int dim, bool keepdim=False)", |b, a| with_position(b, a, ARG_MIN)),
    op("argmax(Tensor self, int? dim=None, bool keepdim=False)", |b, a| position(b, a, ARG_MAX)),
    op("argmin(Tensor self, int? dim=None, bool keepdim=False)", |b, a| position(b, a, ARG_MIN)),
    many("cummax(Tensor self, int dim)", |b, a| running(b, a, |axis| Reduction::CumMax { axis }))
        .with(RowMajor),
    many("cummin(Tensor self, int dim)", |b, a| running(b, a, |axis| Reduction::CumMin { axis }))
        .with(RowMajor),
];

type Along = fn(usize) -> Reduction;

const ARG_MAX: Along = |axis| Reduction::ArgMax { axis, keep: true, last: false };
const ARG_MIN: Along = |axis| Reduction::ArgMin { axis, keep: true, last: false };

fn position(b: &mut Builder, a: &Args, find: Along) -> Result<ValueId> {
    let lines = Lines::read(b, a)?;
    let positions = b.op(find(lines.axis), &[lines.x])?;
    b.reshape(positions, &lines.shape)
}

/// The value is picked by position, so that among ties the gradient goes to the first.
fn with_position(b: &mut Builder, a: &Args, find: Along) -> Result<Vec<ValueId>> {
    let lines = Lines::read(b, a)?;
    let positions = b.op(find(lines.axis), &[lines.x])?;
    lines.pick(b, positions)
}

fn running(b: &mut Builder, a: &Args, scan: Along) -> Result<Vec<ValueId>> {
    let (x, axis) = along(b, a)?;
    let [values, positions] = b.op_with_results(scan(axis), &[x])?;
    Ok(vec![like_this(b, a, values)?, like_this(b, a, positions)?])
}
