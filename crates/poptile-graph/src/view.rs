//! Views: ways to read a tensor's elements without moving them.
//!
//! A view maps an index to a position in the row-major order of some underlying tensor. Unlike a
//! NumPy view, one axis may consist of several strided factors, so a reshape after a transpose is
//! usually still a view. Views are never empty: callers deal with zero-sized tensors first.

use smallvec::{SmallVec, smallvec};

use crate::{Dims, Result, broadcast_shapes, ensure, row_major_strides};

/// Evenly spaced positions along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Range {
    /// The first position.
    pub start: usize,
    /// How many there are.
    pub size: usize,
    /// The distance between them, at least 1.
    pub step: usize,
}

impl Range {
    /// `size` positions in a row.
    pub fn dense(start: usize, size: usize) -> Range {
        Range { start, size, step: 1 }
    }

    /// The ranges that cover a tensor of `shape`, one for each axis.
    pub fn covering(shape: &[usize]) -> Vec<Range> {
        shape.iter().map(|&size| Range::dense(0, size)).collect()
    }

    /// Whether every position is on an axis of `length`.
    pub fn fits(&self, length: usize) -> bool {
        let span = self.size.saturating_sub(1).saturating_mul(self.step);
        self.step > 0 && (self.size == 0 || self.start.saturating_add(span) < length)
    }
}

/// A change of view.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ViewOp {
    /// The same elements in row-major order, in this shape.
    Reshape(Vec<usize>),
    /// Axis `i` of the result is axis `permutation[i]` of the operand.
    Transpose(Vec<usize>),
    /// One range for each axis.
    Slice(Vec<Range>),
    /// Repeats the operand to this shape, by NumPy's rule.
    Broadcast(Vec<usize>),
    /// Reverses these axes.
    Reverse(Vec<usize>),
}

impl ViewOp {
    /// The shape that the op makes of `shape`, or why it does not apply.
    pub fn infer(&self, shape: &[usize]) -> Result<Vec<usize>> {
        let from = Dims(shape);
        let are_axes = |axes: &[usize]| {
            axes.iter()
                .enumerate()
                .all(|(i, axis)| *axis < shape.len() && !axes[..i].contains(axis))
        };
        match self {
            ViewOp::Reshape(to) => {
                let count = |shape: &[usize]| shape.iter().fold(1, |n, &d| d.saturating_mul(n));
                ensure!(count(to) == count(shape), "cannot reshape {from} to {}", Dims(to));
                Ok(to.clone())
            }
            ViewOp::Transpose(order) => {
                let is_permutation = order.len() == shape.len() && are_axes(order);
                ensure!(is_permutation, "{} does not permute the axes of {from}", Dims(order));
                Ok(order.iter().map(|&axis| shape[axis]).collect())
            }
            ViewOp::Slice(ranges) => {
                ensure!(ranges.len() == shape.len(), "a slice of {from} needs a range per axis");
                for (axis, (range, &length)) in ranges.iter().zip(shape).enumerate() {
                    let Range { start, size, step } = range;
                    ensure!(
                        range.fits(length),
                        "{size} elements from {start} by {step} are not on axis {axis} of {from}"
                    );
                }
                Ok(ranges.iter().map(|range| range.size).collect())
            }
            ViewOp::Broadcast(to) => {
                let fits = broadcast_shapes(shape, to).is_ok_and(|both| both == *to);
                ensure!(fits, "cannot broadcast {from} to {}", Dims(to));
                Ok(to.clone())
            }
            ViewOp::Reverse(axes) => {
                ensure!(are_axes(axes), "{} are not distinct axes of {from}", Dims(axes));
                Ok(shape.to_vec())
            }
        }
    }
}

/// `size` positions, `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Factor {
    /// At least 2.
    pub size: usize,
    /// Zero repeats an element; a negative stride runs backwards.
    pub stride: isize,
}

/// The factors of one axis, outermost first. An axis of size 1 has none.
type Axis = SmallVec<[Factor; 2]>;

/// A map from indices to positions in an underlying tensor.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    offset: isize,
    axes: Vec<Axis>,
}

impl View {
    /// A whole tensor of this shape.
    pub fn contiguous(shape: &[usize]) -> View {
        View::strided(0, shape, &row_major_strides(shape))
    }

    /// The view with one stride per axis.
    pub fn strided(offset: usize, shape: &[usize], strides: &[usize]) -> View {
        let axes = shape.iter().zip(strides).map(|(&size, &by)| single(size, by as isize));
        View { offset: offset as isize, axes: axes.collect() }
    }

    /// The position of the first element.
    pub fn offset(&self) -> usize {
        self.offset as usize
    }

