//! Sorting. It is always stable, which PyTorch allows where it does not promise it.

use poptile_graph::{Result, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::{Indexing, Ordering};

use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::positions::{along, at_least_vector, like_this};
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    many("sort(Tensor self, int dim=-1, bool descending=False, *, bool? ~stable)", |b, a| {
        let (x, axis) = along(b, a)?;
        let [values, order] = sorted(b, x, axis, a.get("descending")?)?;
        Ok(vec![like_this(b, a, values)?, like_this(b, a, order)?])
    })
    .with(AnyLayout),
    op("argsort(Tensor self, int dim=-1, bool descending=False, *, bool ~stable)", |b, a| {
        let (x, axis) = along(b, a)?;
        let order = b.op(Ordering::ArgSort { axis, descending: a.get("descending")? }, &[x])?;
        like_this(b, a, order)
    })
    .with(AnyLayout),
    op("msort(Tensor self)", |b, a| {
        let x = at_least_vector(b, a.this()?)?;
        let [values, _] = sorted(b, x, 0, false)?;
        like_this(b, a, values)
    })
    .with(AnyLayout),
    many("topk(Tensor self, int k, int dim=-1, bool largest=True, bool ~sorted)", top)
        .with(RowMajor),
];

/// The elements in order along `axis`, and where they were.
pub(super) fn sorted(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    descending: bool,
) -> Result<[ValueId; 2]> {
    let order = b.op(Ordering::ArgSort { axis, descending }, &[x])?;
    Ok([b.op(Indexing::GatherElements { axis }, &[x, order])?, order])
}

fn top(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let ((x, axis), count) = (along(b, a)?, a.get::<usize>("k")?);
    // A scalar is returned as it is, even if `k` is 0.
    let is_scalar = b.ty(a.this()?).rank() == 0;
    let top =
        Ordering::TopK { axis, count: count.max(is_scalar.into()), largest: a.get("largest")? };
    let results: [_; 2] = b.op_with_results(top, &[x])?;
    results.into_iter().map(|x| if is_scalar { b.reshape(x, &[]) } else { Ok(x) }).collect()
}
