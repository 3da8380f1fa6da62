//! The inner loops of an `f32` product: a few rows by a few vectors of columns, held in registers.
//!
//! A tile's share of a product is too small to repay the packing of a general matrix library, and
//! its rows overlap when it is a convolution. So this reads both operands where they lie.

#![allow(unsafe_code, reason = "bounds are checked once per panel, not in the innermost loop")]

use std::marker::PhantomData;
use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use crate::simd::prefetch;

/// Columns are read in multiples of this, which is also how a chip's matrix unit has them.
pub(crate) const LANES: usize = 8;

/// The most multiply-adds in one chain. A longer one would lose its later terms to rounding.
pub(crate) const CHAIN: usize = 128;

/// The most columns in a packed panel.
pub(crate) const PANEL: usize = 64;

/// How many neighbouring channels share one look at the table of offsets.
const RUN: usize = 4;

/// Positions in two blocks, with the greatest in each.
pub(crate) struct Offsets {
    pairs: Vec<[usize; 2]>,
    last: [usize; 2],
    /// Set if each [`RUN`] of pairs goes up by 1 on the first side, and by this on the second.
    pitch: Option<usize>,
}

impl Offsets {
    pub fn new(pairs: impl Iterator<Item = [usize; 2]>) -> Offsets {
        let pairs: Vec<_> = pairs.collect();
        let last = [0, 1].map(|side| pairs.iter().map(|pair| pair[side]).max().unwrap_or(0));
        let pitch = pairs.get(1).map(|next| next[1].wrapping_sub(pairs[0][1])).filter(|&pitch| {
            let follows = |[a, b]: [[usize; 2]; 2]| b == [a[0] + 1, a[1].wrapping_add(pitch)];
            let (runs, rest) = pairs.as_chunks::<RUN>();
            rest.is_empty()
                && runs.iter().all(|run| (1..RUN).all(|i| follows([run[i - 1], run[i]])))
        });
        Offsets { pairs, last, pitch }
    }

    pub fn pairs(&self) -> &[[usize; 2]] {
        &self.pairs
    }

    pub fn last(&self) -> [usize; 2] {
        self.last
    }

    /// The same on the first side, and `pitch` apart on the second.
    pub fn packed(&self, pitch: usize) -> Offsets {
        Offsets::new(self.pairs.iter().enumerate().map(|(i, [first, _])| [*first, i * pitch]))
    }
}

/// A `&mut [f32]` of which threads can each take their own elements.
pub(crate) struct Results<'a> {
    start: *mut f32,
    length: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: nothing is done through a shared reference but `share`, whose callers rule out races.
unsafe impl Sync for Results<'_> {}

impl<'a> Results<'a> {
    pub fn new(slice: &'a mut [f32]) -> Self {
        Results { start: slice.as_mut_ptr(), length: slice.len(), borrow: PhantomData }
    }

    /// The elements from `first` on.
    ///
    /// # Safety
    /// No element may be written through two shares at once.
    pub unsafe fn share(&self, first: usize) -> Results<'_> {
        let length = self.length.checked_sub(first).expect("a share starts inside its slice");
        Results { start: self.start.wrapping_add(first), length, borrow: PhantomData }
    }
}

/// `output[row.1 + column * column_stride] = Σ x[row.0 + depth.0] * w[depth.1 + column]`.
/// Each row of `w` must be readable up to a multiple of [`LANES`] columns.
pub(crate) struct Product<'a> {
    pub x: &'a [f32],
    pub w: &'a [f32],
    pub output: Results<'a>,
    pub rows: &'a Offsets,
    pub depth: &'a Offsets,
    pub columns: usize,
    pub column_stride: usize,
    /// What the next product reads, which this one brings into the cache as it goes.
    pub ahead: &'a [f32],
}

/// How many columns the registers of `arch` hold at once.
pub(crate) fn widest(arch: Arch) -> usize {
    match arch {
        #[cfg(target_arch = "x86_64")]
        Arch::V4(_) => 64,
        _ => 16,
    }
}

impl Product<'_> {
    #[inline]
    pub fn run(mut self, arch: Arch) {
        let (rows, depth, all) = (self.rows.last, self.depth.last, self.columns);
        assert!(rows[0] + depth[0] < self.x.len());
        assert!(depth[1] + all.next_multiple_of(LANES) <= self.w.len());
        assert!(rows[1] + (all - 1) * self.column_stride < self.output.length);
        // What would fill half of a wide vector goes to a narrow one.
        #[cfg(target_arch = "x86_64")]
        if let Arch::V4(wide) = arch {
            let split = all.next_multiple_of(LANES) / (2 * LANES) * (2 * LANES);
            if split > 0 {
                Simd::vectorize(wide, Columns(&mut self, 0..split.min(all)));
            }
            if split < all {
                Simd::vectorize(*wide, Columns(&mut self, split..all));
            }
            return;
        }
        arch.dispatch(Columns(&mut self, 0..all));
    }
}

/// Columns of a checked product. Rounded up to whole vectors, they are inside `w`.
struct Columns<'a, 'b>(&'a mut Product<'b>, Range<usize>);

