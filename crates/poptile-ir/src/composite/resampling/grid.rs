//! Sampling a field at the points of a grid.

use poptile_graph::{DType, Dims, Range, Result, ValueId, ensure};

use super::{Interpolation, Outside};
use crate::BinaryOp::{Add, And, Greater, GreaterOrEqual, Less, LessOrEqual, Mul, Rem, Sub};
use crate::{Builder, CoreOp, ReduceOp, UnaryOp};

/// The most axes of a field. Each multiplies the number of elements that a point reads.
const MAX_AXES: usize = 4;

/// How coordinates on one axis are found.
#[derive(Clone, Copy)]
struct Axis {
    length: usize,
    outside: Outside,
    align_corners: bool,
    /// PyTorch's kernels for images and for volumes treat a coordinate that is not finite
    /// differently. A volume's clips NaN to the last element, and gives 0 for it among zeros.
    is_volume: bool,
}

impl Axis {
    /// Those of the field of `x[n, c, field...]`.
    fn all(b: &Builder, x: ValueId, outside: Outside, align_corners: bool) -> Result<Vec<Axis>> {
        let field = b.ty(x).shape.get(2..).unwrap_or_default();
        let suits = (1..=MAX_AXES).contains(&field.len()) && !field.contains(&0);
        ensure!(
            suits,
            "cannot sample {}, which must have a field of 1 to {MAX_AXES} axes",
            b.ty(x)
        );
        let axis = |&length| Axis { length, outside, align_corners, is_volume: field.len() > 2 };
        Ok(field.iter().map(axis).collect())
    }

    /// From the grid's -1 to 1, to elements.
    fn coordinates(self, b: &mut Builder, grid: ValueId) -> Result<ValueId> {
        let shifted = b.with(Add, grid, 1)?;
        let scaled = b.with(Mul, shifted, self.extent() / 2.0)?;
        if self.align_corners { Ok(scaled) } else { b.with(Sub, scaled, 0.5) }
    }

    /// The distance from the grid's -1 to its 1.
    fn extent(self) -> f64 {
        (self.length - usize::from(self.align_corners)) as f64
    }

    /// Brings coordinates into the field, unless zeros surround it.
    fn confine(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let mut x = match self.outside {
            Outside::Zeros => return Ok(x),
            Outside::Reflection if self.extent() > 0.0 => self.reflect(b, x)?,
            Outside::Reflection | Outside::Border => x,
        };
        // By selection, which passes no gradient at the bounds, and takes NaN to the first of them.
        let mut bounds = [(Greater, 0), (Less, self.length as i64 - 1)];
        if self.is_volume {
            bounds.reverse();
        }
        for (comparison, bound) in bounds {
            let (is_within, bound) = (b.with(comparison, x, bound)?, b.scalar(bound, b.dtype(x))?);
            x = b.select(is_within, x, bound)?;
        }
        Ok(x)
    }

    fn reflect(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let (mirror, period) = (if self.align_corners { 0.0 } else { -0.5 }, 2.0 * self.extent());
        let offset = b.with(Sub, x, mirror)?;
        let distance = b.unary(UnaryOp::Abs, offset)?;
        let forth = b.with(Rem, distance, period)?;
        let (back, is_forth) =
            (b.number_with(Sub, period, forth)?, b.with(Less, forth, period / 2.0)?);
        let folded = b.select(is_forth, forth, back)?;
        b.with(Add, folded, mirror)
    }

    /// The taps for coordinates of `[n, 1, points]`.
    fn taps(self, b: &mut Builder, mut x: ValueId, mode: Interpolation) -> Result<Taps> {
        // A cubic's taps are confined one by one.
        if mode != Interpolation::Cubic {
            x = self.confine(b, x)?;
        }
        let rounding = if mode == Interpolation::Nearest { UnaryOp::Round } else { UnaryOp::Floor };
        let base = b.unary(rounding, x)?;
        let [mut elements, mut weights] = if mode.taps() == 1 {
            [base, b.full(1, &b.ty(base).clone())?]
        } else {
            let fraction = b.sub(x, base)?;
            mode.around(b, base, fraction)?
        };
        if mode == Interpolation::Cubic {
            elements = self.confine(b, elements)?;
        }
        let is_after_start = b.with(GreaterOrEqual, elements, 0)?;
        let is_before_end = b.with(LessOrEqual, elements, self.length as i64 - 1)?;
        let is_inside = b.binary(And, is_after_start, is_before_end)?;
        if self.is_volume && mode == Interpolation::Linear {
            weights = b.only_where(is_inside, weights)?;
        }
        let elements = b.only_where(is_inside, elements)?;
        Ok(Taps { indices: b.cast(elements, DType::I64)?, is_inside, weights })
    }
}

/// The elements that points read, as `[n, taps, points]`.
#[derive(Clone, Copy)]
struct Taps {
    /// 0 for one outside the field.
    indices: ValueId,
    is_inside: ValueId,
    weights: ValueId,
}

impl Taps {
    fn only(self, b: &mut Builder, tap: usize) -> Result<Taps> {
        let mut one = |all| b.slice(all, 1, Range::dense(tap, 1));
        let Taps { indices, is_inside, weights } = self;
        Ok(Taps { indices: one(indices)?, is_inside: one(is_inside)?, weights: one(weights)? })
    }

    /// Over the axes of `self` and the `next`, which has this `length`.
    fn join(self, b: &mut Builder, next: Taps, length: usize) -> Result<Taps> {
        let starts = b.with(Mul, self.indices, length as i64)?;
        Ok(Taps {
            indices: b.add(starts, next.indices)?,
            is_inside: b.binary(And, self.is_inside, next.is_inside)?,
            weights: b.mul(self.weights, next.weights)?,
        })
    }

