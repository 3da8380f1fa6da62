//! Losses. Each has one result and holds its reduction. A class out of range is an error at run time.

mod binary;
mod class;
mod ctc;
mod elementwise;
mod margin;

use poptile_graph::{Result, Scalar, ValueId, named_attribute};

use super::Reduction;
use crate::{BinaryOp, Builder};

composites! {
    /// A loss. Unless an entry says otherwise, its operands are `(x, target)`, which broadcast.
    Loss:

    /// `|x - target|`
    L1Loss { reduction: LossReduction }, 2..=2, Float => elementwise::l1;
    /// `(x - target)²`
    MseLoss { reduction: LossReduction }, 2..=2, Float => elementwise::mse;
    /// With `d = |x - target|`: `d² / 2` below `delta`, or else `delta · (d - delta / 2)`.
    HuberLoss { delta: Scalar, reduction: LossReduction }, 2..=2, Float => elementwise::huber;
    /// `HuberLoss` divided by its `delta`, which is `beta` here.
    SmoothL1Loss { beta: Scalar, reduction: LossReduction }, 2..=2, Float => elementwise::smooth_l1;
    /// `(x, target, [weight])`: `-target · log x - (1 - target) · log(1 - x)`, with logarithms of
    /// at least -100.
    BceLoss { reduction: LossReduction }, 2..=3,
        Float => binary::bce, binary::bce_gradient;
    /// `(x, target, [weight, [positive_weight]])`: the same of `sigmoid(x)`, without that bound.
    BceWithLogitsLoss { reduction: LossReduction }, 2..=4,
        Float => binary::with_logits, binary::with_logits_gradient;
    /// `target · (log target - x)`, where the target may be given as its logarithm.
    KlDivLoss { log_target: bool, reduction: LossReduction }, 2..=2, Float => elementwise::kl_div;
    /// `rate - target · log rate`, for a rate of `e^x` or of `x`. `full` adds Stirling's
    /// approximation of `log target!`.
    PoissonNllLoss { log_input: bool, full: bool, epsilon: Scalar, reduction: LossReduction },
        2..=2, Float => elementwise::poisson_nll;
    /// `log(1 + e^(-target · x))`
    SoftMarginLoss { reduction: LossReduction }, 2..=2, Float => elementwise::soft_margin;

    /// `(x[n, classes, ...], target[n, ...], [weight[classes]])`: `-weight[target] · x[target]`, or
    /// 0 where the target is `ignore_index`. The mean is weighted. `x` may be a single vector.
    NllLoss { ignore_index: i64, reduction: LossReduction }, 2..=3,
        Float => class::nll, class::nll_gradient;
    /// `NllLoss` of `LogSoftmax`, with a share `smoothing` of the target spread over all classes.
    CrossEntropyLoss { ignore_index: i64, smoothing: Scalar, reduction: LossReduction },
        2..=3, Float => class::cross_entropy, class::cross_entropy_gradient;
    /// The same for a target of probabilities in the shape of `x`. The mean is not weighted.
    SoftCrossEntropyLoss { smoothing: Scalar, reduction: LossReduction },
        2..=3, Float => class::soft_cross_entropy;

    /// `x` where the target is 1, `max(margin - x, 0)` where it is -1, and their sum elsewhere.
    HingeEmbeddingLoss { margin: Scalar, reduction: LossReduction }, 2..=2, Float => margin::hinge;
    /// `(x, y, target)`: `max(margin - target · (x - y), 0)`.
    MarginRankingLoss { margin: Scalar, reduction: LossReduction }, 3..=3, Float => margin::ranking;
    /// `(x, y, target)`, with the cosine `c` of their rows: `1 - c` where the target is 1, and
    /// `max(c - margin, 0)` where it is -1.
    CosineEmbeddingLoss { margin: Scalar, reduction: LossReduction }, 3..=3, Float => margin::cosine;
    /// `(anchor, positive, negative)`: `max(margin + d(anchor, positive) - d(anchor, negative), 0)`
    /// for the `PairwiseDistance` `d`. With `swap`, the negative counts from the nearer of the two.
    TripletMarginLoss {
        margin: Scalar, order: Scalar, epsilon: Scalar, swap: bool, reduction: LossReduction
    }, 3..=3, Float => margin::triplet;
    /// `(x[n, classes], target[n], [weight[classes]])`: the sum over the other classes of
    /// `max(margin - x[target] + x, 0)` or its square, times `weight[target] / classes`.
    MultiMarginLoss { margin: Scalar, squared: bool, reduction: LossReduction },
        2..=3, Float => margin::multi_class;
    /// `(x[n, classes], target[n, classes])`: the sum of `max(1 - x[label] + x[other], 0) / classes`
    /// over each label and each class that is none. A row's labels end at its first -1.
    MultiLabelMarginLoss { reduction: LossReduction }, 2..=2, Float => margin::multi_label;

    /// `(log_probabilities[steps, n, classes], targets, input_lengths[n], target_lengths[n])`:
    /// connectionist temporal classification. The targets are rows, or one vector of them end to
    /// end, and none is longer than `longest`. The mean first divides by each target's length.
    /// The gradient is PyTorch's, which is the true one only after it has passed a `LogSoftmax`.
    CtcLoss { blank: usize, longest: usize, impossible: Impossible, reduction: LossReduction },
        4..=4, Float => ctc::ctc;
}

/// What `CtcLoss` gives a sample that no path fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Impossible {
    /// An infinite loss, whose gradient is NaN.
    Infinite,
    /// An infinite loss, whose gradient is 0.
    Detached,
    /// A loss of 0, whose gradient is 0.
    Zero,
}

named_attribute!(Impossible: Infinite, Detached, Zero);

/// How a loss joins its terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LossReduction {
    /// It gives them all.
    None,
    /// It gives their mean.
    Mean,
    /// It gives their sum.
    Sum,
}

named_attribute!(LossReduction: None, Mean, Sum);

impl LossReduction {
    pub(crate) fn apply(self, b: &mut Builder, terms: ValueId) -> Result<ValueId> {
        let (axes, keep) = ((0..b.ty(terms).rank()).collect(), false);
        match self {
            LossReduction::None => Ok(terms),
            LossReduction::Mean => b.op(Reduction::ReduceMean { axes, keep }, &[terms]),
            LossReduction::Sum => b.op(Reduction::ReduceSum { axes, keep }, &[terms]),
        }
    }

    /// The gradient of each of `count` terms, given that of the loss.
    fn gradient(self, b: &mut Builder, dy: ValueId, count: usize) -> Result<ValueId> {
        if self == LossReduction::Mean { b.with(BinaryOp::Div, dy, count as f64) } else { Ok(dy) }
    }
}

/// The sum along `axis`, which goes.
fn sum_along(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    b.op(Reduction::ReduceSum { axes: vec![axis], keep: false }, &[x])
}

/// `x` times a weight, if there is one, that broadcasts to it.
fn weighted(b: &mut Builder, x: ValueId, weight: Option<ValueId>) -> Result<ValueId> {
    let Some(weight) = weight else { return Ok(x) };
    let weight = b.broadcast(weight, &b.shape(x))?;
    b.mul(x, weight)
}
