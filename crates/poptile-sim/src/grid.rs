//! Which tiles of a step each host thread starts with.
//!
//! The partial sums of a product are many times its result, and a core is slow to read what another
//! has just written. So one thread takes all the tiles that add to one part of the result, and then
//! the tiles that join them.

use std::ops::Range;

use poptile_ipu::{Compute, Program, StepKind};
use poptile_kernels::Kernel;

/// A step's tiles in rows of one width. A thread's share is some columns of every row.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub tiles: usize,
    width: usize,
}

pub(crate) struct Share {
    grid: Grid,
    columns: Range<usize>,
}

impl Grid {
    /// Each share is one range of tiles.
    pub fn row(tiles: usize) -> Grid {
        Grid { tiles, width: tiles }
    }

    /// For `compute`, which comes after the step `before`.
    pub fn new(program: &Program, compute: &Compute, before: Option<&StepKind>) -> Grid {
        let (tiles, cuts) = (compute.split.tiles(), compute.split.cuts());
        let (from, reduced) = match (&compute.kernel, before) {
            (Kernel::Contract(..), _) => (&cuts, &[0][..]),
            (Kernel::Reduce(_, axes), Some(StepKind::Exchange(deliveries))) => {
                let input = compute.inputs[0];
                let source = (deliveries.iter().filter(|delivery| delivery.to == input))
                    .flat_map(|delivery| &delivery.transfers)
                    .map(|transfer| &program[transfer.from])
                    .find(|source| source.ty.shape == compute.split.extents);
                let Some(source) = source else { return Grid::row(tiles) };
                (&source.layout.cuts, &axes[..])
            }
            _ => return Grid::row(tiles),
        };
        let kept = (0..cuts.len()).filter(|axis| !reduced.contains(axis) && from[*axis].parts > 1);
        match kept.max_by_key(|&axis| from[axis].tile_stride).map(|axis| cuts[axis]) {
            Some(cut) if cut.parts > 1 => Grid { tiles, width: cut.tile_stride * cut.parts },
            _ => Grid::row(tiles),
        }
    }

    /// The share of one of `threads`, which are no more than the tiles.
    pub fn share(self, thread: usize, threads: usize) -> Share {
        let grid = if self.width < threads { Grid::row(self.tiles) } else { self };
        Share { grid, columns: thread * grid.width / threads..(thread + 1) * grid.width / threads }
    }
}

impl Share {
    /// How many tiles it has.
    pub fn len(&self) -> usize {
        self.grid.tiles / self.grid.width * self.columns.len()
    }

    /// The tiles at some `positions` of the share, in rising order.
    pub fn ranges(&self, positions: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let length = self.columns.len();
        (positions.start / length..positions.end.div_ceil(length)).map(move |row| {
            let (first, before) = (row * self.grid.width + self.columns.start, row * length);
            first + positions.start.saturating_sub(before)
                ..first + length.min(positions.end - before)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Threads write their tiles without locks, so this is what keeps them apart.
    #[test]
    fn each_tile_is_in_one_batch_of_one_share() {
        let grids = (1..6).flat_map(|rows| (1..9).map(move |width| (rows * width, width)));
        for (tiles, width) in grids {
            for (threads, batch) in (1..=tiles).flat_map(|n| [1, 3, 50].map(|batch| (n, batch))) {
                let mut all = Vec::new();
                for share in (0..threads).map(|thread| Grid { tiles, width }.share(thread, threads))
                {
                    let batches = (0..share.len()).step_by(batch);
                    let ranges =
                        batches.flat_map(|at| share.ranges(at..share.len().min(at + batch)));
                    let taken: Vec<_> = ranges.flatten().collect();
                    assert!(taken.is_sorted());
                    all.extend(taken);
                }
                all.sort_unstable();
                assert!(all.into_iter().eq(0..tiles), "{tiles} by {width} on {threads}");
            }
        }
    }
}
