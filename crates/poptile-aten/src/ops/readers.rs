//! Poptile's own ops for what only the readers of files record.

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::composite::Indexing;
use poptile_ir::{Builder, LoopInputs, LoopOutputs};

use super::Aliasing::{AnyLayout, AnyOf, Picked};
use super::positions::wrapped;
use super::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    // The body takes the carried values, an item of each sequence, and the fixed values. It returns
    // the next carried values, and then an item of each further result.
    many("poptile.scan(Tensor[] carried, Tensor[] sequences, Tensor[] fixed)", scan)
        .with(AnyLayout),
    op("poptile.may_alias(Tensor self, Tensor[] others)", |_, a| {
        a.tensors("others").and_then(|_| a.this())
    })
    .with(AnyOf),
    op("poptile.select(Tensor self, int dim, Tensor index)", |b, a| {
        let (axis, index) = position(b, a)?;
        b.op(Indexing::Gather { axis }, &[a.this()?, index])
    })
    .with(Picked),
    op("poptile.select_scatter(Tensor self, Tensor src, Tensor index, int dim)", |b, a| {
        let (axis, index) = position(b, a)?;
        b.op(Indexing::ScatterSlices { axis }, &[a.this()?, index, a.tensor("src")?])
    })
    .with(AnyLayout),
];

fn scan(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (carried, scanned) = (&a.tensors("carried")?, &a.tensors("sequences")?);
    let (fixed, [body]) = (&a.tensors("fixed")?, a.regions()?);
    ensure!(!scanned.is_empty(), "there is no sequence");
    ensure!(carried.len() <= body.outputs().len(), "the body must return each carried value");
    let (count, operands) = (b.size(scanned[0], 0)?, LoopInputs { carried, fixed, scanned });
    let results = b.repeat(count, false, operands, |b, inputs| {
        let mut outputs =
            b.inline(body, &[inputs.carried, inputs.scanned, inputs.fixed].concat())?;
        Ok(LoopOutputs { stacked: outputs.split_off(carried.len()), carried: outputs })
    })?;
    Ok([results.carried, results.stacked].concat())
}

/// The axis, and the index along it, counted from its start.
fn position(b: &mut Builder, a: &Args) -> Result<(usize, ValueId)> {
    let (x, index) = (a.this()?, a.tensor("index")?);
    ensure!(b.ty(index).rank() == 0, "the index is {}, not a number", b.ty(index));
    let axis = a.axis("dim", b.ty(x).rank())?;
    Ok((axis, wrapped(b, index, b.size(x, axis)?)?))
}
