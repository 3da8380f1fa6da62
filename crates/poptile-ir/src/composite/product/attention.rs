//! Scaled dot-product attention.
//!
//! The division comes after the product with the values. The expansion's own derivative is then the
//! cheap one: of all the tensors of the size of the scores it needs the powers alone, and since those
//! of a hidden row are 0, so are its gradients.

use poptile_graph::{Result, Scalar, ValueId, ensure};

use super::product;
use crate::BinaryOp::{Equal, Mul};
use crate::composite::Activation;
use crate::{Builder, ReduceOp, UnaryOp};

/// The softmax of the scores, before its division.
struct Exponentials {
    /// What was taken from each row of scores.
    shift: ValueId,
    powers: ValueId,
    /// Each row's sum, or 1 if the row is hidden.
    total: ValueId,
}

fn exponentials(
    b: &mut Builder,
    [query, key]: [ValueId; 2],
    mask: Option<ValueId>,
    scale: Scalar,
) -> Result<Exponentials> {
    let rank = b.ty(key).rank();
    ensure!(rank >= 2 && b.ty(query).rank() >= 2, "the query and the key must be matrices");
    let keys = b.swap_axes(key, rank - 2, rank - 1)?;
    let scores = product(b, query, keys)?;
    let scores = b.with(Mul, scores, scale)?;
    let scores = mask.map_or(Ok(scores), |mask| b.add(scores, mask))?;
    let last = [b.ty(scores).rank() - 1];

    // In a hidden row every score is -inf. Shifting it by 0 makes its powers 0.
    let greatest = b.reduce(ReduceOp::Max, scores, &last)?;
    let greatest = b.op(Activation::StopGradient, &[greatest])?;
    let is_hidden = b.with(Equal, greatest, f64::NEG_INFINITY)?;
    let shift = b.masked(greatest, is_hidden, 0)?;
    let shifted = b.sub(scores, shift)?;
    let powers = b.unary(UnaryOp::Exp, shifted)?;
    let total = b.reduce(ReduceOp::Sum, powers, &last)?;
    Ok(Exponentials { shift, powers, total: b.masked(total, is_hidden, 1)? })
}

pub(super) fn attend(b: &mut Builder, x: &[ValueId], scale: Scalar) -> Result<ValueId> {
    ensure!(b.ty(x[2]).rank() >= 2, "the value must be a matrix");
    let rows = exponentials(b, [x[0], x[1]], x.get(3).copied(), scale)?;
    let mixed = product(b, rows.powers, x[2])?;
    b.div(mixed, rows.total)
}

pub(super) fn weights(b: &mut Builder, x: &[ValueId], scale: Scalar) -> Result<[ValueId; 2]> {
    let rows = exponentials(b, [x[0], x[1]], x.get(2).copied(), scale)?;
    let log_total = b.unary(UnaryOp::Log, rows.total)?;
    let log_total = b.add(log_total, rows.shift)?;
    let shape = b.shape(log_total);
    Ok([b.div(rows.powers, rows.total)?, b.reshape(log_total, &shape[..shape.len() - 1])?])
}
