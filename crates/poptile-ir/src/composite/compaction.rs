//! Finding the elements that remain of a tensor. The positions come first in a result that has room
//! for all, and the last result says how many there are.

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure, invalid};

use super::{Indexing, Ordering, Reduction};
use crate::BinaryOp::{And, Equal, Max, NotEqual, Or, Rem, Sub};
use crate::{Builder, LoopInputs, LoopOutputs, Pads, ReduceOp};

composites! {
    /// The elements that remain. Positions and numbers are `i64`.
    Compaction:

    /// `(mask[n])`: the positions of the true elements, followed by any others; and their number.
    TruePositions, 1..=1, Own => true_positions;
    /// `(x, mask[n])`: the slices across `axis` at those positions; and their number.
    Compress { axis: usize }, 2..=2, Own => compress;
    /// `(rows[n, k], [is_present[n, 1]])`: where each distinct row first occurs, in the order of the
    /// rows' values; which of those each row is; how often each occurs; and their number. With
    /// `consecutive`, only neighbours are compared, and they keep their order. NaN equals nothing.
    /// The rows that are absent must come last.
    Distinct { consecutive: bool }, 1..=2, Own => distinct;
}

/// The longest axis that is compacted by a scatter and a lookup. Those send each index to many tiles,
/// which on a longer axis costs more than the exchange for each bit of its length that [`shifted`] takes.
const SCATTERED: usize = 1 << 15;

impl Builder<'_> {
    /// A matrix with a row for each slice of `x` across `axis`.
    pub fn slices_as_rows(&mut self, x: ValueId, axis: usize) -> Result<ValueId> {
        let (size, mut order) = (self.size(x, axis)?, Vec::from_iter(0..self.ty(x).rank()));
        order[..=axis].rotate_right(1);
        let slices = self.transpose(x, &order)?;
        self.reshape(slices, &[size, self.ty(slices).shape[1..].iter().product()])
    }

    /// The coordinates of row-major `positions` in a tensor of `shape`, one tensor for each axis. A
    /// scalar counts as a vector.
    pub fn unravel(&mut self, positions: ValueId, shape: &[usize]) -> Result<Vec<ValueId>> {
        let (mut rest, mut coordinates) = (positions, Vec::new());
        for &size in shape.iter().skip(1).rev() {
            // Where an axis is empty, every position is padding.
            let size = self.scalar(size as i64, DType::I64)?;
            let size = self.with(Max, size, 1)?;
            coordinates.push(self.binary(Rem, rest, size)?);
            rest = self.div(rest, size)?;
        }
        Ok([rest].into_iter().chain(coordinates.into_iter().rev()).collect())
    }
}

/// The chip adds and moves `i32` at several times the rate of `i64`.
fn counter(size: usize) -> DType {
    i32::try_from(size).map_or(DType::I64, |_| DType::I32)
}

/// For each element of the vector `flags`, the position of the last true one among the true ones, or
/// 0 before the first. Also how many there are.
fn turns(b: &mut Builder, flags: ValueId) -> Result<[ValueId; 2]> {
    let ones = b.cast(flags, counter(b.size(flags, 0)?))?;
    let so_far = b.op(Reduction::CumSum { axis: 0 }, &[ones])?;
    let (turns, count) = (b.with(Sub, so_far, 1)?, b.reduce(ReduceOp::Sum, ones, &[0])?);
    let count = b.reshape(count, &[])?;
    Ok([b.with(Max, turns, 0)?, b.cast(count, DType::I64)?])
}

/// For each position, the sum of those `numbers` that go there and whose flag is true.
fn collected(
    b: &mut Builder,
    numbers: ValueId,
    flags: ValueId,
    places: ValueId,
) -> Result<ValueId> {
    let numbers = b.cast(numbers, b.dtype(places))?;
    let (zeros, numbers) = (b.zeros_like(places)?, b.only_where(flags, numbers)?);
    let scatter = Indexing::ReduceIntoSlices { axis: 0, op: ReduceOp::Sum };
    let sums = b.op(scatter, &[zeros, places, numbers])?;
    b.cast(sums, DType::I64)
}

fn length_of(b: &Builder, mask: ValueId) -> Result<usize> {
    let ty = b.ty(mask);
    ensure!(ty.dtype == DType::Bool && ty.rank() == 1, "{ty} is not a vector of bool");
    Ok(ty.shape[0])
}

fn true_positions(b: &mut Builder, x: &[ValueId]) -> Result<[ValueId; 2]> {
    let size = length_of(b, x[0])?;
    let (positions, [turns, count]) = (b.iota(size)?, turns(b, x[0])?);
    if size <= SCATTERED {
        return Ok([collected(b, positions, x[0], turns)?, count]);
    }
    let (distances, _) = shifted(b, x[0], turns, None)?;
    let distances = b.cast(distances, DType::I64)?;
    Ok([b.add(positions, distances)?, count])
}

