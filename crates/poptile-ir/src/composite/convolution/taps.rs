//! A window that slides along one axis: laying its taps side by side, and adding them back.

use poptile_graph::{Dims, Range, Result, ValueId, ensure};

use crate::BinaryOp::Mul;
use crate::composite::Indexing;
use crate::core_op::slide;
use crate::{Builder, CoreOp, Pads, ReduceOp, Window};

/// The most slices that one axis is taken in. Beyond that, elements are moved by index.
const MAX_SLICES: usize = 16;

/// Tap `t` at position `p` is element `p · stride + t · dilation`.
#[derive(Clone, Copy)]
pub(crate) struct Sliding {
    pub taps: usize,
    pub dilation: usize,
    pub positions: usize,
    pub stride: usize,
}

impl Sliding {
    /// Each axis of a window at these `positions`, for which the padded `field` must have room.
    pub fn each(
        window: &Window,
        pads: &Pads,
        field: &[usize],
        positions: &[usize],
    ) -> Result<Vec<Sliding>> {
        let room = slide(field, window, pads)?;
        let suits = [field.len(), positions.len()] == [window.rank(); 2]
            && positions.iter().zip(&room).all(|(count, &room)| (1..=room).contains(count));
        let (field, counts) = (Dims(field), Dims(positions));
        ensure!(suits, "a {window} window does not have {counts} positions in {field}");
        let axis = |i: usize| Sliding {
            taps: window.sizes[i],
            dilation: window.dilations[i],
            positions: positions[i],
            stride: window.strides[i],
        };
        Ok((0..window.rank()).map(axis).collect())
    }

