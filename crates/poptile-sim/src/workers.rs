//! Spreading the tiles of one step over host threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::{Pod, Zeroable};
use poptile_graph::Result;
use poptile_kernels::{FloatUnit, Scratch};
use rayon::prelude::*;

use crate::grid::Grid;

/// The least work, in rough nanoseconds, that repays waking other threads.
pub(crate) const PARALLEL_WORK: usize = 60_000;

/// The least that repays one more thread. In the pool, they are mostly awake from the step before.
const THREAD_WORK: usize = 2_500;

/// What one thread needs to act as any tile. It shares no cache line with another.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Worker {
    pub kernels: Scratch,
    /// Stands in for the variables that a tile receives and uses up within one step.
    inbox: Vec<Line>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Worker {
    /// An inbox of at least `bytes`, and the kernels' working memory.
    pub fn parts(&mut self, bytes: usize) -> (&mut [u8], &mut Scratch) {
        let lines = bytes.div_ceil(size_of::<Line>()).max(self.inbox.len());
        self.inbox.resize(lines, Line::zeroed());
        (bytemuck::cast_slice_mut(&mut self.inbox), &mut self.kernels)
    }
}

/// How many tiles of a share are taken, on a cache line of its own.
#[repr(align(128))]
struct Cursor(AtomicUsize);

#[derive(Default)]
pub(crate) struct Workers(Vec<Worker>);

impl Workers {
    /// What each thread has counted.
    pub fn float_units(&mut self) -> impl Iterator<Item = &mut FloatUnit> {
        self.0.iter_mut().map(|worker| &mut worker.kernels.floats)
    }

    /// Calls `job` on ranges that together are the tiles of `grid`, on the current rayon pool if
    /// `work` is enough. If some fail, the lowest one's error is given, however the threads
    /// interleave.
    pub fn for_tiles(
        &mut self,
        grid: Grid,
        work: usize,
        job: impl Fn(&mut Worker, Range<usize>) -> Result<()> + Sync,
    ) -> Result<()> {
        let is_awake = rayon::current_thread_index().is_some();
        let threads = match is_awake || work >= PARALLEL_WORK {
            true => rayon::current_num_threads().min(grid.tiles).min(work / THREAD_WORK).max(1),
            false => 1,
        };
        if self.0.len() < threads {
            self.0.resize_with(threads, Worker::default);
        }
        if threads == 1 {
            return job(&mut self.0[0], 0..grid.tiles);
        }
        // Each thread starts on its own share, which the step before has left in its cache, and then
        // helps the others.
        let batch = grid.tiles.div_ceil(16 * threads);
        let next: Vec<_> = (0..threads).map(|_| Cursor(AtomicUsize::new(0))).collect();
        let first_failure = |(thread, worker): (usize, &mut Worker)| {
            (thread..threads).chain(0..thread).find_map(|other| {
                let share = grid.share(other, threads);
                loop {
                    let start = next[other].0.fetch_add(batch, Ordering::Relaxed);
                    if start >= share.len() {
                        return None;
                    }
                    for tiles in share.ranges(start..share.len().min(start + batch)) {
                        if let Err(error) = job(worker, tiles.clone()) {
                            return Some((tiles.start, error));
                        }
                    }
                }
            })
        };
        let failures = self.0[..threads].par_iter_mut().enumerate().filter_map(first_failure);
        failures.min_by_key(|(start, _)| *start).map_or(Ok(()), |(_, error)| Err(error))
    }
}
