//! The transforms of a signal's overlapping frames, and the signal that has such transforms.

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::Less;
use poptile_ir::composite::Convolution;
use poptile_ir::{Builder, Pads};

use super::transforms::{Divisor, FORWARD, INVERSE, Kind, Transform};
use crate::ops::Aliasing::AnyLayout;
use crate::ops::pointwise::math::absolute;
use crate::ops::promotion::{Operand, unify};
use crate::ops::shape::padding::in_mode;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op(
        "stft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, \
         Tensor? window=None, bool normalized=False, bool? onesided=None, \
         bool? return_complex=None, bool? align_to_window=None)",
        |b, a| spectra(b, a, false, "constant"),
    )
    .with(AnyLayout),
    // `center` has no default here, since text tells this overload from the other by it.
    op(
        "stft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, \
         Tensor? window=None, bool center, str pad_mode='reflect', bool normalized=False, \
         bool? onesided=None, bool? return_complex=None, bool? align_to_window=None)",
        |b, a| spectra(b, a, a.get("center")?, &a.get::<String>("pad_mode")?),
    )
    .with(AnyLayout),
    op(
        "istft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, \
         Tensor? window=None, bool center=True, bool normalized=False, bool? onesided=None, \
         int? length=None, bool return_complex=False)",
        signal,
    )
    .with(AnyLayout),
    op("unfold_backward(Tensor grad_in, int[] input_sizes, int dim, int size, int step)", folded)
        .with(AnyLayout),
];

/// `istft` fails where the squares of the windows add up to less.
const LEAST_ENVELOPE: f64 = 1e-11;

/// How a signal is cut into frames.
struct Framing {
    length: usize,
    hop: usize,
    /// How much of a frame the window covers, in its middle.
    covered: usize,
}

impl Framing {
    fn new(a: &Args) -> Result<Framing> {
        let length = a.get::<usize>("n_fft")?;
        let hop = a.get::<Option<usize>>("hop_length")?.unwrap_or(length / 4);
        let covered = a.get::<Option<usize>>("win_length")?.unwrap_or(length);
        ensure!(length > 0 && hop > 0, "`n_fft` and `hop_length` must be positive");
        ensure!((1..=length).contains(&covered), "`win_length` must be from 1 to `n_fft`");
        Ok(Framing { length, hop, covered })
    }

    /// The zeros before the window.
    fn margin(&self) -> usize {
        (self.length - self.covered) / 2
    }

    /// The window as a column of a frame's length. Without one, it is ones of `dtype`.
    fn window(&self, b: &mut Builder, a: &Args, dtype: DType) -> Result<ValueId> {
        let Framing { length, covered, .. } = *self;
        let window = match a.optional("window")? {
            Some(window) => window,
            None => b.full(1, &TensorType::new(dtype, [covered]))?,
        };
        let ty = b.ty(window);
        ensure!(ty.shape == [covered], "the window is {ty}, but `win_length` is {covered}");
        let sides = [self.margin(), length - covered - self.margin()];
        let window = b.pad(window, Pads(vec![sides]), 0)?;
        b.reshape(window, &[length, 1])
    }
}

/// `[batch, length, frames]` to `[batch, size]`: the sum of the frames, each `hop` after the last.
fn overlap_add(b: &mut Builder, frames: ValueId, hop: usize, size: usize) -> Result<ValueId> {
    let (window, pads) = (vec![b.size(frames, 1)?], Pads::symmetric(&[0]));
    let (strides, dilations, field) = (vec![hop], vec![1], vec![size]);
    let sums = b.op(Convolution::Col2Im { window, strides, dilations, pads, field }, &[frames])?;
    b.regroup(sums, 1..2, &[])
}

fn weighted(b: &mut Builder, frames: ValueId, window: ValueId) -> Result<ValueId> {
    let [frames, window] = unify(b, [frames, window].map(Operand::Tensor))?;
    b.mul(frames, window)
}

fn spectra(b: &mut Builder, a: &Args, is_centred: bool, mode: &str) -> Result<ValueId> {
    let (x, framing) = (a.this()?, Framing::new(a)?);
    let (ty, Framing { length, hop, .. }) = (b.ty(x).clone(), &framing);
    let (batch, size) = match ty.shape[..] {
        [size] => (1, size),
        [batch, size] => (batch, size),
        _ => return Err(invalid!("{ty} is not a signal or a batch of them")),
    };
    ensure!(ty.dtype.part().is_float(), "is not defined for {}", ty.dtype);
    let is_aligned = a.get::<Option<bool>>("align_to_window")?;
    ensure!(!is_centred || is_aligned.is_none(), "`align_to_window` needs `center=False`");
    let mut x = b.reshape(x, &[batch, 1, size])?;
    if is_centred {
        x = in_mode(b, x, &[[*length as i64 / 2; 2]], mode)?;
    }
    ensure!(*length <= b.size(x, 2)?, "a frame of {length} is longer than the signal {ty}");
    if is_aligned == Some(true) {
        x = in_mode(b, x, &[[framing.margin() as i64; 2]], mode)?;
    }

    let (window, strides, pads) = (vec![*length], vec![*hop], Pads::symmetric(&[0]));
    let mut frames =
        b.op(Convolution::Im2Col { window, strides, dilations: vec![1], pads }, &[x])?;
    if a.optional("window")?.is_some() || framing.covered < *length {
        let window = framing.window(b, a, ty.dtype)?;
        frames = weighted(b, frames, window)?;
    }
    let is_complex = b.dtype(frames).is_complex();
    let is_half = a.get::<Option<bool>>("onesided")?.unwrap_or(!is_complex);
    ensure!(!is_half || !is_complex, "a complex signal or window has no one-sided spectrum");
    let kind = if is_half { Kind::FromReal } else { Kind::Whole };
    let divisor = if a.get("normalized")? { Divisor::RootOfLength } else { Divisor::One };
    let y = Transform { kind, inverse: FORWARD, divisor }.apply(b, frames, &[(1, *length)])?;
    let y = b.regroup(y, 0..1, &ty.shape[..ty.rank() - 1])?;
    match a.get::<Option<bool>>("return_complex")? {
        None if !is_complex => Err(invalid!("`return_complex` must be given for a real signal")),
        Some(false) => b.as_real(y),
        _ => Ok(y),
    }
}