impl WithSimd for Columns<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Columns(product, Range { start: mut first, end }) = self;
        let is_roomy = S::REGISTER_COUNT >= 32;
        while first < end {
            // As many rows as leave registers for the operands: eight sums hide an FMA's latency.
            first += match (end - first).div_ceil(S::F32_LANES) {
                1 => product.stripe::<S, 8, 1>(simd, first),
                2 if is_roomy => product.stripe::<S, 8, 2>(simd, first),
                3 | 5 if is_roomy => product.stripe::<S, 8, 3>(simd, first),
                _ if is_roomy => product.stripe::<S, 6, 4>(simd, first),
                3 => product.stripe::<S, 4, 3>(simd, first),
                _ => product.stripe::<S, 6, 2>(simd, first),
            };
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "fixed index loops unroll into registers")]
impl Product<'_> {
    /// All rows of `VECTORS` vectors of columns from `first`, in patches of nearly one height up to
    /// `MOST`: a short patch would wait for its own sums. Gives the number of columns.
    #[inline(always)]
    fn stripe<S: Simd, const MOST: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        first: usize,
    ) -> usize {
        let mut rows = &self.rows.pairs[..];
        let patches = rows.len().div_ceil(MOST);
        let share = match self.ahead.len() {
            0 => 0,
            length => length.div_ceil(patches * self.depth.pairs.len().div_ceil(CHAIN)),
        };
        macro_rules! patches {
            ($($height:literal)*) => {{
                let mut left = patches;
                $(while MOST >= $height && left > 0 && rows.len() > ($height - 1) * left {
                    let (patch, rest) = rows.split_first_chunk::<$height>().expect("it has so many");
                    self.patch::<S, $height, VECTORS>(simd, patch, first, share);
                    (rows, left) = (rest, left - 1);
                })*
            }};
        }
        patches!(8 7 6 5 4 3 2 1);
        VECTORS * S::F32_LANES
    }

    /// The sums over `depth`, which is a part of this product's.
    #[inline(always)]
    fn sums<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        rows: &[[usize; 2]; ROWS],
        first: usize,
        depth: &[[usize; 2]],
    ) -> [[S::f32s; VECTORS]; ROWS] {
        let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        let mut x = [self.x.as_ptr(); ROWS];
        for row in 0..ROWS {
            x[row] = x[row].wrapping_add(rows[row][0]);
        }
        let w = self.w.as_ptr().wrapping_add(first);
        macro_rules! step {
            ($x_at:expr, $w_at:expr) => {
                // SAFETY: the vectors end at or before `columns` rounded up to `LANES`, which `run`
                // has found inside `w` for the greatest depth offset.
                let weights = unsafe { w.add($w_at).cast::<[S::f32s; VECTORS]>().read_unaligned() };
                for row in 0..ROWS {
                    // SAFETY: `run` has found the greatest row and depth offsets inside `x`.
                    let factor = simd.splat_f32s(unsafe { *x[row].add($x_at) });
                    for vector in 0..VECTORS {
                        sums[row][vector] =
                            simd.mul_add_f32s(factor, weights[vector], sums[row][vector]);
                    }
                }
            };
        }
        if let Some(pitch) = self.depth.pitch.filter(|_| ROWS >= 3 && S::F32_LANES > 1) {
            for &[[x_at, w_at], ..] in depth.as_chunks::<RUN>().0 {
                for i in 0..RUN {
                    step!(x_at + i, w_at.wrapping_add(i.wrapping_mul(pitch)));
                }
            }
        } else {
            for &[x_at, w_at] in depth {
                step!(x_at, w_at);
            }
        }
        sums
    }

    /// With each chain, it prefetches `share` elements.
    #[inline(always)]
    fn patch<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        rows: &[[usize; 2]; ROWS],
        first: usize,
        share: usize,
    ) {
        let is_dense = self.column_stride == 1 && first + VECTORS * S::F32_LANES <= self.columns;
        for (number, chain) in self.depth.pairs.chunks(CHAIN).enumerate() {
            if share > 0 {
                let now;
                (now, self.ahead) = self.ahead.split_at(share.min(self.ahead.len()));
                prefetch(now.as_ptr().cast(), size_of_val(now));
            }
            let sums = self.sums::<S, ROWS, VECTORS>(simd, rows, first, chain);
            if !is_dense {
                // A copy, so that `sums` itself never needs an address and stays in registers.
                let spilled = sums;
                self.scatter(bytemuck::cast_slice(spilled.as_flattened()), rows, first, number > 0);
                continue;
            }
            for row in 0..ROWS {
                let results = self.output.start.wrapping_add(rows[row][1] + first);
                for vector in 0..VECTORS {
                    let (at, sum) =
                        (results.cast::<S::f32s>().wrapping_add(vector), sums[row][vector]);
                    // SAFETY: these are columns of this product, which `run` has found inside the
                    // output for the greatest row offset.
                    unsafe {
                        at.write_unaligned(match number {
                            0 => sum,
                            _ => simd.add_f32s(at.read_unaligned(), sum),
                        });
                    }
                }
            }
        }
    }

    /// Writes or adds the sums of a patch one by one, as far as there are columns.
    #[inline(never)]
    fn scatter(&mut self, sums: &[f32], rows: &[[usize; 2]], first: usize, adds: bool) {
        for (sums, [_, row]) in sums.chunks_exact(sums.len() / rows.len()).zip(rows) {
            for (column, &sum) in (first..self.columns).zip(sums) {
                let at = self.output.start.wrapping_add(row + column * self.column_stride);
                // SAFETY: as in `patch`.
                unsafe { *at = if adds { *at + sum } else { sum } };
            }
        }
    }
}
