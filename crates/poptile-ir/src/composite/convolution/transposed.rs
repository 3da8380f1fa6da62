//! The transposed convolution, without multiplying by the zeros that a stride would insert.
//!
//! Along one axis, tap `k` of position `p` lands on `p · stride + k · dilation`. Taps a `period`
//! apart land a whole number of strides apart, so the taps of one phase, `k mod period`, make a
//! convolution of stride 1. Phases with equally many taps run as more output channels of the same
//! one, which leaves at most two for each axis. The phases are then interleaved.
//!
//! Those convolutions multiply by padding where a window has more taps than positions. It is then
//! cheaper to work out what each tap adds, in one matrix product, and to add that up.

use poptile_graph::{Range, Result, TensorType, ValueId, ViewOp, ensure};

use crate::gcd;

use super::patches::added_back;
use super::taps::{Sliding, concat, overlap};
use super::with_bias;
use crate::core_op::filter_window;
use crate::{Builder, CoreOp, Pads};

/// The most axes with a stride, each of which may double the number of convolutions.
const MAX_STRIDED_AXES: usize = 6;

/// The multiply-adds that the matrix unit does in the time that it takes to send an element of a
/// product to another tile and to add it there.
const ADDING: f64 = 100.0;

/// With fewer output channels than this, a convolution leaves the matrix unit mostly idle.
const FEW_CHANNELS: usize = 4;

/// How one axis is split into phases.
struct Phases {
    taps: usize,
    period: usize,
    /// How many strides apart the taps of one phase land.
    dilation: usize,
    /// Where each position of each phase lands, counting from position `first`.
    landing: Sliding,
    /// The first position that any phase lands in the field with.
    first: usize,
}

impl Phases {
    fn new(Sliding { taps, dilation, stride, .. }: Sliding, before: usize, size: usize) -> Phases {
        let common = gcd(stride as u64, dilation as u64) as usize;
        let (period, count) = (stride / common, taps.min(stride / common));
        let last = (before + size).saturating_sub(1) / stride;
        let first = before.saturating_sub((count - 1) * dilation).div_ceil(stride).min(last);
        let landing = Sliding { taps: count, dilation, positions: last + 1 - first, stride };
        Phases { taps, period, dilation: dilation / common, landing, first }
    }

    /// Each run of phases with equally many taps: its first, and where its taps lie in a filter.
    fn runs(&self) -> impl Iterator<Item = (usize, Sliding)> {
        let (each, longer, stride) =
            (self.taps / self.period, self.taps % self.period, self.period);
        let run = |taps, positions| Sliding { taps, dilation: 1, positions, stride };
        let runs = [(0, run(longer, each + 1)), (longer, run(stride - longer, each))];
        runs.into_iter().filter(|(_, run)| run.taps > 0 && run.positions > 0)
    }
}

pub(super) fn conv_transpose(
    b: &mut Builder,
    x: &[ValueId],
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Pads,
    groups: usize,
    field: Vec<usize>,
) -> Result<ValueId> {
    let (y, w) = (b.ty(x[0]).clone(), b.ty(x[1]).clone());
    let suits = y.rank() >= 2
        && y.rank() == w.rank()
        && y.shape[1] == w.shape[0]
        && (1..=w.shape[0]).contains(&groups)
        && w.shape[0].is_multiple_of(groups);
    ensure!(suits, "cannot convolve {y} with transposed filters {w} in {groups} groups");
    let window = filter_window(&w, &strides, &dilations);
    let axes = Sliding::each(&window, &pads, &field, &y.shape[2..])?;
    TensorType::new(y.dtype, [&[y.shape[0], groups * w.shape[1]], &field[..]].concat())
        .check_limits()?;
    let strided = strides.iter().filter(|&&stride| stride > 1).count();
    ensure!(strided <= MAX_STRIDED_AXES, "at most {MAX_STRIDED_AXES} axes may have a stride");

    let split = |i: usize| Phases::new(axes[i], pads.0[i][0], field[i]);
    let phases: Vec<_> = (0..axes.len()).map(split).collect();
    if suits_columns(&axes, &phases, w.shape[0] / groups, w.shape[1]) {
        let sums = columns(b, [x[0], x[1]], groups, &axes)?;
        let sums = added_back(b, sums, &axes, &pads, &field)?;
        return with_bias(b, sums, x);
    }
    let mut axes = phases;
    let filters = b.reshape(x[1], &[&[groups, w.shape[0] / groups], &w.shape[1..]].concat())?;
    // Where nothing is added to a phase, it is rounded before it is moved.
    let rounds = x.len() == 2 && dilations.iter().all(|&dilation| dilation == 1);
    let mut sums = all_phases(b, x[0], filters, &axes, 0, rounds)?;
    // The phases that no tap has are zeros. Adding them on all axes at once takes only one copy.
    let mut missing = Pads::default();
    for Phases { landing, .. } in &mut axes {
        let is_whole = landing.dilation == 1 && landing.positions > 1;
        let count = if is_whole { landing.stride } else { landing.taps };
        missing.0.extend([[0, 0], [0, count - landing.taps]]);
        landing.taps = count;
    }
    sums = b.pad(sums, missing, 0)?;
    for (i, Phases { landing, first, .. }) in axes.iter().enumerate() {
        let start = pads.0[i][0] as i64 - (first * landing.stride) as i64;
        sums = b.swap_axes(sums, 2 + i, 3 + i)?;
        sums = landing.fold(b, sums, 2 + i, start, field[i])?;
    }
    with_bias(b, sums, x)
}

