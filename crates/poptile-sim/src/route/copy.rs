//! Moving one tile's share of a route.

#![allow(unsafe_code, reason = "a route reads many tiles while other threads write others")]

use std::ops::Range;

use pulp::Arch;
use smallvec::SmallVec;

use super::Receiver;
use super::tables::{Route, Run, Strand};
use crate::coordinate::linear_index;

impl Receiver {
    /// Writes the block of `tile`, which is counted from the destination's first.
    ///
    /// # Safety
    /// `source` must be the start of the tile memory or host tensor that the receiver was made
    /// for. Nothing may write the elements that it reads until this returns.
    #[inline]
    pub unsafe fn receive(&self, tile: usize, source: *const u8, block: &mut [u8]) {
        assert_eq!(block.len(), self.bytes);
        if let Some(value) = self.fill
            && !self.routes.iter().any(|route| route.bytes_for(tile) == self.bytes)
        {
            poptile_kernels::fill(self.dtype, value, block);
        }
        for route in &self.routes {
            // SAFETY: the verifier has checked that the mapping stays inside both tensors, so the
            // route stays inside the source's blocks and inside `block`.
            unsafe { route.copy(self.arch, tile, source, block.as_mut_ptr()) };
        }
    }

    /// The bytes of the source from the first that `tile` reads to the last, roughly.
    pub fn reach(&self, tile: usize) -> Range<usize> {
        let route = &self.routes[0];
        let mut ends = [route.start[0]; 2];
        for Strand { coordinates, buckets, runs, from_stride, .. } in &route.strands {
            let runs = &runs[buckets[linear_index(coordinates, tile)].runs.clone()];
            let (Some(first), Some(last)) = (runs.first(), runs.last()) else { return 0..0 };
            let end = last.from.wrapping_add_signed(from_stride * (last.length as isize - 1));
            ends = [ends[0].wrapping_add(first.from), ends[1].wrapping_add(end)];
        }
        ends[0]..ends[1]
    }
}

/// A tile's runs in one strand.
#[derive(Clone, Copy)]
struct Level<'a> {
    runs: &'a [Run],
    from_stride: isize,
    to_stride: usize,
}

const ONCE: Level =
    Level { runs: &[Run { from: 0, to: 0, length: 1 }], from_stride: 0, to_stride: 0 };

/// Where a copy reads and writes.
#[derive(Clone, Copy)]
struct Cursor(*const u8, *mut u8);

impl Cursor {
    #[inline(always)]
    fn at(self, run: &Run) -> Cursor {
        Cursor(self.0.wrapping_add(run.from), self.1.wrapping_add(run.to))
    }

    #[inline(always)]
    fn next(self, level: &Level) -> Cursor {
        Cursor(self.0.wrapping_offset(level.from_stride), self.1.wrapping_add(level.to_stride))
    }
}

impl Level<'_> {
    /// Whether each run of cells of `width` bytes is one piece of memory on both sides.
    #[inline(always)]
    fn is_dense(&self, width: usize) -> bool {
        self.from_stride == width as isize && self.to_stride == width
    }
}

impl Route {
    fn bytes_for(&self, tile: usize) -> usize {
        let elements =
            |strand: &Strand| strand.buckets[linear_index(&strand.coordinates, tile)].elements;
        self.strands.iter().map(elements).product::<usize>() * self.element
    }

    #[inline]
    unsafe fn copy(&self, arch: Arch, tile: usize, source: *const u8, block: *mut u8) {
        let mut cursor =
            Cursor(source.wrapping_add(self.start[0]), block.wrapping_add(self.start[1]));
        // Inner strands that are dense become one wide cell; the others become loops around it.
        let mut width = self.element;
        let mut levels = SmallVec::<[Level; 6]>::new();
        for Strand { coordinates, buckets, runs, from_stride, to_stride } in &self.strands {
            let runs = &runs[buckets[linear_index(coordinates, tile)].runs.clone()];
            let level = Level { runs, from_stride: *from_stride, to_stride: *to_stride };
            match runs {
                [] => return,
                [run] if run.length == 1 || (levels.is_empty() && level.is_dense(width)) => {
                    cursor = cursor.at(run);
                    width *= run.length;
                }
                _ => levels.push(level),
            }
        }
        // SAFETY: the levels and the cell together are this tile's share, as the caller requires.
        unsafe { nest(arch, &levels, cursor, width) }
    }
}