    /// The distance from the first tap to just past the last.
    pub fn span(self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    /// `[taps, positions]`: the element that each stands for.
    fn elements(self, b: &mut Builder) -> Result<ValueId> {
        let (taps, positions) = (b.iota(self.taps)?, b.iota(self.positions)?);
        let offsets = b.with(Mul, taps, self.dilation as i64)?;
        let offsets = b.reshape(offsets, &[self.taps, 1])?;
        let starts = b.with(Mul, positions, self.stride as i64)?;
        b.add(offsets, starts)
    }

    /// Replaces `axis` by `[taps, positions]`, with element 0 at `start`.
    pub fn unfold(self, b: &mut Builder, x: ValueId, axis: usize, start: usize) -> Result<ValueId> {
        let Sliding { taps, dilation, positions, stride } = self;
        let length = (positions - 1) * stride + self.span();
        let x = b.slice(x, axis, Range::dense(start, length))?;
        let slices = |b: &mut Builder, count: usize, distance: usize, size: usize, step: usize| {
            let mut slices = Vec::new();
            for start in (0..count).map(|i| i * distance) {
                let slice = b.slice(x, axis, Range { start, size, step })?;
                slices.push(b.regroup(slice, axis..axis + 1, &[1, size])?);
            }
            concat(b, &slices, axis)
        };
        let by_position = if dilation == 1 && taps == stride {
            b.regroup(x, axis..axis + 1, &[positions, taps])?
        } else if taps <= positions.min(MAX_SLICES) {
            return slices(b, taps, dilation, positions, stride);
        } else if positions <= MAX_SLICES {
            slices(b, positions, stride, taps, dilation)?
        } else if dilation == 1 && taps.div_ceil(stride) <= MAX_SLICES {
            self.unfold_phases(b, x, axis)?
        } else {
            let elements = self.elements(b)?;
            return b.op(Indexing::Gather { axis }, &[x, elements]);
        };
        b.swap_axes(by_position, axis, axis + 1)
    }

    /// `[positions, taps]` for adjacent taps. With the axis cut into rows of `stride`, each window is
    /// a few rows in turn.
    fn unfold_phases(self, b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
        let Sliding { taps, positions, stride, .. } = self;
        let runs = taps.div_ceil(stride);
        let rows = excerpt(b, x, axis, 0, (positions + runs - 1) * stride)?;
        let rows = b.regroup(rows, axis..axis + 1, &[positions + runs - 1, stride])?;
        let run = |delay: usize| {
            let run = b.slice(rows, axis, Range::dense(delay, positions))?;
            b.slice(run, axis + 1, Range::dense(0, stride.min(taps - delay * stride)))
        };
        let runs = (0..runs).map(run).collect::<Result<Vec<_>>>()?;
        concat(b, &runs, axis + 1)
    }

    /// The transpose of `unfold`: sums `[taps, positions]`, from `axis` on, into the `size` elements
    /// from `start`.
    pub fn fold(
        self,
        b: &mut Builder,
        x: ValueId,
        axis: usize,
        start: i64,
        size: usize,
    ) -> Result<ValueId> {
        let stride = if self.positions == 1 { self.span() } else { self.stride };
        // This many taps in a row end before the next position starts, so they only interleave.
        let apart = stride.div_ceil(self.dilation);
        if self.taps.div_ceil(apart) > MAX_SLICES {
            let sums = self.scatter(b, x, axis)?;
            return excerpt(b, sums, axis, start, size);
        }
        if self.dilation == 1 && stride > 1 && self.taps > stride {
            let sums = self.fold_phases(b, x, axis)?;
            return excerpt(b, sums, axis, start, size);
        }
        let mut total = None;
        for first in (0..self.taps).step_by(apart) {
            let mut run = b.slice(x, axis, Range::dense(first, apart.min(self.taps - first)))?;
            run = b.swap_axes(run, axis, axis + 1)?;
            if b.size(run, axis + 1)? > 1 {
                run = b.regroup(run, axis + 2..axis + 2, &[1])?;
                run = merge_rows(b, run, axis + 1, self.dilation)?;
            }
            run = merge_rows(b, run, axis, stride)?;
            run = excerpt(b, run, axis, start - (first * self.dilation) as i64, size)?;
            total = Some(total.map_or(Ok(run), |total| b.add(total, run))?);
        }
        Ok(total.expect("a window has a tap"))
    }

    /// The sums for adjacent taps that overlap. Tap `q · stride + r` adds to phase `r`, `q` positions
    /// later. Adding the phases before they are interleaved moves each element only once.
    fn fold_phases(self, b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
        let (runs, mut total) = (self.taps.div_ceil(self.stride), None);
        for delay in 0..runs {
            let count = self.stride.min(self.taps - delay * self.stride);
            let run = b.slice(x, axis, Range::dense(delay * self.stride, count))?;
            let mut pads = vec![[0, 0]; b.ty(x).rank() - axis];
            (pads[0], pads[1]) = ([0, self.stride - count], [delay, runs - 1 - delay]);
            let run = b.pad(run, Pads(pads), 0)?;
            total = Some(total.map_or(Ok(run), |total| b.add(total, run))?);
        }
        let phases = b.swap_axes(total.expect("a window has a tap"), axis, axis + 1)?;
        b.regroup(phases, axis..axis + 2, &[(self.positions + runs - 1) * self.stride])
    }

    fn scatter(self, b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
        let count = self.taps * self.positions;
        let updates = b.regroup(x, axis..axis + 2, &[count])?;
        let updates = b.swap_axes(updates, 0, axis)?;
        let mut shape = b.shape(updates);
        let updates = b.reshape(updates, &[1, count, shape[1..].iter().product()])?;
        let elements = self.elements(b)?;
        let elements = b.reshape(elements, &[1, count])?;
        shape[0] = (self.positions - 1) * self.stride + self.span();
        let scatter = CoreOp::Scatter { op: ReduceOp::Sum, rows: shape[0] };
        let sums = b.op(scatter, &[updates, elements])?;
        let sums = b.reshape(sums, &shape)?;
        b.swap_axes(sums, 0, axis)
    }
}

/// Joins `parts`, of which there may be only one.
pub(crate) fn concat(b: &mut Builder, parts: &[ValueId], axis: usize) -> Result<ValueId> {
    if let [only] = parts { Ok(*only) } else { b.op(CoreOp::Concat { axis }, parts) }
}

/// Of the `size` positions from `start`: those on an axis of `length`, and how many lie on each side.
pub(super) fn overlap(length: usize, start: i64, size: usize) -> (Range, [usize; 2]) {
    let [first, end] = [start, start + size as i64].map(|at| at.clamp(0, length as i64) as usize);
    let before = (-start).clamp(0, size as i64) as usize;
    (Range::dense(first, end - first), [before, size - before - (end - first)])
}

/// The `size` elements of `axis` from `start`, with zeros for those outside `x`.
fn excerpt(b: &mut Builder, x: ValueId, axis: usize, start: i64, size: usize) -> Result<ValueId> {
    let (inside, sides) = overlap(b.size(x, axis)?, start, size);
    let mut pads = vec![[0, 0]; b.ty(x).rank() - axis];
    pads[0] = sides;
    let inside = b.slice(x, axis, inside)?;
    b.pad(inside, Pads(pads), 0)
}

/// Merges `axis` with the next, which is first cut or padded to `width`.
fn merge_rows(b: &mut Builder, x: ValueId, axis: usize, width: usize) -> Result<ValueId> {
    let rows = excerpt(b, x, axis + 1, 0, width)?;
    b.regroup(rows, axis..axis + 2, &[b.size(rows, axis)? * width])
}
