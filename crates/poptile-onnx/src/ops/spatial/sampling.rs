//! Sampling a field at the points of a grid.

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::Builder;
use poptile_ir::composite::{Interpolation, Outside, Resampling};

use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("GridSample", 16, sample),
    op("com.microsoft.GridSample", 1, sample),
    op("AffineGrid", 20, affine),
];

fn sample(b: &mut Builder, a: &Args) -> Result<ValueId> {
    use {Interpolation::*, Outside::*};
    let [linear, cubic] =
        if a.opset() < 20 { ["bilinear", "bicubic"] } else { ["linear", "cubic"] };
    let mode = a.choice("mode", &[(linear, Linear), ("nearest", Nearest), (cubic, Cubic)])?;
    let outsides = [("zeros", Zeros), ("border", Border), ("reflection", Reflection)];
    let (outside, align_corners) =
        (a.choice("padding_mode", &outsides)?, a.or("align_corners", false)?);
    // The grid may be of another float type than the field.
    let (x, grid) = (a.input(0)?, a.input(1)?);
    ensure!(b.dtype(x).is_float(), "is not supported for {}", b.dtype(x));
    let wide = b.widen(x)?;
    let grid = b.cast(grid, b.dtype(wide))?;
    let samples = b.op(Resampling::GridSample { mode, outside, align_corners }, &[wide, grid])?;
    b.cast(samples, b.dtype(x))
}

fn affine(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (theta, size): (_, Vec<usize>) = (a.input(0)?, a.known(b, 1)?);
    let suits = size.len() > 2 && size[0] == b.size(theta, 0)?;
    ensure!(suits, "the size {size:?} does not suit {}", b.ty(theta));
    let (field, align_corners) = (size[2..].to_vec(), a.or("align_corners", false)?);
    b.op(Resampling::AffineGrid { field, align_corners }, &[theta])
}
