//! Attention as ONNX Runtime's transformer optimizer writes it.

mod grouped;
mod mask;
mod multi_head;

use poptile_graph::{DType, Result, ValueId, ensure, invalid};
use poptile_ir::Builder;

use crate::ops::layers::heads;
use crate::ops::layers::rotary::{Rotation, turned_size};
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    many("com.microsoft.Attention", 1, multi_head::projected),
    many("com.microsoft.QAttention", 1, multi_head::quantized),
    many("com.microsoft.MultiHeadAttention", 1, multi_head::separate),
    many("com.microsoft.GroupQueryAttention", 1, grouped::attention),
    op("com.microsoft.RotaryEmbedding", 1, rotate),
];

/// The factor of the scores, unless it is the usual one, which 0 stands for too.
fn scale(a: &Args) -> Result<Option<f64>> {
    Ok(a.maybe("scale")?.filter(|&scale: &f64| scale != 0.0))
}

/// The batch, the steps and the width of `x`.
fn sizes(b: &Builder, x: ValueId) -> Result<[usize; 3]> {
    b.shape(x).try_into().map_err(|_| invalid!("{} is not a batch of sequences", b.ty(x)))
}

/// One position is that of the first step. Without `num_heads`, the tables give the size of a head.
fn rotate(b: &mut Builder, a: &Args) -> Result<ValueId> {
    a.only("scale", 1.0, "scale the tables instead")?;
    a.only("is_packed_batching", false, "pad the sequences instead")?;
    let (input, tables) = (a.input(0)?, [a.input(2)?, a.input(3)?]);
    let count = match a.or("num_heads", 0)? {
        _ if b.ty(input).rank() == 4 => None,
        0 => {
            let size = 2 * b.size(tables[0], 1)?;
            ensure!(size > 0, "the tables are empty");
            Some(sizes(b, input)?[2] / size)
        }
        count => Some(count),
    };
    let x = heads::split(b, input, count)?;
    let mut positions = b.cast(a.input(1)?, DType::I64)?;
    if b.ty(positions).rank() < 2 {
        let (first, steps) = (b.reshape(positions, &[])?, b.iota(b.size(x, 2)?)?);
        positions = b.add(first, steps)?;
    }
    let (size, is_interleaved) = (turned_size(b, a, x)?, a.or("interleaved", false)?);
    let y = Rotation { tables, positions: Some(positions), size, is_interleaved }.apply(b, x)?;
    heads::join(b, y, input)
}
