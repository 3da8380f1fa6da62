//! Losses whose targets name classes.

use poptile_graph::{DType, Result, Tensor, TensorType, ValueId, ensure};
use poptile_ir::Builder;
use poptile_ir::composite::{Impossible, Loss, LossReduction};

use super::{promoted, reduction};
use crate::ops::Aliasing::RowMajor;
use crate::ops::positions::flattened;
use crate::ops::shape::view::unsqueeze;
use crate::ops::{Args, Entry, many, op};

macro_rules! nll {
    ($name:literal) => {
        concat!(
            $name,
            "(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, \
             int ignore_index=-100)"
        )
    };
}

pub(crate) const OPS: &[Entry] = &[
    op(nll!("nll_loss"), nll).with(RowMajor),
    op(nll!("nll_loss2d"), nll).with(RowMajor),
    op(nll!("nll_loss_nd"), nll).with(RowMajor),
    many(nll!("nll_loss_forward"), nll_and_total_weight).with(RowMajor),
    many(nll!("nll_loss2d_forward"), nll_and_total_weight).with(RowMajor),
    op(
        "cross_entropy_loss(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, \
         int ignore_index=-100, float label_smoothing=0.0)",
        cross_entropy,
    )
    .with(RowMajor),
    op(
        "multi_margin_loss(Tensor self, Tensor target, Scalar p=1, Scalar margin=1, \
         Tensor? weight=None, int reduction=1)",
        multi_margin,
    ),
    op("multilabel_margin_loss(Tensor self, Tensor target, int reduction=1)", multi_label),
    many("multilabel_margin_loss_forward(Tensor self, Tensor target, int reduction)", |b, a| {
        let marks = TensorType::new(b.dtype(a.this()?), b.shape(a.tensor("target")?));
        Ok(vec![multi_label(b, a)?, a.unused(b, 1, "`is_target`", marks)?])
    }),
    op(
        "ctc_loss(Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, \
         int blank=0, int reduction=1, bool zero_infinity=False)",
        |b, a| Lengths::listed(b, a)?.ctc(b, a, reduction(a)?),
    ),
    op(
        "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, \
         int blank=0, int reduction=1, bool zero_infinity=False)",
        |b, a| Lengths::computed(b, a)?.ctc(b, a, reduction(a)?),
    ),
    many(
        "_ctc_loss(Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, \
         int blank=0, bool zero_infinity=False)",
        |b, a| Lengths::listed(b, a)?.raw_ctc(b, a),
    ),
    many(
        "_ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, \
         int blank=0, bool zero_infinity=False)",
        |b, a| Lengths::computed(b, a)?.raw_ctc(b, a),
    ),
];

/// The scores `x`, a class for each of their samples, and the classes' weights if there are any.
fn with_classes(b: &mut Builder, a: &Args, x: ValueId) -> Result<Vec<ValueId>> {
    let mut target = a.tensor("target")?;
    let suits = matches!(b.dtype(target), DType::I64 | DType::U8);
    ensure!(suits, "the target is {}, but classes must be i64 or u8", b.ty(target));
    if b.ty(x).rank() == 1 && b.shape(target) == [1] {
        target = b.reshape(target, &[])?;
    }
    Ok([x, target].into_iter().chain(a.optional("weight")?).collect())
}

fn nll_of(b: &mut Builder, a: &Args, x: ValueId, reduction: LossReduction) -> Result<ValueId> {
    let operands = with_classes(b, a, x)?;
    b.op(Loss::NllLoss { ignore_index: a.get("ignore_index")?, reduction }, &operands)
}

fn nll(b: &mut Builder, a: &Args) -> Result<ValueId> {
    nll_of(b, a, a.this()?, reduction(a)?)
}

/// The total weight is the summed loss of scores that are all -1, but 0 for an unreduced batch.
fn nll_and_total_weight(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (loss, ty) = (nll(b, a)?, b.ty(a.this()?).clone());
    if b.ty(loss).rank() > 0 {
        return Ok(vec![loss, b.scalar(0, ty.dtype)?]);
    }
    let scores = b.full(-1, &ty)?;
    Ok(vec![loss, nll_of(b, a, scores, LossReduction::Sum)?])
}

fn cross_entropy(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, target, ignore_index) = (a.this()?, a.tensor("target")?, a.get("ignore_index")?);
    let (smoothing, reduction) = (a.real("label_smoothing")?, reduction(a)?);
    if b.shape(x) != b.shape(target) {
        let operands = with_classes(b, a, x)?;
        return b.op(Loss::CrossEntropyLoss { ignore_index, smoothing, reduction }, &operands);
    }
    ensure!(b.dtype(target).is_float(), "probabilities cannot be {}", b.dtype(target));
    ensure!(ignore_index < 0, "`ignore_index` does not apply to probabilities");
    let mut operands = promoted(b, a, &["self", "target"])?;
    operands.extend(a.optional("weight")?);
    b.op(Loss::SoftCrossEntropyLoss { smoothing, reduction }, &operands)
}