fn compress(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<[ValueId; 2]> {
    let size = length_of(b, x[1])?;
    ensure!(
        b.size(x[0], axis)? == size,
        "{} is no mask for axis {axis} of {}",
        b.ty(x[1]),
        b.ty(x[0])
    );
    if size <= SCATTERED {
        let [positions, count] = true_positions(b, &x[1..])?;
        return Ok([b.op(Indexing::Gather { axis }, &[x[0], positions])?, count]);
    }
    let [turns, count] = turns(b, x[1])?;
    Ok([shifted(b, x[1], turns, Some((x[0], axis)))?.1.unwrap_or(x[0]), count])
}

/// Moves each true element of `mask` to its turn, by the bits of that distance from the lowest up. In
/// that order no two ever meet. It gives the distance that each has come, or 0 where there is none, and
/// moves the slices of a tensor across an axis with them.
fn shifted(
    b: &mut Builder,
    mask: ValueId,
    turns: ValueId,
    mut along: Option<(ValueId, usize)>,
) -> Result<(ValueId, Option<ValueId>)> {
    let size = b.size(mask, 0)?;
    let positions = b.counting(size, b.dtype(turns), 0)?;
    let distances = b.sub(positions, turns)?;
    let mut distances = b.only_where(mask, distances)?;
    for step in (0..usize::BITS).map(|bit| 1 << bit).take_while(|&step| step < size) {
        let later = |b: &mut Builder, x, axis| {
            let rest = b.slice(x, axis, Range::dense(step, size - step))?;
            let after = vec![[0, 0]; b.ty(x).rank() - 1 - axis];
            b.pad(rest, Pads([vec![[0, step]], after].concat()), 0)
        };
        let moves = |b: &mut Builder, distances| {
            let bit = b.with(And, distances, step as i64)?;
            b.with(NotEqual, bit, 0)
        };
        let coming = later(b, distances, 0)?;
        let (arrives, leaves) = (moves(b, coming)?, moves(b, distances)?);
        let staying = b.masked(distances, leaves, 0)?;
        distances = b.select(arrives, coming, staying)?;
        if let Some((x, axis)) = &mut along {
            let (arrives, coming) = (b.along(arrives, *x, *axis)?, later(b, *x, *axis)?);
            *x = b.select(arrives, coming, *x)?;
        }
    }
    Ok((distances, along.map(|(x, _)| x)))
}

fn distinct(b: &mut Builder, x: &[ValueId], consecutive: bool) -> Result<[ValueId; 4]> {
    let &[size, _] = &b.ty(x[0]).shape[..] else {
        return Err(invalid!("{} is not a matrix", b.ty(x[0])));
    };
    let (positions, all) = (b.iota(size)?, TensorType::new(DType::Bool, [size]));
    let is_present = match x.get(1) {
        Some(&flags) => b.reshape(flags, &[size])?,
        None => b.full(true, &all)?,
    };
    let (mut order, mut rows) = (positions, x[0]);
    if !consecutive {
        order = sorted(b, rows, positions)?;
        if x.len() > 1 {
            order = sorted_again(b, order, is_present, true)?;
        }
        rows = picked(b, rows, order)?;
    }
    let before = b.with(Sub, positions, 1)?;
    let before = b.with(Max, before, 0)?;
    let before = picked(b, rows, before)?;
    let differences = b.binary(NotEqual, rows, before)?;
    let differs = b.op(Reduction::ReduceMax { axes: vec![1], keep: false }, &[differences])?;
    let is_first = b.with(Equal, positions, 0)?;
    let is_new = b.binary(Or, differs, is_first)?;
    let is_new = b.binary(And, is_new, is_present)?;
    let ([groups, count], one) = (turns(b, is_new)?, b.scalar(1, DType::I64)?);
    let places = b.cast(order, b.dtype(groups))?;
    let inverse = collected(b, groups, is_present, places)?;
    Ok([
        collected(b, order, is_new, groups)?,
        inverse,
        collected(b, one, is_present, groups)?,
        count,
    ])
}

fn picked(b: &mut Builder, x: ValueId, positions: ValueId) -> Result<ValueId> {
    b.op(Indexing::Gather { axis: 0 }, &[x, positions])
}

/// The order of the rows, from a stable sort by each column, the last one first.
fn sorted(b: &mut Builder, rows: ValueId, positions: ValueId) -> Result<ValueId> {
    let [size, width] = [b.size(rows, 0)?, b.size(rows, 1)?];
    if width == 1 {
        let keys = b.reshape(rows, &[size])?;
        return b.op(Ordering::ArgSort { axis: 0, descending: false }, &[keys]);
    }
    let scanned = &[b.swap_axes(rows, 0, 1)?];
    let operands = LoopInputs { carried: &[positions], scanned, ..LoopInputs::default() };
    let results = b.repeat(width, true, operands, |b, given| {
        let carried = vec![sorted_again(b, given.carried[0], given.scanned[0], false)?];
        Ok(LoopOutputs { carried, ..LoopOutputs::default() })
    })?;
    Ok(results.carried[0])
}

/// `order`, sorted by the `keys` of the rows that it names. Ties keep their places.
fn sorted_again(
    b: &mut Builder,
    order: ValueId,
    keys: ValueId,
    descending: bool,
) -> Result<ValueId> {
    let keys = picked(b, keys, order)?;
    let moves = b.op(Ordering::ArgSort { axis: 0, descending }, &[keys])?;
    picked(b, order, moves)
}
