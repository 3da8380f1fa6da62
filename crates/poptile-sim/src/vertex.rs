//! A compute step, prepared to run its vertex on any of its tiles.

#![allow(unsafe_code, reason = "each thread acts as its own tiles, in the shared tile memory")]

use std::ops::Range;

use poptile_graph::Result;
use poptile_ipu::{Compute, Cut, Program, VariableId};
use poptile_kernels::{Block, Kernel, Plan};
use smallvec::SmallVec;

use crate::digit::{Digit, number};
use crate::memory::TileMemory;
use crate::route::Receiver;
use crate::workers::Worker;

pub(crate) struct Vertices {
    first_tile: usize,
    pub tiles: usize,
    /// The axes whose last box is smaller than the others.
    ragged: Vec<Digit>,
    /// One for each size of box: bit `i` of the position is set for the last box of `ragged[i]`.
    plans: Vec<Plan>,
    /// The kernel's origin axis, and the length of a box on it.
    origin: (Digit, usize),
    inputs: Vec<Input>,
    output: Range<usize>,
    /// Roughly how many nanoseconds the step takes on the host.
    pub work: usize,
}

struct Input {
    addresses: Range<usize>,
    /// Set if the tile can receive this variable just before it computes.
    late: Option<Late>,
}

/// A variable that the exchange before writes and this step uses up.
struct Late {
    /// Its position in that exchange.
    delivery: usize,
    /// Where it goes in a worker's inbox.
    inbox: Range<usize>,
    /// What tells its blocks apart, if several tiles get copies of each.
    blocks: Option<Vec<Digit>>,
}

impl Vertices {
    /// `late` gives the position in the exchange before of each variable that can be received late.
    pub fn new(
        program: &Program,
        compute: &Compute,
        late: impl Fn(VariableId) -> Option<usize>,
    ) -> Vertices {
        let Compute { kernel, split, inputs, output } = compute;
        let block = |&id: &VariableId| {
            let layout = &program[id].layout;
            let strides = layout.strides().into_iter().zip(&layout.cuts);
            let strides = strides.map(|(stride, cut)| if cut.extent == 1 { 0 } else { stride });
            Block { dtype: program[id].ty.dtype, strides: strides.collect() }
        };
        let (input_blocks, output_block): (Vec<_>, _) =
            (inputs.iter().map(block).collect(), block(output));
        let (cuts, remainder) =
            (split.cuts(), |axis: usize| split.extents[axis] % split.block[axis]);
        let ragged: Vec<_> = (0..cuts.len()).filter(|&axis| remainder(axis) > 0).collect();
        let plan = |last: usize| {
            let mut extents = split.block.clone();
            for (_, &axis) in ragged.iter().enumerate().filter(|(bit, _)| last >> bit & 1 == 1) {
                extents[axis] = remainder(axis);
            }
            Plan::new(kernel, &extents, &input_blocks, &output_block)
        };

        let mut inbox_end = 0usize;
        let input = |&id: &VariableId| {
            let (addresses, layout) = (program[id].addresses(), &program[id].layout);
            let late = late(id).map(|delivery| {
                let start = inbox_end.next_multiple_of(64);
                inbox_end = start + addresses.len();
                let cut = layout.cuts.iter().filter(|cut| cut.parts > 1);
                let blocks = (layout.copies() > 1).then(|| cut.map(Digit::new).collect());
                Late { delivery, inbox: start..inbox_end, blocks }
            });
            Input { addresses, late }
        };
        let bytes: usize =
            inputs.iter().chain([output]).map(|&id| program[id].bytes_per_tile()).sum();
        let products =
            if let Kernel::Contract(..) = kernel { split.block.iter().product() } else { 0 };
        let first = cuts.get(kernel.origin_axis()).copied().unwrap_or(Cut::whole(1));
        Vertices {
            first_tile: split.first_tile,
            tiles: split.tiles(),
            ragged: ragged.iter().map(|&axis| Digit::new(&cuts[axis])).collect(),
            plans: (0..1 << ragged.len()).map(plan).collect(),
            origin: (Digit::new(&first), first.step),
            inputs: inputs.iter().map(input).collect(),
            output: program[*output].addresses(),
            work: split.tiles().saturating_mul(100 + bytes / 8 + products / 32),
        }
    }

    /// Whether the delivery at this position of the exchange before can wait for this step.
    pub fn receives(&self, delivery: usize) -> bool {
        self.inputs
            .iter()
            .filter_map(|input| input.late.as_ref())
            .any(|late| late.delivery == delivery)
    }

    /// Runs the vertices of `tiles`, which are counted from the first. If `exchange` is given, each
    /// tile first receives its late variables, into the worker's inbox.
    ///
    /// # Safety
    /// `memory` and `exchange` must be those of the verified program that this step is from. While
    /// this runs, other threads may do nothing to `memory` but run other tiles of the same step.
    pub unsafe fn run(
        &self,
        memory: &TileMemory,
        exchange: Option<&[Receiver]>,
        worker: &mut Worker,
        tiles: Range<usize>,
    ) -> Result<()> {
        let late = || self.inputs.iter().filter_map(|input| input.late.as_ref().zip(exchange));
        let (inbox, scratch) =
            worker.parts(late().map(|(late, _)| late.inbox.end).max().unwrap_or(0));
        for tile in tiles.clone() {
            for (late, receivers) in late() {
                // A broadcast that the tile before also got is still in the inbox.
                let repeats =
                    |digits: &Vec<Digit>| number(digits, tile) == number(digits, tile - 1);
                if tile == tiles.start || !late.blocks.as_ref().is_some_and(repeats) {
                    // SAFETY: this step writes only its output, and a variable is received late
                    // only if its sources do not overlap that.
                    unsafe {
                        receivers[late.delivery].receive(
                            tile,
                            memory.base(),
                            &mut inbox[late.inbox.clone()],
                        )
                    };
                }
            }
            if tile + 1 < tiles.end {
                let in_place = self.inputs.iter().filter(|input| input.late.is_none());
                for addresses in in_place.map(|input| &input.addresses).chain([&self.output]) {
                    memory.prefetch(self.first_tile + tile + 1, addresses);
                }
            }
            let mut inputs = SmallVec::<[&[u8]; 6]>::new();
            for input in &self.inputs {
                inputs.push(match (&input.late, exchange) {
                    (Some(late), Some(_)) => &inbox[late.inbox.clone()],
                    // SAFETY: the verifier has found the inputs apart from the output.
                    _ => unsafe { memory.block(self.first_tile + tile, &input.addresses) },
                });
            }
            // SAFETY: only this thread acts as this tile, and nothing reads the output in this step.
            let output = unsafe { memory.block_mut(self.first_tile + tile, &self.output) };
            let is_last = |digit: &Digit| usize::from(digit.of(tile) + 1 == digit.parts);
            let plan = self.ragged.iter().rev().fold(0, |bits, digit| bits << 1 | is_last(digit));
            scratch.floats.tile = Some(self.first_tile + tile);
            self.plans[plan].run(
                self.origin.0.of(tile) * self.origin.1,
                &inputs,
                output,
                scratch,
            )?;
        }
        Ok(())
    }
}
