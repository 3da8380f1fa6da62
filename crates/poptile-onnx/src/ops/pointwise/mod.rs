//! Ops on single elements.

mod activation;
mod arithmetic;
pub(super) mod conversion;
mod logic;
mod math;

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::{BinaryOp, Builder, Op, UnaryOp};

pub(super) use self::activation::{selu, softsign, swish};
use super::axes::axis;
use super::{Args, Family};

pub(super) const FAMILIES: &[Family] = &[
    ("arithmetic", arithmetic::OPS),
    ("mathematics", math::OPS),
    ("logic and comparison", logic::OPS),
    ("activation", activation::OPS),
    ("conversion", conversion::OPS),
];

/// `formula` of `x`, computed in its accumulator type and rounded once.
pub(super) fn widened(
    b: &mut Builder,
    x: ValueId,
    formula: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let wide = b.widen(x)?;
    let result = formula(b, wide)?;
    b.cast(result, b.dtype(x))
}

/// An IR op of the first input.
fn applied(b: &mut Builder, a: &Args, op: impl Into<Op>) -> Result<ValueId> {
    b.op(op, &[a.input(0)?])
}

fn unary(b: &mut Builder, a: &Args, op: UnaryOp) -> Result<ValueId> {
    b.unary(op, a.input(0)?)
}

fn binary(b: &mut Builder, a: &Args, op: BinaryOp) -> Result<ValueId> {
    let (x, y) = pair(b, a)?;
    b.binary(op, x, y)
}

/// Two inputs that broadcast by NumPy's rule. Before opset 7, `axis` says where the second starts.
fn pair(b: &mut Builder, a: &Args) -> Result<(ValueId, ValueId)> {
    let (x, y) = (a.input(0)?, a.input(1)?);
    if a.opset() >= 7 {
        return Ok((x, y));
    }
    match (a.or("broadcast", false)?, a.maybe("axis")?) {
        (true, Some(start)) if b.ty(y).elements() != 1 => {
            Ok((x, aligned(b, y, x, axis(start, b.ty(x).rank())?)?))
        }
        _ => Ok((x, y)),
    }
}

/// `y`, shaped so that its axes lie along those of `x` from `start` on.
fn aligned(b: &mut Builder, y: ValueId, x: ValueId, start: usize) -> Result<ValueId> {
    let (mut shape, rank) = (b.shape(y), b.ty(x).rank());
    ensure!(start + shape.len() <= rank, "{} does not fit {} at axis {start}", b.ty(y), b.ty(x));
    shape.resize(rank - start, 1);
    b.reshape(y, &shape)
}
