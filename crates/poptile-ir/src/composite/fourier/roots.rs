//! Tables of roots of unity. Each has a first axis of 2, for the real and the imaginary parts.
//!
//! Exponents are reduced as integers, so a root is as accurate at any length. A small table is a
//! constant. A large one is a product of small ones, since the chip takes thousands of cycles over a sine.

use std::f64::consts::FRAC_PI_2;

use poptile_graph::{DType, Range, Result, Tensor, ValueId, ViewOp};

use crate::Builder;

/// The most roots in a table that is a constant.
const MAX_TABLE: usize = 4096;

/// `w = e^(2πi · step / order)`, whose powers are wanted in `dtype`: `f32` or `f64`.
#[derive(Clone, Copy)]
pub(super) struct Root {
    step: u128,
    order: u128,
    dtype: DType,
}

impl Root {
    /// That of a transform of this length.
    pub fn new(length: usize, inverse: bool, dtype: DType) -> Root {
        let order = length as u128;
        Root { step: if inverse { 1 } else { order - 1 }, order, dtype }
    }

    fn power(self, exponent: usize) -> Root {
        Root { step: self.step * exponent as u128 % self.order, ..self }
    }

    /// Its parts. They come from an angle in the first eighth of a turn, so that the circle's
    /// symmetries hold exactly.
    fn value(self) -> [f64; 2] {
        let (quarters, rest) = (4 * self.step / self.order, 4 * self.step % self.order);
        let angle = FRAC_PI_2 * rest.min(self.order - rest) as f64 / self.order as f64;
        let (sin, cos) = (angle.sin(), angle.cos());
        let (sin, cos) = match (2 * rest).cmp(&self.order) {
            std::cmp::Ordering::Less => (sin, cos),
            std::cmp::Ordering::Equal => (cos, cos),
            std::cmp::Ordering::Greater => (cos, sin),
        };
        [[cos, sin], [-sin, cos], [-cos, -sin], [sin, -cos]][quarters as usize % 4]
    }

    /// `[1, outputs, inputs]`: the real matrix that multiplies element `j` by `scale · w^(j·k)` for
    /// result `k`. Each side has some parts of so many elements.
    pub fn matrix(
        self,
        b: &mut Builder,
        [output_parts, count]: [usize; 2],
        [input_parts, size]: [usize; 2],
        scale: f64,
    ) -> Result<ValueId> {
        let powers: Vec<_> = (0..self.order as usize).map(|i| self.power(i).value()).collect();
        let mut values = Vec::new();
        for (output, k) in grid(output_parts, count) {
            values.extend(grid(input_parts, size).map(|(input, j)| {
                let [cos, sin] = powers[j * k % powers.len()];
                scale * [[cos, -sin], [sin, cos]][output][input]
            }));
        }
        constant(b, self.dtype, &[1, output_parts * count, input_parts * size], &values)
    }

    /// `[2, count]`: `w^j`.
    fn powers(self, b: &mut Builder, count: usize) -> Result<ValueId> {
        let both = self.products(b, 2, count)?;
        let second = b.slice(both, 1, Range::dense(1, 1))?;
        b.reshape(second, &[2, count])
    }

    /// `[2, rows, columns]`: `w^(row · column)`.
    pub fn products(self, b: &mut Builder, rows: usize, columns: usize) -> Result<ValueId> {
        if rows.saturating_mul(columns) <= MAX_TABLE {
            return self.table(b, &[rows, columns], grid(rows, columns).map(|(j, k)| j * k));
        }
        if rows > columns {
            let transposed = self.products(b, columns, rows)?;
            return b.swap_axes(transposed, 1, 2);
        }
        let [coarse, fine] = digits(columns);
        let high = self.power(fine).products(b, rows, coarse)?;
        let high = b.reshape(high, &[2, rows, coarse, 1])?;
        let low = self.products(b, rows, fine)?;
        let low = b.reshape(low, &[2, rows, 1, fine])?;
        let all = times(b, high, low)?;
        let all = b.reshape(all, &[2, rows, coarse * fine])?;
        b.slice(all, 2, Range::dense(0, columns))
    }