    /// The size of each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| size_of(axis)).collect()
    }

    /// The factors of one axis, outermost first.
    pub fn factors(&self, axis: usize) -> &[Factor] {
        &self.axes[axis]
    }

    /// The factors of all axes, outermost first.
    pub fn all_factors(&self) -> impl Iterator<Item = Factor> + '_ {
        self.axes.iter().flatten().copied()
    }

    /// One stride per axis (0 for an axis of size 1), if each axis is a single forward run.
    pub fn strides(&self) -> Option<Vec<usize>> {
        let stride = |axis: &Axis| match axis[..] {
            [] => Some(0),
            [factor] => factor.stride.try_into().ok(),
            _ => None,
        };
        self.axes.iter().map(stride).collect()
    }

    /// Whether the elements lie in row-major order without gaps.
    pub fn is_contiguous(&self) -> bool {
        matches!(coalesce(self.all_factors())[..], [] | [Factor { stride: 1, .. }])
    }

    /// The view with each axis that only repeats one element cut down to size 1.
    pub fn without_repeats(&self) -> View {
        let cut = |axis: &Axis| match axis[..] {
            [Factor { stride: 0, .. }] => Axis::new(),
            _ => axis.clone(),
        };
        View { offset: self.offset, axes: self.axes.iter().map(cut).collect() }
    }

    /// The view after `op`, which [`ViewOp::infer`] must accept. It is `None` when that is no
    /// view of the same tensor, which never happens to a contiguous one.
    pub fn apply(&self, op: &ViewOp) -> Option<View> {
        let mut offset = self.offset;
        let axes = match op {
            ViewOp::Reshape(shape) => regroup(coalesce(self.all_factors()), shape)?,
            ViewOp::Transpose(order) => order.iter().map(|&axis| self.axes[axis].clone()).collect(),
            ViewOp::Slice(ranges) => {
                let axes = self.axes.iter().zip(ranges);
                axes.map(|(axis, range)| slice(axis, range, &mut offset)).collect::<Option<_>>()?
            }
            ViewOp::Broadcast(shape) => {
                let added = shape.len() - self.axes.len();
                let axis = |(index, &size): (usize, &usize)| match index.checked_sub(added) {
                    Some(old) if !self.axes[old].is_empty() => self.axes[old].clone(),
                    _ => single(size, 0),
                };
                shape.iter().enumerate().map(axis).collect()
            }
            ViewOp::Reverse(reversed) => {
                let mut axes = self.axes.clone();
                for &axis in reversed {
                    for factor in &mut axes[axis] {
                        offset += (factor.size as isize - 1) * factor.stride;
                        factor.stride = -factor.stride;
                    }
                }
                axes
            }
        };
        Some(View { offset, axes })
    }

    /// The copy of this view's elements to `ranges` of a tensor of `shape`. The ranges' sizes are
    /// this view's shape.
    pub fn copy_into(&self, shape: &[usize], ranges: &[Range]) -> Mapping {
        let mut mapping = Mapping { from: self.offset(), to: 0, axes: Vec::new() };
        for ((axis, range), stride) in self.axes.iter().zip(ranges).zip(row_major_strides(shape)) {
            mapping.to += range.start * stride;
            let mut remaining = range.size;
            for factor in axis {
                remaining /= factor.size;
                let to = remaining * range.step * stride;
                mapping.axes.push(MappingAxis { size: factor.size, from: factor.stride, to });
            }
        }
        mapping
    }

    /// The copy of this view's elements to a whole tensor of its shape.
    pub fn copy_out(&self) -> Mapping {
        let shape = self.shape();
        self.copy_into(&shape, &Range::covering(&shape))
    }
}

/// A copy between two tensors, affine in their row-major positions: for every index `i` of
/// `axes`, position `to + Σ i·axis.to` gets the element at `from + Σ i·axis.from`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Mapping {
    /// The first position read.
    pub from: usize,
    /// The first position written.
    pub to: usize,
    /// Outermost first.
    pub axes: Vec<MappingAxis>,
}

/// One loop of a [`Mapping`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MappingAxis {
    /// The number of steps.
    pub size: usize,
    /// The stride in the source.
    pub from: isize,
    /// The stride in the destination.
    pub to: usize,
}

impl Mapping {
    /// How many elements are copied.
    pub fn elements(&self) -> usize {
        self.axes.iter().fold(1, |product, axis| axis.size.saturating_mul(product))
    }

    /// The axes, with neighbours that form one run on both sides merged.
    pub fn merged_axes(&self) -> Vec<MappingAxis> {
        let mut axes: Vec<MappingAxis> = Vec::new();
        for &inner in &self.axes {
            let continues = |outer: &mut MappingAxis| {
                outer.from == inner.from * inner.size as isize && outer.to == inner.to * inner.size
            };
            let outer_size = axes.pop_if(continues).map_or(1, |outer| outer.size);
            axes.push(MappingAxis { size: outer_size * inner.size, ..inner });
        }
        axes
    }

