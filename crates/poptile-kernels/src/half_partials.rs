//! Products whose running sums are `f16`.
//!
//! The matrix unit takes a block of input channels at one tap, adds their products to the sum so
//! far, and rounds. An 8-bit float counts in units of its format's greatest power of two, as the chip's
//! scales allow, so that the sums stay in range.

use poptile_graph::{DType, Result};
use pulp::Arch;

use crate::exceptions::Terms;
use crate::microkernel::{Offsets, PANEL, Product, Results};
use crate::{FloatUnit, binary16};

/// The bytes of the input channels of a block.
const BLOCK_BYTES: usize = 32;

pub(crate) struct HalfSums {
    /// Offsets in `x`, and in rows of the widest panel.
    rows: Offsets,
    /// For each block, its offsets in `x` and the panel.
    blocks: Vec<Offsets>,
    pitch: usize,
    /// What each product is multiplied by.
    scale: f32,
}

impl HalfSums {
    /// `depth` runs over taps and then `channels`.
    pub fn new(
        rows: &Offsets,
        depth: &Offsets,
        [channels, columns]: [usize; 2],
        dtype: DType,
    ) -> HalfSums {
        let (pitch, block) = (columns.min(PANEL), BLOCK_BYTES / dtype.size());
        let top = dtype.float8().and(dtype.float_format()).map_or(1.0, |format| format.top());
        let blocks = depth.pairs().chunks(channels).flat_map(|tap| tap.chunks(block));
        HalfSums {
            rows: rows.packed(pitch),
            blocks: blocks.map(|block| Offsets::new(block.iter().copied())).collect(),
            pitch,
            scale: (top * top).recip() as f32,
        }
    }

    /// How many `f32` [`HalfSums::run`] works in.
    pub fn room(&self) -> usize {
        3 * self.rows.pairs().len() * self.pitch
    }

    /// The `columns` results of each row.
    pub fn run<'a>(
        &self,
        arch: Arch,
        [x, w]: [&[f32]; 2],
        columns: usize,
        room: &'a mut [f32],
        unit: &mut FloatUnit,
    ) -> Result<impl Iterator<Item = &'a [f32]> + use<'a>> {
        room.fill(0.0);
        let (products, rest) = room.split_at_mut(self.room() / 3);
        let (mut sums, mut next) = rest.split_at_mut(products.len());
        for depth in &self.blocks {
            let (rows, output) = (&self.rows, Results::new(products));
            Product { x, w, output, rows, depth, columns, column_stride: 1, ahead: &[] }.run(arch);
            for ((next, sum), product) in next.iter_mut().zip(&*sums).zip(&mut *products) {
                *product *= self.scale;
                *next = sum + *product;
            }
            if !binary16::round(next) {
                let terms = |i: usize| Terms::NONE.with([sums[i].into(), products[i].into()]);
                unit.settle("a partial sum", DType::F16, next, &terms)?;
            }
            std::mem::swap(&mut sums, &mut next);
        }
        let sums: &'a [f32] = sums;
        Ok(sums.chunks(self.pitch).map(move |row| &row[..columns]))
    }
}
