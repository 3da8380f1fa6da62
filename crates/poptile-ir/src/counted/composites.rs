//! The masked forms of composites.
//!
//! A composite stays whole wherever some value in the padding leaves its results right, so that it keeps
//! its rounding and its gradient rule. Otherwise its expansion is masked.

use poptile_graph::{DType, Result, Scalar, TensorType, ValueId};

use super::arithmetic::identity;
use super::masker::{Masker, Step};
use super::matching::no_masked_form;
use super::padded::{Padded, filled};
use super::rows::is_row_wise;
use super::size::Size;
use crate::BinaryOp::{Equal, Greater, Min, Or};
use crate::composite::{
    Activation, Annotation, Compaction, Detection, Distance, Loss, LossReduction, Normalization,
    Ordering, Product, Random, Reduction, Special,
};
use crate::{Builder, Composite, ReduceOp, UnaryOp, expand};

impl Masker<'_> {
    pub(super) fn composite(
        &mut self,
        b: &mut Builder,
        step: &Step,
        ops: [&Composite; 2],
    ) -> Result<Vec<Padded>> {
        let x = &step.operands[0];
        let (dtype, is_counted) = (b.dtype(x.value), |axis: usize| x.sizes[axis].is_counted());
        match ops[0] {
            Composite::Random(_) if ops[0] != ops[1] => self.draw(b, step, ops),
            &Composite::Ordering(Ordering::TopK { axis, largest, .. })
                if is_counted(axis) || ops[0] != ops[1] =>
            {
                self.top(b, step, axis, largest)
            }
            _ if ops[0] != ops[1] => self.expanded(b, step, ops),
            Composite::Annotation(_)
            | Composite::Activation(Activation::Identity | Activation::StopGradient) => {
                self.rebuilt(b, step, ops[0].clone(), &step.values())
            }
            Composite::Special(Special::Zeta) => self.pointwise(b, step, |_| 2.into()),
            Composite::Activation(_) | Composite::Special(_) | Composite::Complex(_)
                if step.shapes.iter().all(|shapes| shapes[0].len() >= x.sizes.len()) =>
            {
                self.pointwise(b, step, Masker::harmless)
            }
            Composite::Indexing(op) => self.indexing(b, step, op),
            Composite::Product(Product::MatMul | Product::Linear | Product::Einsum { .. })
            | Composite::Reduction(Reduction::ReduceSum { .. })
            | Composite::Detection(Detection::NonMaxSuppression)
            | Composite::Compaction(Compaction::TruePositions | Compaction::Compress { .. }) => {
                self.kept(b, step, 0)
            }
            Composite::Distance(Distance::ReduceLp { order, .. }) if order.to_f64() >= 0.0 => {
                self.kept(b, step, 0)
            }
            Composite::Reduction(Reduction::ReduceProd { .. }) => self.kept(b, step, 1),
            Composite::Reduction(
                Reduction::ReduceMax { .. } | Reduction::ArgMax { last: false, .. },
            ) => self.kept(b, step, identity(ReduceOp::Max, dtype)),
            Composite::Reduction(
                Reduction::ReduceMin { .. } | Reduction::ArgMin { last: false, .. },
            ) => self.kept(b, step, identity(ReduceOp::Min, dtype)),
            // No element depends on those after it.
            Composite::Reduction(Reduction::CumSum { .. } | Reduction::CumLogSumExp { .. }) => {
                self.kept(b, step, 0)
            }
            Composite::Reduction(
                Reduction::CumProd { .. } | Reduction::CumMax { .. } | Reduction::CumMin { .. },
            ) => self.kept(b, step, 1),
            &Composite::Normalization(
                Normalization::Softmax { axis }
                | Normalization::SafeSoftmax { axis }
                | Normalization::LogSoftmax { axis },
            ) if is_counted(axis) => self.softmax(b, step, axis),
            Composite::Ordering(Ordering::SearchSorted { .. }) => self.search(b, step),
            Composite::Compaction(Compaction::Distinct { .. }) if step.operands.len() == 1 => {
                let is_present = self.present(b, x, &[0])?.filter(|_| x.axes() == [0]);
                let operands = [self.filled(b, x, 0)?, is_present.ok_or_else(no_masked_form)?];
                self.rebuilt(b, step, ops[0].clone(), &operands)
            }
            &Composite::Loss(
                Loss::NllLoss { ignore_index, .. } | Loss::CrossEntropyLoss { ignore_index, .. },
            ) if !is_counted(usize::from(x.sizes.len() > 1)) => {
                self.class_loss(b, step, ignore_index)
            }
            _ if self.is_row_wise(b, step)? => {
                let fill = |dtype: DType| {
                    if dtype.is_integer() { 0.into() } else { Masker::harmless(dtype) }
                };
                let operands =
                    step.operands.iter().map(|x| self.filled(b, x, fill(b.dtype(x.value))));
                let operands = operands.collect::<Result<Vec<_>>>()?;
                self.rebuilt(b, step, ops[0].clone(), &operands)
            }
            _ => self.expanded(b, step, ops),
        }
    }

    fn is_row_wise(&self, b: &Builder, step: &Step) -> Result<bool> {
        let [first, second] = self.graphs(b, step.operands, &|b, inputs, run| {
            Ok(b.node(step.ops[run].clone(), inputs, Vec::new())?.to_vec())
        })?;
        Ok(is_row_wise(&expand(&first)?, &expand(&second)?))
    }

    /// The masked form of simpler ops that stand for this one.
    fn expanded(
        &mut self,
        b: &mut Builder,
        step: &Step,
        ops: [&Composite; 2],
    ) -> Result<Vec<Padded>> {
        // The whole op would compute in `f32` even when the model runs in `f16`.
        let wide = |x: &Padded| match b.dtype(x.value) {
            DType::F32 => Ok(x.with(b.op(Annotation::KeepF32, &[x.value])?)),
            _ => Ok(x.clone()),
        };
        let operands: Vec<_> = step.operands.iter().map(wide).collect::<Result<_>>()?;
        let mut results = self.run(b, &operands, &|b, inputs, run| parts(b, ops[run], inputs))?;
        for result in &mut results {
            if ops[0].owns_gradient() && !has_gradient_in_parts(ops[0]) {
                result.value =
                    b.op(Annotation::Underived, &[&[result.value], &step.values()[..]].concat())?;
            }
            if let Composite::Loss(_) = ops[0] {
                result.value = b.op(Annotation::ComposedLoss, &[result.value])?;
            }
        }
        Ok(results)
    }

    /// Draws as many numbers as there is room for.
    fn draw(&mut self, b: &mut Builder, step: &Step, ops: [&Composite; 2]) -> Result<Vec<Padded>> {
        let sizes = self.sizes(b, step.shapes[0])?;
        let [op, twin] = ops.map(|op| {
            let Composite::Random(mut op) = op.clone() else { return None };
            match &mut op {
                Random::RandomUniform { ty: TensorType { shape, .. }, .. }
                | Random::RandomNormal { ty: TensorType { shape, .. }, .. }
                | Random::RandomExponential { ty: TensorType { shape, .. } }
                | Random::RandomInteger { shape, .. }
                | Random::Bernoulli { shape } => *shape = self.capacities(&sizes),
                _ => {}
            }
            Some(op)
        });
        let op = op.filter(|op| Some(op) == twin.as_ref()).ok_or_else(no_masked_form)?;
        let operands = step.operands.iter().map(|x| self.filled(b, x, 0));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        self.rebuilt(b, step, op, &operands)
    }

    fn top(
        &mut self,
        b: &mut Builder,
        step: &Step,
        axis: usize,
        largest: bool,
    ) -> Result<Vec<Padded>> {
        let (x, count) = (&step.operands[0], self.sizes(b, step.shapes[0])?.swap_remove(axis));
        self.require(b, &x.sizes[axis].minus(&count))?;
        // Of equal elements the first wins, so padding that equals the worst never does.
        if largest && !count.is_counted() {
            return self.kept(b, step, Scalar::lowest(b.dtype(x.value)));
        }
        let sort = Ordering::ArgSort { axis, descending: largest };
        let order = self.run(b, step.operands, &|b, x, _| Ok(vec![b.op(sort.clone(), x)?]))?;
        let order = self.filled(b, &order[0], 0)?;
        self.first_of(b, x, order, axis, count)
    }

    /// The padding of a line is -∞, unless the line has nothing else.
    fn softmax(&mut self, b: &mut Builder, step: &Step, axis: usize) -> Result<Vec<Padded>> {
        let mut x = step.operands[0].clone();
        x.value = self.filled(b, &x, 0)?;
        let size = self.build(b, &x.sizes[axis])?;
        let (is_empty, is_present) = (b.with(Equal, size, 0)?, self.present(b, &x, &[axis])?);
        let is_kept = b.binary(Or, is_present.ok_or_else(no_masked_form)?, is_empty)?;
        let hidden = filled(b, x.value, is_kept, f64::NEG_INFINITY.into())?;
        self.rebuilt(b, step, step.ops[0].clone(), &[hidden])
    }

    fn search(&mut self, b: &mut Builder, step: &Step) -> Result<Vec<Padded>> {
        let mut results = self.kept(b, step, Scalar::highest(b.dtype(step.operands[0].value)))?;
        let length: &Size = step.operands[0].sizes.last().ok_or_else(no_masked_form)?;
        let length = self.build(b, length)?;
        results[0].value = b.binary(Min, results[0].value, length)?;
        Ok(results)
    }

    /// The padding is samples that the loss ignores.
    fn class_loss(&mut self, b: &mut Builder, step: &Step, ignored: i64) -> Result<Vec<Padded>> {
        let (mut operands, target) = (step.values(), &step.operands[1]);
        let classes = b.cast(target.value, DType::I64)?;
        operands[0] = self.filled(b, &step.operands[0], 0)?;
        operands[1] = self.filled(b, &target.with(classes), ignored)?;
        self.rebuilt(b, step, step.ops[0].clone(), &operands)
    }
}

