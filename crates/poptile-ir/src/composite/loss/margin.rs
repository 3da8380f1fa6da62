//! Losses that ask for a margin.

use poptile_graph::{DType, Result, Scalar, ValueId, ensure};

use super::class::Scores;
use super::{LossReduction, sum_along, weighted};
use crate::BinaryOp::{Add, Div, Equal, Greater, GreaterOrEqual, Less, Max, Min, Sub};
use crate::UnaryOp::Sqrt;
use crate::composite::distance::for_each_item;
use crate::composite::{Annotation, Distance, Indexing};
use crate::{Builder, CoreOp, ReduceOp};

/// What `CosineEmbeddingLoss` adds to each squared length.
const COSINE_EPSILON: f64 = 1e-12;

/// `max(x, 0)`, which keeps NaN, and has a slope only where `x` is positive.
fn clamped(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let (sloped, value) = (positive_part(b, x)?, b.with(Max, x, 0)?);
    b.op(Annotation::ReplaceValue, &[sloped, value])
}

/// `x` where it is positive, and 0 elsewhere, even for NaN.
fn positive_part(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let is_positive = b.with(Greater, x, 0)?;
    b.only_where(is_positive, x)
}

/// Where the target is 1, and where it is -1.
fn sides(b: &mut Builder, target: ValueId) -> Result<[ValueId; 2]> {
    let target = if b.dtype(target).is_float() { target } else { b.cast(target, DType::I64)? };
    Ok([b.with(Equal, target, 1)?, b.with(Equal, target, -1)?])
}

pub(super) fn hinge(
    b: &mut Builder,
    x: &[ValueId],
    margin: Scalar,
    reduction: LossReduction,
) -> Result<ValueId> {
    let [is_similar, is_dissimilar] = sides(b, x[1])?;
    let shortfall = b.number_with(Sub, margin, x[0])?;
    let shortfall = clamped(b, shortfall)?;
    let (push, pull) = (b.masked(shortfall, is_similar, 0)?, b.masked(x[0], is_dissimilar, 0)?);
    let terms = b.add(push, pull)?;
    reduction.apply(b, terms)
}

pub(super) fn ranking(
    b: &mut Builder,
    x: &[ValueId],
    margin: Scalar,
    reduction: LossReduction,
) -> Result<ValueId> {
    let lead = b.sub(x[0], x[1])?;
    let lead = b.mul(x[2], lead)?;
    let shortfall = b.number_with(Sub, margin, lead)?;
    let terms = clamped(b, shortfall)?;
    reduction.apply(b, terms)
}

pub(super) fn cosine(
    b: &mut Builder,
    x: &[ValueId],
    margin: Scalar,
    reduction: LossReduction,
) -> Result<ValueId> {
    let axis = b.ty(x[2]).rank();
    let suits = axis <= 1 && x[..2].iter().all(|&x| b.ty(x).rank() == axis + 1);
    ensure!(suits, "takes two vectors and one target, or two matrices and a vector of targets");
    let mut dot = |x, y| {
        let products = b.mul(x, y)?;
        sum_along(b, products, axis)
    };
    let (product, first, second) = (dot(x[0], x[1])?, dot(x[0], x[0])?, dot(x[1], x[1])?);
    let (first, second) =
        (b.with(Add, first, COSINE_EPSILON)?, b.with(Add, second, COSINE_EPSILON)?);
    let squares = b.mul(first, second)?;
    let lengths = b.unary(Sqrt, squares)?;
    let cosine = b.div(product, lengths)?;

    let [is_similar, is_dissimilar] = sides(b, x[2])?;
    let (pull, excess) = (b.number_with(Sub, 1, cosine)?, b.with(Sub, cosine, margin)?);
    let push = clamped(b, excess)?;
    let otherwise = b.only_where(is_dissimilar, push)?;
    let terms = b.select(is_similar, pull, otherwise)?;
    reduction.apply(b, terms)
}

