//! PyTorch's rules on strides, which decide whether `reshape` and `contiguous` alias or copy, and
//! what `as_strided` reads.

use std::cmp::Reverse;

use poptile_graph::{Argument, row_major_strides};

/// Where a tensor's elements lie: that at index `i` is at `offset + Σ i·stride`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
}

impl Geometry {
    pub fn row_major(shape: &[usize]) -> Geometry {
        Geometry { shape: shape.to_vec(), strides: row_major_strides(shape), offset: 0 }
    }

    pub fn is_contiguous(&self) -> bool {
        is_contiguous(&self.shape, &self.strides)
    }

    pub fn is_ordered(&self) -> bool {
        is_ordered(&self.shape, &self.strides)
    }

    /// Whether it has the strides of `other`, whose shape it has, wherever they matter.
    pub fn has_strides_of(&self, other: &Geometry) -> bool {
        (0..self.shape.len()).all(|at| self.shape[at] == 1 || self.strides[at] == other.strides[at])
    }

    /// The axes from the largest stride down.
    pub fn order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.shape.len()).collect();
        order.sort_by_key(|&axis| Reverse(self.strides[axis]));
        order
    }

    /// In that order, the size and the stride of each axis along which the position changes.
    pub fn moving_axes(&self) -> Vec<(usize, usize)> {
        let axes = self.order().into_iter().map(|axis| (self.shape[axis], self.strides[axis]));
        axes.filter(|&(size, stride)| size > 1 && stride > 0).collect()
    }

    /// The distance from the first element to just past the last.
    pub fn span(&self) -> usize {
        let reach = |(size, stride): (usize, usize)| stride.saturating_mul(size - 1);
        self.moving_axes().into_iter().map(reach).fold(1, usize::saturating_add)
    }

    /// Whether some axis does not step over all those of smaller strides.
    pub fn may_overlap(&self) -> bool {
        let mut span = 1usize;
        let axes = self.order().into_iter().rev().map(|at| (self.shape[at], self.strides[at]));
        !self.shape.contains(&0)
            && axes.filter(|&(size, _)| size > 1).any(|(size, stride)| {
                let falls_short = stride < span;
                span = span.saturating_add(stride.saturating_mul(size - 1));
                falls_short
            })
    }

    /// Whether the elements fill their span, each once.
    pub fn is_dense(&self) -> bool {
        self.shape.contains(&0)
            || !self.may_overlap() && self.span() == self.shape.iter().product::<usize>()
    }

    /// As `as_strided` takes it.
    pub fn arguments(&self) -> Vec<Argument> {
        vec![
            Argument::named("size", self.shape.clone()),
            Argument::named("stride", self.strides.clone()),
            Argument::named("storage_offset", self.offset),
        ]
    }
}

/// The permutation that undoes `order`.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse: Vec<usize> = (0..order.len()).collect();
    inverse.sort_by_key(|&axis| order[axis]);
    inverse
}

/// Whether the elements lie in row-major order without gaps, as `Tensor.is_contiguous` has it.
pub(crate) fn is_contiguous(shape: &[usize], strides: &[usize]) -> bool {
    let mut expected = 1usize;
    shape.contains(&0)
        || shape.iter().zip(strides).rev().all(|(&size, &stride)| {
            let fits = size == 1 || stride == expected;
            expected = expected.saturating_mul(size);
            fits
        })
}

/// Whether each axis that is not broadcast steps over all those after it. Given only such
/// operands, PyTorch's kernels make contiguous results.
pub(crate) fn is_ordered(shape: &[usize], strides: &[usize]) -> bool {
    let mut spanned = 0;
    shape.iter().zip(strides).rev().filter(|(_, stride)| **stride != 0).all(|(&size, &stride)| {
        let steps_over = stride >= spanned;
        spanned = stride.saturating_mul(size.saturating_sub(1)).saturating_add(spanned.max(1));
        steps_over
    })
}

/// The strides with which `new_shape` views the same elements, if there are any.
///
/// The old axes fall into runs that are contiguous within themselves. A view exists if no new axis
/// straddles two runs.
pub(crate) fn reshaped(
    shape: &[usize],
    strides: &[usize],
    new_shape: &[usize],
) -> Option<Vec<usize>> {
    if shape.contains(&0) {
        return Some(row_major_strides(new_shape));
    }
    // Each is a count of elements and the stride between them, outermost first.
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for (&size, &stride) in shape.iter().zip(strides).filter(|(size, _)| **size != 1) {
        match runs.last_mut() {
            Some(run) if Some(run.1) == size.checked_mul(stride) => *run = (run.0 * size, stride),
            _ => runs.push((size, stride)),
        }
    }
    let mut new_strides = vec![0; new_shape.len()];
    let (mut left, mut stride) = runs.pop().unwrap_or((1, 1));
    for (&size, new_stride) in new_shape.iter().zip(&mut new_strides).rev() {
        if left == 1 && size != 1 {
            (left, stride) = runs.pop()?;
        }
        if !left.is_multiple_of(size) {
            return None;
        }
        *new_stride = stride;
        (left, stride) = (left / size, stride.saturating_mul(size));
    }
    Some(new_strides)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reshape_is_a_view_unless_it_joins_separate_runs() {
        assert_eq!(reshaped(&[2, 3, 4], &[12, 4, 1], &[6, 4]), Some(vec![4, 1]));
        assert_eq!(reshaped(&[4, 3], &[1, 4], &[2, 2, 3]), Some(vec![2, 1, 4]));
        assert_eq!(reshaped(&[4, 3], &[1, 4], &[12]), None);
        assert_eq!(reshaped(&[2, 2], &[4, 2], &[4]), Some(vec![2]));
        assert_eq!(reshaped(&[2, 2], &[4, 1], &[4]), None);
    }

    #[test]
    fn slices_are_ordered_and_transposes_are_not() {
        assert!(is_ordered(&[2, 2], &[3, 2]) && !is_contiguous(&[2, 2], &[3, 2]));
        assert!(!is_ordered(&[3, 2], &[1, 3]));
        // One channel, last in memory: a convolution would keep its channels last.
        assert!(!is_ordered(&[2, 1, 3, 3], &[9, 1, 3, 1]));
    }
}
