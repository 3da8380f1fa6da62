//! Discrete Fourier transforms, and the mel scale. A last axis of size 2 holds the parts of complex
//! numbers.

use poptile_graph::{DType, Result, Tensor, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Max, Min};
use poptile_ir::composite::{Convolution, Fourier};
use poptile_ir::{Builder, Pads};

use crate::ops::axes::axis;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] =
    &[op("DFT", 17, whole), op("STFT", 17, short_time), op("MelWeightMatrix", 17, mel_weights)];

/// The most mel bands, each of which has its edges in a constant.
const MAX_BANDS: usize = 4096;

#[derive(Clone, Copy)]
struct Transform {
    axis: usize,
    /// The signal is cut or padded to this.
    length: usize,
    inverse: bool,
    /// Whether the signal is real, and the spectrum has no negative frequencies.
    onesided: bool,
}

impl Transform {
    fn apply(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let (Transform { axis, length, inverse, onesided }, mut shape) = (self, b.shape(x));
        let parts = match (shape.pop(), length) {
            (Some(1), 1..) => vec![b.reshape(x, &shape)?],
            (Some(2), 1..) => b.deinterleave(x)?.to_vec(),
            _ => return Err(invalid!("cannot take a transform of length {length} of {}", b.ty(x))),
        };
        let scale = (if inverse { 1.0 / length as f64 } else { 1.0 }).into();
        if inverse && onesided {
            let y = b.op(Fourier::HermitianDft { axis, length, inverse, scale }, &parts)?;
            return b.regroup(y, shape.len()..shape.len(), &[1]);
        }
        let count = if onesided { length / 2 + 1 } else { length };
        let dft = Fourier::Dft { axis, length, count, inverse, real: false, scale };
        let y = b.op_with_results(dft, &parts)?;
        b.interleave(y)
    }
}

fn whole(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let rank = b.ty(x).rank();
    let given = a.moved(b, "axis", 2, 20)?.unwrap_or(if a.opset() < 20 { 1 } else { -2 });
    let axis = axis(given, rank)?;
    ensure!(axis + 1 < rank, "the last axis holds the parts of numbers, and is no signal");
    let (inverse, onesided, size) =
        (a.or("inverse", false)?, a.or("onesided", false)?, b.size(x, axis)?);
    let usual = if inverse && onesided { 2 * size.saturating_sub(1) } else { size };
    let length = a.maybe_known(b, 1)?.unwrap_or(usual);
    Transform { axis, length, inverse, onesided }.apply(b, x)
}

fn short_time(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, step, window) = (a.input(0)?, a.known(b, 1)?, a.optional(2));
    let &[batch, size, parts] = &b.shape(x)[..] else {
        return Err(invalid!("{} is not a batch of signals", b.ty(x)));
    };
    let length =
        a.maybe_known(b, 3)?.unwrap_or(window.map_or(size, |window| b.ty(window).elements()));
    let (strides, dilations, pads) = (vec![step], vec![1], Pads::symmetric(&[0]));
    let by_part = b.swap_axes(x, 1, 2)?;
    let frames =
        b.op(Convolution::Im2Col { window: vec![length], strides, dilations, pads }, &[by_part])?;
    let frames = b.reshape(frames, &[batch, parts, length, b.size(frames, 2)?])?;
    let mut frames = b.swap_axes(frames, 1, 3)?;
    if let Some(window) = window {
        let window = b.reshape(window, &[length, 1])?;
        frames = b.mul(frames, window)?;
    }
    Transform { axis: 2, length, inverse: false, onesided: a.or("onesided", true)? }
        .apply(b, frames)
}

/// `[frequencies, bands]`: triangles, each of which rises from the last one's peak and falls to the next
/// one's. The peaks are evenly spaced in mels, and then rounded down to a frequency of the transform.
fn mel_weights(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (bands, length, rate): (usize, usize, usize) =
        (a.known(b, 0)?, a.known(b, 1)?, a.known(b, 2)?);
    let (lowest, highest): (f64, f64) = (a.known(b, 3)?, a.known(b, 4)?);
    ensure!(bands <= MAX_BANDS, "there are {bands} mel bands; the most is {MAX_BANDS}");
    let suits = rate > 0 && 0.0 <= lowest && lowest <= highest && highest <= rate as f64 / 2.0;
    ensure!(suits, "{lowest} Hz to {highest} Hz is no range for a sample rate of {rate}");
    // Mels are a multiple of this.
    let [start, end] = [lowest, highest].map(|hertz| (hertz / 700.0).ln_1p());
    let peak = |at: usize| {
        let hertz = 700.0 * (start + at as f64 * (end - start) / (bands + 2) as f64).exp_m1();
        ((length as f64 + 1.0) * hertz / rate as f64).floor()
    };
    let frequencies = b.counting(length / 2 + 1, DType::F64, 1)?;
    let mut slope = |foot: &dyn Fn(usize) -> f64| {
        let feet = Vec::from_iter((1..=bands).map(foot));
        let widths = Vec::from_iter((1..=bands).map(|band| peak(band) - foot(band)));
        let feet = b.constant(Tensor::new(&[bands], &feet)?)?;
        let (distances, widths) = (b.sub(frequencies, feet)?, Tensor::new(&[bands], &widths)?);
        let widths = b.constant(widths)?;
        b.div(distances, widths)
    };
    // A side without width still has its peak.
    let rising = slope(&|band| peak(band - 1).min(peak(band) - 1.0))?;
    let falling = slope(&|band| peak(band + 1).max(peak(band) + 1.0))?;
    let lower = b.binary(Min, rising, falling)?;
    let weights = b.with(Max, lower, 0)?;
    b.cast(weights, a.or("output_datatype", DType::F32)?)
}
