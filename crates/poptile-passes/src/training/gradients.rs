//! From the gradients of one batch on one replica to those that the optimizer takes.

use poptile_graph::{DType, Location, Result, ValueId};
use poptile_ir::BinaryOp::{Add, Div, Min, Mul, NotEqual};
use poptile_ir::{Builder, Collective, Group, Op, ReduceOp, UnaryOp};

use super::{Training, loss_scale};
use crate::Replication;
use crate::autodiff::{Gradient, any_flag};

/// A parameter's gradient, or this replica's shard of it.
#[derive(Clone, Copy)]
pub(super) struct Combined {
    pub value: ValueId,
    pub is_shard: bool,
    /// The replicas that have the same value of the parameter, if not all do.
    pub group: Option<Group>,
    /// Whether any batch on any replica had a gradient. `None` if that is always so.
    pub is_present: Option<ValueId>,
}

pub(super) struct Combiner<'a> {
    pub training: &'a Training,
    pub replication: &'a Replication,
    /// [`Combined::group`] for each parameter.
    pub groups: &'a [Option<Group>],
    /// Whether the update must wait for the whole backward pass, on all chips.
    pub is_spread: bool,
}

impl Combiner<'_> {
    /// The gradients of all the batches and replicas of one update, without the loss scaling; and,
    /// if values are `watched` for saturation, whether the step is good. Each parameter has a part
    /// of its gradient for each stage that reads it.
    pub fn combined(
        &self,
        b: &mut Builder,
        parts: &[Vec<Gradient>],
        mut scale: ValueId,
        watched: Option<Vec<ValueId>>,
    ) -> Result<(Vec<Combined>, Option<ValueId>)> {
        let Combiner { training, replication, .. } = *self;
        let mut saturated = watched.map(|x| loss_scale::count_saturated(b, &x)).transpose()?;
        let values = parts.iter().flatten().map(|part| part.or_zeros(b)).collect::<Result<_>>()?;
        let mut uses = Vec::new();
        for stages in parts {
            uses.push(any_flag(b, stages)?.map(|flag| b.cast(flag, DType::F32)).transpose()?);
        }
        let mut sums = self.accumulated(b, values, &mut uses, &mut saturated)?.into_iter();
        let shares = if training.sum_gradients { 1.0 } else { replication.total() as f64 };
        // Replicas trade narrow sums as they are. Dividing first keeps their total in range.
        let is_narrow =
            shares > 1.0 && training.accumulation > 1 && training.accumulator_type.size() == 2;
        if shares > 1.0 && !is_narrow {
            scale = b.with(Mul, scale, shares)?;
        }
        let mut gradients = Vec::new();
        for ((stages, uses), &group) in parts.iter().zip(uses).zip(self.groups) {
            let stages: Vec<_> = sums.by_ref().take(stages.len()).collect();
            let mut local = total(b, &stages)?;
            if is_narrow {
                let share = b.with(Mul, local, 1.0 / shares)?;
                local = b.cast(share, training.accumulator_type)?;
            }
            let sharing = replication.sharing(group);
            let is_shard = sharing.shards(b.ty(local).elements());
            let sum = if is_shard { sharing.shard_of_sum(b, local) } else { sharing.sum(b, local) };
            let value = unscaled(b, sum?, scale)?;
            let uses = uses.map(|uses| replication.sum(b, uses)).transpose()?;
            let is_present = uses.map(|uses| b.with(NotEqual, uses, 0)).transpose()?;
            gradients.push(Combined { value, is_shard, group, is_present });
        }
        let Some(saturated) = saturated else { return Ok((gradients, None)) };
        let values: Vec<_> = gradients.iter().map(|gradient| gradient.value).collect();
        let faults = loss_scale::count_faults(b, saturated, &values)?;
        let faults = replication.sum(b, faults)?;
        Ok((gradients, Some(b.with(poptile_ir::BinaryOp::Equal, faults, 0)?)))
    }

    /// The sums of `gradients` over the batches. `uses` and `saturated` are summed in place.
    fn accumulated(
        &self,
        b: &mut Builder,
        mut gradients: Vec<ValueId>,
        uses: &mut [Option<ValueId>],
        saturated: &mut Option<ValueId>,
    ) -> Result<Vec<ValueId>> {
        let Training { accumulation: count, accumulator_type, sum_gradients, .. } = *self.training;
        if count == 1 && !self.is_spread {
            return Ok(gradients);
        }
        for gradient in gradients.iter_mut().filter(|_| count > 1) {
            // Within its layer's module, it shares code with the same step of other layers.
            let scope = b.producer(*gradient).map_or("", |node| node.location.scope());
            let location = Location::new(scope, "").within(super::GRADIENTS);
            let b = &mut b.at(location);
            let widened = b.widen(*gradient)?;
            // Dividing first keeps the sums in the range of a narrow accumulator.
            let share = if sum_gradients { widened } else { b.with(Div, widened, count as f64)? };
            *gradient = if accumulator_type == DType::F32 {
                share
            } else {
                b.cast(share, accumulator_type)?
            };
        }
        let first_count = gradients.len();
        gradients.extend(uses.iter().flatten().chain(&*saturated));
        gradients = b.node(Op::Accumulate { count }, &gradients, Vec::new())?.to_vec();
        let counts = uses.iter_mut().flatten().chain(saturated.as_mut());
        counts.zip(gradients.drain(first_count..)).for_each(|(count, sum)| *count = sum);
        if let Some(total) = saturated.as_mut().filter(|_| accumulator_type == DType::F16) {
            let in_sums = loss_scale::count_saturated(b, &gradients)?;
            *total = b.add(*total, in_sums)?;
        }
        Ok(gradients)
    }

    /// As `torch.nn.utils.clip_grad_norm_`.
    pub fn clip(&self, b: &mut Builder, gradients: &mut [Combined], most: ValueId) -> Result<()> {
        let mut total = b.scalar(0, DType::F64)?;
        for gradient in gradients.iter() {
            let shards = self.replication.dividing(gradient.is_shard, gradient.group);
            let squares = sum_of_squares(b, gradient.value, shards.as_ref())?;
            let squares = b.cast(squares, DType::F64)?;
            total = b.add(total, squares)?;
        }
        let norm = b.unary(UnaryOp::Sqrt, total)?;
        let norm = b.with(Add, norm, 1e-6)?;
        let ratio = b.div(most, norm)?;
        let factor = b.with(Min, ratio, 1)?;
        for Combined { value, .. } in gradients {
            let factor = b.cast(factor, b.dtype(*value))?;
            *value = b.mul(*value, factor)?;
        }
        Ok(())
    }
}

