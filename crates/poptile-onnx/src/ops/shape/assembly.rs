//! Tensors made of copies of others.

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::{Builder, CoreOp};

use crate::ops::axes::axis;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("Concat", 4, concat), op("Tile", 6, tile)];

fn concat(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let axis = axis(a.attribute("axis")?, b.ty(a.input(0)?).rank())?;
    b.op(CoreOp::Concat { axis }, &a.inputs_from(0)?)
}

fn tile(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mut x, repeats): (_, Vec<usize>) = (a.input(0)?, a.known(b, 1)?);
    ensure!(repeats.len() == b.ty(x).rank(), "{} needs a count for each axis", b.ty(x));
    for (axis, &copies) in repeats.iter().enumerate().filter(|&(_, &copies)| copies != 1) {
        let all = b.copies(x, axis, copies)?;
        x = b.regroup(all, axis..axis + 2, &[copies * b.size(x, axis)?])?;
    }
    Ok(x)
}
