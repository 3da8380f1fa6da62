//! The LU factorization, and the ops that take its factors.

use poptile_graph::{DType, Range, Result, ValueId, ensure, unsupported};
use poptile_ir::BinaryOp::{Equal, Greater, GreaterOrEqual, Less, Or};
use poptile_ir::Builder;
use poptile_ir::composite::Solver;

use super::faults::check;
use super::stack::{Stack, nothing};
use crate::ops::Aliasing::AnyLayout;
use crate::ops::shape::assembly::diagonal_mask;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    many("linalg_lu_factor(Tensor A, *, bool pivot=True)", |b, a| {
        Ok(packed(b, a, Some("linalg.lu_factor"))?[..2].to_vec())
    })
    .with(AnyLayout),
    many("linalg_lu_factor_ex(Tensor A, *, bool pivot=True, bool check_errors=False)", |b, a| {
        packed(b, a, a.get::<bool>("check_errors")?.then_some("linalg.lu_factor_ex"))
    })
    .with(AnyLayout),
    many("_lu_with_info(Tensor self, bool pivot=True, bool ~check_errors=True)", |b, a| {
        packed(b, a, None)
    })
    .with(AnyLayout),
    many("linalg_lu(Tensor A, *, bool pivot=True)", |b, a| {
        let (stack, [lu, _, places]) = factor(b, a)?;
        let (p, [l, u]) = (permutation(b, places, b.dtype(lu))?, triangles(b, &stack, lu)?);
        stack.unstack_all(b, &[p, l, u])
    })
    .with(AnyLayout),
    many(
        "lu_unpack(Tensor LU_data, Tensor LU_pivots, bool unpack_data=True, bool unpack_pivots=True)",
        unpack,
    )
    .with(AnyLayout),
    op(
        "linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False)",
        |b, a| {
            let operands = [a.this()?, a.tensor("pivots")?, a.tensor("B")?];
            solve(b, operands, a.get("left")?, a.get("adjoint")?)
        },
    )
    .with(AnyLayout),
    op("lu_solve(Tensor self, Tensor LU_data, Tensor LU_pivots)", |b, a| {
        solve(b, [a.tensor("LU_data")?, a.tensor("LU_pivots")?, a.this()?], true, false)
    })
    .with(AnyLayout),
];

fn factor(b: &mut Builder, a: &Args) -> Result<(Stack, [ValueId; 3])> {
    if !a.get::<bool>("pivot")? {
        return Err(unsupported!("LU without pivoting is not supported, as on PyTorch's CPU"));
    }
    let stack = Stack::of(b, a.this()?)?;
    let factors = b.op_with_results(Solver::Lu, &[stack.matrices])?;
    Ok((stack, factors))
}

/// The factors, the pivots and `info`, which is checked if there is a `function` to blame.
fn packed(b: &mut Builder, a: &Args, function: Option<&str>) -> Result<Vec<ValueId>> {
    let (stack, [lu, pivots, _]) = factor(b, a)?;
    let info = stack.info(b, lu, false)?;
    function.map_or(Ok(()), |function| check(b, info, function))?;
    Ok(vec![stack.unstack(b, lu)?, stack.unstack(b, pivots)?, info])
}

/// The places of the rows, for pivots that the model gives.
fn places(b: &mut Builder, stack: &Stack, pivots: ValueId) -> Result<ValueId> {
    let (list, rows) = (stack.vectors(b, pivots)?, stack.rows);
    let count = rows.min(stack.columns);
    let suits = b.dtype(list) == DType::I32 && b.size(list, 1)? == count;
    ensure!(suits, "the pivots are {}, but each matrix has {count}, in i32", b.ty(pivots));
    let (is_low, is_high) = (b.with(Less, list, 1)?, b.with(Greater, list, rows as i64)?);
    let faults = b.binary(Or, is_low, is_high)?;
    b.check(faults, &format!("the pivots must be from 1 to {rows}"))?;
    b.op(Solver::PivotPlaces { rows }, &[list])
}

fn permutation(b: &mut Builder, places: ValueId, dtype: DType) -> Result<ValueId> {
    let (place, column) =
        (b.regroup(places, 2..2, &[1])?, b.counting(b.size(places, 1)?, DType::I32, 0)?);
    let is_one = b.binary(Equal, place, column)?;
    b.cast(is_one, dtype)
}

fn triangles(b: &mut Builder, stack: &Stack, lu: ValueId) -> Result<[ValueId; 2]> {
    let side = stack.rows.min(stack.columns);
    let (tall, wide) = ([stack.rows, side], [side, stack.columns]);
    let (left, top) =
        (b.slice(lu, 2, Range::dense(0, side))?, b.slice(lu, 1, Range::dense(0, side))?);
    let (is_lower, is_upper) =
        (diagonal_mask(b, tall, Less, 0)?, diagonal_mask(b, wide, GreaterOrEqual, 0)?);
    let identity = stack.identity(b, tall)?;
    Ok([b.select(is_lower, left, identity)?, b.only_where(is_upper, top)?])
}

fn unpack(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (stack, pivots) = (Stack::of(b, a.this()?)?, a.tensor("LU_pivots")?);
    let mut results = vec![nothing(b, stack.matrices)?; 3];
    if a.get("unpack_pivots")? {
        let places = places(b, &stack, pivots)?;
        let p = permutation(b, places, b.dtype(stack.matrices))?;
        results[0] = stack.unstack(b, p)?;
    }
    if a.get("unpack_data")? {
        let [l, u] = triangles(b, &stack, stack.matrices)?;
        results[1..].copy_from_slice(&stack.unstack_all(b, &[l, u])?);
    }
    Ok(results)
}

fn solve(
    b: &mut Builder,
    [lu, pivots, x]: [ValueId; 3],
    left: bool,
    adjoint: bool,
) -> Result<ValueId> {
    let stack = Stack::square(b, lu)?;
    let (places, op) =
        (places(b, &stack, pivots)?, Solver::LuSolve { transposed: adjoint == left });
    stack.apply(b, x, left, |b, x| b.op(op, &[stack.matrices, places, x]))
}
