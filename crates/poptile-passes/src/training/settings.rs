//! What to train, and how.

use std::collections::{HashMap, HashSet};

use poptile_graph::{DType, Result, Tensor, Weights, ensure};
use serde::{Deserialize, Serialize};

use super::Optimizer;

/// How a model is trained. Setters chain.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Training {
    /// For the parameters that no group names. Without one, those are frozen.
    optimizer: Option<Optimizer>,
    groups: Vec<(Vec<String>, Option<Optimizer>)>,
    pub(super) objective: Option<usize>,
    pub(super) accumulation: usize,
    pub(super) sum_gradients: bool,
    pub(super) accumulator_type: DType,
    pub(super) loss_scaling: f64,
    #[serde(default)]
    pub(super) automatic_loss_scaling: bool,
    pub(super) max_grad_norm: Option<f64>,
}

impl Training {
    /// Trains every parameter with `optimizer`.
    pub fn new(optimizer: impl Into<Optimizer>) -> Training {
        Training {
            optimizer: Some(optimizer.into()),
            groups: Vec::new(),
            objective: None,
            accumulation: 1,
            sum_gradients: false,
            accumulator_type: DType::F32,
            loss_scaling: 1.0,
            automatic_loss_scaling: false,
            max_grad_norm: None,
        }
    }

    /// Trains these parameters with an optimizer of their own.
    pub fn group(
        mut self,
        parameters: impl IntoIterator<Item = impl Into<String>>,
        optimizer: impl Into<Optimizer>,
    ) -> Training {
        self.groups
            .push((parameters.into_iter().map(Into::into).collect(), Some(optimizer.into())));
        self
    }

    /// Leaves these parameters as they are.
    pub fn freeze(mut self, parameters: impl IntoIterator<Item = impl Into<String>>) -> Training {
        self.groups.push((parameters.into_iter().map(Into::into).collect(), None));
        self
    }

    /// Minimises the sum of the output at this position. By default that is the output which
    /// depends on all of PyTorch's losses in the model.
    pub fn objective(self, output: usize) -> Training {
        Training { objective: Some(output), ..self }
    }

    /// Makes one update from the gradients of this many batches. Each input is then that many of
    /// the model's, joined on axis 0.
    pub fn gradient_accumulation(self, batches: usize) -> Training {
        Training { accumulation: batches, ..self }
    }

    /// Whether the gradients of batches and of replicas are summed, rather than averaged.
    pub fn sum_gradients(self, sum_gradients: bool) -> Training {
        Training { sum_gradients, ..self }
    }

    /// The dtype that gradients accumulate in; `f32` by default.
    pub fn accumulator_type(self, accumulator_type: DType) -> Training {
        Training { accumulator_type, ..self }
    }

    /// Multiplies the loss by this, and divides the gradients by it, so that small ones survive
    /// `f16`.
    pub fn loss_scaling(self, loss_scaling: f64) -> Training {
        Training { loss_scaling, ..self }
    }

    /// Lets the device choose the loss scaling, starting from [`Training::loss_scaling`].
    ///
    /// A step whose gradients overflow is skipped and halves the scale, and 1,000 good steps in a
    /// row double it. The weight `poptile.loss_scale` holds the scale and that count.
    pub fn automatic_loss_scaling(self, automatic_loss_scaling: bool) -> Training {
        Training { automatic_loss_scaling, ..self }
    }

    /// Scales the gradients down so that their norm, taken over all of them, is at most this.
    pub fn max_grad_norm(self, norm: f64) -> Training {
        Training { max_grad_norm: Some(norm), ..self }
    }

    /// The batches of one update.
    #[doc(hidden)]
    pub fn accumulation(&self) -> usize {
        self.accumulation
    }

    pub(crate) fn scales_automatically(&self) -> bool {
        self.automatic_loss_scaling
    }

    /// The parameters that groups name.
    #[doc(hidden)]
    pub fn named_parameters(&self) -> impl Iterator<Item = &String> {
        self.groups.iter().flat_map(|(parameters, _)| parameters)
    }

    /// The weights that hold the settings which may change between calls.
    #[doc(hidden)]
    pub fn settings(&self) -> Result<Weights> {
        self.check()?;
        let weight = |(name, value): (String, &mut f64)| Ok((name, Tensor::new(&[], &[*value])?));
        self.clone().numbers().into_iter().map(weight).collect()
    }

    /// Whether a program that was compiled for `self` can take the settings of `other`.
    #[doc(hidden)]
    pub fn has_form_of(&self, other: &Training) -> bool {
        self.form() == other.form()
    }

    /// This without the numbers that may change between calls.
    #[doc(hidden)]
    pub fn form(&self) -> Training {
        let mut form = self.clone();
        for (name, value) in form.numbers() {
            *value = f64::from(name.starts_with("poptile.momentum.") && *value != 0.0);
        }
        form
    }

    /// Gives the optimizer of a parameter, unless it is frozen, with the number of its group from
    /// 1, or 0.
    pub(crate) fn optimizers<'a>(&'a self) -> impl Fn(&str) -> Option<(usize, &'a Optimizer)> {
        let mut groups = HashMap::new();
        for (group, (names, optimizer)) in (1..).zip(&self.groups) {
            groups.extend(names.iter().map(|name| (name.as_str(), (group, optimizer))));
        }
        move |parameter| {
            let (group, optimizer) = groups.get(parameter).copied().unwrap_or((0, &self.optimizer));
            Some((group, optimizer.as_ref()?))
        }
    }

    fn numbers(&mut self) -> Vec<(String, &mut f64)> {
        let mut numbers = vec![(LOSS_SCALING.to_owned(), &mut self.loss_scaling)];
        numbers.extend(self.max_grad_norm.as_mut().map(|norm| (MAX_GRAD_NORM.to_owned(), norm)));
        let optimizers =
            [&mut self.optimizer].into_iter().chain(self.groups.iter_mut().map(|(_, o)| o));
        for (group, optimizer) in optimizers.enumerate() {
            let settings = optimizer.iter_mut().flat_map(Optimizer::numbers);
            numbers.extend(settings.map(|(name, value)| (weight_name(name, group), value)));
        }
        numbers
    }

    fn check(&self) -> Result<()> {
        let Training { accumulation, loss_scaling, accumulator_type, .. } = self;
        ensure!(*accumulation > 0, "gradients must accumulate over at least one batch");
        ensure!(accumulator_type.is_float(), "gradients cannot accumulate in {accumulator_type}");
        ensure!(
            loss_scaling.is_finite() && *loss_scaling > 0.0,
            "the loss scaling cannot be {loss_scaling}"
        );
        ensure!(
            self.max_grad_norm.is_none_or(|norm| norm >= 0.0),
            "`max_grad_norm` cannot be negative"
        );
        let mut seen = HashSet::new();
        for name in self.named_parameters() {
            ensure!(seen.insert(name), "the parameter `{name}` is in two groups");
        }
        self.groups
            .iter()
            .flat_map(|(_, o)| o)
            .chain(&self.optimizer)
            .try_for_each(Optimizer::check)
    }
}

pub(super) const LOSS_SCALING: &str = "poptile.loss_scaling";
pub(super) const MAX_GRAD_NORM: &str = "poptile.max_grad_norm";

/// The weight that holds a group's setting, or a parameter's state.
pub(super) fn weight_name(key: &str, owner: impl std::fmt::Display) -> String {
    format!("poptile.{key}.{owner}")
}
