//! `Resize` and `Upsample`, one axis after another.

mod coordinates;
mod filter;
mod integers;

use poptile_graph::{DType, Range, Result, Scalar, ValueId, ensure, invalid};
use poptile_ir::composite::{Alignment, Interpolation, Resampling};
use poptile_ir::{BinaryOp, Builder, UnaryOp};

use self::coordinates::{Stretch, Transform};
use self::filter::{Filter, Kernel, Rounding};
use crate::ops::axes::axes_or_all;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("Resize", 10, resize), op("Upsample", 1, upsample)];

/// The form before opset 11, which has only a mode and scales.
fn upsample(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let scales = match a.opset() {
        ..7 => vec![1.0, 1.0, a.attribute("height_scale")?, a.attribute("width_scale")?],
        _ => a.moved(b, "scales", 1, 9)?.ok_or_else(|| invalid!("the scales are missing"))?,
    };
    let is_linear =
        a.choice("mode", &[("nearest", false), ("linear", true), ("bilinear", true)])?;
    let x = a.input(0)?;
    let stretches = by_scales(b, x, &axes_or_all(None, b.ty(x).rank())?, &scales)?;
    let kernel = if is_linear { Kernel::Linear } else { Kernel::Nearest(Rounding::Inwards) };
    let filter = Filter { kernel, antialias: false, exclude_outside: false };
    apply(b, x, stretches, Transform::Asymmetric, filter, 0.0)
}

fn resize(b: &mut Builder, a: &Args) -> Result<ValueId> {
    if a.opset() < 11 {
        return upsample(b, a);
    }
    let x = a.input(0)?;
    let axes = axes_or_all(a.maybe("axes")?, b.ty(x).rank())?;
    let given = |index| a.optional(index).filter(|&value| b.ty(value).elements() > 0);
    let (region, transform) = (given(1), Transform::read(a)?);
    let policies = [
        ("stretch", None),
        ("not_larger", Some(f32::min as fn(f32, f32) -> f32)),
        ("not_smaller", Some(f32::max)),
    ];
    let policy = a.choice("keep_aspect_ratio_policy", &policies)?;
    let mut stretches = match (given(2), given(3)) {
        (Some(_), None) => by_scales(b, x, &axes, &a.known::<Vec<f64>>(b, 2)?)?,
        (None, Some(_)) => by_sizes(b, x, &axes, &a.known::<Vec<usize>>(b, 3)?, policy)?,
        _ => return Err(invalid!("needs either scales or sizes")),
    };
    if let Some(region) = region.filter(|_| transform == Transform::Crop) {
        let suits = b.shape(region) == [2 * axes.len()];
        ensure!(suits, "{} is not a start and an end for {} axes", b.ty(region), axes.len());
        let region = b.cast(region, DType::F32)?;
        for (i, stretch) in stretches.iter_mut().enumerate() {
            let mut bound = |i| b.slice(region, 0, Range::dense(i, 1));
            stretch.region = Some([bound(i)?, bound(axes.len() + i)?]);
        }
    }
    apply(b, x, stretches, transform, Filter::read(a)?, a.or("extrapolation_value", 0.0)?)
}

fn by_scales(b: &Builder, x: ValueId, axes: &[usize], scales: &[f64]) -> Result<Vec<Stretch>> {
    ensure!(
        scales.len() == axes.len(),
        "there are {} scales for {} axes",
        scales.len(),
        axes.len()
    );
    ensure!(
        scales.iter().all(|scale| scale.is_normal() && *scale > 0.0),
        "a scale is not positive"
    );
    let stretch = |(&axis, &scale): (&usize, &f64)| {
        // In `f32`, 10 elements by 0.7 are 7. With more precision they would be 6.
        let (from, scale) = (b.ty(x).shape[axis], scale as f32);
        let to = if scale == 1.0 { from } else { (from as f32 * scale) as usize };
        Stretch { axis, from, to, scale, region: None }
    };
    Ok(axes.iter().zip(scales).map(stretch).collect())
}

