//! Normalization layers. Statistics are kept in `f32` at the least, whatever `stash_type` allows.

use poptile_graph::{DType, Result, Scalar, ValueId, ensure, unsupported};
use poptile_ir::BinaryOp::{Add, Equal, Mul, Pow};
use poptile_ir::composite::Normalization;
use poptile_ir::{Builder, CoreOp, Pads, ReduceOp, UnaryOp, Window};

use super::repeated;
use crate::ops::axes::{axes, axis};
use crate::ops::pointwise::widened;
use crate::ops::shape::flattened;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    many("BatchNormalization", 6, batch),
    op("InstanceNormalization", 6, |b, a| {
        let op = Normalization::GroupNormalization {
            groups: b.size(a.input(0)?, 1)?,
            epsilon: epsilon(a)?,
        };
        b.op(op, &[a.input(0)?, a.input(1)?, a.input(2)?])
    }),
    // ONNX Runtime had it before the standard did, in opset 17.
    many("LayerNormalization", 1, layer),
    op("GroupNormalization", 18, group),
    op("RMSNormalization", 23, root_mean_square),
    op("LpNormalization", 1, unit_length),
    op("MeanVarianceNormalization", 9, mean_variance),
    op("LRN", 1, local_response),
];

fn epsilon(a: &Args) -> Result<Scalar> {
    Ok(a.or("epsilon", 1e-5)?.into())
}

/// `op` of operands of any float types, computed in `least` or a wider one.
fn mixed(b: &mut Builder, op: Normalization, x: &[ValueId], least: DType) -> Result<Vec<ValueId>> {
    let dtypes: Vec<_> = x.iter().map(|&x| b.dtype(x).accumulator()).chain([least]).collect();
    let mut operands = x.to_vec();
    if dtypes.contains(&DType::F64) {
        operands = x.iter().map(|&x| b.cast(x, DType::F64)).collect::<Result<_>>()?;
    }
    let mut results = b.node(op.into(), &operands, Vec::new())?.to_vec();
    results[0] = b.cast(results[0], b.dtype(x[0]))?;
    Ok(results)
}

fn batch(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let mut x = (0..5).map(|index| a.input(index)).collect::<Result<Vec<_>>>()?;
    let (shape, epsilon, momentum) = (b.shape(x[0]), epsilon(a)?, a.or("momentum", 0.9)?);
    let statistics = b.shape(x[3]);
    let is_training = match a.opset() {
        ..7 => !a.or("is_test", false)?,
        7..14 => (1..5).any(|index| a.wants(index)),
        _ => a.or("training_mode", false)?,
    };
    if a.wants(3) || a.wants(4) {
        return Err(unsupported!(
            "the saved statistics are not supported; export the model for inference"
        ));
    }
    // Without `spatial`, each element of a sample has statistics of its own.
    let is_spatial = a.opset() >= 9 || a.or("spatial", true)?;
    if !shape.is_empty() && (shape.len() == 1 || !is_spatial) {
        x[0] = flattened(b, x[0], 1)?;
        for vector in &mut x[1..] {
            *vector = b.reshape(*vector, &[b.ty(*vector).elements()])?;
        }
    }
    let mut results = match is_training {
        true => {
            mixed(b, Normalization::BatchNormalizationTraining { epsilon }, &x[..3], DType::F32)?
        }
        false => mixed(b, Normalization::BatchNormalization { epsilon }, &x, DType::F32)?,
    };
    results[0] = b.reshape(results[0], &shape)?;
    for (current, &running) in results[1..].iter_mut().zip(&x[3..]) {
        let blend = widened(b, running, |b, running| {
            let current = b.cast(*current, b.dtype(running))?;
            let (kept, added) =
                (b.with(Mul, running, momentum)?, b.with(Mul, current, 1.0 - momentum)?);
            b.add(kept, added)
        })?;
        *current = b.reshape(blend, &statistics)?;
    }
    Ok(results)
}

fn layer(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (x, epsilon, stash) = (a.two_or_three()?, epsilon(a)?, a.or("stash_type", DType::F32)?);
    let rank = b.ty(x[0]).rank();
    let axis = axis(a.or("axis", -1)?, rank)?;
    let mut results = mixed(b, Normalization::LayerNormalization { axis, epsilon }, &x, stash)?;
    if a.wants(1) || a.wants(2) {
        let moments = Normalization::Moments { axes: (axis..rank).collect() };
        let [mean, variance] = b.op_with_results(moments, &x[..1])?;
        let padded = b.with(Add, variance, epsilon)?;
        let inverse = b.unary(UnaryOp::Rsqrt, padded)?;
        results.extend([b.cast(mean, stash)?, b.cast(inverse, stash)?]);
    }
    Ok(results)
}

