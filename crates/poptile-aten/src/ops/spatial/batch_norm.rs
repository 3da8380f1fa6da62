//! Batch and instance normalization, which may keep running statistics.

use poptile_graph::{DType, Result, TensorType, ValueId, ensure};
use poptile_ir::composite::{Activation, Normalization, Reduction};
use poptile_ir::{BinaryOp, Builder, ChipOp, Collective, Group, Op};

use super::normalization::{group_norm, parameter, saved, with_affine};
use crate::ops::{Args, Entry, many, op};

pub(crate) const OPS: &[Entry] = &[
    op(
        "batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, \
         Tensor? running_var, bool training, float momentum, float eps, bool ~cudnn_enabled)",
        batch_norm,
    )
    .updating(),
    many(
        "native_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, \
         Tensor? running_var, bool training, float momentum, float eps)",
        by_flag,
    )
    .updating(),
    many(
        "_native_batch_norm_legit(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, \
         Tensor running_var, bool training, float momentum, float eps)",
        by_flag,
    )
    .updating(),
    many(
        "_native_batch_norm_legit(Tensor input, Tensor? weight, Tensor? bias, bool training, \
         float ~momentum, float eps)",
        |b, a| {
            ensure!(a.get("training")?, "there are no running statistics to use");
            let (result, moments) = by_batch_statistics(b, a)?;
            Ok([&[result][..], &saved(b, a, moments, parameter(a)?)?].concat())
        },
    ),
    many(
        "_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias, \
         Tensor running_mean, Tensor running_var, float ~momentum, float eps)",
        inference,
    ),
    many(
        "_batch_norm_with_update(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, \
         Tensor running_var, float momentum, float eps)",
        |b, a| training(b, a).and_then(|results| with_reserve(b, results)),
    )
    .updating(),
    many(
        "_batch_norm_no_update(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, \
         Tensor? running_var, float ~momentum, float eps)",
        |b, a| inference(b, a).and_then(|results| with_reserve(b, results)),
    ),
    op(
        "instance_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, \
         Tensor? running_var, bool use_input_stats, float momentum, float eps, \
         bool ~cudnn_enabled)",
        instance_norm,
    )
    .updating(),
];

/// What Python's capture makes of `nn.SyncBatchNorm`.
pub(crate) const INTERNAL: &[Entry] = &[op(
    "poptile.sync_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, \
     Tensor? running_var, float momentum, float eps, int replicas)",
    across_replicas,
)
.updating()];

/// Unlike the native forms, it passes on an empty input of any shape.
fn batch_norm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    if b.ty(a.this()?).elements() > 0 {
        return Ok(by_flag(b, a)?[0]);
    }
    for name in ["weight", "bias", "running_mean", "running_var"] {
        // It has the same results as for any other input, which a counted batch relies on.
        if let Some(running) = a.optional(name)?.filter(|_| name.starts_with("running"))
            && a.get("training")?
        {
            a.update(name, running)?;
        }
    }
    for name in ["training", "momentum", "eps"] {
        a.real(name)?;
    }
    a.this()
}

fn by_flag(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    a.real("momentum")?;
    if a.get("training")? { training(b, a) } else { inference(b, a) }
}

/// Adds the workspace that only cuDNN fills.
fn with_reserve(b: &mut Builder, mut results: Vec<ValueId>) -> Result<Vec<ValueId>> {
    results.push(b.full(0, &TensorType::new(DType::U8, [0]))?);
    Ok(results)
}

/// The result, and two saved statistics that are empty.
fn inference(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (mean, variance) = (a.tensor("running_mean")?, a.tensor("running_var")?);
    let ty = b.ty(mean).clone();
    let scale = a.optional("weight")?.map_or_else(|| b.full(1, &ty), Ok)?;
    let bias = a.optional("bias")?.map_or_else(|| b.full(0, &ty), Ok)?;
    let op = Normalization::BatchNormalization { epsilon: a.real("eps")? };
    let result = b.op(op, &[a.this()?, scale, bias, mean, variance])?;
    let empty = b.full(0, &TensorType::new(ty.dtype, [0]))?;
    Ok(vec![result, empty, empty])
}

fn by_batch_statistics(b: &mut Builder, a: &Args) -> Result<(ValueId, [ValueId; 2])> {
    let op = Normalization::BatchNormalizationTraining { epsilon: a.real("eps")? };
    let operands = with_affine(b, a, a.this()?)?;
    let [result, mean, variance] = b.op_with_results(op, &operands)?;
    let mut detached = |moment| b.op(Activation::StopGradient, &[moment]);
    Ok((result, [detached(mean)?, detached(variance)?]))
}