    /// `[n, taps, points, c]`: the rows of `table[n, elements, c]`, weighted.
    fn read(self, b: &mut Builder, table: ValueId) -> Result<ValueId> {
        let shape = b.shape(self.indices);
        let indices = b.regroup(self.indices, 1..3, &[shape[1] * shape[2]])?;
        let values = b.op(CoreOp::Lookup, &[table, indices])?;
        let values = b.regroup(values, 1..2, &shape[1..])?;
        let is_inside = b.regroup(self.is_inside, 3..3, &[1])?;
        let (values, weights) =
            (b.only_where(is_inside, values)?, b.regroup(self.weights, 3..3, &[1])?);
        b.mul(values, weights)
    }
}

pub(super) fn sample(
    b: &mut Builder,
    x: &[ValueId],
    mode: Interpolation,
    outside: Outside,
    align_corners: bool,
) -> Result<ValueId> {
    let (input, grid) = (b.ty(x[0]).clone(), b.ty(x[1]).clone());
    let axes = Axis::all(b, x[0], outside, align_corners)?;
    let rank = axes.len();
    let suits = (grid.dtype, grid.rank()) == (input.dtype, input.rank())
        && (grid.shape[0], grid.shape[rank + 1]) == (input.shape[0], rank);
    ensure!(suits, "cannot sample {input} at the grid {grid}");
    let points: usize = grid.shape[1..=rank].iter().product();
    let components = b.reshape(x[1], &[input.shape[0], points, rank])?;
    let components = b.swap_axes(components, 1, 2)?;
    let values = interpolate(b, x[0], &axes, mode, |b, i| {
        let component = b.slice(components, 1, Range::dense(rank - 1 - i, 1))?;
        axes[i].coordinates(b, component)
    })?;
    let values = b.transpose(values, &[0, 3, 1, 2])?;
    b.regroup(values, 2..4, &grid.shape[1..=rank])
}

/// [`interpolate`] by lines, with zeros around the field.
pub(in crate::composite) fn interpolate_linearly(
    b: &mut Builder,
    x: ValueId,
    coordinates: impl Fn(&mut Builder, usize) -> Result<ValueId>,
) -> Result<ValueId> {
    let axes = Axis::all(b, x, Outside::Zeros, false)?;
    interpolate(b, x, &axes, Interpolation::Linear, coordinates)
}

/// `[n, 1, points, c]`: the values of `x[n, c, field...]` at some points. For each axis of the field,
/// `coordinates` gives theirs in elements, as `[n, 1, points]`.
fn interpolate(
    b: &mut Builder,
    x: ValueId,
    axes: &[Axis],
    mode: Interpolation,
    coordinates: impl Fn(&mut Builder, usize) -> Result<ValueId>,
) -> Result<ValueId> {
    // One lookup for each row of taps along the last axis, so that none is much larger than the result.
    let mut rows: Vec<Option<Taps>> = vec![None];
    for (i, axis) in axes.iter().enumerate() {
        let at = coordinates(b, i)?;
        let all = axis.taps(b, at, mode)?;
        let own = match i + 1 < axes.len() {
            true => (0..mode.taps()).map(|tap| all.only(b, tap)).collect::<Result<_>>()?,
            false => vec![all],
        };
        let pairs = rows.iter().flat_map(|row| own.iter().map(move |&own| (row, own)));
        let join = |(row, own): (&Option<Taps>, Taps)| {
            row.map_or(Ok(own), |row| row.join(b, own, axis.length)).map(Some)
        };
        rows = pairs.map(join).collect::<Result<_>>()?;
    }

    let table =
        b.regroup(x, 2..2 + axes.len(), &[axes.iter().map(|axis| axis.length).product()])?;
    let table = b.swap_axes(table, 1, 2)?;
    let mut total = None;
    for row in rows.into_iter().flatten() {
        let terms = row.read(b, table)?;
        total = Some(total.map_or(Ok(terms), |total| b.add(total, terms))?);
    }
    let values = total.expect("a filter has a tap");
    if mode.taps() > 1 { b.reduce(ReduceOp::Sum, values, &[1]) } else { Ok(values) }
}

pub(super) fn affine(
    b: &mut Builder,
    x: &[ValueId],
    field: Vec<usize>,
    align_corners: bool,
) -> Result<ValueId> {
    let (theta, rank) = (b.ty(x[0]).clone(), field.len());
    let suits = theta.rank() == 3 && theta.shape[1..] == [rank, rank + 1];
    ensure!(suits, "{theta} is not a batch of affine maps for a field of {}", Dims(&field));
    let column = |b: &mut Builder, index: usize| {
        let column = b.slice(x[0], 2, Range::dense(index, 1))?;
        b.regroup(column, 1..3, &[vec![1; rank], vec![rank]].concat())
    };
    let mut grid = column(b, rank)?;
    for (i, &length) in field.iter().enumerate() {
        let extent = length.saturating_sub(usize::from(align_corners)).max(1);
        let index = b.counting(length, theta.dtype, 0)?;
        let centred = b.with(Sub, index, (length as f64 - 1.0) / 2.0)?;
        let own = b.with(Mul, centred, 2.0 / extent as f64)?;
        let own = b.regroup(own, 1..1, &vec![1; rank - i])?;
        let direction = column(b, rank - 1 - i)?;
        let term = b.mul(own, direction)?;
        grid = b.add(grid, term)?;
    }
    Ok(grid)
}
