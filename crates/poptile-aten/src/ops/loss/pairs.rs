//! Losses that compare tensors element by element or row by row.

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::BinaryOp::{And, GreaterOrEqual, LessOrEqual};
use poptile_ir::composite::Loss;
use poptile_ir::{Builder, UnaryOp};

use super::{floats, promoted, reduction};
use crate::ops::pointwise::math::absolute;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("l1_loss(Tensor self, Tensor target, int reduction=1)", l1),
    op("mse_loss(Tensor self, Tensor target, int reduction=1)", |b, a| {
        compare(b, a, Loss::MseLoss { reduction: reduction(a)? })
    }),
    op("smooth_l1_loss(Tensor self, Tensor target, int reduction=1, float beta=1.0)", |b, a| {
        compare(b, a, Loss::SmoothL1Loss { beta: a.real("beta")?, reduction: reduction(a)? })
    }),
    op("huber_loss(Tensor self, Tensor target, int reduction=1, float delta=1.0)", |b, a| {
        compare(b, a, Loss::HuberLoss { delta: a.real("delta")?, reduction: reduction(a)? })
    }),
    op("kl_div(Tensor self, Tensor target, int reduction=1, *, bool log_target=False)", |b, a| {
        compare(
            b,
            a,
            Loss::KlDivLoss { log_target: a.get("log_target")?, reduction: reduction(a)? },
        )
    }),
    op("soft_margin_loss(Tensor self, Tensor target, int reduction=1)", |b, a| {
        let x = a.this()?;
        let target = b.cast(a.tensor("target")?, b.dtype(x))?;
        let target = b.broadcast(target, &b.shape(x))?;
        b.op(Loss::SoftMarginLoss { reduction: reduction(a)? }, &[x, target])
    }),
    op(
        "binary_cross_entropy(Tensor self, Tensor target, Tensor? weight=None, int reduction=1)",
        of_probabilities,
    ),
    op(
        "binary_cross_entropy_with_logits(Tensor self, Tensor target, Tensor? weight=None, \
         Tensor? pos_weight=None, int reduction=1)",
        |b, a| {
            let loss = Loss::BceWithLogitsLoss { reduction: reduction(a)? };
            binary(b, a, loss, a.optional("pos_weight")?)
        },
    ),
    op(
        "poisson_nll_loss(Tensor input, Tensor target, bool log_input, bool full, float eps, \
         int reduction)",
        |b, a| {
            let (log_input, full, epsilon) = (a.get("log_input")?, a.get("full")?, a.real("eps")?);
            let operands = floats(b, a, &["input", "target"])?;
            let reduction = reduction(a)?;
            b.op(Loss::PoissonNllLoss { log_input, full, epsilon, reduction }, &operands)
        },
    ),
    op(
        "hinge_embedding_loss(Tensor self, Tensor target, float margin=1.0, int reduction=1)",
        |b, a| {
            let (margin, reduction) = (a.real("margin")?, reduction(a)?);
            let operands = [floats(b, a, &["self"])?[0], a.tensor("target")?];
            b.op(Loss::HingeEmbeddingLoss { margin, reduction }, &operands)
        },
    ),
    op(
        "margin_ranking_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0, \
         int reduction=1)",
        |b, a| {
            let (margin, reduction) = (a.real("margin")?, reduction(a)?);
            let operands = of_one_rank(b, a, &["input1", "input2", "target"])?;
            b.op(Loss::MarginRankingLoss { margin, reduction }, &operands)
        },
    ),
    op(
        "cosine_embedding_loss(Tensor input1, Tensor input2, Tensor target, float margin=0.0, \
         int reduction=1)",
        |b, a| {
            let (margin, reduction) = (a.real("margin")?, reduction(a)?);
            let operands = [floats(b, a, &["input1", "input2"])?, vec![a.tensor("target")?]];
            b.op(Loss::CosineEmbeddingLoss { margin, reduction }, &operands.concat())
        },
    ),
    op(
        "triplet_margin_loss(Tensor anchor, Tensor positive, Tensor negative, float margin=1.0, \
         float p=2.0, float eps=1e-6, bool swap=False, int reduction=1)",
        |b, a| {
            let (margin, order, epsilon) = (a.real("margin")?, a.real("p")?, a.real("eps")?);
            let (swap, reduction) = (a.get("swap")?, reduction(a)?);
            let operands = of_one_rank(b, a, &["anchor", "positive", "negative"])?;
            b.op(Loss::TripletMarginLoss { margin, order, epsilon, swap, reduction }, &operands)
        },
    ),
];

fn compare(b: &mut Builder, a: &Args, loss: Loss) -> Result<ValueId> {
    let operands = promoted(b, a, &["self", "target"])?;
    b.op(loss, &operands)
}

/// Complex numbers compare by the modulus of their difference.
fn l1(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let mut x = promoted(b, a, &["self", "target"])?;
    if b.dtype(x[0]).is_complex() {
        let difference = b.sub(x[0], x[1])?;
        let modulus = absolute(b, difference)?;
        x = vec![modulus, b.scalar(0, b.dtype(modulus))?];
    }
    b.op(Loss::L1Loss { reduction: reduction(a)? }, &x)
}

fn of_one_rank(b: &mut Builder, a: &Args, names: &[&str]) -> Result<Vec<ValueId>> {
    let operands = floats(b, a, names)?;
    let rank = b.ty(operands[0]).rank();
    ensure!(operands.iter().all(|&x| b.ty(x).rank() == rank), "the tensors must have one rank");
    Ok(operands)
}

/// An input or a target that is not from 0 to 1 is an error at run time.
fn of_probabilities(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let loss = binary(b, a, Loss::BceLoss { reduction: reduction(a)? }, None)?;
    for (name, role) in [("self", "an input"), ("target", "a target")] {
        let x = a.tensor(name)?;
        let (low, high) = (b.with(GreaterOrEqual, x, 0)?, b.with(LessOrEqual, x, 1)?);
        let is_probability = b.binary(And, low, high)?;
        let faults = b.unary(UnaryOp::Not, is_probability)?;
        b.check(faults, &format!("{role} of the binary cross entropy is not between 0 and 1"))?;
    }
    Ok(loss)
}

/// A binary cross entropy. Its result has the dtype of the target.
fn binary(b: &mut Builder, a: &Args, loss: Loss, positive: Option<ValueId>) -> Result<ValueId> {
    let (x, target) = (a.this()?, a.tensor("target")?);
    let suits = b.shape(x) == b.shape(target) && b.dtype(target).is_float();
    ensure!(suits, "{} does not hold a probability for each of {}", b.ty(target), b.ty(x));
    let mut operands = promoted(b, a, &["self", "target"])?;
    let (mut weight, dtype) = (a.optional("weight")?, b.dtype(operands[0]));
    if weight.is_none() && positive.is_some() {
        weight = Some(b.scalar(1, dtype)?);
    }
    for weight in weight.into_iter().chain(positive) {
        operands.push(b.cast(weight, dtype.accumulator())?);
    }
    let result = b.op(loss, &operands)?;
    b.cast(result, b.dtype(target))
}
