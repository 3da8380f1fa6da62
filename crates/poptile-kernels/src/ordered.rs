//! The kernels that go along whole rows in order: running reductions and sorting.

use poptile_graph::DType;

use crate::lane::{CHUNK, Lane};
use crate::reduce::with_combiner;
use crate::scatter::chunks;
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

    pub fn scan(&self, op: ReduceOp, input: &[u8], output: &mut [u8], scratch: &mut Scratch) {
        let (dtype, chunk) = (self.input.dtype, &mut scratch.chunks(1)[0]);
        with_combiner!(op, dtype, L, combine => {
            let identity = L::from_scalar(op.identity(dtype));
            self.scan_with(combine, identity, input, output, chunk.lanes_mut());
        });
    }

    /// Each chunk starts afresh and then takes the total before it, which keeps a long sum's error
    /// small.
    fn scan_with<L: Lane>(
        &self,
        op: fn(L, L) -> L,
        identity: L,
        input: &[u8],
        output: &mut [u8],
        lanes: &mut [L],
    ) {
        for row in 0..self.count {
            let mut before = identity;
            for (start, length) in chunks(self.length) {
                let (lanes, mut running) = (&mut lanes[..length], identity);
                self.load(input, row, start, lanes);
                for lane in lanes.iter_mut() {
                    running = op(running, *lane);
                    *lane = op(before, running);
                }
                before = lanes[length - 1];
                self.store(output, row, start, lanes);
            }
        }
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