/// Whether a matrix product is clearly less work than the convolutions of the phases, for groups
/// that sum over so many channels and give so many.
fn suits_columns(axes: &[Sliding], phases: &[Phases], summed: usize, given: usize) -> bool {
    let ratio = |(axis, phases): (&Sliding, &Phases)| {
        phases.landing.positions as f64 / axis.positions as f64
    };
    let padding: f64 = axes.iter().zip(phases).map(ratio).product();
    let outputs = phases.iter().fold(given, |count, x| count.saturating_mul(x.landing.taps));
    let idling = if outputs < FEW_CHANNELS { FEW_CHANNELS as f64 } else { 1.0 };
    summed as f64 * padding * idling > 2.0 * (summed as f64 + ADDING)
}

/// `[n, c, taps..., positions...]`: what each tap adds to the field at each position.
fn columns(
    b: &mut Builder,
    [y, w]: [ValueId; 2],
    groups: usize,
    axes: &[Sliding],
) -> Result<ValueId> {
    let (batch, summed, channels) = (b.size(y, 0)?, b.size(w, 0)? / groups, b.size(w, 1)?);
    let (taps, positions): (Vec<_>, Vec<_>) = axes.iter().map(|x| (x.taps, x.positions)).unzip();
    let [each, count] = [&taps, &positions].map(|sizes| sizes.iter().product::<usize>());
    let rows = b.reshape(y, &[batch, groups, summed, count])?;
    let rows = b.transpose(rows, &[1, 0, 3, 2])?;
    let rows = b.reshape(rows, &[groups, batch * count, summed])?;
    let filters = b.reshape(w, &[groups, summed, channels * each])?;
    let sums = b.op(CoreOp::Dot, &[rows, filters])?;
    let sums = b.reshape(sums, &[groups, batch, count, channels * each])?;
    let sums = b.transpose(sums, &[1, 0, 3, 2])?;
    b.reshape(sums, &[vec![batch, groups * channels], taps, positions].concat())
}

/// `[n, c, positions, phases, positions, phases, ...]`. The filters are `[groups, o, c,
/// window...]`, with the first `done` axes of the window split into `[phases, taps]`.
fn all_phases(
    b: &mut Builder,
    y: ValueId,
    filters: ValueId,
    axes: &[Phases],
    done: usize,
    rounds: bool,
) -> Result<ValueId> {
    let Some(phases) = axes.get(done) else {
        let sums = convolve_phases(b, y, filters, axes)?;
        return if rounds { b.cast(sums, b.dtype(y)) } else { Ok(sums) };
    };
    let mut runs = Vec::new();
    for (first, run) in phases.runs() {
        let filters = run.unfold(b, filters, 3 + 2 * done, first)?;
        runs.push(all_phases(b, y, filters, axes, done + 1, rounds)?);
    }
    concat(b, &runs, 3 + 2 * done)
}

/// The same, once every axis of the window is split.
fn convolve_phases(
    b: &mut Builder,
    y: ValueId,
    filters: ValueId,
    axes: &[Phases],
) -> Result<ValueId> {
    let (shape, rank) = (b.shape(filters), axes.len());
    let every_other = |first: usize| (first..shape.len()).step_by(2);
    let [phases, taps] =
        [3, 4].map(|first| every_other(first).map(|i| shape[i]).collect::<Vec<_>>());
    let (groups, channels) = (shape[0], shape[0] * shape[2]);

    let reversed = every_other(4).filter(|&axis| shape[axis] > 1).collect();
    let filters = b.view(filters, ViewOp::Reverse(reversed))?;
    let order: Vec<_> = [0, 2].into_iter().chain(every_other(3)).chain([1]).collect();
    let filters = b.transpose(filters, &[order, every_other(4).collect()].concat())?;
    let outputs = channels * phases.iter().product::<usize>();
    let filters = b.reshape(filters, &[&[outputs, shape[1]], &taps[..]].concat())?;

    let (mut used, mut pads) = (Range::covering(&b.shape(y)), Pads::default());
    for (i, axis) in axes.iter().enumerate() {
        let reach = (taps[i] - 1) * axis.dilation;
        let start = axis.first as i64 - reach as i64;
        let (inside, sides) = overlap(used[2 + i].size, start, axis.landing.positions + reach);
        used[2 + i] = inside;
        pads.0.push(sides);
    }
    let y = b.view(y, ViewOp::Slice(used))?;
    let (strides, dilations) = (vec![1; rank], axes.iter().map(|axis| axis.dilation).collect());
    let sums = b.op(CoreOp::Convolve { strides, dilations, pads, groups }, &[y, filters])?;

    let result = b.shape(sums);
    let sums = b.reshape(sums, &[&[result[0], channels], &phases[..], &result[2..]].concat())?;
    let pairs = (2..2 + rank).flat_map(|axis| [axis + rank, axis]);
    b.transpose(sums, &(0..2).chain(pairs).collect::<Vec<_>>())
}
