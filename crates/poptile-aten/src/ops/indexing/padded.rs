//! Poptile's own ops with which the recorder spells calls on padded tensors.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::Builder;
use poptile_ir::counted::{overlay, slice_bounds, window};

use super::masks::joined_under;
use super::selection::columns;
use crate::ops::Aliasing::{AnyLayout, Reinterpret};
use crate::ops::promotion::result_type;
use crate::ops::shape::enumeration::repeated_within;
use crate::ops::{Args, Entry, many, op};

pub(in crate::ops) const INTERNAL: &[Entry] = &[
    // `self`, with `value` over the first `lengths` of its axes `dims`.
    op("poptile.overlay(Tensor self, Tensor value, Tensor[] lengths, int[] dims)", |b, a| {
        let dims = a.axes("dims", b.ty(a.this()?).rank())?.unwrap_or_default();
        let lengths: Vec<_> = dims.into_iter().zip(a.tensors("lengths")?).collect();
        overlay(b, a.this()?, a.tensor("value")?, &lengths)
    }),
    // Where `start:end:step` begins on an axis of `length`, and how many positions it has.
    many("poptile.slice_bounds(Operand length, Operand start, Operand end, int step)", |b, a| {
        let [length, start, end] = ["length", "start", "end"].map(|name| integer(b, a, name));
        slice_bounds(b, length?, [start?, end?], a.get("step")?).map(Vec::from)
    }),
    op("poptile.window(Tensor self, Tensor start, int dim, int size, int step)", |b, a| {
        let (axis, start) = (a.axis("dim", b.ty(a.this()?).rank())?, integer(b, a, "start")?);
        window(b, a.this()?, axis, start, [a.get("size")?, a.get("step")?])
    })
    .with(Reinterpret),
    // `nonzero` of a mask for the axes of `indexed` from `dim`, as a vector for each.
    many("poptile.mask_indices(Tensor self, Tensor indexed, int dim)", |b, a| {
        joined_under(b, a.tensor("indexed")?, a.get("dim")?, a.this()?)?;
        columns(b, a)
    })
    .with(AnyLayout)
    .selecting(),
    op("poptile.repeat_interleave(Tensor repeats, int room)", repeated_within).selecting(),
];

fn integer(b: &mut Builder, a: &Args, name: &str) -> Result<ValueId> {
    let operand = a.operand(name)?;
    let dtype = result_type(b, &[operand])?;
    ensure!(dtype.is_integer(), "`{name}` is {dtype}, not an integer");
    let value = operand.to_exactly(b, DType::I64)?;
    b.reshape(value, &[])
}
