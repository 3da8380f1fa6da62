//! Finding the outputs whose gradients a trace would get wrong.
//!
//! `tch::no_grad` leaves no mark in a trace. So the closure is traced with gradients on, and
//! libtorch differentiates both that run and a run of the trace.

use std::cell::RefCell;

use poptile_graph::Result;
use tch::{Kind, TchError, Tensor};

use crate::convert::{duplicate, libtorch};
use crate::record::{Substitution, run_tracer};

/// How often random ops are given one seed for both runs. Another thread may draw in between.
const ATTEMPTS: usize = 8;

/// A closure, with the tensors that it was traced on.
pub(crate) struct Closure<'a> {
    pub forward: &'a dyn Fn(&[Tensor]) -> Vec<Tensor>,
    pub inputs: &'a [Tensor],
    pub variables: &'a [Tensor],
}

/// One run's value, and its gradient for each variable that needs one.
struct Run {
    value: Tensor,
    gradients: Option<Vec<Tensor>>,
}

impl Closure<'_> {
    /// The positions of those of its `count` outputs whose gradients are not the trace's.
    pub fn outputs_with_other_gradients(&self, count: usize) -> Vec<usize> {
        // A closure that fails with gradients on, as by a write to a variable, has none to match.
        let agree =
            |outputs: &[usize]| tch::with_grad(|| self.compare(outputs)).unwrap_or(Some(false));
        let all: Vec<_> = (0..count).collect();
        if !self.variables.iter().any(Tensor::requires_grad) || agree(&all) == Some(true) {
            return Vec::new();
        }
        all.into_iter().filter(|&output| agree(&[output]) == Some(false)).collect()
    }

    /// Whether both runs give the same gradients for these outputs, unless neither gives any.
    fn compare(&self, outputs: &[usize]) -> Result<Option<bool>> {
        for attempt in 0..ATTEMPTS {
            // A closure that draws nothing leaves the generator alone.
            let draw = || Tensor::randint(1 << 31, [], tch::kind::INT64_CPU).int64_value(&[]);
            let [eager, traced] = self.both_runs(outputs, (attempt > 0).then(draw))?;
            if self.are_close(&[eager.value], &[traced.value]).map_err(libtorch)? {
                return match (eager.gradients, traced.gradients) {
                    (Some(a), Some(b)) => self.are_close(&a, &b).map(Some).map_err(libtorch),
                    (None, None) => Ok(None),
                    _ => Ok(Some(false)),
                };
            }
        }
        Ok(Some(false))
    }

    fn both_runs(&self, outputs: &[usize], seed: Option<i64>) -> Result<[Run; 2]> {
        let copies = |all: &[Tensor]| all.iter().map(probe_value).collect::<Result<Vec<_>, _>>();
        let [inputs, values] = [self.inputs, self.variables].map(copies);
        let (inputs, values) = (inputs.map_err(libtorch)?, values.map_err(libtorch)?);
        let substitution = Substitution::new(self.variables, &values)?;
        let value = RefCell::new(Tensor::new());
        let forward = |inputs: &[Tensor]| {
            let all = (self.forward)(inputs);
            let floats = outputs.iter().map(|&at| &all[at]).filter(|x| x.is_floating_point());
            let zero = Tensor::zeros([], tch::kind::DOUBLE_CPU);
            *value.borrow_mut() = floats.map(weighted_sum).fold(zero, |sum, term| sum + term);
            vec![value.borrow().shallow_clone()]
        };
        seed.into_iter().for_each(tch::manual_seed);
        let module = run_tracer(&forward, &inputs, self.variables)?;
        let eager = Run::new(value.into_inner(), self.variables);
        drop(substitution);

        let inputs = copies(self.inputs).map_err(libtorch)?;
        let values = copies(self.variables).map_err(libtorch)?.into_iter().zip(self.variables);
        let values: Vec<_> =
            values.map(|(x, original)| x.set_requires_grad(original.requires_grad())).collect();
        seed.into_iter().for_each(tch::manual_seed);
        let arguments: Vec<_> = inputs.iter().chain(&values).collect();
        Ok([eager, Run::new(module.forward_ts(&arguments).map_err(libtorch)?, &values)])
    }

    /// The same kernels compute both, so they differ at most by the order of sums.
    fn are_close(&self, first: &[Tensor], second: &[Tensor]) -> Result<bool, TchError> {
        let is_half = |x: &Tensor| matches!(x.kind(), Kind::Half | Kind::BFloat16);
        let tolerance = if self.variables.iter().any(is_half) { 2e-2 } else { 1e-5 };
        for (a, b) in first.iter().zip(second) {
            let is_close = match (a.defined(), b.defined()) {
                (true, true) if a.numel() > 0 => {
                    let largest = a.f_nan_to_num(0.0, 0.0, 0.0)?.f_abs()?.f_max()?;
                    a.f_allclose(b, 0.0, tolerance * largest.f_double_value(&[])?, true)?
                }
                (has_a, has_b) => has_a == has_b,
            };
            if !is_close {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Run {
    fn new(value: Tensor, variables: &[Tensor]) -> Run {
        let trained: Vec<_> = variables.iter().filter(|x| x.requires_grad()).collect();
        // `tch` crashes if it is asked for the gradients of a value that has none.
        let backward = || Tensor::f_run_backward(&[&value], &trained, false, false).ok();
        Run { gradients: value.requires_grad().then(backward).flatten(), value }
    }
}

/// A copy of `x`. Zeros are moved a little in parameters, and in floats that are zeros throughout,
/// since they would hide the gradients behind them.
fn probe_value(x: &Tensor) -> Result<Tensor, TchError> {
    let copy = duplicate(&x.f_detach()?.f_contiguous()?)?;
    let is_blank = || Ok::<_, TchError>(copy.f_any()?.f_int64_value(&[])? == 0);
    if !x.f_is_floating_point()? || !(x.requires_grad() || is_blank()?) {
        return Ok(copy);
    }
    let small = ripple(&copy).f_mul_scalar(0.01)?.f_to_kind(x.f_kind()?)?;
    small.f_where_self(&copy.f_eq(0)?, &copy)
}

/// A plain sum would be constant for some outputs, such as a softmax.
fn weighted_sum(x: &Tensor) -> Tensor {
    (x.to_kind(Kind::Double) * ripple(x)).sum(Kind::Double)
}

/// Numbers from 1 to 3 in the shape of `x`, which differ from one element to the next.
fn ripple(x: &Tensor) -> Tensor {
    (Tensor::arange(x.numel() as i64, (Kind::Float, x.device())).sin() + 2).reshape(x.size())
}
