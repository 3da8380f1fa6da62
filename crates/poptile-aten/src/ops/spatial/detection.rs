//! The ops of object detectors.

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure};
use poptile_ir::composite::{Compaction, Detection};
use poptile_ir::{Builder, Pads};

use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("torchvision.nms(Tensor dets, Tensor scores, float iou_threshold)", suppress).selecting(),
    op(
        "torchvision.roi_align(Tensor input, Tensor rois, float spatial_scale, int pooled_height, \
         int pooled_width, int sampling_ratio, bool aligned)",
        align,
    ),
    many(
        "torchvision.roi_pool(Tensor input, Tensor rois, float spatial_scale, int pooled_height, \
         int pooled_width)",
        |b, a| {
            let op = Detection::RoiPool { bins: bins(a)?, scale: a.real("spatial_scale")? };
            let operands = regions(b, a)?;
            b.op_with_results::<2>(op, &operands).map(Vec::from)
        },
    ),
    op(
        "torchvision.deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, \
         Tensor bias, int stride_h, int stride_w, int pad_h, int pad_w, int dilation_h, \
         int dilation_w, int groups, int offset_groups, bool use_mask)",
        convolve,
    ),
];

fn suppress(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (boxes, scores) = (a.tensor("dets")?, a.tensor("scores")?);
    ensure!(b.ty(scores).rank() == 1, "the scores are {}, not a vector", b.ty(scores));
    let threshold: f64 = a.get("iou_threshold")?;
    // torchvision compares in `f64`. An `f32` is above a number if it is above its rounding down.
    let nearest = threshold as f32;
    let below = if f64::from(nearest) > threshold { nearest.next_down() } else { nearest };
    let threshold = match b.dtype(boxes) {
        DType::F64 => b.scalar(threshold, DType::F64)?,
        _ => b.scalar(f64::from(below), DType::F32)?,
    };
    let all = b.full(true, &TensorType::new(DType::Bool, b.shape(scores)))?;
    let [order, kept] =
        b.op_with_results(Detection::NonMaxSuppression, &[boxes, scores, all, threshold])?;
    let [positions, count] = b.op_with_results(Compaction::Compress { axis: 0 }, &[order, kept])?;
    a.select(count, [(0, 0)]);
    Ok(positions)
}

/// Each row of `rois` is the position of an image, and then a box. Under autocast they may have
/// another dtype than the images.
fn regions(b: &mut Builder, a: &Args) -> Result<[ValueId; 3]> {
    let (x, rois) = (a.this()?, a.tensor("rois")?);
    let suits = b.dtype(rois).is_float() && matches!(b.ty(rois).shape[..], [_, 5]);
    ensure!(suits, "the regions are {}, but must be rows of five floats", b.ty(rois));
    let images = b.slice(rois, 1, Range::dense(0, 1))?;
    let images = b.regroup(images, 1..2, &[])?;
    Ok([x, b.slice(rois, 1, Range::dense(1, 4))?, b.cast(images, DType::I64)?])
}

fn bins(a: &Args) -> Result<Vec<usize>> {
    Ok(vec![a.get("pooled_height")?, a.get("pooled_width")?])
}

fn align(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let operands = regions(b, a)?;
    let op = Detection::RoiAlign {
        bins: bins(a)?,
        scale: a.real("spatial_scale")?,
        samples: usize::try_from(a.get::<i64>("sampling_ratio")?).unwrap_or(0),
        aligned: a.get("aligned")?,
        greatest: false,
    };
    b.op(op, &operands)
}

fn convolve(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let mut operands = vec![a.this()?, a.tensor("weight")?, a.tensor("bias")?, a.tensor("offset")?];
    operands.extend(a.get::<bool>("use_mask")?.then_some(a.tensor("mask")?));
    let op = Detection::DeformConv {
        strides: vec![a.get("stride_h")?, a.get("stride_w")?],
        dilations: vec![a.get("dilation_h")?, a.get("dilation_w")?],
        pads: Pads::symmetric(&[a.get("pad_h")?, a.get("pad_w")?]),
        groups: a.get("groups")?,
        offset_groups: a.get("offset_groups")?,
    };
    b.op(op, &operands)
}
