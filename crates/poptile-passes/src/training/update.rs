//! One parameter's step, for each optimizer.
//!
//! Settings and step counts are `f64` scalars, as they are in PyTorch. All else is computed in the
//! parameter's accumulator type, and rounded when it is stored.

use std::collections::HashMap;

use poptile_graph::{
    Buffer, DType, InputKind, Location, Result, Scalar, SharedBytes, Tensor, TensorType, ValueId,
    Weights, unsupported,
};
use poptile_ir::BinaryOp::{Add, Div, Equal, Max, Min, Mul, Or, Pow, Sub};
use poptile_ir::UnaryOp::{Abs, Sqrt};
use poptile_ir::{Builder, Graph, Op};

use super::gradients::sum_of_squares;
use super::settings::weight_name;
use super::{Adam, Lamb, Optimizer, RmsProp, Sgd};
use crate::Replication;

/// The update of one parameter.
pub(super) struct Update<'a> {
    pub graph: &'a mut Graph,
    pub location: Location,
    /// The weights that hold settings, by name.
    pub settings: &'a HashMap<String, ValueId>,
    /// Gets the first value of each weight that holds state.
    pub state: &'a mut Weights,
    /// Enough zeros for any of those, so that they take no memory of their own.
    pub zeros: &'a SharedBytes,
    pub group: usize,
    pub name: &'a str,
    /// The parameter, or this replica's shard of it, in its accumulator type.
    pub weight: ValueId,
    /// The shape of the whole parameter.
    pub shape: &'a [usize],
    /// Whether the last axis of that holds the parts of complex numbers.
    pub is_complex: bool,
    /// The replicas that each update a shard, if they do.
    pub shards: Option<&'a Replication>,
    /// Whether the step is taken, if it may be skipped: for an overflow, or for lack of a gradient.
    pub is_taken: Option<ValueId>,
}

