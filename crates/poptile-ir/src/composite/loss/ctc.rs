//! Connectionist temporal classification.
//!
//! A target of `s` labels has `2s + 1` states: a blank, and each label with a blank after it. At
//! each step a path stays in its state, moves on by one, or skips a blank between labels that differ.

use poptile_graph::{DType, Range, Result, Scalar, ValueId, ensure, invalid};

use super::{Impossible, LossReduction};
use crate::BinaryOp::{
    Add, Div, Equal, Greater, GreaterOrEqual, Less, Max, Min, Mul, Or, Rem, Sub,
};
use crate::UnaryOp::{Exp, Log, Neg};
use crate::composite::{Activation, Annotation, Indexing};
use crate::{Builder, CoreOp, LoopInputs, LoopOutputs, Pads, ReduceOp};

/// The logarithm of the probability 0.
const NEVER: f64 = f64::NEG_INFINITY;

pub(super) fn ctc(
    b: &mut Builder,
    x: &[ValueId],
    blank: usize,
    longest: usize,
    impossible: Impossible,
    reduction: LossReduction,
) -> Result<ValueId> {
    let &[steps, batch, classes] = &b.shape(x[0])[..] else {
        return Err(invalid!("{} is not a batch of sequences", b.ty(x[0])));
    };
    ensure!(b.ty(x[0]).elements() > 0, "{} is empty", b.ty(x[0]));
    ensure!(blank < classes, "the blank {blank} is not one of {classes} classes");
    let room = b.ty(x[1]).shape.last().copied().unwrap_or(0);
    ensure!(longest <= room, "the targets {} have no room for {longest} labels", b.ty(x[1]));
    let input_lengths = lengths(b, x[2], batch, steps)?;
    let target_lengths = lengths(b, x[3], batch, longest)?;
    // No path fits more labels than steps, so one more stands for any more.
    let labels = longest.min(steps + 1);
    let used = b.with(Min, target_lengths, labels as i64)?;
    let last = b.with(Mul, used, 2)?;
    let state = b.iota(2 * labels + 1)?;
    let class = classes_of_states(b, x[1], target_lengths, [state, last], blank)?;

    let by_class = b.transpose(x[0], &[1, 2, 0])?;
    let emissions = b.op(CoreOp::Lookup, &[by_class, class])?;
    let emissions = b.transpose(emissions, &[2, 0, 1])?;
    let step = b.positions(emissions, 0)?;
    let has_ended = b.binary(GreaterOrEqual, step, input_lengths)?;
    let reached = follow_paths(b, emissions, class, has_ended)?;

    // A path ends in the last label or in the blank after it.
    let last_label = b.with(Sub, last, 1)?;
    let (is_early, is_late) = (b.binary(Less, state, last_label)?, b.binary(Greater, state, last)?);
    let is_unfinished = b.binary(Or, is_early, is_late)?;
    let finished = b.masked(reached, is_unfinished, NEVER)?;
    let greatest = b.reduce(ReduceOp::Max, finished, &[1])?;
    let likelihood = log_sum_exp(b, &[finished], greatest, &[1])?;
    let terms = b.unary(Neg, likelihood)?;
    let is_impossible = b.with(Equal, terms, f64::INFINITY)?;
    let mass = probability_mass(b, x[0], [has_ended, is_impossible], impossible)?;
    let sloped = b.add(terms, mass)?;
    let mut terms = b.op(Annotation::ReplaceValue, &[sloped, terms])?;
    if impossible == Impossible::Zero {
        terms = b.masked(terms, is_impossible, 0)?;
    }
    if reduction == LossReduction::Mean {
        let divisors = b.with(Max, target_lengths, 1)?;
        let divisors = b.cast(divisors, b.dtype(terms))?;
        terms = b.div(terms, divisors)?;
    }
    let terms = b.reshape(terms, &[batch])?;
    reduction.apply(b, terms)
}

/// `Σ e^x` over the steps and classes of each sample, as a column. Only its gradient is used: PyTorch
/// adds that to the loss's, since a `LogSoftmax` before it takes it away again. It is NaN where
/// PyTorch's is: for a probability of 0, and for a sample whose infinite loss counts.
fn probability_mass(
    b: &mut Builder,
    x: ValueId,
    [has_ended, is_impossible]: [ValueId; 2],
    impossible: Impossible,
) -> Result<ValueId> {
    let (mut is_unused, mut is_undefined) = (has_ended, b.with(Equal, x, NEVER)?);
    let cause = if impossible == Impossible::Infinite { &mut is_undefined } else { &mut is_unused };
    *cause = b.binary(Or, *cause, is_impossible)?;
    let (used, one) = (b.masked(x, is_unused, NEVER)?, b.scalar(1, b.dtype(x))?);
    let (probabilities, factors) = (b.unary(Exp, used)?, b.masked(one, is_undefined, f64::NAN)?);
    let terms = b.mul(probabilities, factors)?;
    let sums = b.reduce(ReduceOp::Sum, terms, &[0, 2])?;
    b.reshape(sums, &b.shape(is_impossible))
}

/// `x`, by way of a lookup that fails at run time unless it is in `0..=most`.
fn checked(b: &mut Builder, x: ValueId, most: usize) -> Result<ValueId> {
    let allowed = b.iota(most + 1)?;
    b.op(Indexing::Gather { axis: 0 }, &[allowed, x])
}

