//! The ops of object detectors.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::Detection;

use crate::ops::{Args, Entry, many};

pub(in crate::ops) const INTERNAL: &[Entry] = &[many(
    // The positions by falling score, and whether each place of that order is kept.
    "poptile.nms_marks(Tensor boxes, Tensor scores, Tensor valid, float iou_threshold)",
    suppress,
)];

fn suppress(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (boxes, threshold): (_, f64) = (a.tensor("boxes")?, a.get("iou_threshold")?);
    // torchvision compares in `f64`. An `f32` is above a number if it is above its rounding down.
    let nearest = threshold as f32;
    let below = if f64::from(nearest) > threshold { nearest.next_down() } else { nearest };
    let threshold = match b.dtype(boxes) {
        DType::F64 => b.scalar(threshold, DType::F64)?,
        _ => b.scalar(f64::from(below), DType::F32)?,
    };
    let operands = [boxes, a.tensor("scores")?, a.tensor("valid")?, threshold];
    b.op_with_results::<2>(Detection::NonMaxSuppression, &operands).map(Vec::from)
}