    /// `[2, count]`: `w^(j²)`.
    pub fn squares(self, b: &mut Builder, count: usize) -> Result<ValueId> {
        if count <= MAX_TABLE {
            return self.table(b, &[count], (0..count).map(|j| j * j));
        }
        // `(high · fine + low)² = high² · fine² + high · low · 2 · fine + low²`
        let [coarse, fine] = digits(count);
        let high = self.power(fine).power(fine).squares(b, coarse)?;
        let high = b.reshape(high, &[2, coarse, 1])?;
        let (mixed, low) =
            (self.power(2 * fine).products(b, coarse, fine)?, self.squares(b, fine)?);
        let all = times(b, mixed, high)?;
        let all = times(b, all, low)?;
        let all = b.reshape(all, &[2, coarse * fine])?;
        b.slice(all, 1, Range::dense(0, count))
    }

    fn table(
        self,
        b: &mut Builder,
        shape: &[usize],
        exponents: impl Iterator<Item = usize>,
    ) -> Result<ValueId> {
        let (re, im): (Vec<_>, Vec<_>) = exponents.map(|i| self.power(i).value().into()).unzip();
        constant(b, self.dtype, &[&[2], shape].concat(), &[re, im].concat())
    }
}

/// `x` times the complex `factors`, which broadcast along the axes after the first. `x` may have
/// only a real part.
pub(super) fn times(b: &mut Builder, x: ValueId, factors: ValueId) -> Result<ValueId> {
    let ones = |count| vec![1; count];
    let (rank, dtype) = (b.ty(x).rank(), b.dtype(x));
    let factors = b.regroup(factors, 1..1, &ones(rank - b.ty(factors).rank()))?;
    if b.size(x, 0)? == 1 {
        return b.mul(x, factors);
    }
    // `x · re + i·x · im`, where `i·x` has the parts of `x` exchanged and the first negated.
    let (re, im) = (Range::dense(0, 1), Range::dense(1, 1));
    let (re, im) = (b.slice(factors, 0, re)?, b.slice(factors, 0, im)?);
    let signs = constant(b, dtype, &[vec![2], ones(rank - 1)].concat(), &[-1.0, 1.0])?;
    let exchanged = b.view(x, ViewOp::Reverse(vec![0]))?;
    let (along, across) = (b.mul(x, re)?, b.mul(exchanged, im)?);
    let across = b.mul(across, signs)?;
    b.add(along, across)
}

/// Those of a table `[2, count]`.
pub(super) fn conjugates(b: &mut Builder, table: ValueId) -> Result<ValueId> {
    let signs = constant(b, b.dtype(table), &[2, 1], &[1.0, -1.0])?;
    b.mul(table, signs)
}

/// How many values a high and a low digit take, for the numbers below `count`. The low one's base is
/// a power of two, so that it divides the usual lengths.
fn digits(count: usize) -> [usize; 2] {
    let base = count.isqrt().next_power_of_two();
    [count.div_ceil(base), base]
}

/// The positions in a matrix, row by row.
fn grid(rows: usize, columns: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows).flat_map(move |row| (0..columns).map(move |column| (row, column)))
}

fn constant(b: &mut Builder, dtype: DType, shape: &[usize], values: &[f64]) -> Result<ValueId> {
    b.constant(match dtype {
        DType::F64 => Tensor::new(shape, values)?,
        _ => Tensor::new(shape, &Vec::from_iter(values.iter().map(|&value| value as f32)))?,
    })
}

impl Builder<'_> {
    /// `cos(2π · turns · j / period)` in `f64`, for each `j` below `count`. Neither `count` nor
    /// `period` may be 0.
    pub fn cosine_wave(&mut self, count: usize, turns: usize, period: usize) -> Result<ValueId> {
        let root = Root::new(period, true, DType::F64).power(turns);
        let powers = root.powers(self, count)?;
        let cosines = self.slice(powers, 0, Range::dense(0, 1))?;
        self.reshape(cosines, &[count])
    }
}
