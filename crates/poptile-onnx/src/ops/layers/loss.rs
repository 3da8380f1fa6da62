//! Losses over classes.

use poptile_graph::{Result, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::{Loss, LossReduction, Normalization};

use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("NegativeLogLikelihoodLoss", 12, |b, a| {
        let (ignore_index, reduction) = attributes(a)?;
        b.op(Loss::NllLoss { ignore_index, reduction }, &a.two_or_three()?)
    }),
    many("SoftmaxCrossEntropyLoss", 12, cross_entropy),
];

fn attributes(a: &Args) -> Result<(i64, LossReduction)> {
    let reductions =
        [("mean", LossReduction::Mean), ("sum", LossReduction::Sum), ("none", LossReduction::None)];
    Ok((a.or("ignore_index", i64::MIN)?, a.choice("reduction", &reductions)?))
}

fn cross_entropy(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let ((ignore_index, reduction), x) = (attributes(a)?, a.two_or_three()?);
    let op = Loss::CrossEntropyLoss { ignore_index, smoothing: 0.0.into(), reduction };
    let mut results = vec![b.op(op, &x)?];
    if a.wants(1) {
        results.push(b.op(Normalization::LogSoftmax { axis: 1 }, &x[..1])?);
    }
    Ok(results)
}
