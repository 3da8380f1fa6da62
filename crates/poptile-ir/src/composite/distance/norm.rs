//! The norm of any order.

use poptile_graph::{Result, Scalar, ValueId};

use crate::BinaryOp::{Equal, NotEqual, Or, Pow};
use crate::UnaryOp::{Abs, Sign, Sqrt};
use crate::composite::Reduction;
use crate::{Backward, Builder, ReduceOp};

pub(super) fn norm(
    b: &mut Builder,
    x: &[ValueId],
    axes: Vec<usize>,
    keep: bool,
    order: Scalar,
) -> Result<ValueId> {
    let (x, order) = (x[0], order.to_f64());
    let sizes = axes.iter().map(|&axis| b.size(x, axis)).collect::<Result<Vec<_>>>()?;
    let sum = |b: &mut Builder, x| b.op(Reduction::ReduceSum { axes: axes.clone(), keep }, &[x]);
    if order == 0.0 {
        let counted = b.with(NotEqual, x, 0)?;
        let counted = b.cast(counted, b.dtype(x))?;
        return sum(b, counted);
    }
    // The norm of one element is its magnitude, even if its power overflows.
    let is_single = sizes.iter().all(|&size| size == 1);
    if order == 2.0 && !is_single {
        let squares = b.mul(x, x)?;
        let total = sum(b, squares)?;
        return b.unary(Sqrt, total);
    }
    let magnitudes = b.unary(Abs, x)?;
    if order == 1.0 || is_single || (order > 0.0 && sizes.contains(&0)) {
        sum(b, magnitudes)
    } else if order == f64::INFINITY {
        b.op(Reduction::ReduceMax { axes, keep }, &[magnitudes])
    } else if order == f64::NEG_INFINITY {
        b.op(Reduction::ReduceMin { axes, keep }, &[magnitudes])
    } else {
        let powers = b.with(Pow, magnitudes, order)?;
        let total = sum(b, powers)?;
        b.with(Pow, total, 1.0 / order)
    }
}

/// `sign x · (|x| / y)^(order - 1)`, which counts as 0 where `x` or the norm `y` is.
pub(super) fn gradient(
    b: &mut Builder,
    g: &Backward,
    axes: Vec<usize>,
    _keep: bool,
    order: Scalar,
) -> Result<[Option<ValueId>; 1]> {
    let (x, order) = (g.operands[0], order.to_f64());
    let mut kept = b.shape(x);
    axes.iter().for_each(|&axis| kept[axis] = 1);
    let (y, dy) = (b.reshape(g.results[0], &kept)?, b.reshape(g.gradient(), &kept)?);
    let (sign, magnitudes) = (b.unary(Sign, x)?, b.unary(Abs, x)?);
    let is_null = b.with(Equal, y, 0)?;
    let slopes = match order {
        0.0 => return Ok([None]),
        1.0 => sign,
        2.0 => {
            let ratios = b.div(x, y)?;
            b.masked(ratios, is_null, 0)?
        }
        // The elements that hold the extreme share its gradient.
        _ if order.is_infinite() => {
            let (is_equal, is_nan) = (b.binary(Equal, magnitudes, y)?, b.binary(NotEqual, x, x)?);
            let is_extreme = b.binary(Or, is_equal, is_nan)?;
            let mask = b.cast(is_extreme, b.dtype(x))?;
            let count = b.reduce(ReduceOp::Sum, mask, &axes)?;
            let shares = b.div(mask, count)?;
            b.mul(sign, shares)?
        }
        _ => {
            let (ratios, is_zero) = (b.div(magnitudes, y)?, b.with(Equal, x, 0)?);
            let powers = b.with(Pow, ratios, order - 1.0)?;
            let is_flat = if order < 1.0 { b.binary(Or, is_zero, is_null)? } else { is_null };
            let powers = b.masked(powers, is_flat, 0)?;
            b.mul(sign, powers)?
        }
    };
    Ok([Some(b.mul(dy, slopes)?)])
}
