//! The gradients of the core ops.
//!
//! As in PyTorch, that of a complex value is `∂loss/∂re + i · ∂loss/∂im`. So the rule of a product or
//! a quotient is the one for reals, on the conjugates of its operands and its result.

mod scalar;

use poptile_graph::{Error, Range, Result, Scalar, TensorType, ValueId, ViewOp, unsupported};

use crate::BinaryOp::{And, Div, Equal, Greater, Mul};
use crate::ReduceOp::{self, Merge, Prod, Sum, WideSum};
use crate::composite::Convolution;
use crate::{Backward, Builder, CoreOp, Pads, ScalarOp, UnaryOp, Window};

/// The gradients of the first operands of a core op. `None` is a gradient of zero.
pub fn core_gradients(b: &mut Builder, op: &CoreOp, g: &Backward) -> Result<Vec<Option<ValueId>>> {
    let multiplies = matches!(
        op,
        CoreOp::Dot | CoreOp::Convolve { .. } | CoreOp::Elementwise(ScalarOp::Binary(Mul | Div))
    );
    let g = if multiplies { &conjugated(b, g)? } else { g };
    let (x, y, dy) = (g.operands[0], g.results[0], g.gradient());
    if b.ty(y).elements() == 0 || g.operands.iter().all(|&x| b.ty(x).elements() == 0) {
        return g.operands.iter().map(|&x| b.zeros_like(x).map(Some)).collect();
    }
    let gradients = match op {
        // The chip's 16-bit sine is a hundred times faster than its 32-bit one. PyTorch rounds it too.
        CoreOp::Elementwise(op @ ScalarOp::Unary(UnaryOp::Sin | UnaryOp::Cos)) => {
            return scalar::gradients(b, *op, g);
        }
        CoreOp::Elementwise(op) => {
            let widened = g.widened(b)?;
            return scalar::gradients(b, *op, &widened);
        }
        CoreOp::Reduce { op, axes } => {
            let combine = |b: &mut Builder, op, x| b.reduce(op, x, axes);
            let spread = |_: &mut Builder, y| Ok(y);
            vec![Grouping { combine, spread }.gradient(b, *op, g)?]
        }
        CoreOp::Dot => {
            let dy = b.cast(dy, b.dtype(x))?;
            let (left, right) = (b.swap_axes(x, 1, 2)?, b.swap_axes(g.operands[1], 1, 2)?);
            vec![b.op(CoreOp::Dot, &[dy, right])?, b.op(CoreOp::Dot, &[left, dy])?]
        }
        CoreOp::Convolve { strides, dilations, pads, groups } => {
            let (w, dy) = (g.operands[1], b.cast(dy, b.dtype(x))?);
            let (field, window) = (b.shape(x).split_off(2), b.shape(w).split_off(2));
            let geometry = || (strides.clone(), dilations.clone(), pads.clone(), *groups);
            let (strides, dilations, pads, groups) = geometry();
            let of_input = Convolution::ConvTranspose { strides, dilations, pads, groups, field };
            let (strides, dilations, pads, groups) = geometry();
            let of_filters =
                Convolution::ConvWeightGradient { strides, dilations, pads, groups, window };
            vec![b.op(of_input, &[dy, w])?, b.op(of_filters, &[x, dy])?]
        }
        CoreOp::ReduceWindow { op: Sum, window, pads } => vec![window_sum(b, window, pads, g)?],
        CoreOp::ReduceWindow { op, .. } => {
            return Err(unsupported!(
                "a window's {} has a gradient only as a `MaxPool`",
                op.name()
            ));
        }
        CoreOp::Lookup => {
            let (rows, dy) = (b.size(x, 1)?, b.widen(dy)?);
            vec![b.op(CoreOp::Scatter { op: Sum, rows }, &[dy, g.operands[1]])?]
        }
        &CoreOp::Scatter { op, rows } => {
            let indices = g.operands[1];
            let combine =
                |b: &mut Builder, op, x| b.op(CoreOp::Scatter { op, rows }, &[x, indices]);
            let spread = |b: &mut Builder, y| b.op(CoreOp::Lookup, &[y, indices]);
            vec![Grouping { combine, spread }.gradient(b, op, g)?]
        }
        CoreOp::Scan { op, axis } => vec![scan(b, *op, *axis, g)?],
        CoreOp::View(op) => vec![view(b, op, x, dy)?],
        CoreOp::Checkpoint => vec![dy],
        CoreOp::Concat { axis } => {
            let mut end = 0;
            let piece = |&operand: &ValueId| {
                let size = b.size(operand, *axis)?;
                end += size;
                b.slice(dy, *axis, Range::dense(end - size, size))
            };
            g.operands.iter().map(piece).collect::<Result<_>>()?
        }
        CoreOp::Pad { pads, .. } => vec![b.view(dy, ViewOp::Slice(pads.around(&b.shape(x)).1))?],
        CoreOp::UpdateSlice { ranges } => {
            let zeros = b.zeros_like(g.operands[1])?;
            vec![b.op(op.clone(), &[dy, zeros])?, b.view(dy, ViewOp::Slice(ranges.clone()))?]
        }
        CoreOp::Map(_) | CoreOp::Sort { .. } | CoreOp::Iota { .. } => {
            return Err(Error::internal(format!("{} is on the tape", op.name())));
        }
    };
    Ok(gradients.into_iter().map(Some).collect())
}

