//! Rotary position embedding.

use poptile_graph::{Range, Result, ValueId, ensure};
use poptile_ir::composite::Indexing;
use poptile_ir::{Builder, CoreOp};

use super::heads;
use crate::ops::pointwise::widened;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("RotaryEmbedding", 23, rotate)];

/// Turns pairs of each head's first elements, by an angle for each step and pair.
fn rotate(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let heads = a.maybe("num_heads")?.filter(|&heads: &usize| heads > 0);
    let x = heads::split(b, a.input(0)?, heads)?;
    let mut shape = b.shape(x);
    let (size, given): (_, usize) = (shape[3], a.or("rotary_embedding_dim", 0)?);
    let turned = if given == 0 { size } else { given };
    ensure!(turned <= size && turned.is_multiple_of(2), "cannot turn {turned} of {size} elements");
    let (pairs, is_interleaved) = (turned / 2, a.or("interleaved", false)?);
    let mut table = |index| {
        let mut table = a.input(index)?;
        if let Some(positions) = a.optional(3) {
            table = b.op(Indexing::Gather { axis: 0 }, &[table, positions])?;
        }
        let table = b.broadcast(table, &[shape[0], shape[2], pairs])?;
        let table = b.reshape(table, &[shape[0], 1, shape[2], pairs])?;
        b.widen(table)
    };
    let (cos, sin) = (table(1)?, table(2)?);
    let (step, second) = if is_interleaved { (2, 1) } else { (1, pairs) };
    let y = widened(b, x, |b, x| {
        let mut part = |start| b.slice(x, 3, Range { start, size: pairs, step });
        let (u, v) = (part(0)?, part(second)?);
        let terms = [b.mul(cos, u)?, b.mul(sin, v)?, b.mul(sin, u)?, b.mul(cos, v)?];
        let halves = [b.sub(terms[0], terms[1])?, b.add(terms[2], terms[3])?];
        let mut front = b.op(CoreOp::Concat { axis: 3 }, &halves)?;
        if is_interleaved {
            front = b.reshape(front, &[&shape[..3], &[2, pairs]].concat())?;
            front = b.swap_axes(front, 3, 4)?;
            shape[3] = turned;
            front = b.reshape(front, &shape)?;
        }
        if turned == size {
            return Ok(front);
        }
        let rest = b.slice(x, 3, Range::dense(turned, size - turned))?;
        b.op(CoreOp::Concat { axis: 3 }, &[front, rest])
    })?;
    heads::join(b, y, a.input(0)?)
}