/// Each inner run takes a pass over the rows of the destination. With more runs than this, the rows
/// are copied in strips that stay in the cache, as when a table is read back from its tiles.
const MANY_RUNS: usize = 16;
const STRIP_ROWS: usize = 64;

/// Copies a cell of `width` bytes at each point of `levels`, which are innermost first.
unsafe fn nest(arch: Arch, levels: &[Level], cursor: Cursor, width: usize) {
    if let [inner @ .., outer] = levels
        && inner.len() >= 2
    {
        for run in outer.runs {
            let mut cursor = cursor.at(run);
            for _ in 0..run.length {
                // SAFETY: this is a part of what the caller vouches for.
                unsafe { nest(arch, inner, cursor, width) };
                cursor = cursor.next(outer);
            }
        }
        return;
    }
    if let [inner, outer] = levels
        && inner.runs.len() > MANY_RUNS
        && outer.runs.iter().any(|run| run.length > STRIP_ROWS)
    {
        for run in outer.runs {
            for first in (0..run.length).step_by(STRIP_ROWS) {
                let from = run.from.wrapping_add_signed(outer.from_stride * first as isize);
                let to = run.to.wrapping_add(outer.to_stride * first);
                let runs = &[Run { from, to, length: STRIP_ROWS.min(run.length - first) }];
                // SAFETY: this is a part of what the caller vouches for.
                unsafe { nest(arch, &[*inner, Level { runs, ..*outer }], cursor, width) };
            }
        }
        return;
    }
    let [inner, outer] = [0, 1].map(|depth| levels.get(depth).unwrap_or(&ONCE));
    poptile_kernels::vectorized(
        arch,
        #[inline(always)]
        || {
            for run in inner.runs {
                let (bytes, count) = if inner.is_dense(width) {
                    (width * run.length, 1)
                } else {
                    (width, run.length)
                };
                let sheet = Sheet { cursor: cursor.at(run), bytes, count, inner, outer };
                // SAFETY: as above; and each arm's `N` is at most `bytes`.
                unsafe {
                    match bytes {
                        1 => sheet.copy::<1, true>(),
                        2..4 => sheet.copy::<2, false>(),
                        4 => sheet.copy::<4, true>(),
                        5..8 => sheet.copy::<4, false>(),
                        8..16 => sheet.copy::<8, false>(),
                        16..32 => sheet.copy::<16, false>(),
                        32..64 => sheet.copy::<32, false>(),
                        64 => sheet.copy::<64, true>(),
                        _ => sheet.copy::<64, false>(),
                    }
                }
            }
        },
    );
}

/// `count` cells along `inner`, at each point of `outer`.
struct Sheet<'a> {
    cursor: Cursor,
    bytes: usize,
    count: usize,
    inner: &'a Level<'a>,
    outer: &'a Level<'a>,
}

impl Sheet<'_> {
    /// Cells are too short to repay a call to `memcpy`. Each is moved in words of `N` bytes, the
    /// last of which may overlap the one before. `EXACT` says that a cell is one word.
    #[inline(always)]
    unsafe fn copy<const N: usize, const EXACT: bool>(&self) {
        let cell = |Cursor(from, to): Cursor| {
            // SAFETY: `at + N` is at most `bytes`, so the word is inside the cell on both sides.
            let word = |at: usize| unsafe {
                to.add(at).cast::<[u8; N]>().write(from.add(at).cast::<[u8; N]>().read())
            };
            word(0);
            if !EXACT {
                let mut at = N;
                while N == 64 && at + N < self.bytes {
                    word(at);
                    // Keeps the loop from being turned back into a call.
                    at = std::hint::black_box(at + N);
                }
                word(self.bytes - N);
            }
        };
        let (inner, outer) = (*self.inner, *self.outer);
        for run in outer.runs {
            let mut row = self.cursor.at(run);
            for _ in 0..run.length {
                let mut cursor = row;
                for _ in 0..self.count {
                    cell(cursor);
                    cursor = cursor.next(&inner);
                }
                row = row.next(&outer);
            }
        }
    }
}