    /// The copy back, if this one reads each of the first [`Mapping::elements`] positions once
    /// and forwards. Its axes are in the row-major order of what it writes.
    pub fn inverse(&self) -> Option<Mapping> {
        let mut axes = self.axes.clone();
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.from));
        let mut stride = 1;
        for axis in axes.iter_mut().rev() {
            if axis.from != stride as isize {
                return None;
            }
            *axis = MappingAxis { size: axis.size, from: axis.to as isize, to: stride };
            stride *= axis.size;
        }
        (self.from == 0).then_some(Mapping { from: self.to, to: 0, axes })
    }

    /// Whether every position lies in a source and a destination of these many elements, and none
    /// is written twice.
    pub fn fits(&self, source: usize, destination: usize) -> bool {
        let (mut lowest, mut highest, mut last) =
            (self.from as i128, self.from as i128, self.to as i128);
        for axis in &self.axes {
            let steps = axis.size as i128 - 1;
            lowest = lowest.saturating_add(steps * axis.from.min(0) as i128);
            highest = highest.saturating_add(steps * axis.from.max(0) as i128);
            last = last.saturating_add(steps.saturating_mul(axis.to as i128));
        }
        let moves = self.axes.iter().all(|axis| axis.size > 1 && axis.to > 0);
        let is_inside =
            moves && lowest >= 0 && highest < source as i128 && last < destination as i128;
        // Each loop must step over all that the loops with shorter steps reach.
        let is_apart = |(at, axis): (usize, &MappingAxis)| {
            let inner = self.axes.iter().enumerate().filter(|&(i, x)| i != at && x.to <= axis.to);
            inner.map(|(_, x)| (x.size - 1) * x.to).sum::<usize>() < axis.to
        };
        is_inside
            && self.axes.len() < usize::BITS as usize
            && self.axes.iter().enumerate().all(is_apart)
    }
}

fn single(size: usize, stride: isize) -> Axis {
    if size == 1 { Axis::new() } else { smallvec![Factor { size, stride }] }
}

fn size_of(axis: &[Factor]) -> usize {
    axis.iter().map(|factor| factor.size).product()
}

/// Merges neighbouring factors that form one run.
fn coalesce(factors: impl Iterator<Item = Factor>) -> Vec<Factor> {
    let mut merged: Vec<Factor> = Vec::new();
    for inner in factors {
        match merged.last_mut() {
            Some(outer) if outer.stride == inner.stride * inner.size as isize => {
                *outer = Factor { size: outer.size * inner.size, stride: inner.stride };
            }
            _ => merged.push(inner),
        }
    }
    merged
}

/// Deals `factors` out to the axes of `shape`, innermost first, splitting them where they divide.
fn regroup(mut factors: Vec<Factor>, shape: &[usize]) -> Option<Vec<Axis>> {
    let mut axes = vec![Axis::new(); shape.len()];
    for (axis, &size) in axes.iter_mut().zip(shape).rev() {
        let mut needed = size;
        while needed > 1 {
            let factor = factors.pop()?;
            let taken = factor.size.min(needed);
            if !factor.size.is_multiple_of(taken) || !needed.is_multiple_of(taken) {
                return None;
            }
            axis.insert(0, Factor { size: taken, ..factor });
            factors.extend(single(factor.size / taken, factor.stride * taken as isize));
            needed /= taken;
        }
    }
    Some(axes)
}

fn slice(axis: &Axis, range: &Range, offset: &mut isize) -> Option<Axis> {
    if range.size == size_of(axis) {
        return Some(axis.clone());
    }
    if range.size > 1 && axis.len() > 1 {
        return None;
    }
    let mut start = range.start;
    for factor in axis.iter().rev() {
        *offset += (start % factor.size) as isize * factor.stride;
        start /= factor.size;
    }
    let step = if range.size > 1 { range.step as isize } else { 0 };
    Some(single(range.size, axis[0].stride * step))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The positions that a chain of ops reads from a contiguous tensor, in row-major order.
    fn positions(shape: &[usize], ops: &[ViewOp]) -> Option<Vec<isize>> {
        let view = ops.iter().try_fold(View::contiguous(shape), |view, op| view.apply(op))?;
        Some(view.all_factors().fold(vec![view.offset], |outer, Factor { size, stride }| {
            outer.iter().flat_map(|at| (0..size as isize).map(move |i| at + i * stride)).collect()
        }))
    }

    #[test]
    fn a_reshape_after_a_transpose_is_a_view_where_the_factors_divide() {
        let transpose = ViewOp::Transpose(vec![1, 0]);
        let flat = positions(&[2, 3], &[transpose.clone(), ViewOp::Reshape(vec![6])]);
        assert_eq!(flat.unwrap(), [0, 3, 1, 4, 2, 5]);
        assert_eq!(positions(&[2, 3], &[transpose, ViewOp::Reshape(vec![2, 3])]), None);
    }

    #[test]
    fn slices_reversals_and_broadcasts_compose() {
        let ranges = vec![Range::dense(1, 1), Range { start: 1, size: 2, step: 2 }];
        let ops = [ViewOp::Slice(ranges), ViewOp::Reverse(vec![1]), ViewOp::Broadcast(vec![2, 2])];
        assert_eq!(positions(&[2, 4], &ops).unwrap(), [7, 5, 7, 5]);
    }

    #[test]
    fn one_element_of_a_factored_axis_is_a_view() {
        let pick = ViewOp::Slice(vec![Range::dense(3, 1)]);
        let ops = [ViewOp::Transpose(vec![1, 0]), ViewOp::Reshape(vec![6]), pick];
        assert_eq!(positions(&[2, 3], &ops).unwrap(), [4]);
    }
}