/// The result, and the two saved statistics.
fn training(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (result, moments) = by_batch_statistics(b, a)?;
    let shape = b.shape(result);
    track(b, a, moments, shape[0] * shape[2..].iter().product::<usize>())?;
    let like = a.optional("running_mean")?.unwrap_or(parameter(a)?);
    Ok([&[result][..], &saved(b, a, moments, like)?].concat())
}

/// In training mode, by the statistics of the batches of so many replicas in a row.
fn across_replicas(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, count) = (a.this()?, a.get::<usize>("replicas")?);
    let (shape, replicas) = (b.shape(x), Group::consecutive(count));
    ensure!(shape.len() >= 2, "the input must have an axis of channels");
    let mean_of_all = |b: &mut Builder, own: ValueId| {
        let sum =
            b.op(Op::Chip(ChipOp::Collective { op: Collective::AllReduce, replicas }), &[own])?;
        b.with(BinaryOp::Div, sum, count as f64)
    };
    let axes = (0..shape.len()).filter(|&axis| axis != 1).collect();
    let [own_mean, own_variance] = b.op_with_results(Normalization::Moments { axes }, &[x])?;
    let mean = mean_of_all(b, own_mean)?;
    // The spread about the common mean is that about the replica's own, and the distance of the two.
    let distance = b.sub(own_mean, mean)?;
    let squared = b.mul(distance, distance)?;
    let spread = b.add(own_variance, squared)?;
    let variance = mean_of_all(b, spread)?;
    let moments = [b.reshape(mean, &shape[1..2])?, b.reshape(variance, &shape[1..2])?];

    let mut detached = |moment| b.op(Activation::StopGradient, &[moment]);
    let tracked = [detached(moments[0])?, detached(moments[1])?];
    let values = shape[0] * shape[2..].iter().product::<usize>();
    track(b, a, tracked, values.saturating_mul(count))?;
    let ty = b.ty(moments[0]).clone();
    let scale = a.optional("weight")?.map_or_else(|| b.full(1, &ty), Ok)?;
    let bias = a.optional("bias")?.map_or_else(|| b.full(0, &ty), Ok)?;
    let operands = [x, scale, bias, moments[0], moments[1]];
    b.op(Normalization::BatchNormalization { epsilon: a.real("eps")? }, &operands)
}

fn instance_norm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    a.real("momentum")?;
    if !a.get::<bool>("use_input_stats")? {
        return Ok(inference(b, a)?[0]);
    }
    let x = a.this()?;
    let (shape, result) = (b.shape(x), group_norm(b, a, x, b.size(x, 1)?)?);
    // The shape that the group norm works in, so that the two share their moments.
    let by_group = b.reshape(x, &[&shape[..2], &[1], &shape[2..]].concat())?;
    let by_group = b.op(Activation::StopGradient, &[by_group])?;
    let axes: Vec<_> = (2..=shape.len()).collect();
    let over_batch = Reduction::ReduceMean { axes: [&[0], &axes[..]].concat(), keep: false };
    let [mean, variance] = b.op_with_results(Normalization::Moments { axes }, &[by_group])?;
    let moments = [b.op(over_batch.clone(), &[mean])?, b.op(over_batch, &[variance])?];
    track(b, a, moments, shape[2..].iter().product())?;
    Ok(result)
}

/// Moves the running statistics, if there are any, towards the mean and the unbiased variance of
/// `count` values. An empty input leaves them alone.
fn track(b: &mut Builder, a: &Args, moments: [ValueId; 2], count: usize) -> Result<()> {
    let (names, momentum) = (["running_mean", "running_var"], a.get::<f64>("momentum")?);
    for (name, moment) in names.into_iter().zip(moments) {
        let Some(running) = a.optional(name)? else { continue };
        let ty = b.ty(running).clone();
        let suits = ty.dtype.is_float() && ty.shape == b.shape(moment);
        ensure!(suits, "`{name}` is {ty}, but must have a float for each channel");
        if b.ty(a.this()?).elements() == 0 {
            a.update(name, running)?;
            continue;
        }
        let mut share = b.scalar(momentum, b.dtype(moment))?;
        if name == "running_var" {
            // Folding makes this one constant, unless the count depends on data.
            share = b.with(BinaryOp::Mul, share, count as f64)?;
            share = b.with(BinaryOp::Div, share, count as f64 - 1.0)?;
        }
        let new = b.mul(moment, share)?;
        let old = b.cast(running, b.dtype(moment))?;
        let old = b.with(BinaryOp::Mul, old, 1.0 - momentum)?;
        let blend = b.add(old, new)?;
        a.update(name, b.cast(blend, ty.dtype)?)?;
    }
    Ok(())
}