fn group(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mut x, groups): (_, usize) = (a.two_or_three()?, a.attribute("num_groups")?);
    // Before opset 21, the scale and the bias are of groups.
    if a.opset() < 21 {
        let channels = b.size(x[0], 1)? / groups.max(1);
        for vector in &mut x[1..] {
            *vector = repeated(b, *vector, 0, channels)?;
        }
    }
    let op = Normalization::GroupNormalization { groups, epsilon: epsilon(a)? };
    Ok(mixed(b, op, &x, a.or("stash_type", DType::F32)?)?[0])
}

pub(in crate::ops) fn root_mean_square(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, scale) = (a.input(0)?, a.input(1)?);
    let axis = axis(a.or("axis", -1)?, b.ty(x).rank())?;
    let op = Normalization::RmsNormalization { axis, epsilon: epsilon(a)? };
    let x = if b.dtype(x) == b.dtype(scale) { x } else { b.widen(x)? };
    let y = mixed(b, op, &[x, scale], a.or("stash_type", DType::F32)?)?[0];
    b.cast(y, b.dtype(scale))
}

/// `x / ‖x‖`, or 0. Dividing by the greatest magnitude first keeps the squares in range.
fn unit_length(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, order): (_, i64) = (a.input(0)?, a.or("p", 2)?);
    ensure!(matches!(order, 1 | 2), "`p` must be 1 or 2");
    let axes = [axis(a.or("axis", -1)?, b.ty(x).rank())?];
    widened(b, x, |b, x| {
        let magnitudes = b.unary(UnaryOp::Abs, x)?;
        let greatest = b.reduce(ReduceOp::Max, magnitudes, &axes)?;
        let (is_zero, is_infinite) =
            (b.with(Equal, greatest, 0)?, b.with(Equal, greatest, f64::INFINITY)?);
        let unit = b.masked(greatest, is_infinite, 1)?;
        let x = b.div(x, unit)?;
        let powers = if order == 1 { b.unary(UnaryOp::Abs, x)? } else { b.mul(x, x)? };
        let total = b.reduce(ReduceOp::Sum, powers, &axes)?;
        let norm = if order == 1 { total } else { b.unary(UnaryOp::Sqrt, total)? };
        let quotient = b.div(x, norm)?;
        b.masked(quotient, is_zero, 0)
    })
}

/// `(x - mean) / (deviation + epsilon)`
fn mean_variance(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, given): (_, Vec<i64>) = (a.input(0)?, a.or("axes", vec![0, 2, 3])?);
    let rank = b.ty(x).rank();
    let axes = if given.is_empty() { (0..rank).collect() } else { axes(&given, rank)? };
    widened(b, x, |b, x| {
        let [mean, variance] = b.op_with_results(Normalization::Moments { axes }, &[x])?;
        let (centred, deviation) = (b.sub(x, mean)?, b.unary(UnaryOp::Sqrt, variance)?);
        let padded = b.with(Add, deviation, a.or("epsilon", 1e-9)?)?;
        b.div(centred, padded)
    })
}

/// `x / (bias + alpha · mean(x²))^beta`, with the mean over `size` channels around each.
fn local_response(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, size): (_, usize) = (a.input(0)?, a.attribute("size")?);
    ensure!(size > 0, "`size` must be positive");
    let (channels, shape) = (b.size(x, 1)?, b.shape(x));
    let [before, after] = [(size - 1) / 2, size / 2].map(|reach| reach.min(channels));
    widened(b, x, |b, x| {
        let squares = b.mul(x, x)?;
        let squares = b.reshape(squares, &[shape[0], 1, channels, shape[2..].iter().product()])?;
        let window = Window {
            sizes: vec![before + 1 + after, 1],
            strides: vec![1; 2],
            dilations: vec![1; 2],
        };
        let pads = Pads(vec![[before, after], [0, 0]]);
        let sums = b.op(CoreOp::ReduceWindow { op: ReduceOp::Sum, window, pads }, &[squares])?;
        let sums = b.reshape(sums, &shape)?;
        let scaled = b.with(Mul, sums, a.or("alpha", 1e-4)? / size as f64)?;
        let base = b.with(Add, scaled, a.or("bias", 1.0)?)?;
        let divisor = b.with(Pow, base, a.or("beta", 0.75)?)?;
        b.div(x, divisor)
    })
}
