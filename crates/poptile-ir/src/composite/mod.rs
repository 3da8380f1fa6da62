//! The ops that read like the model, each defined by its expansion into core ops.
//!
//! The expansion is also the type rule: it is run on a scratch graph to infer the result. To add an
//! op, add an entry below and a function in its family's file.
//!
//! An op is the unit of rounding: for 16-bit floats it computes in `f32` and rounds once. Entries
//! marked `Float` or `Widened` get that from the table; those marked `Own` see to it themselves.

mod activation;
mod indexing;
mod linear;
mod normalization;
mod pooling;
mod reduction;

use std::ops::RangeInclusive;

use poptile_graph::{
    Argument, Arguments, InputKind, Location, Result, Scalar, TensorType, ValueId, ensure,
};

use crate::{Builder, Graph, Pads};

/// Who converts 16-bit operands to `f32`, and the result back to the first operand's dtype.
#[derive(Clone, Copy, PartialEq)]
enum Precision {
    /// The table does, and the operands must be floats.
    Float,
    /// The table does.
    Widened,
    /// The expansion does, or there is no arithmetic.
    Own,
}

macro_rules! composites {
    ($($(#[$doc:meta])* $name:ident $({ $($field:ident: $ty:ty),* })?,
        $operands:expr, $precision:ident => $expand:path;)*) => {
        /// An op that expands to core ops. Each has one result. Operands in brackets are optional.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs, reason = "each variant describes its fields")]
        pub enum Composite {
            $($(#[$doc])* $name $({ $($field: $ty),* })?,)*
        }

        impl Composite {
            /// The name in stage text.
            pub fn name(&self) -> &'static str {
                match self { $(Composite::$name { .. } => stringify!($name),)* }
            }

            pub(crate) fn attributes(&self) -> Vec<Argument> {
                match self {$(
                    Composite::$name { $($($field),*)? } => {
                        vec![$($(Argument::named(stringify!($field), Clone::clone($field))),*)?]
                    }
                )*}
            }

            pub(crate) fn parse(name: &str, arguments: &mut Arguments) -> Result<Option<Self>> {
                Ok(match name {
                    $(stringify!($name) => Some(Composite::$name {
                        $($($field: arguments.take(stringify!($field))?),*)?
                    }),)*
                    _ => None,
                })
            }

            fn traits(&self) -> (RangeInclusive<usize>, Precision) {
                match self { $(Composite::$name { .. } => ($operands, Precision::$precision),)* }
            }

            fn formula(&self, b: &mut Builder, operands: &[ValueId]) -> Result<ValueId> {
                match self.clone() {
                    $(Composite::$name { $($($field),*)? } => $expand(b, operands $($(, $field)*)?),)*
                }
            }
        }
    };
}

composites! {
    /// `max(x, 0)`
    Relu, 1..=1, Own => activation::relu;
    /// `1 / (1 + e^-x)`
    Sigmoid, 1..=1, Float => activation::sigmoid;
    /// `x · sigmoid(x)`
    Swish, 1..=1, Float => activation::swish;
    /// `x · Φ(x)`, or its tanh approximation.
    Gelu { approximate: bool }, 1..=1, Float => activation::gelu;
    /// `x` where it is positive, or else `slope · x`.
    LeakyRelu { slope: Scalar }, 1..=1, Float => activation::leaky_relu;
    /// `scale · x` where `x` is positive, or else `scale · alpha · (e^(input_scale · x) - 1)`.
    Elu { alpha: Scalar, scale: Scalar, input_scale: Scalar }, 1..=1, Float => activation::elu;
    /// `log(1 + e^(beta · x)) / beta`, or `x` where `beta · x` is over the threshold.
    Softplus { beta: Scalar, threshold: Scalar }, 1..=1, Float => activation::softplus;
    /// `x · tanh(log(1 + e^x))`
    Mish, 1..=1, Float => activation::mish;
    /// `clamp(x + 3, 0, 6) / 6`
    HardSigmoid, 1..=1, Float => activation::hard_sigmoid;
    /// `x · clamp(x + 3, 0, 6) / 6`
    HardSwish, 1..=1, Float => activation::hard_swish;
    /// `1 / √x`
    Rsqrt, 1..=1, Float => activation::rsqrt;
    /// The operand.
    Identity, 1..=1, Own => activation::identity;
    /// The operand, through which no gradient flows.
    StopGradient, 1..=1, Own => activation::identity;

    /// `e^x / Σ e^x` along `axis`.
    Softmax { axis: usize }, 1..=1, Float => normalization::softmax;
    /// `x - log Σ e^x` along `axis`.
    LogSoftmax { axis: usize }, 1..=1, Float => normalization::log_softmax;
    /// `(x, scale, bias, mean, variance)`: with stored statistics, per channel on axis 1.
    BatchNormalization { epsilon: Scalar }, 5..=5, Float => normalization::batch;
    /// `(x, [scale, [bias]])`: over the axes from `axis` on.
    LayerNormalization { axis: usize, epsilon: Scalar }, 1..=3, Float => normalization::layer;
    /// `(x, [scale, [bias]])`: over each group of channels and the axes after them.
    GroupNormalization { groups: usize, epsilon: Scalar }, 1..=3, Float => normalization::group;

    /// The sum over `axes`, which stay with size 1 if `keep` is set.
    ReduceSum { axes: Vec<usize>, keep: bool }, 1..=1, Widened => reduction::sum;
    /// The mean, likewise.
    ReduceMean { axes: Vec<usize>, keep: bool }, 1..=1, Float => reduction::mean;
    /// The product, likewise.
    ReduceProd { axes: Vec<usize>, keep: bool }, 1..=1, Widened => reduction::product;
    /// The greatest element, likewise.
    ReduceMax { axes: Vec<usize>, keep: bool }, 1..=1, Own => reduction::max;
    /// The least element, likewise.
    ReduceMin { axes: Vec<usize>, keep: bool }, 1..=1, Own => reduction::min;

    /// The running sum along `axis`.
    CumSum { axis: usize }, 1..=1, Widened => reduction::running_sum;

    /// NumPy's `matmul`: batch axes broadcast, and a vector counts as one row or column.
    MatMul, 2..=2, Own => linear::matmul;
    /// `(x[..., k], weight[n, k], [bias])`: `x · weightᵀ + bias`.
    Linear, 2..=3, Own => linear::linear;
    /// `(x[n, c, field...], filters[o, c/groups, window...], [bias[o]])`
    Conv { strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, groups: usize },
        2..=3, Own => linear::conv;
    /// `(query, key, value, [mask])`: `softmax(scale · query · keyᵀ + mask) · value`. The mask is
    /// a float. A row that it hides whole gives zeros, as in PyTorch.
    Attention { scale: Scalar }, 3..=4, Float => linear::attention;

    /// The greatest element of each window over the last axes. With `ceil`, a last window that
    /// overhangs the padding counts, if it starts before the padding after.
    MaxPool { window: Vec<usize>, strides: Vec<usize>, dilations: Vec<usize>, pads: Pads, ceil: bool },
        1..=1, Own => pooling::max;
    /// The mean of each window. Padding counts towards the divisor if `count_pads` is set.
    AveragePool { window: Vec<usize>, strides: Vec<usize>, pads: Pads, ceil: bool, count_pads: bool },
        1..=1, Float => pooling::average;

    /// `(data, indices)`: the axes of `indices` take the place of `axis`. No index may be negative.
    Gather { axis: usize }, 2..=2, Own => indexing::gather;
    /// `(data, indices)` of one rank: each index picks along `axis` at its own position.
    GatherElements { axis: usize }, 2..=2, Own => indexing::gather_elements;
}

impl Composite {
    /// Adds what this op stands for. That may hold simpler composites.
    pub(crate) fn expand(&self, b: &mut Builder, operands: &[ValueId]) -> Result<ValueId> {
        let (counts, precision) = self.traits();
        ensure!(counts.contains(&operands.len()), "cannot take {} operands", operands.len());
        if precision == Precision::Own {
            return self.formula(b, operands);
        }
        let dtype = b.dtype(operands[0]);
        ensure!(dtype.is_float() || precision != Precision::Float, "is not defined for {dtype}");
        let widened: Vec<_> = operands.iter().map(|&x| b.widen(x)).collect::<Result<_>>()?;
        let result = self.formula(b, &widened)?;
        b.cast(result, dtype)
    }

    pub(crate) fn infer(&self, operands: &[&TensorType]) -> Result<TensorType> {
        let mut scratch = Graph::default();
        let input = |ty: &&TensorType| scratch.add_input("", InputKind::Data, (*ty).clone());
        let inputs: Vec<_> = operands.iter().map(input).collect::<Result<_>>()?;
        let result = self.expand(&mut Builder::new(&mut scratch, Location::default()), &inputs)?;
        Ok(scratch.ty(result).clone())
    }
}

/// A vector of one value per channel, shaped to broadcast along axis 1 of `x`.
pub(crate) fn per_channel(b: &mut Builder, vector: ValueId, x: ValueId) -> Result<ValueId> {
    let channels = b.size(x, 1)?;
    let given = b.ty(vector);
    ensure!(given.shape == [channels], "{given} is not one value for each of {channels} channels");
    let mut shape = vec![1; b.ty(x).rank() - 1];
    shape[0] = channels;
    b.reshape(vector, &shape)
}

pub(crate) use normalization::batch_norm_factor;