/// A matrix as it is, or a vector or a scalar as one row.
fn as_rows(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    if b.ty(x).rank() >= 2 { Ok(x) } else { b.reshape(x, &[1, b.ty(x).elements()]) }
}

/// The loss of a batch of one, as that of a sample without a batch axis if `is_single`.
fn unbatched(b: &mut Builder, loss: ValueId, is_single: bool) -> Result<ValueId> {
    if is_single { b.reshape(loss, &[]) } else { Ok(loss) }
}

fn multi_margin(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, target, power) = (as_rows(b, a.this()?)?, a.tensor("target")?, a.get::<f64>("p")?);
    ensure!(power == 1.0 || power == 2.0, "`p` is {power}, but must be 1 or 2");
    let is_single = b.ty(target).rank() == 0;
    let target = if is_single { unsqueeze(b, target, 0)? } else { target };
    let operands: Vec<_> = [x, target].into_iter().chain(a.optional("weight")?).collect();
    let (margin, reduction) = (a.real("margin")?, reduction(a)?);
    let loss =
        b.op(Loss::MultiMarginLoss { margin, squared: power == 2.0, reduction }, &operands)?;
    unbatched(b, loss, is_single)
}

fn multi_label(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let operands = [as_rows(b, a.this()?)?, as_rows(b, a.tensor("target")?)?];
    let loss = b.op(Loss::MultiLabelMarginLoss { reduction: reduction(a)? }, &operands)?;
    unbatched(b, loss, b.ty(a.this()?).rank() < 2)
}

/// The lengths of the inputs and of the targets of CTC, as vectors.
struct Lengths {
    inputs: ValueId,
    targets: ValueId,
    /// A bound on the targets' lengths.
    longest: usize,
}

impl Lengths {
    fn listed(b: &mut Builder, a: &Args) -> Result<Lengths> {
        let steps = b.size(a.this()?, 0)?;
        let mut vector = |name| -> Result<_> {
            let longest = a.get::<Vec<usize>>(name)?.into_iter().max().unwrap_or(0);
            let lengths: Vec<i64> = a.get(name)?;
            Ok((b.constant(Tensor::new(&[lengths.len()], &lengths)?)?, longest))
        };
        let ((inputs, most), (targets, longest)) =
            (vector("input_lengths")?, vector("target_lengths")?);
        ensure!(most <= steps, "an input length is {most}, but there are {steps} steps");
        Ok(Lengths { inputs, targets, longest })
    }

    fn computed(b: &mut Builder, a: &Args) -> Result<Lengths> {
        let longest = b.shape(a.tensor("targets")?).last().copied().unwrap_or(0);
        let inputs = flattened(b, a.tensor("input_lengths")?)?;
        let targets = flattened(b, a.tensor("target_lengths")?)?;
        Ok(Lengths { inputs, targets, longest })
    }

    fn loss(
        &self,
        b: &mut Builder,
        a: &Args,
        x: ValueId,
        with_zero_infinity: Impossible,
        reduction: LossReduction,
    ) -> Result<ValueId> {
        let (blank, longest) = (a.get("blank")?, self.longest);
        let operands = [x, a.tensor("targets")?, self.inputs, self.targets];
        let impossible =
            if a.get("zero_infinity")? { with_zero_infinity } else { Impossible::Infinite };
        b.op(Loss::CtcLoss { blank, longest, impossible, reduction }, &operands)
    }

    fn ctc(&self, b: &mut Builder, a: &Args, reduction: LossReduction) -> Result<ValueId> {
        let is_single = b.ty(a.this()?).rank() == 2;
        let x = if is_single { unsqueeze(b, a.this()?, 1)? } else { a.this()? };
        let loss = self.loss(b, a, x, Impossible::Zero, reduction)?;
        unbatched(b, loss, is_single)
    }

    /// Each sample's loss, and the table that PyTorch's gradient would read. Here `zero_infinity`
    /// bears on that gradient alone, so an infinite loss stays.
    fn raw_ctc(&self, b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
        let x = a.this()?;
        let loss = self.loss(b, a, x, Impossible::Detached, LossReduction::None)?;
        let table = [b.size(x, 1)?, b.size(x, 0)?, 2 * self.longest + 1];
        Ok(vec![loss, a.unused(b, 1, "`log_alpha`", TensorType::new(b.dtype(x), table))?])
    }
}
