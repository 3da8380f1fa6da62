//! The modes of `interpolate`, and sampling at a grid.

use poptile_graph::{DType, Dims, Result, Scalar, ValueId, ensure, invalid, unsupported};
use poptile_ir::Builder;
use poptile_ir::composite::{Alignment, Interpolation, Outside, Resampling};

use self::Mode::{Antialiased, Nearest, NearestExact, Smooth};
use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::{Args, Entry, op};

/// The overload that takes sizes, with a scale for each axis; or the one that takes either.
macro_rules! upsample {
    ($name:literal, $axes:literal, $align:literal, $mode:expr, $($scale:literal),+) => {
        op(
            concat!(
                $name, "(Tensor self, int[", $axes, "] output_size", $align,
                $(", float? ", $scale, "=None",)+ ")"
            ),
            |b, a| by_sizes(b, a, $mode, &[$($scale),+]),
        )
    };
    ($name:literal, $axes:literal, $align:literal, $mode:expr) => {
        op(
            concat!($name, "(Tensor input, int[]? output_size", $align, ", float[]? scale_factors)"),
            |b, a| by_sizes_or_scales(b, a, $mode, $axes),
        )
    };
}

macro_rules! grid_sampler {
    ($name:literal, $ranks:expr) => {
        op(
            concat!(
                $name,
                "(Tensor input, Tensor grid, int interpolation_mode, int padding_mode, ",
                "bool align_corners)"
            ),
            |b, a| sample(b, a, &$ranks),
        )
        .with(RowMajor)
    };
}

/// Both overloads of each resizing op, and then the other entries.
macro_rules! entries {
    ($($name:literal, $axes:literal, $align:literal, $mode:expr, [$($scale:literal),+];)*
        [$($other:expr,)*]) => {
        &[
            $(
                upsample!($name, $axes, $align, $mode),
                upsample!($name, $axes, $align, $mode, $($scale),+),
            )*
            $($other,)*
        ]
    };
}

pub(crate) const OPS: &[Entry] = entries! {
    "upsample_nearest1d", 1, "", Nearest, ["scales"];
    "upsample_nearest2d", 2, "", Nearest, ["scales_h", "scales_w"];
    "upsample_nearest3d", 3, "", Nearest, ["scales_d", "scales_h", "scales_w"];
    "_upsample_nearest_exact1d", 1, "", NearestExact, ["scales"];
    "_upsample_nearest_exact2d", 2, "", NearestExact, ["scales_h", "scales_w"];
    "_upsample_nearest_exact3d", 3, "", NearestExact, ["scales_d", "scales_h", "scales_w"];
    "upsample_linear1d", 1, ", bool align_corners", Smooth(Interpolation::Linear), ["scales"];
    "upsample_bilinear2d", 2, ", bool align_corners", Smooth(Interpolation::Linear),
        ["scales_h", "scales_w"];
    "upsample_trilinear3d", 3, ", bool align_corners", Smooth(Interpolation::Linear),
        ["scales_d", "scales_h", "scales_w"];
    "upsample_bicubic2d", 2, ", bool align_corners", Smooth(Interpolation::Cubic),
        ["scales_h", "scales_w"];
    "_upsample_bilinear2d_aa", 2, ", bool align_corners", Antialiased(Interpolation::Linear),
        ["scales_h", "scales_w"];
    "_upsample_bicubic2d_aa", 2, ", bool align_corners", Antialiased(Interpolation::Cubic),
        ["scales_h", "scales_w"];
    "_upsample_lanczos2d_aa", 2, ", bool align_corners", Antialiased(Interpolation::Lanczos),
        ["scales_h", "scales_w"];
    [
        grid_sampler!("grid_sampler", [4, 5]),
        grid_sampler!("grid_sampler_2d", [4]),
        grid_sampler!("grid_sampler_3d", [5]),
        op("affine_grid_generator(Tensor theta, int[] size, bool align_corners)", affine_grid)
            .with(AnyLayout),
    ]
};

/// PyTorch has a kernel of its own for images whose new height and width add up to at most this.
/// It picks other elements than the general one does.
const SMALL_IMAGE: usize = 128;

#[derive(Clone, Copy)]
enum Mode {
    Nearest,
    NearestExact,
    Smooth(Interpolation),
    Antialiased(Interpolation),
}

/// The sizes of the axes after the batch and the channels.
fn field(b: &Builder, a: &Args, axes: usize) -> Result<Vec<usize>> {
    let ty = b.ty(a.this()?);
    ensure!(
        ty.rank() == axes + 2 && !ty.shape[1..].contains(&0),
        "cannot resize {axes} axes of {ty}"
    );
    Ok(ty.shape[2..].to_vec())
}

