//! The matrix exponential, by scaling and squaring: `exp(a)` is the square of `exp(a / 2)`.

use poptile_graph::{DType, Result, ValueId};

use super::Solver;
use super::matrices::{block, identity_like, joined, nonzero, product, square, transposed};
use crate::BinaryOp::{Div, Greater, Less, Max, Mul, Pow, Sub};
use crate::{Backward, Builder, ReduceOp, UnaryOp};

/// The Taylor series has so many groups of `POWERS` terms.
const GROUPS: usize = 5;
const POWERS: usize = 4;

pub(super) fn exponential(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    match square(b, x[0])? {
        [0, _] | [_, 0] => return Ok(x[0]),
        [_, 1] => return b.unary(UnaryOp::Exp, x[0]),
        _ => {}
    }
    // Up to this norm, the first term that the series leaves out is below the dtype's rounding.
    let reach = if b.dtype(x[0]) == DType::F64 { 1 } else { 3 };
    let (norms, one) = (norm(b, x[0])?, b.scalar(1, b.dtype(x[0]))?);
    let (is_finite, excess) = (b.with(Less, norms, f64::INFINITY)?, b.with(Div, norms, reach)?);
    let excess = b.select(is_finite, excess, one)?;
    let excess = b.with(Max, excess, 1)?;
    let halvings = b.unary(UnaryOp::Log2, excess)?;
    let halvings = b.unary(UnaryOp::Ceil, halvings)?;
    let (scales, nan) = (b.number_with(Pow, 0.5, halvings)?, b.scalar(f64::NAN, b.dtype(x[0]))?);
    let scales = b.select(is_finite, scales, nan)?;
    let small = b.mul(x[0], scales)?;

    let (start, goes_on) = (series(b, small)?, any_positive(b, halvings)?);
    let results = b.repeat_while(goes_on, &[start, halvings], &[], |b, round| {
        let (power, left) = (round.carried[0], round.carried[1]);
        // A matrix that is done might overflow if it were squared again.
        let is_open = b.with(Greater, left, 0)?;
        let open = b.only_where(is_open, power)?;
        let (squared, left) = (product(b, open, open)?, b.with(Sub, left, 1)?);
        Ok((any_positive(b, left)?, vec![b.select(is_open, squared, power)?, left]))
    })?;
    Ok(results[0])
}

/// The greatest sum of magnitudes in a column.
fn norm(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let magnitudes = b.unary(UnaryOp::Abs, x)?;
    let sums = b.reduce(ReduceOp::Sum, magnitudes, &[1])?;
    b.reduce(ReduceOp::Max, sums, &[2])
}

fn any_positive(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let greatest = b.reduce(ReduceOp::Max, x, &[0])?;
    b.with(Greater, greatest, 0)
}

/// Horner's rule in `x^POWERS`, whose coefficients are sums of the lower powers.
fn series(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let mut powers = vec![identity_like(b, x)?, x];
    for below in 1..POWERS {
        powers.push(product(b, powers[below], x)?);
    }
    let mut sum = b.zeros_like(x)?;
    for degree in (0..GROUPS * POWERS).rev() {
        let factorial: f64 = (1..=degree).map(|factor| factor as f64).product();
        let term = b.with(Mul, powers[degree % POWERS], factorial.recip())?;
        sum = b.add(sum, term)?;
        if degree > 0 && degree.is_multiple_of(POWERS) {
            sum = product(b, sum, powers[POWERS])?;
        }
    }
    Ok(sum)
}

/// The upper right block of the exponential of `[[aᵀ, dy], [0, aᵀ]]`. It is linear in `dy`, which
/// goes in at a norm of 1 so that its size adds no squarings.
pub(super) fn gradient(b: &mut Builder, g: &Backward) -> Result<ValueId> {
    let (a, side) = (transposed(b, g.operands[0])?, b.size(g.operands[0], 1)?);
    if side == 0 {
        return Ok(g.gradient());
    }
    let unit = norm(b, g.gradient())?;
    let unit = nonzero(b, unit)?;
    let (direction, zeros) = (b.div(g.gradient(), unit)?, b.zeros_like(a)?);
    let halves = [joined(b, [a, direction], 2)?, joined(b, [zeros, a], 2)?];
    let whole = joined(b, halves, 1)?;
    let whole = b.op(Solver::MatrixExp, &[whole])?;
    let corner = block(b, whole, 0..side, side..2 * side)?;
    b.mul(corner, unit)
}
