//! Tensors with padding, and the masks that tell it from their elements.

use poptile_graph::{DType, Range, Result, Scalar, ValueId, ViewOp, ensure};

use super::size::Size;
use crate::BinaryOp::{And, Div, Less, Mul};
use crate::{Builder, CoreOp, Op, Pads};

/// A number from 0 to `capacity` that only the tiles know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    /// An `i64` of rank 0.
    pub value: ValueId,
    /// The most that it can be.
    pub capacity: usize,
}

/// A tensor whose axes may be counted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Padded {
    /// Its shape is that of the sizes at the capacities.
    pub value: ValueId,
    /// One for each axis.
    pub sizes: Vec<Size>,
}

impl Padded {
    /// A tensor without padding.
    pub fn whole(b: &Builder, value: ValueId) -> Padded {
        Padded { value, sizes: b.ty(value).shape.iter().copied().map(Size::from).collect() }
    }

    /// Its counted axes.
    pub fn axes(&self) -> Vec<usize> {
        (0..self.sizes.len()).filter(|&axis| self.sizes[axis].is_counted()).collect()
    }

    /// Whether any axis is counted.
    pub fn is_counted(&self) -> bool {
        self.sizes.iter().any(Size::is_counted)
    }

    /// Another tensor of the same sizes.
    pub fn with(&self, value: ValueId) -> Padded {
        Padded { value, sizes: self.sizes.clone() }
    }
}

impl Size {
    /// The room that an axis of this size has.
    pub fn capacity(&self, counts: &[Count]) -> usize {
        self.at(|position| counts[position].capacity)
    }

    /// The size as an `i64` on the tiles.
    pub fn build(&self, b: &mut Builder, counts: &[Count]) -> Result<ValueId> {
        let mut sum = None;
        for (factors, coefficient) in self.terms() {
            let term = match factors.split_first() {
                None => b.scalar(coefficient, DType::I64)?,
                Some((&first, rest)) => {
                    let mut rest = rest.iter().map(|&at| counts[at].value);
                    let product = rest.try_fold(counts[first].value, |x, y| b.mul(x, y))?;
                    if coefficient == 1 { product } else { b.with(Mul, product, coefficient)? }
                }
            };
            sum = Some(sum.map_or(Ok(term), |sum| b.add(sum, term))?);
        }
        let sum = sum.map_or_else(|| b.scalar(0, DType::I64), Ok)?;
        if self.divisor() == 1 { Ok(sum) } else { b.with(Div, sum, self.divisor() as i64) }
    }
}

/// Whether each position of `x` is among the first `length` of each of these axes, shaped to
/// broadcast against `x`. Nothing if there are no axes.
pub(super) fn present(
    b: &mut Builder,
    x: ValueId,
    lengths: &[(usize, ValueId)],
) -> Result<Option<ValueId>> {
    let mut all = None;
    for &(axis, length) in lengths {
        // The chip compares `i32` at several times the rate of `i64`.
        let size = b.size(x, axis)?;
        let dtype = i32::try_from(size).map_or(DType::I64, |_| DType::I32);
        let (positions, length) = (b.counting(size, dtype, 0)?, b.cast(length, dtype)?);
        let flags = b.binary(Less, positions, length)?;
        let flags = b.along(flags, x, axis)?;
        all = Some(all.map_or(Ok(flags), |all| b.binary(And, all, flags))?);
    }
    Ok(all)
}

/// `x` where `is_present`, and else `number`. What repeats a smaller tensor still does, if it can.
pub(super) fn filled(
    b: &mut Builder,
    x: ValueId,
    is_present: ValueId,
    number: Scalar,
) -> Result<ValueId> {
    let source = match b.producer(x) {
        Some(node) if matches!(node.op, Op::Core(CoreOp::View(ViewOp::Broadcast(_)))) => {
            node.operands[0]
        }
        _ => x,
    };
    let number = b.scalar(number, b.dtype(x))?;
    let filled = b.select(is_present, source, number)?;
    b.broadcast(filled, &b.shape(x))
}

/// `x` cut or padded to `shape`, at the end of each axis.
pub(super) fn resized(b: &mut Builder, x: ValueId, shape: &[usize]) -> Result<ValueId> {
    let old = b.shape(x);
    ensure!(old.len() == shape.len(), "{} does not have {} axes", b.ty(x), shape.len());
    let pairs = || old.iter().zip(shape);
    let kept = pairs().map(|(&old, &new)| Range::dense(0, old.min(new))).collect();
    let x = b.view(x, ViewOp::Slice(kept))?;
    b.pad(x, Pads(pairs().map(|(&old, &new)| [0, new.saturating_sub(old)]).collect()), 0)
}

/// `x` with `new` over the first `length` positions of each of these axes. That is a write to a
/// padded tensor, whose padding may be elements of another that it is a view of.
pub fn overlay(
    b: &mut Builder,
    x: ValueId,
    new: ValueId,
    lengths: &[(usize, ValueId)],
) -> Result<ValueId> {
    let new = resized(b, new, &b.shape(x))?;
    present(b, x, lengths)?.map_or(Ok(new), |is_present| b.select(is_present, new, x))
}
