//! Triangular systems.

use poptile_graph::{DType, Result, ValueId, ensure};

use super::Solver;
use super::matrices::{
    block, diagonal, identity_like, mask, numbers, outer, part, product, sizes, square, transposed,
    zeros,
};
use super::orientation::Orientation;
use crate::BinaryOp::{And, Equal, Greater, GreaterOrEqual, Less, LessOrEqual};
use crate::{Backward, Builder, LoopInputs, LoopOutputs, Pads, ReduceOp, UnaryOp};

/// The most rows of a system that is not solved in blocks.
const LARGEST_BY_ROWS: usize = 16;

/// Which part of a square matrix is read.
#[derive(Clone, Copy)]
pub(super) struct Triangle {
    upper: bool,
    unit: bool,
}

pub(super) const LOWER: Triangle = Triangle { upper: false, unit: false };
pub(super) const UPPER: Triangle = Triangle { upper: true, unit: false };
pub(super) const UNIT_LOWER: Triangle = Triangle { upper: false, unit: true };

impl Triangle {
    /// `a⁻¹ · x`
    pub fn solve(self, b: &mut Builder, a: ValueId, x: ValueId) -> Result<ValueId> {
        b.op(Solver::TriangularSolve { upper: self.upper, unit: self.unit }, &[a, x])
    }

    /// `a⁻ᵀ · x`
    pub fn solve_transposed(self, b: &mut Builder, a: ValueId, x: ValueId) -> Result<ValueId> {
        let a = transposed(b, a)?;
        Triangle { upper: !self.upper, ..self }.solve(b, a, x)
    }

    /// `x · a⁻ᵀ`
    pub fn divide_by_transposed(self, b: &mut Builder, x: ValueId, a: ValueId) -> Result<ValueId> {
        let x = transposed(b, x)?;
        let solution = self.solve(b, a, x)?;
        transposed(b, solution)
    }

    /// That part of `x`, and zeros elsewhere.
    fn part(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let op = match (self.upper, self.unit) {
            (true, true) => Less,
            (true, false) => LessOrEqual,
            (false, true) => Greater,
            (false, false) => GreaterOrEqual,
        };
        part(b, x, op)
    }
}

pub(super) fn solve(b: &mut Builder, x: &[ValueId], upper: bool, unit: bool) -> Result<ValueId> {
    let ([count, side], [systems, rows, _]) = (square(b, x[0])?, sizes(b, x[1])?);
    let suits = [count, side] == [systems, rows] && b.dtype(x[0]) == b.dtype(x[1]);
    ensure!(suits, "cannot solve {} for {}", b.ty(x[0]), b.ty(x[1]));
    match side {
        _ if b.ty(x[1]).elements() == 0 => Ok(x[1]),
        ..=LARGEST_BY_ROWS => substitute(b, x[0], x[1], Triangle { upper, unit }),
        _ => solve_in_blocks(b, x[0], x[1], Triangle { upper, unit }),
    }
}

/// Finds one row of the solution in each round. The rows that are yet to be found hold zeros.
fn substitute(b: &mut Builder, a: ValueId, x: ValueId, triangle: Triangle) -> Result<ValueId> {
    let [_, side, columns] = sizes(b, x)?;
    let layout = Orientation { is_transposed: side > columns };
    // Column `j` of these has what round `j` needs for each row of the solution.
    let factors = Triangle { unit: true, ..triangle }.part(b, a)?;
    let (factors, is_current) = (transposed(b, factors)?, mask(b, a, Equal)?);
    let mut scanned = vec![
        layout.sequence(b, factors, 2)?,
        layout.sequence(b, is_current, 2)?,
        layout.sequence(b, x, 1)?,
    ];
    if !triangle.unit {
        let pivots = diagonal(b, a)?;
        scanned.push(layout.sequence(b, pivots, 1)?);
    }
    let start = b.zeros_like(x)?;
    let operands = LoopInputs { carried: &[layout.turn(b, start)?], fixed: &[], scanned: &scanned };
    let results = b.repeat(side, triangle.upper, operands, |b, round| {
        let (solution, items) = (round.carried[0], round.scanned);
        let terms = b.mul(solution, items[0])?;
        let known = b.reduce(ReduceOp::Sum, terms, &[layout.axis(1)])?;
        let rest = b.sub(items[2], known)?;
        let row = items.get(3).map_or(Ok(rest), |&pivot| b.div(rest, pivot))?;
        Ok(LoopOutputs { carried: vec![b.select(items[1], row, solution)?], stacked: Vec::new() })
    })?;
    layout.turn(b, results.carried[0])
}

