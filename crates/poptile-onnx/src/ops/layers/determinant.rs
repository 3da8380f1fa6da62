//! The determinant, by Gaussian elimination with partial pivoting.

use poptile_graph::{Result, TensorType, ValueId, ensure};
use poptile_ir::BinaryOp::{Equal, Less};
use poptile_ir::composite::{Indexing, Reduction};
use poptile_ir::{Builder, CoreOp, LoopInputs, LoopOutputs, UnaryOp};

use crate::ops::pointwise::widened;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("Det", 11, determinant)];

fn determinant(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let mut outer = b.shape(x);
    let (columns, rows) = (outer.pop(), outer.pop());
    ensure!(rows.is_some() && rows == columns, "{} are not square matrices", b.ty(x));
    let (count, size) = (outer.iter().product(), rows.unwrap_or(0));
    widened(b, x, |b, x| {
        let ones = b.full(1, &TensorType::new(b.dtype(x), [count, 1, 1]))?;
        let (carried, scanned) = (&[b.reshape(x, &[count, size, size])?, ones], &[b.iota(size)?]);
        let results =
            b.repeat(size, false, LoopInputs { carried, fixed: &[], scanned }, eliminate)?;
        b.reshape(results.carried[1], &outer)
    })
}

/// Clears one column of the matrices, and multiplies the products so far by its pivots.
fn eliminate(b: &mut Builder, round: LoopInputs) -> Result<LoopOutputs> {
    let (matrices, step) = (round.carried[0], b.reshape(round.scanned[0], &[1])?);
    let pick = |b: &mut Builder, x, axis| b.op(Indexing::Gather { axis }, &[x, step]);
    let (column, rows) = (pick(b, matrices, 2)?, b.positions(matrices, 1)?);
    let (magnitudes, is_done) = (b.unary(UnaryOp::Abs, column)?, b.binary(Less, rows, step)?);
    let magnitudes = b.masked(magnitudes, is_done, -1)?;
    let best = b.op(Reduction::ArgMax { axis: 1, keep: true, last: false }, &[magnitudes])?;

    let (is_step, is_best) = (b.binary(Equal, rows, step)?, b.binary(Equal, rows, best)?);
    let sources = b.select(is_best, step, rows)?;
    let sources = b.select(is_step, best, sources)?;
    let sources = b.reshape(sources, &b.shape(matrices)[..2])?;
    let matrices = b.op(CoreOp::Lookup, &[matrices, sources])?;

    let (row, column) = (pick(b, matrices, 1)?, pick(b, matrices, 2)?);
    let pivot = pick(b, row, 2)?;
    let (stays, negated) = (b.binary(Equal, best, step)?, b.unary(UnaryOp::Neg, pivot)?);
    let (signed, is_zero) = (b.select(stays, pivot, negated)?, b.with(Equal, pivot, 0)?);
    let divisor = b.masked(pivot, is_zero, 1)?;
    let factors = b.div(column, divisor)?;
    let change = b.mul(factors, row)?;
    let carried = vec![b.sub(matrices, change)?, b.mul(round.carried[1], signed)?];
    Ok(LoopOutputs { carried, stacked: Vec::new() })
}
