//! Static tensor types and shape arithmetic.

use std::fmt;

use crate::{DType, Error, Result, invalid};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 32;

/// The most bytes that a tensor may span, with empty axes counted as one. Below it, no index
/// arithmetic in the compiler can overflow.
const MAX_BYTES: usize = 1 << 48;

/// A dtype and a static shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis; empty for a scalar.
    pub shape: Vec<usize>,
}

impl TensorType {
    /// The type of `dtype` tensors of this shape.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        TensorType { dtype, shape: shape.into() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    /// The size of the elements together.
    pub fn bytes(&self) -> usize {
        self.dtype.bytes(self.elements())
    }

    /// Refuses a rank or a size beyond the compiler's limits.
    #[doc(hidden)]
    pub fn check_limits(&self) -> Result<()> {
        if self.rank() > MAX_RANK {
            let rank = self.rank();
            return Err(Error::limit(format!("a tensor has {rank} axes; the most is {MAX_RANK}")));
        }
        let span = |elements: usize, &size: &usize| elements.saturating_mul(size.max(1));
        if self.dtype.bytes(self.shape.iter().fold(1, span)) > MAX_BYTES {
            return Err(Error::limit(format!("a tensor of type {self} is over 2^48 bytes")));
        }
        Ok(())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, Dims(&self.shape))
    }
}

/// Displays a shape as `[2,3]`.
pub struct Dims<'a>(pub &'a [usize]);

impl fmt::Display for Dims<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", crate::wording::join(self.0, ","))
    }
}

/// The shape that `a` and `b` broadcast to, by NumPy's rule.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let rank = a.len().max(b.len());
    let size = |shape: &[usize], axis: usize| {
        (axis + shape.len()).checked_sub(rank).map_or(1, |axis| shape[axis])
    };
    (0..rank)
        .map(|axis| match (size(a, axis), size(b, axis)) {
            (1, size) | (size, 1) => Ok(size),
            (left, right) if left == right => Ok(left),
            _ => Err(invalid!("shapes {} and {} do not broadcast", Dims(a), Dims(b))),
        })
        .collect()
}

/// The distance in elements between neighbours along each axis of a contiguous tensor.
pub fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    ordered_strides(shape, &(0..shape.len()).collect::<Vec<_>>())
}

/// The same, for a tensor whose axes lie in memory in `order`, outermost first.
pub fn ordered_strides(shape: &[usize], order: &[usize]) -> Vec<usize> {
    let mut strides = vec![0; shape.len()];
    let mut stride = 1;
    for &axis in order.iter().rev() {
        strides[axis] = stride;
        stride *= shape[axis].max(1);
    }
    strides
}
