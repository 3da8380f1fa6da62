//! The QR factorization, and products of Householder reflections.

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::Builder;
use poptile_ir::composite::Solver;

use super::stack::{Stack, nothing};
use crate::ops::Aliasing::AnyLayout;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    many("linalg_qr(Tensor A, str mode='reduced')", factor).with(AnyLayout),
    many("geqrf(Tensor self)", |b, a| {
        let stack = Stack::of(b, a.this()?)?;
        let results: [_; 2] = b.op_with_results(Solver::Householder, &[stack.matrices])?;
        stack.unstack_all(b, &results)
    })
    .with(AnyLayout),
    op("linalg_householder_product(Tensor input, Tensor tau)", |b, a| product(b, a, "tau"))
        .with(AnyLayout),
    op("orgqr(Tensor self, Tensor input2)", |b, a| product(b, a, "input2")).with(AnyLayout),
    op(
        "ormqr(Tensor self, Tensor input2, Tensor input3, bool left=True, bool transpose=False)",
        |b, a| {
            let (stack, left) = (Stack::of(b, a.this()?)?, a.get("left")?);
            let scales = stack.vectors(b, a.tensor("input2")?)?;
            let op = Solver::Reflect { transposed: a.get::<bool>("transpose")? == left };
            stack.apply(b, a.tensor("input3")?, left, |b, x| b.op(op, &[stack.matrices, scales, x]))
        },
    )
    .with(AnyLayout),
];

fn factor(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (stack, mode) = (Stack::of(b, a.this()?)?, a.get::<String>("mode")?);
    let is_known = ["reduced", "complete", "r"].contains(&mode.as_str());
    ensure!(is_known, "`mode` must be \"reduced\", \"complete\" or \"r\", but is {mode:?}");
    let [q, r] =
        b.op_with_results(Solver::Qr { complete: mode == "complete" }, &[stack.matrices])?;
    let q = if mode == "r" { nothing(b, q)? } else { stack.unstack(b, q)? };
    Ok(vec![q, stack.unstack(b, r)?])
}

/// As many columns of `q` as the reflectors have.
fn product(b: &mut Builder, a: &Args, scales: &str) -> Result<ValueId> {
    let stack = Stack::of(b, a.this()?)?;
    ensure!(stack.rows >= stack.columns, "{} has more columns than rows", b.ty(a.this()?));
    let scales = stack.vectors(b, a.tensor(scales)?)?;
    let identity = stack.identity(b, [stack.rows, stack.columns])?;
    let q = b.op(Solver::Reflect { transposed: false }, &[stack.matrices, scales, identity])?;
    stack.unstack(b, q)
}
