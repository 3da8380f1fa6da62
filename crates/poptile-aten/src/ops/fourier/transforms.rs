//! The transforms of `torch.fft`, and the three of core ATen that they decompose to.

use poptile_graph::{Result, ValueId, ensure, invalid, unsupported};
use poptile_ir::Builder;
use poptile_ir::composite::Fourier;

use self::Kind::{FromReal, ToReal, Whole};
use crate::ops::Aliasing::AnyLayout;
use crate::ops::arguments::wrap_axis;
use crate::ops::promotion::floating;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("fft_fft(Tensor self, int? n=None, int dim=-1, str? norm=None)", |b, a| {
        along_one(b, a, Whole, FORWARD)
    })
    .with(AnyLayout),
    op("fft_fft2(Tensor self, int[1]? s=None, int[1] dim=[-2, -1], str? norm=None)", |b, a| {
        along_several(b, a, Whole, FORWARD)
    })
    .with(AnyLayout),
    op("fft_fftn(Tensor self, int[1]? s=None, int[1]? dim=None, str? norm=None)", |b, a| {
        along_several(b, a, Whole, FORWARD)
    })
    .with(AnyLayout),
    op("fft_ifft(Tensor self, int? n=None, int dim=-1, str? norm=None)", |b, a| {
        along_one(b, a, Whole, INVERSE)
    })
    .with(AnyLayout),
    op("fft_ifft2(Tensor self, int[1]? s=None, int[1] dim=[-2, -1], str? norm=None)", |b, a| {
        along_several(b, a, Whole, INVERSE)
    })
    .with(AnyLayout),
    op("fft_ifftn(Tensor self, int[1]? s=None, int[1]? dim=None, str? norm=None)", |b, a| {
        along_several(b, a, Whole, INVERSE)
    })
    .with(AnyLayout),
    op("fft_rfft(Tensor self, int? n=None, int dim=-1, str? norm=None)", |b, a| {
        along_one(b, a, FromReal, FORWARD)
    })
    .with(AnyLayout),
    op("fft_rfft2(Tensor self, int[1]? s=None, int[1] dim=[-2, -1], str? norm=None)", |b, a| {
        along_several(b, a, FromReal, FORWARD)
    })
    .with(AnyLayout),
    op("fft_rfftn(Tensor self, int[1]? s=None, int[1]? dim=None, str? norm=None)", |b, a| {
        along_several(b, a, FromReal, FORWARD)
    })
    .with(AnyLayout),
    op("fft_irfft(Tensor self, int? n=None, int dim=-1, str? norm=None)", |b, a| {
        along_one(b, a, ToReal, INVERSE)
    })
    .with(AnyLayout),
    op("fft_irfft2(Tensor self, int[1]? s=None, int[1] dim=[-2, -1], str? norm=None)", |b, a| {
        along_several(b, a, ToReal, INVERSE)
    })
    .with(AnyLayout),
    op("fft_irfftn(Tensor self, int[1]? s=None, int[1]? dim=None, str? norm=None)", |b, a| {
        along_several(b, a, ToReal, INVERSE)
    })
    .with(AnyLayout),
    op("fft_hfft(Tensor self, int? n=None, int dim=-1, str? norm=None)", |b, a| {
        along_one(b, a, ToReal, FORWARD)
    })
    .with(AnyLayout),
    op("fft_hfft2(Tensor self, int[1]? s=None, int[1] dim=[-2, -1], str? norm=None)", |b, a| {
        along_several(b, a, ToReal, FORWARD)
    })
    .with(AnyLayout),
    op("fft_hfftn(Tensor self, int[1]? s=None, int[1]? dim=None, str? norm=None)", |b, a| {
        along_several(b, a, ToReal, FORWARD)
    })
    .with(AnyLayout),
    op("fft_ihfft(Tensor self, int? n=None, int dim=-1, str? norm=None)", |b, a| {
        along_one(b, a, FromReal, INVERSE)
    })
    .with(AnyLayout),
    op("fft_ihfft2(Tensor self, int[1]? s=None, int[1] dim=[-2, -1], str? norm=None)", |b, a| {
        along_several(b, a, FromReal, INVERSE)
    })
    .with(AnyLayout),
    op("fft_ihfftn(Tensor self, int[1]? s=None, int[1]? dim=None, str? norm=None)", |b, a| {
        along_several(b, a, FromReal, INVERSE)
    })
    .with(AnyLayout),
    op("_fft_c2c(Tensor self, int[] dim, int normalization, bool forward)", |b, a| {
        core(b, a, Whole, !a.get::<bool>("forward")?)
    })
    .with(AnyLayout),
    op("_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided)", |b, a| {
        core(b, a, if a.get("onesided")? { FromReal } else { Whole }, FORWARD)
    })
    .with(AnyLayout),
    op("_fft_c2r(Tensor self, int[] dim, int normalization, int last_dim_size)", |b, a| {
        core(b, a, ToReal, INVERSE)
    })
    .with(AnyLayout),
];

pub(super) const FORWARD: bool = false;
pub(super) const INVERSE: bool = true;

/// Which side of a transform is real, so that the other needs only half of its last axis.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Whole,
    FromReal,
    ToReal,
}

/// What each axis is divided by. They are in the order of the codes of `normalization`.
#[derive(Clone, Copy)]
pub(super) enum Divisor {
    One,
    RootOfLength,
    Length,
}

#[derive(Clone, Copy)]
pub(super) struct Transform {
    pub kind: Kind,
    pub inverse: bool,
    pub divisor: Divisor,
}

