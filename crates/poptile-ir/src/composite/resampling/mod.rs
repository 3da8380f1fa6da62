//! Resizing and sampling between elements.
//!
//! Element `i` of an axis lies at coordinate `i`. Coordinates are computed in `f32`, or in `f64` for
//! an `f64` operand, with the roundings that PyTorch makes: they decide which elements are read.

mod filter;
pub(super) mod grid;
mod resize;

use poptile_graph::{Result, Scalar, ValueId, named_attribute};

use super::Indexing;
use crate::{Builder, ReduceOp};

composites! {
    /// Resizing and sampling between elements.
    Resampling:

    /// Brings the last axes to `sizes`, one after another. An element of the result is `1 / scale`
    /// from the next, where a scale of 0 stands for the ratio of the sizes. With `antialias`, the
    /// filter widens to that distance, and is cut off at the edges rather than repeating them.
    Resize { sizes: Vec<usize>, scales: Vec<Scalar>, mode: Interpolation, alignment: Alignment, antialias: bool },
        1..=1, Own => resize::resize;
    /// `(x[n, c, field...], grid[n, points..., axes])`, giving `[n, c, points...]`. The grid lists
    /// the last axis first. Its -1 and 1 are the field's outer edges, or with `align_corners` the
    /// middles of its outer elements.
    GridSample { mode: Interpolation, outside: Outside, align_corners: bool },
        2..=2, Float => grid::sample;
    /// `theta[n, axes, axes + 1]` to `[n, field..., axes]`: the grid that it maps a field's own to.
    AffineGrid { field: Vec<usize>, align_corners: bool }, 1..=1, Float => grid::affine;
}

/// How the value at a coordinate is made of the elements around it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Interpolation {
    /// The element at or before it.
    Floor,
    /// The nearest element. A tie goes up in `Resize`, and to the even one in `GridSample`.
    Nearest,
    /// The line through two elements.
    Linear,
    /// Keys' cubic over four elements, with `a` of -0.75; or of -0.5 when antialiased.
    Cubic,
    /// Lanczos' filter of three lobes, which is only antialiased.
    Lanczos,
}
named_attribute!(Interpolation: Floor, Nearest, Linear, Cubic, Lanczos);

/// The coordinate of element `i` of a resized axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Alignment {
    /// `i / scale`
    Origin,
    /// `(i + 0.5) / scale - 0.5`
    Edges,
    /// `(i + 0.5) / scale`
    Middles,
    /// The first and the last elements stay where they are, whatever the scale.
    Corners,
}
named_attribute!(Alignment: Origin, Edges, Middles, Corners);

/// What lies outside a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outside {
    /// Zeros.
    Zeros,
    /// The nearest element.
    Border,
    /// The field, mirrored again and again at -1 and 1.
    Reflection,
}
named_attribute!(Outside: Zeros, Border, Reflection);

/// Replaces `axis` by `count` sums over the elements at `indices[taps, count]`, each times its
/// weight, and without those that are skipped.
pub(super) fn sum_of_taps(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    indices: ValueId,
    weights: Option<ValueId>,
    is_skipped: Option<ValueId>,
) -> Result<ValueId> {
    // With the axis first, all the others are one row of a table, and share its index.
    let (table, ones) = (b.swap_axes(x, 0, axis)?, vec![1; b.ty(x).rank() - 1]);
    let mut taps = b.op(Indexing::Gather { axis: 0 }, &[table, indices])?;
    if let Some(is_skipped) = is_skipped {
        let is_skipped = b.regroup(is_skipped, 2..2, &ones)?;
        taps = b.masked(taps, is_skipped, 0)?;
    }
    if let Some(weights) = weights {
        let weights = b.regroup(weights, 2..2, &ones)?;
        taps = b.mul(taps, weights)?;
    }
    let sums = if b.size(taps, 0)? == 1 { taps } else { b.reduce(ReduceOp::Sum, taps, &[0])? };
    let sums = b.regroup(sums, 0..1, &[])?;
    b.swap_axes(sums, 0, axis)
}
