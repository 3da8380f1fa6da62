//! The Cholesky factorization, and triangular systems.

use poptile_graph::{Result, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::Solver;

use super::faults::check;
use super::stack::{Stack, transposed_if};
use crate::ops::Aliasing::AnyLayout;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("linalg_cholesky(Tensor self, *, bool upper=False)", |b, a| {
        Ok(factor(b, a, Some("linalg.cholesky"))?[0])
    })
    .with(AnyLayout),
    many(
        "linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False)",
        |b, a| factor(b, a, a.get::<bool>("check_errors")?.then_some("linalg.cholesky_ex")),
    )
    .with(AnyLayout),
    op("cholesky_solve(Tensor self, Tensor input2, bool upper=False)", |b, a| {
        let stack = Stack::square(b, a.tensor("input2")?)?;
        let lower = transposed_if(b, stack.matrices, a.get("upper")?)?;
        stack.apply(b, a.this()?, true, |b, x| b.op(Solver::CholeskySolve, &[lower, x]))
    })
    .with(AnyLayout),
    op("cholesky_inverse(Tensor self, bool upper=False)", |b, a| {
        let stack = Stack::square(b, a.this()?)?;
        let lower = transposed_if(b, stack.matrices, a.get("upper")?)?;
        let (info, identity) = (stack.info(b, lower, false)?, stack.identity(b, [stack.rows; 2])?);
        check(b, info, "cholesky_inverse")?;
        let inverse = b.op(Solver::CholeskySolve, &[lower, identity])?;
        stack.unstack(b, inverse)
    })
    .with(AnyLayout),
    op(
        "linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, \
         bool unitriangular=False)",
        |b, a| {
            let left: bool = a.get("left")?;
            solve_triangular(b, a, [a.this()?, a.tensor("B")?], left, !left)
        },
    )
    .with(AnyLayout),
    many(
        "triangular_solve(Tensor self, Tensor A, bool upper=True, bool transpose=False, \
         bool unitriangular=False)",
        |b, a| {
            let matrices = a.tensor("A")?;
            let solution =
                solve_triangular(b, a, [matrices, a.this()?], true, a.get("transpose")?)?;
            let mut shape = b.shape(solution);
            let rank = shape.len();
            shape[rank - 1] = shape[rank - 2];
            Ok(vec![solution, b.broadcast(matrices, &shape)?])
        },
    )
    .with(AnyLayout),
];

/// The factor and its `info`, which is checked if there is a `function` to blame.
fn factor(b: &mut Builder, a: &Args, function: Option<&str>) -> Result<Vec<ValueId>> {
    let (stack, upper) = (Stack::square(b, a.this()?)?, a.get("upper")?);
    let matrices = transposed_if(b, stack.matrices, upper)?;
    let lower = b.op(Solver::Cholesky, &[matrices])?;
    let (factor, info) = (transposed_if(b, lower, upper)?, stack.info(b, lower, true)?);
    function.map_or(Ok(()), |function| check(b, info, function))?;
    Ok(vec![stack.unstack(b, factor)?, info])
}

fn solve_triangular(
    b: &mut Builder,
    a: &Args,
    [matrices, x]: [ValueId; 2],
    left: bool,
    transposed: bool,
) -> Result<ValueId> {
    let stack = Stack::square(b, matrices)?;
    let matrices = transposed_if(b, stack.matrices, transposed)?;
    let (upper, unit) = (a.get::<bool>("upper")? != transposed, a.get("unitriangular")?);
    stack.apply(b, x, left, |b, x| b.op(Solver::TriangularSolve { upper, unit }, &[matrices, x]))
}