impl Transform {
    /// The transform along some axes, each with its length.
    pub fn apply(self, b: &mut Builder, x: ValueId, axes: &[(usize, usize)]) -> Result<ValueId> {
        let (Transform { kind, inverse, divisor }, dtype) = (self, floating(b.dtype(x)));
        if dtype != dtype.accumulator() {
            return Err(unsupported!("a transform of {dtype} is not supported; use float()"));
        }
        ensure!(kind == Whole || !axes.is_empty(), "needs an axis to transform");
        ensure!(kind != FromReal || !dtype.is_complex(), "{} must be real", b.ty(x));
        if axes.is_empty() {
            return b.cast(x, dtype.part().complex());
        }
        let mut parts =
            if dtype.is_complex() { b.parts(x)?.to_vec() } else { vec![b.cast(x, dtype)?] };
        // The last axis is the halved one, and the others are transformed while it is.
        let mut order: Vec<_> = (0..axes.len()).collect();
        if kind == FromReal {
            order.reverse();
        }
        for at in order {
            let ((axis, length), is_last) = (axes[at], at + 1 == axes.len());
            ensure!(length > 0, "a transform cannot have length 0");
            let scale = match divisor {
                Divisor::One => 1.0,
                Divisor::RootOfLength => (length as f64).sqrt().recip(),
                Divisor::Length => (length as f64).recip(),
            };
            let scale = scale.into();
            if kind == ToReal && is_last {
                return b.op(Fourier::HermitianDft { axis, length, inverse, scale }, &parts);
            }
            let count = if kind == FromReal && is_last { length / 2 + 1 } else { length };
            let dft = Fourier::Dft { axis, length, count, inverse, real: false, scale };
            parts = b.op_with_results::<2>(dft, &parts)?.to_vec();
        }
        b.complex([parts[0], parts[1]])
    }
}

fn along_one(b: &mut Builder, a: &Args, kind: Kind, inverse: bool) -> Result<ValueId> {
    let x = a.this()?;
    let axis = a.axis("dim", b.ty(x).rank())?;
    let length = a.get::<Option<usize>>("n")?.unwrap_or(usual_length(b, x, axis, kind == ToReal));
    Transform { kind, inverse, divisor: norm(a, inverse)? }.apply(b, x, &[(axis, length)])
}

/// Without `dim`, the axes are the last ones: as many as `s` has lengths, or else all. A length of -1
/// is the usual one.
fn along_several(b: &mut Builder, a: &Args, kind: Kind, inverse: bool) -> Result<ValueId> {
    let (x, lengths) = (a.this()?, a.get::<Option<Vec<i64>>>("s")?);
    let rank = b.ty(x).rank();
    let count = lengths.as_ref().map_or(rank, Vec::len);
    ensure!(count <= rank, "`s` has {count} lengths, which is too many for {}", b.ty(x));
    let axes = given_axes(a, rank)?.unwrap_or_else(|| (rank - count..rank).collect());
    let lengths = lengths.unwrap_or_else(|| vec![-1; axes.len()]);
    ensure!(lengths.len() == axes.len(), "`s` and `dim` must be equally long");
    let with_length = |(&axis, length): (&usize, i64)| match length {
        -1 => Ok((axis, usual_length(b, x, axis, kind == ToReal && axes.last() == Some(&axis)))),
        0.. => Ok((axis, length as usize)),
        _ => Err(invalid!("a transform cannot have length {length}")),
    };
    let axes = axes.iter().zip(lengths).map(with_length).collect::<Result<Vec<_>>>()?;
    Transform { kind, inverse, divisor: norm(a, inverse)? }.apply(b, x, &axes)
}

fn core(b: &mut Builder, a: &Args, kind: Kind, inverse: bool) -> Result<ValueId> {
    let (x, code) = (a.this()?, a.get::<usize>("normalization")?);
    let divisor = [Divisor::One, Divisor::RootOfLength, Divisor::Length].get(code).copied();
    let divisor = divisor.ok_or_else(|| invalid!("there is no normalization {code}"))?;
    let axes = given_axes(a, b.ty(x).rank())?.unwrap_or_default();
    let mut axes: Vec<_> = axes.into_iter().map(|axis| (axis, b.ty(x).shape[axis])).collect();
    if let (ToReal, Some((_, length))) = (kind, axes.last_mut()) {
        *length = a.get("last_dim_size")?;
    }
    Transform { kind, inverse, divisor }.apply(b, x, &axes)
}

/// Unlike most ops, these do not let a scalar have an axis.
fn given_axes(a: &Args, rank: usize) -> Result<Option<Vec<usize>>> {
    for dim in a.get::<Option<Vec<i64>>>("dim")?.unwrap_or_default() {
        wrap_axis(dim, rank)?;
    }
    a.axes("dim", rank)
}

/// The size of the axis or, if it holds half of a spectrum, the even length that has so many.
fn usual_length(b: &Builder, x: ValueId, axis: usize, is_half: bool) -> usize {
    let size = b.ty(x).shape[axis];
    if is_half { 2 * size.saturating_sub(1) } else { size }
}

/// `norm` names the direction that is divided by the length.
fn norm(a: &Args, inverse: bool) -> Result<Divisor> {
    match (a.get::<Option<String>>("norm")?.as_deref().unwrap_or("backward"), inverse) {
        ("ortho", _) => Ok(Divisor::RootOfLength),
        ("forward", FORWARD) | ("backward", INVERSE) => Ok(Divisor::Length),
        ("forward" | "backward", _) => Ok(Divisor::One),
        (other, _) => Err(invalid!("there is no normalization `{other}`")),
    }
}
