//! Rotary position embedding.

use poptile_graph::{Range, Result, ValueId, ensure};
use poptile_ir::composite::Indexing;
use poptile_ir::{Builder, CoreOp};

use super::heads;
use crate::ops::pointwise::widened;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("RotaryEmbedding", 23, rotate)];

fn rotate(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let heads = a.maybe("num_heads")?.filter(|&heads: &usize| heads > 0);
    let x = heads::split(b, a.input(0)?, heads)?;
    let (tables, positions) = ([a.input(1)?, a.input(2)?], a.optional(3));
    let (size, is_interleaved) = (turned_size(b, a, x)?, a.or("interleaved", false)?);
    let y = Rotation { tables, positions, size, is_interleaved }.apply(b, x)?;
    heads::join(b, y, a.input(0)?)
}

/// How many elements of each head of `x` the node turns.
pub(in crate::ops) fn turned_size(b: &Builder, a: &Args, x: ValueId) -> Result<usize> {
    match a.or("rotary_embedding_dim", 0)? {
        0 => b.size(x, 3),
        size => Ok(size),
    }
}

/// Turns pairs of each head's first elements, by an angle for each step and pair.
pub(in crate::ops) struct Rotation {
    /// The cosines and the sines: of each position, or else of each step.
    pub tables: [ValueId; 2],
    pub positions: Option<ValueId>,
    /// How many elements are turned.
    pub size: usize,
    /// Whether a pair lies side by side, and not half of those elements apart.
    pub is_interleaved: bool,
}

impl Rotation {
    pub fn apply(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let Rotation { tables, positions, size: turned, is_interleaved } = self;
        let (mut shape, size, pairs) = (b.shape(x), b.size(x, 3)?, turned / 2);
        ensure!(
            turned <= size && turned.is_multiple_of(2),
            "cannot turn {turned} of {size} elements"
        );
        let mut table = |mut table| {
            if let Some(positions) = positions {
                table = b.op(Indexing::Gather { axis: 0 }, &[table, positions])?;
            }
            let table = b.broadcast(table, &[shape[0], shape[2], pairs])?;
            let table = b.reshape(table, &[shape[0], 1, shape[2], pairs])?;
            b.widen(table)
        };
        let (cos, sin) = (table(tables[0])?, table(tables[1])?);
        let (step, second) = if is_interleaved { (2, 1) } else { (1, pairs) };
        widened(b, x, |b, x| {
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
        })
    }
}
