//! The inner loops of an `f32` product: a few rows by a few vectors of columns, held in registers.
//!
//! A tile's share of a product is too small to repay the packing of a general matrix library, and
//! its rows overlap when it is a convolution. So this reads both operands where they lie.

#![allow(unsafe_code, reason = "bounds are checked once per panel, not in the innermost loop")]

use pulp::{Simd, WithSimd};

use crate::lane::GROUP;

/// The most columns in one [`Product`].
pub(crate) const PANEL: usize = 64;

/// The most multiply-adds in one chain. A longer one would lose its later terms to rounding.
const CHAIN: usize = 128;

/// Positions in two blocks, with the greatest in each.
pub(crate) struct Offsets {
    pairs: Vec<[usize; 2]>,
    last: [usize; 2],
}

impl Offsets {
    pub fn new(pairs: impl Iterator<Item = [usize; 2]>) -> Offsets {
        let pairs: Vec<_> = pairs.collect();
        let last = [0, 1].map(|side| pairs.iter().map(|pair| pair[side]).max().unwrap_or(0));
        Offsets { pairs, last }
    }

    pub fn pairs(&self) -> &[[usize; 2]] {
        &self.pairs
    }

    pub fn last(&self) -> [usize; 2] {
        self.last
    }
}

/// `output[row.1 + column * column_stride] = Σ x[row.0 + depth.0] * w[depth.1 + column]`.
/// Each row of `w` must be readable up to a multiple of [`GROUP`] columns.
pub(crate) struct Product<'a> {
    pub x: &'a [f32],
    pub w: &'a [f32],
    pub output: &'a mut [f32],
    pub rows: &'a Offsets,
    pub depth: &'a Offsets,
    pub columns: usize,
    pub column_stride: usize,
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        assert!(self.rows.last[0] + self.depth.last[0] < self.x.len());
        assert!(self.depth.last[1] + self.columns.next_multiple_of(GROUP) <= self.w.len());
        assert!(GROUP.is_multiple_of(S::F32_LANES));
        let widest = if S::REGISTER_COUNT >= 32 { 4 } else { 2 };
        let mut first = 0;
        while first < self.columns {
            let vectors = (self.columns - first).div_ceil(S::F32_LANES).min(widest);
            // As many rows as leave registers for the operands: eight sums hide an FMA's latency.
            match vectors {
                1 => self.stripe::<S, 8, 1>(simd, first),
                2 if widest == 2 => self.stripe::<S, 6, 2>(simd, first),
                2 => self.stripe::<S, 8, 2>(simd, first),
                3 => self.stripe::<S, 8, 3>(simd, first),
                _ => self.stripe::<S, 6, 4>(simd, first),
            }
            first += vectors * S::F32_LANES;
        }
    }
}

impl Product<'_> {
    /// All rows of `VECTORS` vectors of columns from `first`.
    #[inline(always)]
    fn stripe<S: Simd, const ROWS: usize, const VECTORS: usize>(&mut self, simd: S, first: usize) {
        let (full, rest) = self.rows.pairs.as_chunks::<ROWS>();
        for rows in full {
            self.patch::<S, ROWS, VECTORS>(simd, rows, first);
        }
        // The last rows go in one patch, with the very last repeated to fill it.
        let row = |index: usize| rest[index.min(rest.len() - 1)];
        match rest.len() {
            0 => {}
            1 | 2 => self.patch::<S, 2, VECTORS>(simd, &std::array::from_fn(row), first),
            3 | 4 => self.patch::<S, 4, VECTORS>(simd, &std::array::from_fn(row), first),
            _ => self.patch::<S, ROWS, VECTORS>(simd, &std::array::from_fn(row), first),
        }
    }

    /// The sums over `depth`, which is a part of this product's.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "fixed index loops unroll into registers")]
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
        for &[x_at, w_at] in depth {
            // SAFETY: the vectors end at or before `columns` rounded up to a whole vector, which
            // `with_simd` has found inside `w` for the greatest depth offset.
            let weights = unsafe { w.add(w_at).cast::<[S::f32s; VECTORS]>().read_unaligned() };
            for row in 0..ROWS {
                // SAFETY: `with_simd` has found the greatest row and depth offsets inside `x`.
                let factor = simd.splat_f32s(unsafe { *x[row].add(x_at) });
                for vector in 0..VECTORS {
                    sums[row][vector] =
                        simd.mul_add_f32s(factor, weights[vector], sums[row][vector]);
                }
            }
        }
        sums
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "fixed index loops unroll into registers")]
    fn patch<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        rows: &[[usize; 2]; ROWS],
        first: usize,
    ) {
        let (head, rest) = self.depth.pairs.split_at(CHAIN.min(self.depth.pairs.len()));
        let mut sums = self.sums::<S, ROWS, VECTORS>(simd, rows, first, head);
        for chain in rest.chunks(CHAIN) {
            let more = self.sums::<S, ROWS, VECTORS>(simd, rows, first, chain);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = simd.add_f32s(sums[row][vector], more[row][vector]);
                }
            }
        }

        let width = VECTORS * S::F32_LANES;
        if self.column_stride == 1 && first + width <= self.columns {
            for row in 0..ROWS {
                let results = &mut self.output[rows[row][1] + first..][..width];
                results.copy_from_slice(bytemuck::cast_slice(&sums[row]));
            }
        } else {
            // A copy, so that `sums` itself never needs an address and stays in registers.
            let spilled = sums;
            for (results, [_, at]) in spilled.iter().zip(rows) {
                for (column, &result) in (first..self.columns).zip(bytemuck::cast_slice(results)) {
                    self.output[at + column * self.column_stride] = result;
                }
            }
        }
    }
}
