//! Changes of dtype.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::Builder;

use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("Cast", 6, |b, a| b.own_cast(operand(a)?, a.attribute("to")?)),
    op("CastLike", 15, |b, a| b.cast(operand(a)?, b.dtype(a.input(1)?))),
    op("BitCast", 26, bit_cast),
];

fn operand(a: &Args) -> Result<ValueId> {
    // These bear on 8-bit floats alone.
    a.ignore("saturate");
    a.ignore("round_mode");
    a.input(0)
}

/// A `bool` is the byte 0 or 1.
fn bit_cast(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, to) = (a.input(0)?, a.attribute("to")?);
    let stored = |dtype| if dtype == DType::Bool { DType::U8 } else { dtype };
    let x = b.cast(x, stored(b.dtype(x)))?;
    let bits = if b.dtype(x) == stored(to) { x } else { b.bitcast(x, stored(to))? };
    b.cast(bits, to)
}
