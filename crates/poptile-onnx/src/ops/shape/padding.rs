//! Adding elements at the ends of axes, and taking them off.

use poptile_graph::{Range, Result, ValueId, ViewOp, ensure, invalid, unsupported};
use poptile_ir::composite::Padding;
use poptile_ir::{Builder, CoreOp, Pads};

use crate::ops::axes::axes_or_all;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("Pad", 2, pad), op("CenterCropPad", 18, crop_or_pad)];

/// Takes the negative `amounts` off `x`, and gives what is then left to add.
fn cropped(b: &mut Builder, x: ValueId, amounts: &[[i64; 2]]) -> Result<(ValueId, Pads)> {
    let axis = |(&size, &[before, after]): (&usize, &[i64; 2])| {
        let total = (size as i64).checked_add(before).and_then(|sum| sum.checked_add(after));
        let total = total.filter(|&total| total >= 0);
        let total =
            total.ok_or_else(|| invalid!("cannot pad {size} elements by {before} and {after}"))?;
        let [start, cut] = [before, after].map(|amount| amount.min(0).unsigned_abs() as usize);
        Ok(match size.saturating_sub(start).saturating_sub(cut) {
            0 => (Range::dense(0, 0), [total as usize, 0]),
            kept => {
                (Range::dense(start, kept), [before, after].map(|amount| amount.max(0) as usize))
            }
        })
    };
    let (ranges, pads) = b.ty(x).shape.iter().zip(amounts).map(axis).collect::<Result<_>>()?;
    Ok((b.view(x, ViewOp::Slice(ranges))?, Pads(pads)))
}

fn pad(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let given: Vec<i64> =
        a.moved(b, "pads", 1, 11)?.ok_or_else(|| invalid!("no pads are given"))?;
    let axes = axes_or_all(a.maybe_known(b, 3)?, b.ty(x).rank())?;
    ensure!(given.len() == 2 * axes.len(), "{} pads do not suit {} axes", given.len(), axes.len());
    let mut amounts = vec![[0, 0]; b.ty(x).rank()];
    for (index, &axis) in axes.iter().enumerate() {
        amounts[axis] = [given[index], given[index + axes.len()]];
    }
    let (x, pads) = cropped(b, x, &amounts)?;
    let (value, number) = (a.optional(2), if a.opset() < 11 { a.or("value", 0.0)? } else { 0.0 });
    match (a.or("mode", "constant")?, value) {
        ("constant", None) => b.pad(x, pads, number),
        ("constant", Some(value)) => with_value(b, a, x, pads, value),
        ("reflect", _) => b.op(Padding::ReflectPad { pads }, &[x]),
        ("edge", _) => b.op(Padding::EdgePad { pads }, &[x]),
        ("wrap", _) => b.op(Padding::WrapPad { pads }, &[x]),
        (mode, _) => Err(unsupported!("mode `{mode}` is not supported")),
    }
}

/// The value is data, so it is compiled in only if it is a constant.
fn with_value(
    b: &mut Builder,
    a: &Args,
    x: ValueId,
    pads: Pads,
    value: ValueId,
) -> Result<ValueId> {
    let value = b.reshape(value, &[])?;
    let constant = a.constant(b, value).filter(|tensor| !tensor.dtype().is_complex());
    if let Some(number) = constant.and_then(|tensor| tensor.scalars().next()) {
        return b.pad(x, pads, number);
    }
    let (shape, ranges) = pads.around(&b.shape(x));
    let ground = b.broadcast(value, &shape)?;
    b.op(CoreOp::UpdateSlice { ranges }, &[ground, x])
}

/// An odd element is added to, or taken from, the end.
fn crop_or_pad(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, sizes): (_, Vec<usize>) = (a.input(0)?, a.known(b, 1)?);
    let axes = axes_or_all(a.maybe("axes")?, b.ty(x).rank())?;
    ensure!(sizes.len() == axes.len(), "{} sizes do not suit {} axes", sizes.len(), axes.len());
    let mut amounts = vec![[0, 0]; b.ty(x).rank()];
    for (axis, size) in axes.into_iter().zip(sizes) {
        let change = size as i64 - b.size(x, axis)? as i64;
        amounts[axis] = [change / 2, change - change / 2];
    }
    let (x, pads) = cropped(b, x, &amounts)?;
    b.pad(x, pads, 0)
}
