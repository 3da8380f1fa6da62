//! Softmax and the normalization layers.

use poptile_graph::{DType, Dims, Result, TensorType, ValueId, ensure};
use poptile_ir::composite::{Activation, Normalization, Reduction};
use poptile_ir::{BinaryOp, Builder, ReduceOp, UnaryOp};

use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::promotion::Operand;
use crate::ops::shape::view::unsqueeze;
use crate::ops::{Args, Entry, in_training_mode, many, op};

pub(crate) const OPS: &[Entry] = &[
    op("softmax(Tensor self, int dim, ScalarType? dtype=None)", |b, a| {
        softmax(b, a, a.get("dtype")?, |axis| Normalization::Softmax { axis })
    })
    .with(RowMajor),
    op("_weight_norm(Tensor v, Tensor g, int dim=0)", weight_norm).with(AnyLayout),
    op("log_softmax(Tensor self, int dim, ScalarType? dtype=None)", |b, a| {
        softmax(b, a, a.get("dtype")?, |axis| Normalization::LogSoftmax { axis })
    })
    .with(RowMajor),
    op("_softmax(Tensor self, int dim, bool half_to_float)", |b, a| {
        softmax(b, a, half_to_float(a)?, |axis| Normalization::Softmax { axis })
    })
    .with(RowMajor),
    op("_log_softmax(Tensor self, int dim, bool half_to_float)", |b, a| {
        softmax(b, a, half_to_float(a)?, |axis| Normalization::LogSoftmax { axis })
    })
    .with(RowMajor),
    op(
        "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, \
         Tensor? running_var, bool training, float momentum, float eps, bool ~cudnn_enabled)",
        |b, a| match own_statistics(a, "training")? {
            true => by_batch_statistics(b, a),
            false => by_running_statistics(b, a),
        },
    ),
    many(
        "_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias, \
         Tensor running_mean, Tensor running_var, float ~momentum, float eps)",
        |b, a| {
            let result = by_running_statistics(b, a)?;
            with_statistics(b, a, result, vec![0])
        },
    ),
    many(
        "_native_batch_norm_legit(Tensor input, Tensor? weight, Tensor? bias, bool training, \
         float ~momentum, float eps)",
        |b, a| {
            ensure!(a.get("training")?, "there are no running statistics to use");
            let result = by_batch_statistics(b, a)?;
            with_statistics(b, a, result, vec![b.size(result, 1)?])
        },
    ),
    op(
        "instance_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, \
         Tensor? running_var, bool use_input_stats, float momentum, float eps, bool ~cudnn_enabled)",
        |b, a| match own_statistics(a, "use_input_stats")? {
            true => group_norm(b, a, a.this()?, b.size(a.this()?, 1)?),
            false => by_running_statistics(b, a),
        },
    ),
    op(
        "layer_norm(Tensor input, int[] normalized_shape, Tensor? weight=None, Tensor? bias=None, \
         float eps=1e-05, bool ~cudnn_enable)",
        layer_norm,
    )
    .with(RowMajor),
    many(
        "native_layer_norm(Tensor input, int[] normalized_shape, Tensor? weight, Tensor? bias, \
         float eps)",
        |b, a| {
            let (result, mut shape) = (layer_norm(b, a)?, b.shape(a.this()?));
            shape[first_normalized(b, a)?..].fill(1);
            with_statistics(b, a, result, shape)
        },
    )
    .with(RowMajor),
    op(
        "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, \
         float eps=1e-05, bool ~cudnn_enabled)",
        |b, a| group_norm(b, a, a.this()?, a.get("num_groups")?),
    ),
    many(
        "native_group_norm(Tensor input, Tensor? weight, Tensor? bias, int N, int C, int HxW, \
         int group, float eps)",
        |b, a| {
            let (x, groups) = (a.this()?, a.get("group")?);
            let grouped = b.reshape(x, &[a.get("N")?, a.get("C")?, a.get("HxW")?])?;
            let result = group_norm(b, a, grouped, groups)?;
            let result = b.reshape(result, &b.shape(x))?;
            with_statistics(b, a, result, vec![a.get("N")?, groups])
        },
    ),
    op(
        "rms_norm(Tensor input, int[] normalized_shape, Tensor? weight=None, float? eps=None)",
        rms_norm,
    ),
];

fn half_to_float(a: &Args) -> Result<Option<DType>> {
    Ok(a.get::<bool>("half_to_float")?.then_some(DType::F32))
}

fn softmax(
    b: &mut Builder,
    a: &Args,
    dtype: Option<DType>,
    op: fn(usize) -> Normalization,
) -> Result<ValueId> {
    let x = b.cast(a.this()?, dtype.unwrap_or(b.dtype(a.this()?)))?;
    let vector = if b.ty(x).rank() == 0 { unsqueeze(b, x, 0)? } else { x };
    let result = b.op(op(a.axis("dim", b.ty(vector).rank())?), &[vector])?;
    b.reshape(result, &b.shape(x))
}

