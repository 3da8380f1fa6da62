//! Differences, derivatives and integrals of samples along an axis.

use poptile_graph::{DType, Range, Result, ValueId, ensure, unsupported};
use poptile_ir::BinaryOp::{Mul, NotEqual, Sub};
use poptile_ir::composite::Reduction;
use poptile_ir::{Builder, CoreOp};

use crate::ops::Aliasing::AnyLayout;
use crate::ops::positions::leading;
use crate::ops::promotion::{Operand, floating, promote, result_type};
use crate::ops::{Args, Entry, many, op};

/// The most rounds of `diff`, each of which is ops of its own.
const MAX_ROUNDS: usize = 256;

pub(super) const OPS: &[Entry] = &[
    op(
        "diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None)",
        differences,
    )
    .with(AnyLayout),
    many(
        "gradient(Tensor self, *, Scalar? spacing=None, int[1]? dim=None, int edge_order=1)",
        |b, a| {
            let spacing = a.optional_operand("spacing")?.unwrap_or(Operand::Number(1.into()));
            gradients(b, a, |axes| vec![spacing; axes])
        },
    )
    .with(AnyLayout),
    many(
        "gradient(Tensor self, *, Scalar[] spacing, int[1]? dim=None, int edge_order=1)",
        |b, a| {
            let steps: Vec<_> = a.get("spacing")?;
            gradients(b, a, |_| steps.into_iter().map(Operand::Number).collect())
        },
    )
    .with(AnyLayout),
    many(
        "gradient(Tensor self, *, Tensor[] spacing, int[1]? dim=None, int edge_order=1)",
        |b, a| {
            let coordinates = a.tensors("spacing")?;
            gradients(b, a, |_| coordinates.into_iter().map(Operand::Tensor).collect())
        },
    )
    .with(AnyLayout),
    op("trapezoid(Tensor y, Tensor x, *, int dim=-1)", |b, a| integral(b, a, "x", WHOLE))
        .with(AnyLayout),
    op("trapezoid(Tensor y, *, Scalar dx=1, int dim=-1)", |b, a| integral(b, a, "dx", WHOLE))
        .with(AnyLayout),
    op("trapz(Tensor y, Tensor x, *, int dim=-1)", |b, a| integral(b, a, "x", WHOLE))
        .with(AnyLayout),
    op("trapz(Tensor y, *, Scalar dx=1, int dim=-1)", |b, a| integral(b, a, "dx", WHOLE))
        .with(AnyLayout),
    op("cumulative_trapezoid(Tensor y, Tensor x, *, int dim=-1)", |b, a| {
        integral(b, a, "x", RUNNING)
    })
    .with(AnyLayout),
    op("cumulative_trapezoid(Tensor y, *, Scalar dx=1, int dim=-1)", |b, a| {
        integral(b, a, "dx", RUNNING)
    })
    .with(AnyLayout),
];

/// All elements along `axis` but the last, and all but the first.
pub(crate) fn neighbours(b: &mut Builder, x: ValueId, axis: usize) -> Result<[ValueId; 2]> {
    let size = b.size(x, axis)?;
    let pairs = size.saturating_sub(1);
    Ok([
        b.slice(x, axis, Range::dense(0, pairs))?,
        b.slice(x, axis, Range::dense(size - pairs, pairs))?,
    ])
}

/// Each element less the one before it. For truth values that is "not equal".
pub(crate) fn difference(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let [earlier, later] = neighbours(b, x, axis)?;
    b.binary(if b.dtype(x) == DType::Bool { NotEqual } else { Sub }, later, earlier)
}

fn pair_sums(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let [earlier, later] = neighbours(b, x, axis)?;
    b.add(earlier, later)
}

fn differences(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mut x, rounds) = (a.this()?, a.get::<usize>("n")?);
    let axis = a.axis("dim", b.ty(x).rank())?;
    let pieces: Vec<_> =
        [a.optional("prepend")?, Some(x), a.optional("append")?].into_iter().flatten().collect();
    if pieces.len() > 1 && rounds > 0 {
        let dtype = pieces.iter().try_fold(b.dtype(x), |dtype, &x| promote(dtype, b.dtype(x)))?;
        let pieces = pieces.iter().map(|&x| b.cast(x, dtype)).collect::<Result<Vec<_>>>()?;
        x = b.op(CoreOp::Concat { axis }, &pieces)?;
    }
    let rounds = rounds.min(b.size(x, axis)?);
    if rounds > MAX_ROUNDS {
        return Err(unsupported!("differences of an order over {MAX_ROUNDS} are not supported"));
    }
    (0..rounds).try_fold(x, |x, _| difference(b, x, axis))
}