/// The sum of at least one tensor, in the accumulator type.
pub(super) fn total(b: &mut Builder, parts: &[ValueId]) -> Result<ValueId> {
    parts[1..].iter().try_fold(b.widen(parts[0])?, |sum, &part| {
        let part = b.widen(part)?;
        b.add(sum, part)
    })
}

/// `gradient / scale`, in the accumulator type.
pub(super) fn unscaled(b: &mut Builder, gradient: ValueId, scale: ValueId) -> Result<ValueId> {
    let (gradient, inverse) = (b.widen(gradient)?, b.number_with(Div, 1, scale)?);
    let inverse = b.cast(inverse, b.dtype(gradient))?;
    b.mul(gradient, inverse)
}

/// The sum of the squares of all elements, as a scalar. With `shards`, those of all of them.
pub(super) fn sum_of_squares(
    b: &mut Builder,
    x: ValueId,
    shards: Option<&Replication>,
) -> Result<ValueId> {
    let squares = b.mul(x, x)?;
    let total = b.reduce(ReduceOp::Sum, squares, &(0..b.ty(x).rank()).collect::<Vec<_>>())?;
    let total = b.reshape(total, &[])?;
    shards.map_or(Ok(total), |replication| replication.locally(b, Collective::AllReduce, total))
}
