//! Loops of a fixed length for samplers, which work on all elements at once.

use poptile_graph::{Result, ValueId};
use poptile_ir::BinaryOp::{Add, Mul};
use poptile_ir::composite::Random;
use poptile_ir::{Builder, Loop, Op};

use super::draw;

/// The first of `operands` after `count` rounds of `body`, which gives the next values of the
/// first few.
pub(super) fn repeated(
    b: &mut Builder,
    count: usize,
    operands: &[ValueId],
    body: impl FnOnce(&mut Builder, &[ValueId]) -> Result<Vec<ValueId>>,
) -> Result<ValueId> {
    let body = b.region(operands, body)?;
    Ok(b.node(Op::Repeat(Loop::times(count)), operands, vec![body])?[0])
}

/// The first `N` of `values`.
pub(super) fn first<const N: usize>(values: &[ValueId]) -> [ValueId; N] {
    std::array::from_fn(|at| values[at])
}

/// `scale · x + offset`
pub(super) fn affine(b: &mut Builder, x: ValueId, scale: f64, offset: f64) -> Result<ValueId> {
    let scaled = b.with(Mul, x, scale)?;
    b.with(Add, scaled, offset)
}

/// Draws of `-log u` for a uniform `u`, with the type of `like`.
pub(super) fn exponential(b: &mut Builder, like: ValueId) -> Result<ValueId> {
    draw(b, Random::RandomExponential { ty: b.ty(like).clone() })
}