/// Whether the derivative of an op's [`parts`] is the gradient that its rule gives.
fn has_gradient_in_parts(op: &Composite) -> bool {
    matches!(
        op,
        Composite::Reduction(Reduction::ReduceVariance { .. })
            | Composite::Loss(Loss::BceLoss { .. } | Loss::BceWithLogitsLoss { .. })
            | Composite::Product(Product::AttentionWeights { .. })
            | Composite::Normalization(
                Normalization::BatchNormalizationTraining { .. }
                    | Normalization::LayerNormalization { .. }
                    | Normalization::GroupNormalization { .. }
            )
    )
}

/// Simpler ops that stand for `op`. They are its expansion, unless that would lose its gradient.
fn parts(b: &mut Builder, op: &Composite, x: &[ValueId]) -> Result<Vec<ValueId>> {
    let none = LossReduction::None;
    let (terms, reduction) = match op.clone() {
        Composite::Loss(Loss::BceLoss { reduction }) if reduction != none => {
            (Loss::BceLoss { reduction: none }, reduction)
        }
        Composite::Loss(Loss::BceWithLogitsLoss { reduction }) if reduction != none => {
            (Loss::BceWithLogitsLoss { reduction: none }, reduction)
        }
        Composite::Reduction(Reduction::ReduceVariance { axes, keep, correction, root: true }) => {
            return deviation(b, x[0], axes, keep, correction).map(|y| vec![y]);
        }
        _ => return op.expand(b, x),
    };
    let wide: Vec<_> = x.iter().map(|&x| b.widen(x)).collect::<Result<_>>()?;
    let terms = b.op(terms, &wide)?;
    let loss = reduction.apply(b, terms)?;
    Ok(vec![b.cast(loss, b.dtype(x[0]))?])
}

/// The root of the variance, whose gradient is 0 where all elements are equal.
fn deviation(
    b: &mut Builder,
    x: ValueId,
    axes: Vec<usize>,
    keep: bool,
    correction: Scalar,
) -> Result<ValueId> {
    let wide = b.widen(x)?;
    let (high, low) =
        (b.reduce(ReduceOp::Max, wide, &axes)?, b.reduce(ReduceOp::Min, wide, &axes)?);
    let variance =
        b.op(Reduction::ReduceVariance { axes, keep, correction, root: false }, &[wide])?;
    let varies = b.binary(Greater, high, low)?;
    let varies = b.reshape(varies, &b.shape(variance))?;
    let spread = b.cast(varies, b.dtype(wide))?;
    // It is NaN if the variance is.
    let least = b.binary(Min, variance, spread)?;
    let is_flat = b.with(Equal, least, 0)?;
    let variance = b.masked(variance, is_flat, 1)?;
    let root = b.unary(UnaryOp::Sqrt, variance)?;
    let root = b.masked(root, is_flat, 0)?;
    b.cast(root, b.dtype(x))
}