fn conjugated(b: &mut Builder, g: &Backward) -> Result<Backward> {
    let mut all =
        |values: &[ValueId]| values.iter().map(|&x| b.conjugate(x)).collect::<Result<_>>();
    let (operands, results) = (all(&g.operands)?, all(&g.results)?);
    Ok(Backward { operands, results, gradients: g.gradients.clone(), wanted: g.wanted.clone() })
}

fn view(b: &mut Builder, op: &ViewOp, x: ValueId, dy: ValueId) -> Result<ValueId> {
    match op {
        ViewOp::Reshape(_) => b.reshape(dy, &b.shape(x)),
        ViewOp::Transpose(order) => {
            let mut inverse: Vec<_> = (0..order.len()).collect();
            inverse.sort_by_key(|&axis| order[axis]);
            b.transpose(dy, &inverse)
        }
        ViewOp::Slice(ranges) => placed(b, dy, &b.shape(x), ranges.clone()),
        ViewOp::Broadcast(_) => Ok(dy),
        ViewOp::Reverse(_) => b.view(dy, op.clone()),
    }
}

/// Zeros of `shape`, with `x` in `ranges`.
fn placed(b: &mut Builder, x: ValueId, shape: &[usize], ranges: Vec<Range>) -> Result<ValueId> {
    if ranges.iter().all(|range| range.step == 1) {
        let sides =
            |(range, size): (&Range, &usize)| [range.start, size - range.start - range.size];
        let pads = Pads(ranges.iter().zip(shape).map(sides).collect());
        return b.op(CoreOp::Pad { pads, value: Scalar::Int(0) }, &[x]);
    }
    let zeros = b.full(0, &TensorType::new(b.dtype(x), shape))?;
    b.op(CoreOp::UpdateSlice { ranges }, &[zeros, x])
}

/// How the elements of an operand go into results: `combine` reduces those of each result, and
/// `spread` gives each element the value of its result.
struct Grouping<C, S> {
    combine: C,
    spread: S,
}

impl<C, S> Grouping<C, S>
where
    C: Fn(&mut Builder, ReduceOp, ValueId) -> Result<ValueId>,
    S: Fn(&mut Builder, ValueId) -> Result<ValueId>,
{
    fn gradient(&self, b: &mut Builder, op: ReduceOp, g: &Backward) -> Result<ValueId> {
        let (x, y, dy) = (g.operands[0], g.results[0], (self.spread)(b, g.gradient())?);
        match op {
            Sum | WideSum => Ok(dy),
            // The product of the others: zeros are left out, and counted.
            Prod => {
                let (x, dy) = (b.widen(x)?, b.widen(dy)?);
                let is_zero = b.with(Equal, x, 0)?;
                let (factors, mask) = (b.masked(x, is_zero, 1)?, b.cast(is_zero, b.dtype(x))?);
                let (product, zeros) = (self.total(b, Prod, factors)?, self.total(b, Sum, mask)?);
                let (others, has_other_zero) =
                    (b.div(product, factors)?, b.binary(Greater, zeros, mask)?);
                let others = b.masked(others, has_other_zero, 0)?;
                b.mul(dy, others)
            }
            // The elements that hold the extreme share its gradient.
            ReduceOp::Max | ReduceOp::Min => {
                let (y, dy) = ((self.spread)(b, y)?, b.widen(dy)?);
                let is_extreme = b.holds_extreme(x, y)?;
                let mask = b.cast(is_extreme, b.dtype(dy))?;
                let count = self.total(b, Sum, mask)?;
                let share = b.div(dy, count)?;
                b.mul(share, mask)
            }
            Merge => Err(unsupported!("`Merge` has no gradient")),
        }
    }

    fn total(&self, b: &mut Builder, op: ReduceOp, x: ValueId) -> Result<ValueId> {
        let combined = (self.combine)(b, op, x)?;
        (self.spread)(b, combined)
    }
}