fn by_sizes(b: &mut Builder, a: &Args, mode: Mode, scales: &[&str]) -> Result<ValueId> {
    let scale = |name: &&str| Ok(a.get::<Option<f64>>(name)?.unwrap_or(0.0));
    resize(b, a, mode, a.get("output_size")?, scales.iter().map(scale).collect::<Result<_>>()?)
}

fn by_sizes_or_scales(b: &mut Builder, a: &Args, mode: Mode, axes: usize) -> Result<ValueId> {
    match (a.get("output_size")?, a.get::<Option<Vec<f64>>>("scale_factors")?) {
        (Some(sizes), None) => resize(b, a, mode, sizes, vec![0.0; axes]),
        (None, Some(scales)) if scales.len() == axes => {
            let pairs = field(b, a, axes)?.into_iter().zip(&scales);
            let sizes = pairs.map(|(length, scale)| (length as f64 * scale) as usize).collect();
            resize(b, a, mode, sizes, scales)
        }
        _ => Err(invalid!("either {axes} sizes or {axes} scale factors must be given")),
    }
}

/// A scale that is not positive stands for the ratio of the sizes.
fn resize(
    b: &mut Builder,
    a: &Args,
    mode: Mode,
    sizes: Vec<usize>,
    scales: Vec<f64>,
) -> Result<ValueId> {
    let (x, field) = (a.this()?, field(b, a, scales.len())?);
    ensure!(sizes.len() == field.len(), "cannot resize {} to {}", Dims(&field), Dims(&sizes));
    let dtype = b.dtype(x);
    ensure!(dtype.is_float() || dtype == DType::U8, "is not defined for {dtype}");
    let is_small =
        matches!(sizes[..], [height, width] if height.saturating_add(width) <= SMALL_IMAGE);
    let (interpolation, alignment) = match mode {
        Nearest => (Interpolation::Floor, Alignment::Origin),
        NearestExact if is_small => (Interpolation::Floor, Alignment::Middles),
        NearestExact => (Interpolation::Nearest, Alignment::Edges),
        _ if dtype == DType::U8 => {
            return Err(unsupported!("interpolating u8 is not supported; convert it to a float"));
        }
        Smooth(filter) | Antialiased(filter) => {
            (filter, if a.get("align_corners")? { Alignment::Corners } else { Alignment::Edges })
        }
    };
    let scale = |((&length, &count), &given): ((&usize, &usize), &f64)| {
        // Some kernels disregard the scale when the sizes alone look simple.
        let is_disregarded = match mode {
            Nearest => is_small && [length, 2 * length].contains(&count),
            Smooth(Interpolation::Linear) | Antialiased(_) => count == length,
            NearestExact | Smooth(_) => false,
        };
        let scale = if given > 0.0 && !is_disregarded { given } else { 0.0 };
        if dtype == DType::F64 && is_small && interpolation == Interpolation::Floor {
            // That kernel keeps its step in `f32`.
            let step = if scale > 0.0 { 1.0 / scale } else { length as f64 / count as f64 };
            return Scalar::Float(1.0 / f64::from(step as f32));
        }
        Scalar::Float(scale)
    };
    let scales = field.iter().zip(&sizes).zip(&scales).map(scale).collect();
    let antialias = matches!(mode, Antialiased(_));
    b.op(Resampling::Resize { sizes, scales, mode: interpolation, alignment, antialias }, &[x])
}

fn sample(b: &mut Builder, a: &Args, ranks: &[usize]) -> Result<ValueId> {
    use {Interpolation::*, Outside::*};
    let (x, grid) = (a.this()?, a.tensor("grid")?);
    let suits = ranks.contains(&b.ty(x).rank()) && b.dtype(x) == b.dtype(grid);
    ensure!(suits, "cannot sample {} at the grid {}", b.ty(x), b.ty(grid));
    let mode = one_of(a, "interpolation_mode", [Linear, Nearest, Cubic])?;
    let outside = one_of(a, "padding_mode", [Zeros, Border, Reflection])?;
    b.op(
        Resampling::GridSample { mode, outside, align_corners: a.get("align_corners")? },
        &[x, grid],
    )
}

fn one_of<T: Copy>(a: &Args, name: &str, choices: [T; 3]) -> Result<T> {
    choices
        .get(a.get::<usize>(name)?)
        .copied()
        .ok_or_else(|| invalid!("`{name}` must be 0, 1 or 2"))
}

fn affine_grid(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (theta, size) = (a.this()?, a.get::<Vec<usize>>("size")?);
    let suits = (4..=5).contains(&size.len()) && size[0] == b.size(theta, 0)?;
    ensure!(suits, "{} does not map a batch of shape {}", b.ty(theta), Dims(&size));
    let (field, align_corners) = (size[2..].to_vec(), a.get("align_corners")?);
    b.op(Resampling::AffineGrid { field, align_corners }, &[theta])
}
