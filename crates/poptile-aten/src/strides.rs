//! PyTorch's rules on strides, which decide whether `reshape` and `contiguous` alias or copy.

use poptile_graph::row_major_strides;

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
            Some(run) if run.1 == size * stride => *run = (run.0 * size, stride),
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
        (left, stride) = (left / size, stride * size);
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