fn signal(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (y, framing) = (a.this()?, Framing::new(a)?);
    let (ty, Framing { length, hop, covered }) = (b.ty(y).clone(), &framing);
    let (batch, bins, count) = match ty.shape[..] {
        [bins, count] => (1, bins, count),
        [batch, bins, count] => (batch, bins, count),
        _ => return Err(invalid!("{ty} is not the spectra of a signal or of a batch of them")),
    };
    ensure!(ty.dtype.is_complex() && ty.elements() > 0, "{ty} must be complex, and not empty");
    ensure!(hop <= covered, "`hop_length` must be at most `win_length`");
    let is_half = a.get::<Option<bool>>("onesided")?.unwrap_or(bins != *length);
    let expected = if is_half { length / 2 + 1 } else { *length };
    ensure!(bins == expected, "{ty} must have {expected} frequencies for an `n_fft` of {length}");
    let (window, is_complex) = (framing.window(b, a, ty.dtype.part())?, a.get("return_complex")?);
    ensure!(is_complex || !b.dtype(window).is_complex(), "a complex window needs `return_complex`");
    ensure!(!is_complex || !is_half, "a complex signal has no one-sided spectrum");

    let kind = if is_complex { Kind::Whole } else { Kind::ToReal };
    let divisor = if a.get("normalized")? { Divisor::RootOfLength } else { Divisor::Length };
    let y = b.reshape(y, &[batch, bins, count])?;
    let frames = Transform { kind, inverse: INVERSE, divisor }.apply(b, y, &[(1, *length)])?;
    let frames = weighted(b, frames, window)?;
    let size = length + hop * (count - 1);
    let sums = overlap_add(b, frames, *hop, size)?;
    let squares = b.mul(window, window)?;
    let squares = b.broadcast(squares, &[1, *length, count])?;
    let envelope = overlap_add(b, squares, *hop, size)?;

    let start = if a.get("center")? { length / 2 } else { 0 };
    let wanted = a.get::<Option<usize>>("length")?.unwrap_or(size - 2 * start);
    ensure!(wanted > 0, "the signal would be empty");
    let kept = Range::dense(start, wanted.min(size - start));
    let (sums, envelope) = (b.slice(sums, 1, kept)?, b.slice(envelope, 1, kept)?);
    let strength = absolute(b, envelope)?;
    let is_gap = b.with(Less, strength, LEAST_ENVELOPE)?;
    b.check(is_gap, "the windows of istft overlap and add to zero somewhere")?;
    let [sums, envelope] = unify(b, [sums, envelope].map(Operand::Tensor))?;
    let x = b.div(sums, envelope)?;
    let x = b.pad(x, Pads(vec![[0, wanted - kept.size]]), 0)?;
    b.regroup(x, 0..1, &ty.shape[..ty.rank() - 2])
}

/// The transpose of `unfold`, by which `istft` adds up its frames once it is decomposed.
fn folded(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (windows, shape) = (a.this()?, a.get::<Vec<usize>>("input_sizes")?);
    let (size, step) = (a.get::<usize>("size")?, a.get::<usize>("step")?);
    let ty = TensorType::new(b.dtype(windows), shape);
    ty.check_limits()?;
    let axis = a.axis("dim", ty.rank())?;
    let (length, mut unfolded) = (ty.shape[axis], ty.shape.clone());
    ensure!(step > 0 && size <= length, "{ty} has no windows of {size} that are {step} apart");
    let count = (length - size) / step + 1;
    unfolded[axis] = count;
    unfolded.push(size);
    ensure!(b.shape(windows) == unfolded, "{} is not the windows of {ty}", b.ty(windows));
    if b.ty(windows).elements() == 0 {
        return b.full(0, &ty);
    }
    let last = ty.rank() - 1;
    let windows = b.swap_axes(windows, axis, last)?;
    let mut swapped = b.shape(windows)[..last].to_vec();
    let frames = b.reshape(windows, &[ty.elements() / length, count, size])?;
    let frames = b.swap_axes(frames, 1, 2)?;
    let sums = overlap_add(b, frames, step, length)?;
    swapped.push(length);
    let sums = b.reshape(sums, &swapped)?;
    b.swap_axes(sums, axis, last)
}