/// `policy` chooses the one scale of all axes, if they are to keep their proportions.
fn by_sizes(
    b: &Builder,
    x: ValueId,
    axes: &[usize],
    sizes: &[usize],
    policy: Option<fn(f32, f32) -> f32>,
) -> Result<Vec<Stretch>> {
    ensure!(sizes.len() == axes.len(), "there are {} sizes for {} axes", sizes.len(), axes.len());
    let stretch = |(&axis, &to): (&usize, &usize)| {
        let from = b.ty(x).shape[axis];
        let scale = if from == to { 1.0 } else { to as f32 / from as f32 };
        Stretch { axis, from, to, scale, region: None }
    };
    let mut stretches: Vec<_> = axes.iter().zip(sizes).map(stretch).collect();
    if let Some(scale) = policy.and_then(|pick| stretches.iter().map(|s| s.scale).reduce(pick)) {
        for stretch in &mut stretches {
            stretch.to = (stretch.from as f32 * scale).round() as usize;
            stretch.scale = scale;
        }
    }
    Ok(stretches)
}

fn apply(
    b: &mut Builder,
    x: ValueId,
    mut stretches: Vec<Stretch>,
    transform: Transform,
    filter: Filter,
    outside: f64,
) -> Result<ValueId> {
    // Scales that change no size leave the tensor as it is, as in ONNX Runtime.
    if stretches.iter().all(|s| s.from == s.to && s.region.is_none()) {
        return Ok(x);
    }
    stretches.retain(|s| s.from != s.to || s.scale != 1.0 || s.region.is_some());
    ensure!(stretches.iter().all(|stretch| stretch.from > 0), "cannot resize an empty axis");
    if let Some(op) = composite(b, x, &stretches, transform, filter) {
        return b.op(op, &[x]);
    }
    let (dtype, picks) = (b.dtype(x), matches!(filter.kernel, Kernel::Nearest(_)));
    let sums = if dtype.is_float() { dtype.accumulator() } else { DType::F64 };
    let mut axes = Vec::new();
    for stretch in &stretches {
        axes.push((stretch.axis, transform.coordinates(b, stretch)?));
    }
    let is_plain = matches!(filter.kernel, Kernel::Linear) && !filter.antialias;
    let mut y = x;
    if is_plain && dtype.is_integer() && axes.len() <= integers::MAX_AXES {
        y = integers::interpolate(b, x, &axes)?;
    } else {
        y = if picks { y } else { b.cast(y, sums)? };
        for (stretch, &(_, at)) in stretches.iter().zip(&axes) {
            y = filter.sample(b, y, stretch, at)?;
        }
    }
    let mut masks = Vec::new();
    for (stretch, (_, at)) in stretches.iter().zip(axes) {
        if stretch.region.is_some() {
            let is_before = b.with(BinaryOp::Less, at, 0)?;
            let is_after = b.with(BinaryOp::Greater, at, stretch.from as i64 - 1)?;
            let is_outside = b.binary(BinaryOp::Or, is_before, is_after)?;
            let ones = vec![1; b.ty(x).rank() - 1 - stretch.axis];
            masks.push(b.reshape(is_outside, &[vec![stretch.to], ones].concat())?);
        }
    }
    y = masks.into_iter().try_fold(y, |y, is_outside| b.masked(y, is_outside, outside))?;
    if !picks && !dtype.is_float() {
        y = b.unary(UnaryOp::Round, y)?;
        y = b.clamp(y, Scalar::lowest(dtype), Scalar::highest(dtype))?;
    }
    b.cast(y, dtype)
}

/// The IR's own op, for the usual enlargements of a field by powers of two. Elsewhere PyTorch's
/// rounding of coordinates, which that op has, could choose other elements.
fn composite(
    b: &Builder,
    x: ValueId,
    stretches: &[Stretch],
    transform: Transform,
    filter: Filter,
) -> Option<Resampling> {
    let (mode, alignment) = match (filter.kernel, transform) {
        (Kernel::Nearest(Rounding::Down | Rounding::Inwards), Transform::Asymmetric) => {
            (Interpolation::Floor, Alignment::Origin)
        }
        (Kernel::Linear, Transform::HalfPixel | Transform::PytorchHalfPixel) => {
            (Interpolation::Linear, Alignment::Edges)
        }
        _ => return None,
    };
    let mut sizes = b.shape(x).get(2..)?.to_vec();
    for stretch in stretches {
        let is_exact = [2.0, 4.0, 8.0, 16.0].contains(&stretch.scale);
        *sizes.get_mut(stretch.axis.checked_sub(2).filter(|_| is_exact)?)? = stretch.to;
    }
    let scales = vec![0.0.into(); sizes.len()];
    b.dtype(x).is_float().then_some(Resampling::Resize {
        sizes,
        scales,
        mode,
        alignment,
        antialias: false,
    })
}
