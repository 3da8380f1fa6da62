//! The kernels that go along whole rows in order: running reductions and sorting.

use poptile_graph::{DType, Result};

use crate::exceptions::Terms;
use crate::lane::{CHUNK, Lane, chunks};
use crate::reduce::with_combiner;
use crate::{Block, ReduceOp, Scratch};

/// A matrix, and another of its shape for the results.
pub(crate) struct Rows {
    count: usize,
    length: usize,
    input: Block,
    output: Block,
}

impl Rows {
    pub fn new(extents: &[usize], input: &Block, output: &Block) -> Rows {
        Rows { count: extents[0], length: extents[1], input: input.clone(), output: output.clone() }
    }

    pub fn scan(
        &self,
        op: ReduceOp,
        input: &[u8],
        output: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        with_combiner!(op, self.input.dtype, L, combine => {
            self.scan_with::<L>(op, combine, input, output, scratch)
        })
    }

    /// Each chunk starts afresh and then takes the total before it, which keeps a long sum's error
    /// small.
    fn scan_with<L: Lane>(
        &self,
        op: ReduceOp,
        combine: fn(L, L) -> L,
        input: &[u8],
        output: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        let dtype = self.input.dtype;
        let ([loaded, totals], unit) = scratch.parts(2) else { unreachable!() };
        let identity = L::from_scalar(op.identity(dtype));
        for row in 0..self.count {
            let (mut before, mut earlier) = (identity, Terms::NONE);
            for (start, length) in chunks(self.length) {
                let loaded = &mut loaded.lanes_mut::<L>()[..length];
                let (totals, mut running) = (&mut totals.lanes_mut()[..length], identity);
                self.load(input, row, start, loaded);
                for (total, &lane) in totals.iter_mut().zip(&*loaded) {
                    running = combine(running, lane);
                    *total = combine(before, running);
                }
                before = totals[length - 1];
                if op.rounds() && unit.watches(dtype) {
                    let terms =
                        |last: usize| earlier.with(loaded[..=last].iter().map(|x| x.cast()));
                    unit.settle(op.name(), dtype, totals, &terms)?;
                    earlier = terms(length - 1);
                }
                self.store(output, row, start, totals);
            }
        }
        Ok(())
    }

    pub fn sort(&self, input: &[u8], output: &mut [u8], scratch: &mut Scratch) {
        debug_assert_eq!(self.input.dtype, DType::I64);
        let room = scratch.chunks(self.length.div_ceil(CHUNK));
        let keys = &mut bytemuck::cast_slice_mut::<_, i64>(room)[..self.length];
        for row in 0..self.count {
            self.load(input, row, 0, keys);
            // This sort finds runs, so two sorted halves cost it one merge.
            keys.sort();
            self.store(output, row, 0, keys);
        }
    }

    fn load<L: Lane>(&self, bytes: &[u8], row: usize, start: usize, lanes: &mut [L]) {
        let Block { dtype, strides } = &self.input;
        L::load(*dtype, bytes, row * strides[0] + start * strides[1], strides[1], lanes);
    }

    fn store<L: Lane>(&self, bytes: &mut [u8], row: usize, start: usize, lanes: &[L]) {
        let Block { dtype, strides } = &self.output;
        L::store(*dtype, bytes, row * strides[0] + start * strides[1], strides[1], lanes);
    }
}
