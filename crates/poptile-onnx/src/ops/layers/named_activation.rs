//! The activations that a recurrent layer or a fused op may name.

use poptile_graph::{Result, ValueId, ensure, unsupported};
use poptile_ir::BinaryOp::{Add, Mul};
use poptile_ir::composite::Activation;
use poptile_ir::{Builder, UnaryOp};

use crate::ops::Args;
use crate::ops::pointwise::softsign;

/// The numbers are ONNX's alpha and beta.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::ops) enum Function {
    Relu,
    Tanh,
    Sigmoid,
    Softsign,
    Softplus,
    LeakyRelu(f64),
    ThresholdedRelu(f64),
    Elu(f64),
    Affine(f64, f64),
    ScaledTanh(f64, f64),
    HardSigmoid(f64, f64),
}

impl Function {
    /// The functions of all directions. Each takes the next alpha and beta, if it has a use for them.
    pub fn read(a: &Args, usual: &[Function], directions: usize) -> Result<Vec<Function>> {
        let numbers = |name| a.or(name, Vec::<f64>::new()).map(Vec::into_iter);
        let (mut alphas, mut betas) = (numbers("activation_alpha")?, numbers("activation_beta")?);
        let Some(names) = a.maybe::<Vec<&str>>("activations")? else {
            return Ok(usual.repeat(directions));
        };
        let count = usual.len() * directions;
        ensure!(names.len() >= count, "there are {} activations, but must be {count}", names.len());
        names[..count].iter().map(|name| Function::named(name, &mut alphas, &mut betas)).collect()
    }

    /// The function of that name, in any case. It takes only the numbers that it has a use for.
    pub fn named(
        name: &str,
        alphas: &mut impl Iterator<Item = f64>,
        betas: &mut impl Iterator<Item = f64>,
    ) -> Result<Function> {
        let mut alpha = |default| alphas.next().unwrap_or(default);
        let mut beta = |default| betas.next().unwrap_or(default);
        Ok(match name.to_lowercase().as_str() {
            "relu" => Function::Relu,
            "tanh" => Function::Tanh,
            "sigmoid" => Function::Sigmoid,
            "softsign" => Function::Softsign,
            "softplus" => Function::Softplus,
            "leakyrelu" => Function::LeakyRelu(alpha(0.01)),
            "thresholdedrelu" => Function::ThresholdedRelu(alpha(1.0)),
            "elu" => Function::Elu(alpha(1.0)),
            "affine" => Function::Affine(alpha(1.0), beta(0.0)),
            "scaledtanh" => Function::ScaledTanh(alpha(1.0), beta(1.0)),
            "hardsigmoid" => Function::HardSigmoid(alpha(0.2), beta(0.5)),
            _ => return Err(unsupported!("the activation `{name}` is not supported")),
        })
    }

    pub fn apply(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let (zero, one) = (0.0.into(), 1.0.into());
        match self {
            Function::Relu => b.op(Activation::Relu, &[x]),
            Function::Tanh => b.unary(UnaryOp::Tanh, x),
            Function::Sigmoid => b.unary(UnaryOp::Sigmoid, x),
            Function::Softsign => softsign(b, x),
            Function::Softplus => {
                b.op(Activation::Softplus { beta: one, threshold: 40.0.into() }, &[x])
            }
            Function::LeakyRelu(slope) => b.op(Activation::LeakyRelu { slope: slope.into() }, &[x]),
            Function::ThresholdedRelu(at) => {
                b.op(Activation::Threshold { threshold: at.into(), value: zero }, &[x])
            }
            Function::Elu(alpha) => {
                b.op(Activation::Elu { alpha: alpha.into(), scale: one, input_scale: one }, &[x])
            }
            Function::Affine(alpha, beta) => {
                let scaled = b.with(Mul, x, alpha)?;
                b.with(Add, scaled, beta)
            }
            Function::ScaledTanh(alpha, beta) => {
                let scaled = b.with(Mul, x, beta)?;
                let squashed = b.unary(UnaryOp::Tanh, scaled)?;
                b.with(Mul, squashed, alpha)
            }
            Function::HardSigmoid(alpha, beta) => {
                let line = Function::Affine(alpha, beta).apply(b, x)?;
                b.op(Activation::HardTanh { min: zero, max: one }, &[line])
            }
        }
    }
}