/// A column of one checked length for each sample.
fn lengths(b: &mut Builder, x: ValueId, batch: usize, most: usize) -> Result<ValueId> {
    let ty = b.ty(x);
    let suits = ty.dtype.is_integer() && ty.shape == [batch];
    ensure!(suits, "{ty} is not one length for each of {batch} samples");
    let column = b.reshape(x, &[batch, 1])?;
    checked(b, column, most)
}

/// The class that each state of each sample emits. Beyond a sample's `last` state, it is the blank.
fn classes_of_states(
    b: &mut Builder,
    targets: ValueId,
    lengths: ValueId,
    [state, last]: [ValueId; 2],
    blank: usize,
) -> Result<ValueId> {
    let (ty, batch) = (b.ty(targets).clone(), b.size(lengths, 0)?);
    ensure!(ty.dtype.is_integer(), "the targets {ty} hold no classes");
    let starts = match ty.shape[..] {
        [rows, width] if rows == batch => {
            let row = b.positions(lengths, 0)?;
            b.with(Mul, row, width as i64)?
        }
        [total] => {
            let ends = b.op(CoreOp::Scan { op: ReduceOp::Sum, axis: 0 }, &[lengths])?;
            let end = b.slice(ends, 0, Range::dense(batch - 1, 1))?;
            let excess = b.with(Sub, end, total as i64)?;
            let (starts, zero) = (b.sub(ends, lengths)?, checked(b, excess, 0)?);
            b.add(starts, zero)?
        }
        _ => return Err(invalid!("{ty} does not hold targets for {batch} samples")),
    };
    // The blank goes in front of the labels, at position 0.
    let labels = b.cast(targets, DType::I64)?;
    let labels = b.reshape(labels, &[ty.elements()])?;
    let labels = b.pad(labels, Pads(vec![[1, 0]]), blank as i64)?;
    let (parity, ordinal) = (b.with(Rem, state, 2)?, b.with(Add, state, 1)?);
    let ordinal = b.with(Div, ordinal, 2)?;
    let (is_even, is_late) = (b.with(Equal, parity, 0)?, b.binary(Greater, state, last)?);
    let (positions, is_blank) = (b.add(starts, ordinal)?, b.binary(Or, is_even, is_late)?);
    let positions = b.masked(positions, is_blank, 0)?;
    b.op(Indexing::Gather { axis: 0 }, &[labels, positions])
}

/// The logarithm of the probability of each state after each sample's last step.
fn follow_paths(
    b: &mut Builder,
    emissions: ValueId,
    class: ValueId,
    has_ended: ValueId,
) -> Result<ValueId> {
    let earlier_class = shifted(b, class, 2, -1)?;
    let cannot_skip = b.binary(Equal, class, earlier_class)?;

    // Before the first step, every path is in the first state.
    let state = b.positions(class, 1)?;
    let (is_later, certain) = (b.with(Greater, state, 0)?, b.scalar(0, b.dtype(emissions))?);
    let start = b.masked(certain, is_later, NEVER)?;
    let start = b.broadcast(start, &b.shape(class))?;
    let operands =
        LoopInputs { carried: &[start], fixed: &[cannot_skip], scanned: &[emissions, has_ended] };
    let results = b.repeat(b.size(emissions, 0)?, false, operands, |b, round| {
        let stay = round.carried[0];
        let (advance, skip) = (shifted(b, stay, 1, NEVER)?, shifted(b, stay, 2, NEVER)?);
        let skip = b.masked(skip, round.fixed[0], NEVER)?;
        let greatest = b.binary(Max, stay, advance)?;
        let greatest = b.binary(Max, greatest, skip)?;
        let arrived = log_sum_exp(b, &[stay, advance, skip], greatest, &[])?;
        let next = b.add(arrived, round.scanned[0])?;
        let carried = vec![b.select(round.scanned[1], stay, next)?];
        Ok(LoopOutputs { carried, stacked: Vec::new() })
    })?;
    Ok(results.carried[0])
}

/// Each row moved `by` places towards its end.
fn shifted(b: &mut Builder, x: ValueId, by: usize, fill: impl Into<Scalar>) -> Result<ValueId> {
    let padded = b.pad(x, Pads(vec![[by, 0]]), fill)?;
    b.slice(padded, 1, Range::dense(0, b.size(x, 1)?))
}

/// `log Σ e^part`, over the parts and over `axes` of each.
fn log_sum_exp(
    b: &mut Builder,
    parts: &[ValueId],
    greatest: ValueId,
    axes: &[usize],
) -> Result<ValueId> {
    let greatest = b.op(Activation::StopGradient, &[greatest])?;
    let is_never = b.with(Equal, greatest, NEVER)?;
    let shift = b.masked(greatest, is_never, 0)?;
    let mut total = b.scalar(0, b.dtype(greatest))?;
    for &part in parts {
        let lowered = b.sub(part, shift)?;
        let power = b.unary(Exp, lowered)?;
        total = b.add(total, power)?;
    }
    let total = if axes.is_empty() { total } else { b.reduce(ReduceOp::Sum, total, axes)? };
    // Adding -inf to log 1 keeps the slope finite where no path arrives.
    let total = b.masked(total, is_never, 1)?;
    let log = b.unary(Log, total)?;
    b.add(log, greatest)
}