/// `spacings` gives a step or a vector of coordinates for each of so many axes.
fn gradients(
    b: &mut Builder,
    a: &Args,
    spacings: impl FnOnce(usize) -> Vec<Operand>,
) -> Result<Vec<ValueId>> {
    let (x, order) = (a.this()?, a.get::<usize>("edge_order")?);
    ensure!(order == 1 || order == 2, "`edge_order` is {order}, not 1 or 2");
    let axes = a.axes("dim", b.ty(x).rank())?.unwrap_or_else(|| (0..b.ty(x).rank()).collect());
    let spacings = spacings(axes.len());
    ensure!(
        spacings.len() == axes.len(),
        "{} spacings do not suit {} axes",
        spacings.len(),
        axes.len()
    );
    let along = |(axis, spacing): (usize, Operand)| {
        ensure!(b.size(x, axis)? > order, "axis {axis} of {} is too short", b.ty(x));
        let dtype = floating(result_type(b, &[Operand::Tensor(x), spacing])?);
        let x = b.cast(x, dtype.accumulator())?;
        let derivative = derivative(b, x, axis, spacing, order)?;
        b.cast(derivative, dtype)
    };
    axes.into_iter().zip(spacings).map(along).collect()
}

/// The slope of the parabola through each sample and its neighbours. At the ends it is that of the
/// nearest line or, at order 2, parabola.
fn derivative(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    spacing: Operand,
    order: usize,
) -> Result<ValueId> {
    let (size, given) = (b.size(x, axis)?, spacing.to(b, b.dtype(x))?);
    let steps = if let Operand::Tensor(_) = spacing {
        ensure!(b.shape(given) == [size], "{} is not {size} coordinates", b.ty(given));
        let steps = difference(b, given, 0)?;
        leading(b, steps, b.ty(x).rank() - axis)?
    } else {
        given
    };
    let rises = difference(b, x, axis)?;
    let steps = b.broadcast(steps, &b.shape(rises))?;
    let slopes = b.div(rises, steps)?;
    let (bends, spans) = (difference(b, slopes, axis)?, pair_sums(b, steps, axis)?);
    let curvatures = b.div(bends, spans)?;
    let inner = if let Operand::Tensor(_) = spacing {
        let ([slopes, _], [steps, _]) = (neighbours(b, slopes, axis)?, neighbours(b, steps, axis)?);
        let gains = b.mul(curvatures, steps)?;
        b.add(slopes, gains)?
    } else {
        // With even steps the sample itself cancels, and must not bring in a NaN.
        let before = b.slice(x, axis, Range::dense(0, size - 2))?;
        let after = b.slice(x, axis, Range::dense(2, size - 2))?;
        let rises = b.sub(after, before)?;
        b.div(rises, spans)?
    };
    let mut end = |is_last: bool| {
        let at = |b: &mut Builder, x| {
            b.slice(x, axis, Range::dense(if is_last { b.size(x, axis)? - 1 } else { 0 }, 1))
        };
        let slope = at(b, slopes)?;
        if order == 1 {
            return Ok(slope);
        }
        let (curvature, step) = (at(b, curvatures)?, at(b, steps)?);
        let gain = b.mul(curvature, step)?;
        if is_last { b.add(slope, gain) } else { b.sub(slope, gain) }
    };
    let pieces = [end(false)?, inner, end(true)?];
    b.op(CoreOp::Concat { axis }, &pieces)
}

type Total = fn(usize) -> Reduction;

const WHOLE: Total = |axis| Reduction::ReduceSum { axes: vec![axis], keep: false };
const RUNNING: Total = |axis| Reduction::CumSum { axis };

/// The trapezoidal rule. The argument `spacing` is a step, or coordinates.
fn integral(b: &mut Builder, a: &Args, spacing: &str, total: Total) -> Result<ValueId> {
    let (y, spacing) = (a.this()?, a.operand(spacing)?);
    let (rank, axis) = (b.ty(y).rank(), a.axis("dim", b.ty(y).rank())?);
    ensure!(b.dtype(y) != DType::Bool, "is not defined for bool");
    // An integral over no interval is zero, and PyTorch gives it the samples' dtype.
    let is_nothing = b.size(y, axis)? == 0 && total(axis) == WHOLE(axis);
    let dtype = if is_nothing {
        b.dtype(y)
    } else {
        floating(result_type(b, &[Operand::Tensor(y), spacing])?)
    };
    let steps = match spacing {
        Operand::Tensor(x) if !is_nothing => {
            let mut shape = b.shape(x);
            if shape.len() == 1 {
                ensure!(
                    shape[0] == b.size(y, axis)?,
                    "{} is not a coordinate for each sample",
                    b.ty(x)
                );
                shape.resize(rank - axis, 1);
            }
            let x = b.reshape(x, &[vec![1; rank.saturating_sub(shape.len())], shape].concat())?;
            let x = if b.dtype(x).is_float() { b.widen(x)? } else { x };
            let steps = difference(b, x, axis)?;
            b.cast(steps, dtype.accumulator())?
        }
        Operand::Tensor(_) => b.scalar(0, dtype.accumulator())?,
        Operand::Number(step) => b.scalar(step, dtype.accumulator())?,
    };
    let y = b.cast(y, dtype.accumulator())?;
    let sides = pair_sums(b, y, axis)?;
    let doubled = b.mul(sides, steps)?;
    let doubled = b.op(total(axis), &[doubled])?;
    let areas = b.with(Mul, doubled, 0.5)?;
    b.cast(areas, dtype)
}
