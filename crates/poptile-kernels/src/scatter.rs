//! Combining updates into the rows that their indices name.

use poptile_graph::Result;

use crate::access::Access;
use crate::exceptions::Terms;
use crate::gather::checked_row;
use crate::lane::{Lane, chunks};
use crate::reduce::with_combiner;
use crate::{Block, ReduceOp, Scratch};

pub(crate) struct PreparedScatter {
    op: ReduceOp,
    /// The rows of the whole table.
    all_rows: usize,
    /// Indices, batch, rows and columns of the box.
    extents: [usize; 4],
    updates: Block,
    indices: Block,
    output: Block,
    /// All of the output.
    table: Access,
}

impl PreparedScatter {
    pub fn new(
        op: ReduceOp,
        all_rows: usize,
        extents: &[usize],
        inputs: &[Block],
        output: &Block,
    ) -> Self {
        PreparedScatter {
            op,
            all_rows,
            extents: std::array::from_fn(|axis| extents[axis]),
            updates: inputs[0].clone(),
            indices: inputs[1].clone(),
            output: output.clone(),
            table: Access::new(output.dtype, (1..4).map(|i| (extents[i], output.strides[i]))),
        }
    }

    pub fn run(
        &self,
        first_row: usize,
        inputs: &[&[u8]],
        out: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        with_combiner!(self.op, self.output.dtype, L, op => {
            self.run_with::<L>(op, first_row, inputs, out, scratch)
        })
    }

    fn run_with<L: Lane>(
        &self,
        op: fn(L, L) -> L,
        first_row: usize,
        inputs: &[&[u8]],
        out: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let ([count, batch, rows, columns], dtype) = (self.extents, self.output.dtype);
        let (from, by, to) = (&self.updates.strides, &self.indices.strides, &self.output.strides);
        let ([indices, old, new, both], unit) = scratch.parts(4) else { unreachable!() };
        let (old, new) = (old.lanes_mut::<L>(), new.lanes_mut::<L>());
        old.fill(L::from_scalar(self.op.identity(dtype)));
        for (start, length) in chunks(self.table.len()) {
            self.table.store(out, start, &old[..length]);
        }
        for (b, (first, length)) in (0..batch).flat_map(|b| chunks(count).map(move |n| (b, n))) {
            let indices = &mut indices.lanes_mut()[..length];
            i64::load(self.indices.dtype, inputs[1], b * by[0] + first * by[1], by[1], indices);
            for (n, &index) in (first..).zip(&*indices) {
                let row = checked_row(index, self.all_rows)?.wrapping_sub(first_row);
                for (c, length) in chunks(if row < rows { columns } else { 0 }) {
                    let (old, new) = (&mut old[..length], &mut new[..length]);
                    let at = b * to[1] + row * to[2] + c * to[3];
                    L::load(dtype, out, at, to[3], old);
                    L::load(
                        dtype,
                        inputs[0],
                        b * from[0] + n * from[1] + c * from[2],
                        from[2],
                        new,
                    );
                    let both = &mut both.lanes_mut::<L>()[..length];
                    for ((both, &old), &new) in both.iter_mut().zip(&*old).zip(&*new) {
                        *both = op(old, new);
                    }
                    if self.op.rounds() {
                        let terms = |i: usize| Terms::NONE.with([old[i].cast(), new[i].cast()]);
                        unit.settle(self.op.name(), dtype, both, &terms)?;
                    }
                    L::store(dtype, out, at, to[3], both);
                }
            }
        }
        Ok(())
    }
}