/// Inverts all the blocks on the diagonal at once. A block of rows then takes two products.
fn solve_in_blocks(b: &mut Builder, a: ValueId, x: ValueId, triangle: Triangle) -> Result<ValueId> {
    let [count, side, columns] = sizes(b, x)?;
    // There is a round for each row of a block, and one of about twice the cost for each block.
    let width = (2 * side).isqrt().next_multiple_of(8);
    let blocks = side.div_ceil(width);
    let (whole, added) = (blocks * width, [0, blocks * width - side]);
    let a = triangle.part(b, a)?;
    let (a, x) = (b.pad(a, Pads(vec![added; 2]), 0)?, b.pad(x, Pads(vec![added, [0, 0]]), 0)?);
    let (row, is_diagonal) = (numbers(b, whole, 1)?, mask(b, a, Equal)?);
    let is_added = b.with(GreaterOrEqual, row, side as i64)?;
    let is_added = b.binary(And, is_added, is_diagonal)?;
    let a = b.masked(a, is_added, 1)?;

    let grid = b.reshape(a, &[count, blocks, width, blocks, width])?;
    let (block_row, block_column) =
        (b.counting(blocks, DType::F32, 3)?, b.counting(blocks, DType::F32, 1)?);
    let is_own = b.binary(Equal, block_row, block_column)?;
    let own = b.only_where(is_own, grid)?;
    let own = b.reduce(ReduceOp::Sum, own, &[3])?;
    let own = b.reshape(own, &[count * blocks, width, width])?;
    let identity = identity_like(b, own)?;
    let inverses = substitute(b, own, identity, triangle)?;

    let mut by_block = |x: ValueId, columns: usize| {
        let x = b.reshape(x, &[count, blocks, width, columns])?;
        b.swap_axes(x, 0, 1)
    };
    let [a, x, inverses] = [by_block(a, whole)?, by_block(x, columns)?, by_block(inverses, width)?];
    let scanned = &[a, x, inverses, b.reshape(is_own, &[blocks, blocks, 1, 1])?];
    let carried = &[zeros(b, x, &[count, blocks, width, columns])?];
    let operands = LoopInputs { carried, fixed: &[], scanned };
    let results = b.repeat(blocks, triangle.upper, operands, |b, round| {
        let (solution, items) = (round.carried[0], round.scanned);
        let so_far = b.regroup(solution, 1..3, &[whole])?;
        let known = product(b, items[0], so_far)?;
        let rest = b.sub(items[1], known)?;
        let rows = product(b, items[2], rest)?;
        let rows = b.regroup(rows, 1..1, &[1])?;
        Ok(LoopOutputs { carried: vec![b.select(items[3], rows, solution)?], stacked: Vec::new() })
    })?;
    let solution = b.regroup(results.carried[0], 1..3, &[whole])?;
    block(b, solution, 0..side, 0..columns)
}

pub(super) fn gradient(
    b: &mut Builder,
    g: &Backward,
    upper: bool,
    unit: bool,
) -> Result<[ValueId; 2]> {
    let triangle = Triangle { upper, unit };
    let of_right = triangle.solve_transposed(b, g.operands[0], g.gradient())?;
    let negated = b.unary(UnaryOp::Neg, of_right)?;
    let of_matrix = outer(b, negated, g.results[0])?;
    Ok([triangle.part(b, of_matrix)?, of_right])
}
