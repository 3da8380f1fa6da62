//! The optimizers' settings, under PyTorch's names and with its defaults.

use poptile_graph::{DType, Result, ensure};
use serde::{Deserialize, Serialize};

/// How gradients change parameters. Each of the settings' types converts to this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant holds the settings of that name")]
pub enum Optimizer {
    Sgd(Sgd),
    Adam(Adam),
    RmsProp(RmsProp),
    Lamb(Lamb),
}

/// Declares the settings of an optimizer, with a default for each and a setter that chains.
macro_rules! settings {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        #[must_use]
        pub struct $name {
            pub(super) lr: f64,
            $(pub(super) $field: $ty,)*
        }

        impl $name {
            /// The defaults, with this learning rate.
            pub fn new(lr: f64) -> Self {
                $name { lr, $($field: $default,)* }
            }

            $($(#[$field_doc])*
            ///
            #[doc = concat!("The default is `", stringify!($default), "`.")]
            pub fn $field(self, $field: $ty) -> Self {
                $name { $field, ..self }
            })*
        }

        impl From<$name> for Optimizer {
            fn from(settings: $name) -> Optimizer {
                Optimizer::$name(settings)
            }
        }
    };
}

settings! {
    /// Stochastic gradient descent, as `torch.optim.SGD`.
    Sgd {
        /// How much of the velocity stays in each step. With 0, there is none.
        momentum: f64 = 0.0,
        /// How much of the gradient is left out of the velocity.
        dampening: f64 = 0.0,
        /// Whether to look ahead along the velocity.
        nesterov: bool = false,
        /// The multiple of the parameter that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// What the velocity is stored multiplied by, to keep it in the range of its dtype.
        velocity_scaling: f64 = 1.0,
        /// The dtype that the velocity is stored in.
        velocity_type: DType = DType::F32,
    }
}

settings! {
    /// Adam, as `torch.optim.Adam` and, with decoupled decay, `AdamW`.
    Adam {
        /// How much of the gradient's mean, and of its mean square, stays in each step.
        betas: [f64; 2] = [0.9, 0.999],
        /// What is added to the root mean square.
        eps: f64 = 1e-8,
        /// The multiple of the parameter that is added to its gradient, or to its step.
        weight_decay: f64 = 0.0,
        /// Whether decay is added to the step.
        decoupled_weight_decay: bool = false,
        /// Whether to divide by the greatest mean square so far.
        amsgrad: bool = false,
        /// Whether to make up for the means starting at 0.
        bias_correction: bool = true,
        /// The dtypes that the mean and the mean square are stored in.
        moment_types: [DType; 2] = [DType::F32; 2],
    }
}

settings! {
    /// RMSprop, as `torch.optim.RMSprop`.
    RmsProp {
        /// How much of the mean square stays in each step.
        alpha: f64 = 0.99,
        /// What is added to the root mean square.
        eps: f64 = 1e-8,
        /// The multiple of the parameter that is added to its gradient.
        weight_decay: f64 = 0.0,
        /// How much of the velocity stays in each step. With 0, there is none.
        momentum: f64 = 0.0,
        /// Whether to divide by the standard deviation instead.
        centered: bool = false,
        /// Whether it is TensorFlow's: the mean square starts at 1, `eps` goes under the root, and
        /// each step enters the velocity with the learning rate that it had.
        tf_variant: bool = false,
        /// The dtypes that the mean and the velocity, and the mean square, are stored in.
        moment_types: [DType; 2] = [DType::F32; 2],
    }
}

settings! {
    /// LAMB, of You et al. (2019): Adam's step with decay, scaled to the norm of each parameter.
    Lamb {
        /// How much of the gradient's mean, and of its mean square, stays in each step.
        betas: [f64; 2] = [0.9, 0.999],
        /// What is added to the root mean square.
        eps: f64 = 1e-8,
        /// The multiple of the parameter that is added to its step.
        weight_decay: f64 = 0.01,
        /// Whether to make up for the means starting at 0.
        bias_correction: bool = true,
        /// The most that a parameter's norm counts for. With 0, the step is not scaled.
        max_weight_norm: f64 = 65500.0,
        /// The dtypes that the mean and the mean square are stored in.
        moment_types: [DType; 2] = [DType::F32; 2],
    }
}

impl Optimizer {
    /// The settings that are weights on the device, and so can change without a compile.
    pub(super) fn numbers(&mut self) -> Vec<(&'static str, &mut f64)> {
        macro_rules! named {
            ($($name:ident),*) => { vec![$((stringify!($name), $name)),*] };
        }
        match self {
            Optimizer::Sgd(Sgd { lr, momentum, dampening, weight_decay, .. }) => {
                named![lr, momentum, dampening, weight_decay]
            }
            Optimizer::Adam(Adam { lr, betas: [beta1, beta2], eps, weight_decay, .. }) => {
                named![lr, beta1, beta2, eps, weight_decay]
            }
            Optimizer::RmsProp(RmsProp { lr, alpha, eps, weight_decay, momentum, .. }) => {
                named![lr, alpha, eps, weight_decay, momentum]
            }
            Optimizer::Lamb(Lamb {
                lr,
                betas: [beta1, beta2],
                eps,
                weight_decay,
                max_weight_norm,
                ..
            }) => {
                named![lr, beta1, beta2, eps, weight_decay, max_weight_norm]
            }
        }
    }

    /// Refuses the settings that PyTorch does.
    pub(super) fn check(&self) -> Result<()> {
        for (name, &mut value) in self.clone().numbers() {
            let is_valid = match name {
                "dampening" => value.is_finite(),
                "beta1" | "beta2" => (0.0..1.0).contains(&value),
                "max_weight_norm" => value >= 0.0,
                _ => value.is_finite() && value >= 0.0,
            };
            ensure!(is_valid, "the optimizer's `{name}` cannot be {value}");
        }
        let types = match self {
            Optimizer::Sgd(sgd) => {
                let is_plain = sgd.momentum > 0.0 && sgd.dampening == 0.0;
                ensure!(is_plain || !sgd.nesterov, "`nesterov` needs a momentum and no dampening");
                let scaling = sgd.velocity_scaling;
                ensure!(
                    scaling.is_finite() && scaling > 0.0,
                    "`velocity_scaling` cannot be {scaling}"
                );
                [sgd.velocity_type; 2]
            }
            Optimizer::Adam(Adam { moment_types, .. })
            | Optimizer::RmsProp(RmsProp { moment_types, .. })
            | Optimizer::Lamb(Lamb { moment_types, .. }) => *moment_types,
        };
        ensure!(types.iter().all(|dtype| dtype.is_float()), "an optimizer's state must be floats");
        Ok(())
    }
}
