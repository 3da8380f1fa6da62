//! Finding values among others.

use poptile_graph::{DType, Result, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Equal, Min, NotEqual};
use poptile_ir::composite::{Indexing, Ordering};
use poptile_ir::{Builder, UnaryOp};

use super::over::MAX;
use super::sorting::sorted;
use crate::ops::Aliasing::RowMajor;
use crate::ops::positions::{flattened, indices, leading};
use crate::ops::promotion::unify;
use crate::ops::{Args, Entry, op};

/// Up to this many candidates, comparing with each is cheaper than sorting them.
const FEW_CANDIDATES: usize = 16;

pub(super) const OPS: &[Entry] = &[
    op(
        "searchsorted(Tensor sorted_sequence, Operand self, *, bool out_int32=False, \
         bool right=False, str? side=None, Tensor? sorter=None)",
        search_sorted,
    )
    .with(RowMajor),
    op(
        "bucketize(Operand self, Tensor boundaries, *, bool out_int32=False, bool right=False)",
        |b, a| {
            let [bounds, values] = unify(b, [a.operand("boundaries")?, a.operand("self")?])?;
            ensure!(b.ty(bounds).rank() == 1, "the boundaries are {}, not a vector", b.ty(bounds));
            search(b, a, bounds, values, a.get("right")?)
        },
    )
    .with(RowMajor),
    op(
        "isin(Tensor elements, Tensor test_elements, *, bool ~assume_unique, bool invert=False)",
        |b, a| is_in(b, a, "elements", "test_elements"),
    )
    .with(RowMajor),
    op(
        "isin(Tensor elements, Scalar test_element, *, bool ~assume_unique, bool invert=False)",
        |b, a| is_in(b, a, "elements", "test_element"),
    )
    .with(RowMajor),
    op(
        "isin(Scalar element, Tensor test_elements, *, bool ~assume_unique, bool invert=False)",
        |b, a| is_in(b, a, "element", "test_elements"),
    ),
];

fn search(
    b: &mut Builder,
    a: &Args,
    sorted: ValueId,
    values: ValueId,
    right: bool,
) -> Result<ValueId> {
    let positions = b.op(Ordering::SearchSorted { right }, &[sorted, values])?;
    b.cast(positions, if a.get("out_int32")? { DType::I32 } else { DType::I64 })
}

fn search_sorted(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [mut sequence, values] = unify(b, [a.operand("sorted_sequence")?, a.operand("self")?])?;
    let right = match (a.get::<Option<String>>("side")?.as_deref(), a.get("right")?) {
        (None, right) | (Some("left"), right @ false) => right,
        (Some("right"), _) => true,
        (Some(side), right) => return Err(invalid!("`side` is {side:?} and `right` is {right}")),
    };
    if a.optional("sorter")?.is_some() {
        let (order, axis) = (indices(b, a, "sorter")?, b.ty(sequence).rank().saturating_sub(1));
        ensure!(
            b.shape(order) == b.shape(sequence),
            "{} cannot sort {}",
            b.ty(order),
            b.ty(sequence)
        );
        sequence = b.op(Indexing::GatherElements { axis }, &[sequence, order])?;
    }
    search(b, a, sequence, values, right)
}

fn is_in(b: &mut Builder, a: &Args, elements: &str, candidates: &str) -> Result<ValueId> {
    let [x, candidates] = unify(b, [a.operand(elements)?, a.operand(candidates)?])?;
    let (count, rank) = (b.ty(candidates).elements(), b.ty(x).rank());
    let candidates = flattened(b, candidates)?;
    let is_found = if count <= FEW_CANDIDATES {
        let x = leading(b, x, rank + 1)?;
        let matches = b.binary(Equal, x, candidates)?;
        b.op(MAX(vec![rank], false), &[matches])?
    } else {
        let [candidates, _] = sorted(b, candidates, 0, false)?;
        // NaN sorts last, but every comparison with it is false, which would mislead the search.
        let is_nan = b.binary(NotEqual, candidates, candidates)?;
        let ordered = b.masked(candidates, is_nan, f64::INFINITY)?;
        let positions = b.op(Ordering::SearchSorted { right: false }, &[ordered, x])?;
        let positions = b.with(Min, positions, count as i64 - 1)?;
        let nearest = b.op(Indexing::Gather { axis: 0 }, &[candidates, positions])?;
        b.binary(Equal, x, nearest)?
    };
    if a.get("invert")? { b.unary(UnaryOp::Not, is_found) } else { Ok(is_found) }
}
