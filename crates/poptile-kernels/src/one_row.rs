//! Products of one row, as in each round of a recurrent layer.
//!
//! One chain of multiply-adds would wait for itself, so the depth is dealt out to several.

use pulp::Arch;

use crate::microkernel::{CHAIN, LANES};
use crate::vectorized;

const CHAINS: usize = 4;

/// `output[column] = Σ x[k] * w[k * output.len() + column]`, for a multiple of [`LANES`] columns.
pub(crate) fn one_row(arch: Arch, x: &[f32], w: &[f32], output: &mut [f32]) {
    let (w, output) = (w.as_chunks::<LANES>().0, output.as_chunks_mut::<LANES>().0);
    let pitch = output.len();
    vectorized(
        arch,
        #[inline(always)]
        || {
            for (vector, results) in output.iter_mut().enumerate() {
                let (mut total, mut at) = ([0.0; LANES], vector);
                for part in x.chunks(CHAINS * CHAIN) {
                    let mut sums = [[0.0f32; LANES]; CHAINS];
                    let (rounds, rest) = part.as_chunks::<CHAINS>();
                    for factors in rounds {
                        for (sums, &factor) in sums.iter_mut().zip(factors) {
                            (*sums, at) = (add_scaled(*sums, factor, w[at]), at + pitch);
                        }
                    }
                    for &factor in rest {
                        (sums[0], at) = (add_scaled(sums[0], factor, w[at]), at + pitch);
                    }
                    for sums in sums {
                        total = add_scaled(total, 1.0, sums);
                    }
                }
                *results = total;
            }
        },
    );
}

#[inline(always)]
fn add_scaled(mut sums: [f32; LANES], factor: f32, values: [f32; LANES]) -> [f32; LANES] {
    for lane in 0..LANES {
        sums[lane] = factor.mul_add(values[lane], sums[lane]);
    }
    sums
}