/// The sum of each element and those after it.
fn sum_from_end(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let reversed = b.view(x, ViewOp::Reverse(vec![axis]))?;
    let sums = b.op(CoreOp::Scan { op: Sum, axis }, &[reversed])?;
    b.view(sums, ViewOp::Reverse(vec![axis]))
}

fn scan(b: &mut Builder, op: ReduceOp, axis: usize, g: &Backward) -> Result<ValueId> {
    let (x, y, dy) = (g.operands[0], g.results[0], b.widen(g.gradient())?);
    match op {
        Sum | WideSum => sum_from_end(b, dy, axis),
        // Before a row's first zero, each later product is divided by the element. That zero gets
        // the later products without it, and what follows it gets nothing.
        Prod => {
            let (x, y) = (b.widen(x)?, b.widen(y)?);
            let is_zero = b.with(Equal, x, 0)?;
            let zeros = b.cast(is_zero, b.dtype(x))?;
            let zeros = b.op(CoreOp::Scan { op: Sum, axis }, &[zeros])?;
            let has_one_zero = b.with(Equal, zeros, 1)?;
            let is_first_zero = b.binary(And, is_zero, has_one_zero)?;
            let without = b.masked(x, is_first_zero, 1)?;
            let without = b.op(CoreOp::Scan { op: Prod, axis }, &[without])?;
            let (terms, terms_without) = (b.mul(dy, y)?, b.mul(dy, without)?);
            let (sums, divisors) = (sum_from_end(b, terms, axis)?, b.masked(x, is_zero, 1)?);
            let (usual, at_zero) = (b.div(sums, divisors)?, sum_from_end(b, terms_without, axis)?);
            b.select(is_first_zero, at_zero, usual)
        }
        // Each result comes from the latest element that holds it.
        ReduceOp::Max | ReduceOp::Min => {
            let (is_extreme, positions) = (b.holds_extreme(x, y)?, b.positions(x, axis)?);
            let sources = b.only_where(is_extreme, positions)?;
            let sources = b.op(CoreOp::Scan { op: ReduceOp::Max, axis }, &[sources])?;
            let (last, rows) = (b.ty(x).rank() - 1, b.size(x, axis)?);
            let (sources, dy) = (b.swap_axes(sources, axis, last)?, b.swap_axes(dy, axis, last)?);
            let (shape, batch) = (b.shape(dy), b.ty(x).elements() / rows);
            let operands = [b.reshape(dy, &[batch, rows, 1])?, b.reshape(sources, &[batch, rows])?];
            let sums = b.op(CoreOp::Scatter { op: Sum, rows }, &operands)?;
            let sums = b.reshape(sums, &shape)?;
            b.swap_axes(sums, axis, last)
        }
        Merge => Err(unsupported!("`Merge` has no gradient")),
    }
}

/// Each element gets the sum over the windows that hold it, one axis at a time.
fn window_sum(b: &mut Builder, window: &Window, pads: &Pads, g: &Backward) -> Result<ValueId> {
    let (padded, inner) = pads.around(&b.shape(g.operands[0]));
    let (rank, mut sums) = (padded.len(), b.widen(g.gradient())?);
    for (i, axis) in (rank - window.rank()..rank).enumerate() {
        let (taps, stride, span) = (window.sizes[i], window.strides[i], window.span(i));
        let mut shape = b.shape(sums);
        let mut ranges = Range::covering(&shape);
        if (span, stride) == (taps, taps) {
            // The windows abut, so each element is in one.
            let repeated = b.copies(sums, axis + 1, taps)?;
            shape[axis] *= taps;
            sums = b.reshape(repeated, &shape)?;
            ranges[axis].size = std::mem::replace(&mut shape[axis], padded[axis]);
            sums = if ranges[axis].size == padded[axis] {
                sums
            } else {
                placed(b, sums, &shape, ranges)?
            };
            continue;
        }
        // Each gradient goes where its window ends, and the same window then collects it.
        ranges[axis] = Range { start: span - 1, size: shape[axis], step: stride };
        shape[axis] = padded[axis] + span - 1;
        let ends = placed(b, sums, &shape, ranges)?;
        let ones = || vec![1; rank - axis];
        let mut along = Window { sizes: ones(), strides: ones(), dilations: ones() };
        (along.sizes[0], along.dilations[0]) = (taps, window.dilations[i]);
        let pads = Pads(vec![[0, 0]; rank - axis]);
        sums = b.op(CoreOp::ReduceWindow { op: Sum, window: along, pads }, &[ends])?;
    }
    b.view(sums, ViewOp::Slice(inner))
}
