//! Conversions between `f16` and `f32`, many elements at a time.

use half::slice::HalfFloatSliceExt;
use poptile_graph::f16;

/// How many halves are held on the stack while they are rounded.
const BATCH: usize = 256;

/// Returns the result of the function of this name in [`x86`], if the host can run it.
macro_rules! try_x86 {
    ($function:ident($($argument:expr),*)) => {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx") && is_x86_feature_detected!("f16c") {
            #[allow(unsafe_code, reason = "the instruction set is chosen at run time")]
            // SAFETY: the host has the features that the function is compiled for.
            return unsafe { x86::$function($($argument),*) };
        }
    };
}

/// Reads `lanes.len()` elements, `stride` apart.
pub(crate) fn load(stored: &[f16], stride: usize, lanes: &mut [f32]) {
    match stride {
        0 => lanes.fill(stored[0].to_f32()),
        1 => widen(&stored[..lanes.len()], lanes),
        _ => {
            for (piece, lanes) in lanes.chunks_mut(STRIDED).enumerate() {
                let halves = &mut [f16::ZERO; STRIDED][..lanes.len()];
                let stored = &stored[piece * STRIDED * stride..];
                halves.iter_mut().enumerate().for_each(|(i, half)| *half = stored[i * stride]);
                widen(halves, lanes);
            }
        }
    }
}

/// Writes `lanes`, `stride` apart.
pub(crate) fn store(stored: &mut [f16], stride: usize, lanes: &[f32]) {
    if stride == 1 {
        return narrow(lanes, &mut stored[..lanes.len()]);
    }
    for (piece, lanes) in lanes.chunks(STRIDED).enumerate() {
        let halves = &mut [f16::ZERO; STRIDED][..lanes.len()];
        narrow(lanes, halves);
        let stored = &mut stored[piece * STRIDED * stride..];
        halves.iter().enumerate().for_each(|(i, &half)| stored[i * stride] = half);
    }
}

/// How many strided elements are brought together for one conversion.
const STRIDED: usize = 64;

fn widen(halves: &[f16], lanes: &mut [f32]) {
    try_x86!(widen(halves, lanes));
    halves.convert_to_f32_slice(lanes);
}

fn narrow(lanes: &[f32], halves: &mut [f16]) {
    try_x86!(narrow(lanes, halves));
    halves.convert_from_f32_slice(lanes);
}

/// Rounds each lane to the nearest `f16`, and tells whether all are then finite.
pub(crate) fn round(lanes: &mut [f32]) -> bool {
    try_x86!(round(lanes));
    for lanes in lanes.chunks_mut(BATCH) {
        let halves = &mut [f16::ZERO; BATCH][..lanes.len()];
        halves.convert_from_f32_slice(lanes);
        halves.convert_to_f32_slice(lanes);
    }
    lanes.iter().fold(true, |all, lane| all & lane.is_finite())
}

/// One of the two neighbours of `x` that have the precision of `f16`. Over uniform `bits`, the mean
/// is `x`.
#[inline(always)]
pub(crate) fn round_stochastically(x: f32, bits: i64) -> f32 {
    const EXPONENT: u32 = 0x7f80_0000;
    const DRAWS: i32 = 1 << 24;
    // Subnormals have the spacing of the least binade.
    let binade = f32::from_bits((x.to_bits() & EXPONENT).max((127 - 14) << 23));
    let spacing = binade / 1024.0;
    let steps = x.abs() / spacing;
    let chance = (bits as i32 & (DRAWS - 1)) as f32 / DRAWS as f32;
    let rounded = steps.floor() + f32::from(chance < steps - steps.floor());
    if x.is_finite() { (rounded * spacing).copysign(x) } else { x }
}

/// The `half` crate makes a call for each vector; here whole loops have the instructions.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use poptile_graph::f16;

    const LANES: usize = 8;

    /// Converts in whole vectors, the last of which overlaps the one before.
    #[inline(always)]
    fn convert<From: Copy + Default, To: Copy>(
        from: &[From],
        to: &mut [To],
        vector: impl Fn([From; LANES]) -> [To; LANES],
    ) {
        let (Some(&last), Some(end)) = (from.last_chunk(), to.last_chunk_mut()) else {
            let padded = std::array::from_fn(|i| from.get(i).copied().unwrap_or_default());
            return to.iter_mut().zip(vector(padded)).for_each(|(to, result)| *to = result);
        };
        if !from.len().is_multiple_of(LANES) {
            *end = vector(last);
        }
        for (&from, to) in from.as_chunks().0.iter().zip(to.as_chunks_mut().0) {
            *to = vector(from);
        }
    }

    #[inline]
    #[target_feature(enable = "avx,f16c")]
    pub fn widen(halves: &[f16], lanes: &mut [f32]) {
        convert(halves, lanes, |halves| cast(_mm256_cvtph_ps(cast(halves))));
    }

    #[target_feature(enable = "avx,f16c")]
    pub fn narrow(lanes: &[f32], halves: &mut [f16]) {
        convert(lanes, halves, |lanes| {
            cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(lanes)))
        });
    }

    #[target_feature(enable = "avx,f16c")]
    pub fn round(lanes: &mut [f32]) -> bool {
        let (vectors, rest) = lanes.as_chunks_mut::<LANES>();
        // `x - x` has bits set only if `x` is not finite.
        let mut faults = _mm256_setzero_ps();
        for vector in vectors {
            let x = _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(*vector)));
            faults = _mm256_or_ps(faults, _mm256_sub_ps(x, x));
            *vector = cast(x);
        }
        rest.iter_mut().for_each(|lane| *lane = f16::from_f32(*lane).to_f32());
        cast::<_, [u64; 4]>(faults) == [0; 4] && rest.iter().all(|lane| lane.is_finite())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_and_stride_converts_as_single_elements_do() {
        for (length, stride) in (1..150).flat_map(|length| [1, 3].map(|stride| (length, stride))) {
            let lanes: Vec<_> = (0..length).map(|i| (i as f32 * 0.7).tan() * 99.0).collect();
            let expected: Vec<_> = lanes.iter().map(|&x| f16::from_f32(x).to_f32()).collect();
            let (mut stored, mut back) = (vec![f16::NAN; length * stride], vec![0.0; length]);
            store(&mut stored, stride, &lanes);
            load(&stored, stride, &mut back);
            assert_eq!(back, expected);
            back.copy_from_slice(&lanes);
            assert!(round(&mut back) && back == expected);
        }
    }
}