impl Update<'_> {
    /// The new value of the parameter, not yet rounded.
    pub fn apply(&mut self, optimizer: &Optimizer, gradient: ValueId) -> Result<ValueId> {
        let lr = self.setting("lr");
        let (rate, direction) = match optimizer {
            Optimizer::Sgd(settings) => (lr, self.sgd(settings, gradient)?),
            Optimizer::Adam(settings) => (lr, self.adam(settings, gradient)?),
            Optimizer::RmsProp(settings) => self.rms_prop(settings, gradient)?,
            Optimizer::Lamb(settings) => (lr, self.lamb(settings, gradient)?),
        };
        let (weight, step) = (self.weight, self.times(rate, direction)?);
        let new = self.b().sub(weight, step)?;
        self.unless_skipped(new, weight)
    }

    fn unless_skipped(&mut self, new: ValueId, old: ValueId) -> Result<ValueId> {
        self.is_taken.map_or(Ok(new), |is_taken| self.b().select(is_taken, new, old))
    }

    fn sgd(&mut self, settings: &Sgd, gradient: ValueId) -> Result<ValueId> {
        let gradient = self.decayed(gradient)?;
        if settings.momentum == 0.0 {
            return Ok(gradient);
        }
        let (step, momentum, scaling) =
            (self.count_step()?, self.setting("momentum"), settings.velocity_scaling);
        // The first gradient is not dampened.
        let (dampening, is_first) = (self.setting("dampening"), self.b().with(Equal, step, 1)?);
        let dampening = self.b().masked(dampening, is_first, 0)?;
        let share = self.b().number_with(Sub, 1, dampening)?;
        let (share, unscale) =
            (self.b().with(Mul, share, scaling)?, self.b().scalar(1.0 / scaling, DType::F64)?);
        let stored = self.moment("momentum_buffer", settings.velocity_type, 0.0, |this, old| {
            this.mixed([(momentum, old), (share, gradient)])
        })?;
        let velocity = if scaling == 1.0 { stored } else { self.times(unscale, stored)? };
        if !settings.nesterov {
            return Ok(velocity);
        }
        let ahead = self.times(momentum, velocity)?;
        self.b().add(gradient, ahead)
    }

    fn adam(&mut self, settings: &Adam, gradient: ValueId) -> Result<ValueId> {
        let Adam { decoupled_weight_decay, moment_types, amsgrad, bias_correction, .. } = *settings;
        let gradient = if decoupled_weight_decay { gradient } else { self.decayed(gradient)? };
        let direction = self.normalized(gradient, moment_types, amsgrad, bias_correction)?;
        if decoupled_weight_decay { self.decayed(direction) } else { Ok(direction) }
    }

    fn lamb(&mut self, settings: &Lamb, gradient: ValueId) -> Result<ValueId> {
        let direction =
            self.normalized(gradient, settings.moment_types, false, settings.bias_correction)?;
        let (direction, weight) = (self.decayed(direction)?, self.weight);
        let most = self.rounded(self.setting("max_weight_norm"))?;
        let (shards, b) = (self.shards, &mut self.b());
        let weight_norm = sum_of_squares(b, weight, shards)?;
        let norm = sum_of_squares(b, direction, shards)?;
        let (weight_norm, norm) = (b.unary(Sqrt, weight_norm)?, b.unary(Sqrt, norm)?);
        let weight_norm = b.binary(Min, weight_norm, most)?;
        let (is_zero, is_still) = (b.with(Equal, weight_norm, 0)?, b.with(Equal, norm, 0)?);
        let is_undefined = b.binary(Or, is_zero, is_still)?;
        let (weight_norm, norm) =
            (b.masked(weight_norm, is_undefined, 1)?, b.masked(norm, is_undefined, 1)?);
        let trust = b.div(weight_norm, norm)?;
        b.mul(trust, direction)
    }

    /// Adam's direction: the gradient's mean over its root mean square.
    fn normalized(
        &mut self,
        gradient: ValueId,
        types: [DType; 2],
        amsgrad: bool,
        is_corrected: bool,
    ) -> Result<ValueId> {
        let (step, betas) = (self.count_step()?, [self.setting("beta1"), self.setting("beta2")]);
        let square = self.b().mul(gradient, gradient)?;
        let mut mean = self.average("exp_avg", types[0], 0.0, betas[0], gradient)?;
        let mut mean_square = self.average("exp_avg_sq", types[1], 0.0, betas[1], square)?;
        if amsgrad {
            mean_square = self.moment("max_exp_avg_sq", types[1], 0.0, |this, old| {
                this.b().binary(Max, old, mean_square)
            })?;
        }
        for (moment, beta) in
            [&mut mean, &mut mean_square].into_iter().zip(betas).filter(|_| is_corrected)
        {
            let b = &mut self.b();
            let forgotten = b.binary(Pow, beta, step)?;
            let kept = b.number_with(Sub, 1, forgotten)?;
            let correction = b.number_with(Div, 1, kept)?;
            *moment = self.times(correction, *moment)?;
        }
        self.over_root(mean, mean_square, false)
    }

    /// The rate and the direction.
    fn rms_prop(&mut self, settings: &RmsProp, gradient: ValueId) -> Result<(ValueId, ValueId)> {
        let (gradient, alpha, [first, second]) =
            (self.decayed(gradient)?, self.setting("alpha"), settings.moment_types);
        self.count_step()?;
        let square = self.b().mul(gradient, gradient)?;
        let mut variance =
            self.average("square_avg", second, settings.tf_variant.into(), alpha, square)?;
        if settings.centered {
            let mean = self.average("grad_avg", first, 0.0, alpha, gradient)?;
            let square = self.b().mul(mean, mean)?;
            variance = self.b().sub(variance, square)?;
        }
        let direction = self.over_root(gradient, variance, settings.tf_variant)?;
        let (lr, momentum) = (self.setting("lr"), self.setting("momentum"));
        if settings.momentum == 0.0 {
            return Ok((lr, direction));
        }
        if settings.tf_variant {
            return self.velocity_with_rate(first, direction);
        }
        let velocity = self.moment("momentum_buffer", first, 0.0, |this, old| {
            let kept = this.times(momentum, old)?;
            this.b().add(kept, direction)
        })?;
        Ok((lr, velocity))
    }

    /// TensorFlow's velocity `v ← momentum · v + lr · direction`, as the two factors that are stored:
    /// `momentum_scale`, the greatest rate so far, and `momentum_buffer`.
    ///
    /// So the buffer has the size that it has in PyTorch, and a small rate does not underflow in it.
    /// A buffer that comes without a scale takes the present rate.
    fn velocity_with_rate(
        &mut self,
        dtype: DType,
        direction: ValueId,
    ) -> Result<(ValueId, ValueId)> {
        let (lr, momentum) = (self.setting("lr"), self.setting("momentum"));
        let before = self.declare("momentum_scale", TensorType::new(DType::F64, []), &[], 0.0)?;
        let b = &mut self.b();
        let scale = b.binary(Max, before, lr)?;
        let (was_zero, is_zero) = (b.with(Equal, before, 0)?, b.with(Equal, scale, 0)?);
        let divisor = b.masked(scale, is_zero, 1)?;
        let (shrink, share) = (b.div(before, divisor)?, b.div(lr, divisor)?);
        let shrink = b.masked(shrink, was_zero, 1)?;
        let decay = b.mul(momentum, shrink)?;
        let kept = self.unless_skipped(scale, before)?;
        self.store(before, kept)?;
        let buffer = self.moment("momentum_buffer", dtype, 0.0, |this, old| {
            this.mixed([(decay, old), (share, direction)])
        })?;
        Ok((scale, buffer))
    }

    /// `x / (√square + eps)`, or `x / √(square + eps)`.
    fn over_root(&mut self, x: ValueId, square: ValueId, is_under_root: bool) -> Result<ValueId> {
        let eps = self.rounded(self.setting("eps"))?;
        let b = &mut self.b();
        let square = if is_under_root { b.add(square, eps)? } else { square };
        let root = b.unary(Sqrt, square)?;
        let divisor = if is_under_root { root } else { b.add(root, eps)? };
        b.div(x, divisor)
    }

    /// `x + weight_decay · weight`. An infinite weight, such as a forbidden class's bias, is left
    /// out, so that it stays as it is.
    fn decayed(&mut self, x: ValueId) -> Result<ValueId> {
        let (weight, b) = (self.weight, &mut self.b());
        let magnitude = b.unary(Abs, weight)?;
        let is_infinite = b.with(Equal, magnitude, f64::INFINITY)?;
        let finite = b.masked(weight, is_infinite, 0)?;
        let decay = self.times(self.setting("weight_decay"), finite)?;
        self.b().add(x, decay)
    }

    /// The state `key`, which becomes `rate · old + (1 - rate) · x`.
    fn average(
        &mut self,
        key: &str,
        dtype: DType,
        first: f64,
        rate: ValueId,
        x: ValueId,
    ) -> Result<ValueId> {
        let share = self.b().number_with(Sub, 1, rate)?;
        self.moment(key, dtype, first, |this, old| this.mixed([(rate, old), (share, x)]))
    }

    /// The new value of the state `key`, which has the parameter's shape.
    fn moment(
        &mut self,
        key: &str,
        dtype: DType,
        first: f64,
        next: impl FnOnce(&mut Self, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let ty = self.graph.ty(self.weight);
        // The state of an `f64` parameter would lose its precision in the default dtype.
        let dtype = if dtype == DType::F32 { ty.dtype } else { dtype };
        let (held, mut whole) = (ty.shape.clone(), TensorType::new(dtype, self.shape));
        if self.is_complex {
            let name = self.name;
            if dtype != ty.dtype {
                return Err(unsupported!(
                    "the complex `{name}` cannot have its `{key}` in {dtype}"
                ));
            }
            whole = TensorType::new(dtype.complex(), &self.shape[..self.shape.len() - 1]);
        }
        let stored = self.declare(key, whole, &held, first)?;
        let old = self.rounded(stored)?;
        let new = next(self, old)?;
        let kept = self.unless_skipped(new, old)?;
        self.store(stored, kept).map(|()| new)
    }

    /// The number of this step, from 1.
    fn count_step(&mut self) -> Result<ValueId> {
        let before = self.declare("step", TensorType::new(DType::F64, []), &[], 0.0)?;
        let step = self.b().with(Add, before, 1)?;
        let kept = self.unless_skipped(step, before)?;
        self.store(before, kept).map(|()| step)
    }

    /// Adds a weight of type `ty`, of which this replica holds real numbers of the shape `held`.
    fn declare(
        &mut self,
        key: &str,
        ty: TensorType,
        held: &[usize],
        first: f64,
    ) -> Result<ValueId> {
        let bytes = match self.zeros.slice(0, ty.bytes()).filter(|_| first == 0.0) {
            Some(zeros) => zeros,
            None => {
                let mut buffer = Buffer::zeroed(ty.bytes())?;
                poptile_kernels::fill(ty.dtype.part(), Scalar::Float(first), &mut buffer);
                SharedBytes::new(buffer)
            }
        };
        let name = weight_name(key, self.name);
        self.state.insert(name.clone(), Tensor::from_shared(ty.clone(), bytes)?);
        self.graph.add_input(&name, InputKind::Buffer, TensorType::new(ty.dtype.part(), held))
    }

    /// Rounds `value`, and makes it the next value of `weight`.
    pub fn store(&mut self, weight: ValueId, value: ValueId) -> Result<()> {
        let b = &mut self.b();
        let rounded = b.cast(value, b.dtype(weight))?;
        b.node(Op::VarUpdate, &[weight, rounded], Vec::new()).map(drop)
    }

    /// The sum of two tensors, each times a setting.
    fn mixed(&mut self, [(p, x), (q, y)]: [(ValueId, ValueId); 2]) -> Result<ValueId> {
        let (first, second) = (self.times(p, x)?, self.times(q, y)?);
        self.b().add(first, second)
    }

    fn times(&mut self, number: ValueId, x: ValueId) -> Result<ValueId> {
        let number = self.rounded(number)?;
        self.b().mul(number, x)
    }

    /// `x` in the dtype that the update is computed in.
    fn rounded(&mut self, x: ValueId) -> Result<ValueId> {
        let dtype = self.graph.ty(self.weight).dtype;
        self.b().cast(x, dtype)
    }

    fn setting(&self, key: &str) -> ValueId {
        self.settings[&weight_name(key, self.group)]
    }

    fn b(&mut self) -> Builder<'_> {
        Builder::new(self.graph, self.location.clone())
    }
}