pub(super) fn triplet(
    b: &mut Builder,
    x: &[ValueId],
    margin: Scalar,
    order: Scalar,
    epsilon: Scalar,
    swap: bool,
    reduction: LossReduction,
) -> Result<ValueId> {
    let distance = |b: &mut Builder, from, to| {
        b.op(Distance::PairwiseDistance { order, epsilon, keep: false }, &[from, to])
    };
    let (near, mut far) = (distance(b, x[0], x[1])?, distance(b, x[0], x[2])?);
    if swap {
        let other = distance(b, x[1], x[2])?;
        far = b.binary(Min, far, other)?;
    }
    let wanted = b.with(Add, near, margin)?;
    let shortfall = b.sub(wanted, far)?;
    let terms = clamped(b, shortfall)?;
    reduction.apply(b, terms)
}

/// The number of samples and of classes.
fn samples_and_classes(b: &Builder, x: ValueId) -> Result<[usize; 2]> {
    let ty = b.ty(x);
    ensure!(ty.rank() == 2 && ty.shape[1] > 0, "{ty} is not a row of scores for each sample");
    Ok([ty.shape[0], ty.shape[1]])
}

pub(super) fn multi_class(
    b: &mut Builder,
    x: &[ValueId],
    margin: Scalar,
    squared: bool,
    reduction: LossReduction,
) -> Result<ValueId> {
    let [samples, classes] = samples_and_classes(b, x[0])?;
    let scores = Scores::new(b, x[0], x.get(2))?;
    let (score, weight) = (scores.of(b, x[1])?, scores.weight_of(b, x[1])?);
    let (score, target) = (b.reshape(score, &[samples, 1])?, b.reshape(x[1], &[samples, 1])?);
    let slack = b.number_with(Sub, margin, score)?;
    let shortfalls = b.add(slack, x[0])?;
    let shortfalls = positive_part(b, shortfalls)?;
    let shortfalls = if squared { b.mul(shortfalls, shortfalls)? } else { shortfalls };
    let class = b.iota(classes)?;
    let is_own = b.binary(Equal, class, target)?;
    let shortfalls = b.masked(shortfalls, is_own, 0)?;
    let total = sum_along(b, shortfalls, 1)?;
    let total = weighted(b, total, weight)?;
    let terms = b.with(Div, total, classes as f64)?;
    reduction.apply(b, terms)
}

pub(super) fn multi_label(
    b: &mut Builder,
    x: &[ValueId],
    reduction: LossReduction,
) -> Result<ValueId> {
    let ([samples, classes], target) = (samples_and_classes(b, x[0])?, x[1]);
    let suits = b.shape(target) == [samples, classes] && b.dtype(target) == DType::I64;
    ensure!(suits, "{} does not hold labels for {}", b.ty(target), b.ty(x[0]));
    let is_end = b.with(Equal, target, -1)?;
    let labels = b.masked(target, is_end, 0)?;
    let least_so_far = b.op(CoreOp::Scan { op: ReduceOp::Min, axis: 1 }, &[target])?;
    let has_ended = b.with(Less, least_so_far, 0)?;
    let marks = b.reshape(least_so_far, &[samples, classes, 1])?;
    let marks = b.op(CoreOp::Scatter { op: ReduceOp::Max, rows: classes }, &[marks, labels])?;
    let marks = b.reshape(marks, &[samples, classes])?;
    let is_label = b.with(GreaterOrEqual, marks, 0)?;

    // A score of -inf on either side leaves a pair out.
    let label_scores = b.op(Indexing::GatherElements { axis: 1 }, &[x[0], labels])?;
    let slack = b.number_with(Sub, 1, label_scores)?;
    let slack = b.masked(slack, has_ended, f64::NEG_INFINITY)?;
    let rivals = b.masked(x[0], is_label, f64::NEG_INFINITY)?;
    let slack = b.transpose(slack, &[1, 0])?;
    let slack = b.reshape(slack, &[classes, samples, 1])?;
    let by_label = for_each_item(b, slack, &[rivals], samples * classes, |b, slack, rivals| {
        let shortfalls = b.add(slack, rivals[0])?;
        let shortfalls = positive_part(b, shortfalls)?;
        sum_along(b, shortfalls, b.ty(shortfalls).rank() - 1)
    })?;
    let total = sum_along(b, by_label, 0)?;
    let terms = b.with(Div, total, classes as f64)?;
    reduction.apply(b, terms)
}
