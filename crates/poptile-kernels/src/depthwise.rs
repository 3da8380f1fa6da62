//! Convolutions with one input and one output channel in each group. Lanes run across the groups.

#![allow(unsafe_code, reason = "bounds are checked once, not in the innermost loop")]

use pulp::Arch;

use crate::microkernel::{LANES, Offsets};
use crate::vectorized;

/// How many sums are in flight.
const ROWS: usize = 4;

/// `output[row.1 + group] = Σ x[row.0 + tap.0 + group] * w[tap.1 + group]`, as one chain. `x` and
/// `w` must be readable up to a multiple of [`LANES`] groups.
pub(crate) fn depthwise(
    arch: Arch,
    [x, w]: [&[f32]; 2],
    output: &mut [f32],
    [rows, taps]: [&Offsets; 2],
    groups: usize,
) {
    let (last, padded) = (taps.last(), groups.next_multiple_of(LANES));
    assert!(rows.last()[0] + last[0] + padded <= x.len() && last[1] + padded <= w.len());
    // SAFETY: the vectors at the greatest offsets have just been found inside `x` and `w`.
    let vector =
        |of: &[f32], at: usize| unsafe { of.as_ptr().add(at).cast::<[f32; LANES]>().read() };
    vectorized(
        arch,
        #[inline(always)]
        || {
            for patch in rows.pairs().chunks(ROWS) {
                let starts: [_; ROWS] = std::array::from_fn(|i| patch[i.min(patch.len() - 1)][0]);
                for first in (0..groups).step_by(LANES) {
                    let mut sums = [[0.0f32; LANES]; ROWS];
                    for [x_at, w_at] in taps.pairs() {
                        let weights = vector(w, w_at + first);
                        for (sums, start) in sums.iter_mut().zip(starts) {
                            let values = vector(x, start + x_at + first);
                            for lane in 0..LANES {
                                sums[lane] = values[lane].mul_add(weights[lane], sums[lane]);
                            }
                        }
                    }
                    // Or the compiler would cut the vectors above to suit the short copies below.
                    let sums = std::hint::black_box(sums);
                    for (sums, [_, at]) in sums.iter().zip(patch) {
                        match &mut output[at + first..at + groups.min(first + LANES)] {
                            results if results.len() == LANES => results.copy_from_slice(sums),
                            results => copy_few(sums, results),
                        }
                    }
                }
            }
        },
    );
}

/// Copies fewer than [`LANES`] elements without a call.
#[inline(always)]
fn copy_few(from: &[f32; LANES], to: &mut [f32]) {
    let mut done = 0;
    for piece in [4, 2, 1] {
        if to.len() & piece != 0 {
            to[done..][..piece].copy_from_slice(&from[done..][..piece]);
            done += piece;
        }
    }
}