/// Whether `flag` asks for the operand's own statistics, as a layer without running ones does even
/// in eval mode. With running ones it would update them, by `momentum`.
fn own_statistics(a: &Args, flag: &str) -> Result<bool> {
    let (is_set, _momentum) = (a.get(flag)?, a.get::<f64>("momentum")?);
    let is_tracking = a.optional("running_mean")?.or(a.optional("running_var")?).is_some();
    if is_set && is_tracking { Err(in_training_mode()) } else { Ok(is_set) }
}

fn by_running_statistics(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mean, variance) = (a.tensor("running_mean")?, a.tensor("running_var")?);
    let ty = b.ty(mean).clone();
    let scale = a.optional("weight")?.map_or_else(|| b.full(1, &ty), Ok)?;
    let bias = a.optional("bias")?.map_or_else(|| b.full(0, &ty), Ok)?;
    let epsilon = a.real("eps")?;
    b.op(Normalization::BatchNormalization { epsilon }, &[a.this()?, scale, bias, mean, variance])
}

/// With the batch axis moved behind the channels, each channel is a group of one sample.
fn by_batch_statistics(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let channels_first = b.swap_axes(a.this()?, 0, 1)?;
    let sample = unsqueeze(b, channels_first, 0)?;
    let result = group_norm(b, a, sample, b.size(sample, 1)?)?;
    let result = b.reshape(result, &b.shape(channels_first))?;
    b.swap_axes(result, 0, 1)
}

fn group_norm(b: &mut Builder, a: &Args, x: ValueId, groups: usize) -> Result<ValueId> {
    let operands = with_affine(b, a, x)?;
    b.op(Normalization::GroupNormalization { groups, epsilon: a.real("eps")? }, &operands)
}

fn layer_norm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (axis, operands) = (first_normalized(b, a)?, with_affine(b, a, a.this()?)?);
    b.op(Normalization::LayerNormalization { axis, epsilon: a.real("eps")? }, &operands)
}

fn rms_norm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (dtype, first) = (b.dtype(a.this()?), first_normalized(b, a)?);
    let x = b.widen(a.this()?)?;
    let machine = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let squares = b.mul(x, x)?;
    let axes = (first..b.ty(x).rank()).collect();
    let mean = b.op(Reduction::ReduceMean { axes, keep: true }, &[squares])?;
    let padded = b.with(BinaryOp::Add, mean, a.get::<Option<f64>>("eps")?.unwrap_or(machine))?;
    let factor = b.op(Activation::Rsqrt, &[padded])?;
    let mut result = b.mul(x, factor)?;
    if let Some(weight) = a.optional("weight")? {
        let weight = Operand::Tensor(weight).to(b, b.dtype(x))?;
        result = b.mul(result, weight)?;
    }
    b.cast(result, dtype)
}

/// The first of the last axes, which must have the `normalized_shape`.
fn first_normalized(b: &Builder, a: &Args) -> Result<usize> {
    let (ty, last) = (b.ty(a.this()?), a.get::<Vec<usize>>("normalized_shape")?);
    ensure!(ty.shape.ends_with(&last), "{ty} does not end in {}", Dims(&last));
    Ok(ty.rank() - last.len())
}

/// `x`, then the scale and the bias as far as they are needed.
fn with_affine(b: &mut Builder, a: &Args, x: ValueId) -> Result<Vec<ValueId>> {
    Ok(match (a.optional("weight")?, a.optional("bias")?) {
        (None, Some(bias)) => vec![x, b.full(1, &b.ty(bias).clone())?, bias],
        (scale, bias) => [x].into_iter().chain(scale).chain(bias).collect(),
    })
}

/// `result`, then the two statistics of this shape that PyTorch saves for the gradient.
fn with_statistics(
    b: &mut Builder,
    a: &Args,
    result: ValueId,
    shape: Vec<usize>,
) -> Result<Vec<ValueId>> {
    let ty = TensorType::new(b.dtype(result), shape);
    Ok(vec![result, a.unused(b, 1, "mean", ty.clone())?, a.unused(b, 2, "deviation", ty)?])
}

/// `v · g / ‖v‖`, with the norm over every axis but `dim`; or over all of them for a `dim` of -1.
fn weight_norm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (given, gain) = (a.this()?, a.tensor("g")?);
    let (dtype, rank) = (b.dtype(given), b.ty(given).rank());
    ensure!(
        dtype.is_float() && b.dtype(gain) == dtype,
        "cannot scale {} by {}",
        b.ty(given),
        b.ty(gain)
    );
    let kept = if a.get::<i64>("dim")? == -1 { None } else { Some(a.axis("dim", rank)?) };
    let axes: Vec<_> = (0..rank).filter(|&axis| Some(axis) != kept).collect();
    let (v, gain) = (b.widen(given)?, b.widen(gain)?);
    let squares = b.mul(v, v)?;
    let total = b.reduce(ReduceOp::Sum, squares, &axes)?;
    let norm = b.unary(UnaryOp::Sqrt, total)?;
    let factor = b.div(gain, norm)?;
    let result = b.mul(v, factor)?;
    b.cast(result, dtype)
}
