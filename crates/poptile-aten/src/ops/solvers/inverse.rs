//! Solutions, inverses, determinants and the exponential.

use poptile_graph::{Result, ValueId, ensure, invalid};
use poptile_ir::composite::Solver;
use poptile_ir::{BinaryOp, Builder};

use super::faults::check;
use super::stack::Stack;
use crate::ops::Aliasing::AnyLayout;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    op("linalg_solve(Tensor A, Tensor B, *, bool left=True)", |b, a| {
        Factored::checked(b, a.this()?, Some("linalg.solve"))?.solve(
            b,
            a.tensor("B")?,
            a.get("left")?,
        )
    })
    .with(AnyLayout),
    many(
        "linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False)",
        |b, a| {
            let (factored, solution) = solve_with_info(b, a)?;
            Ok(vec![solution, factored.info(b)?])
        },
    )
    .with(AnyLayout),
    many(
        "_linalg_solve_ex(Tensor A, Tensor B, *, bool left=True, bool check_errors=False)",
        |b, a| {
            let (factored, solution) = solve_with_info(b, a)?;
            let mut results = factored.with_factors(b, a, vec![solution])?;
            results.push(factored.info(b)?);
            Ok(results)
        },
    )
    .with(AnyLayout),
    op("linalg_tensorsolve(Tensor self, Tensor other, int[]? dims=None)", solve_tensor)
        .with(AnyLayout),
    op("inverse(Tensor self)", |b, a| inverse(b, a.this()?)).with(AnyLayout),
    op("linalg_inv(Tensor A)", |b, a| inverse(b, a.this()?)).with(AnyLayout),
    many("linalg_inv_ex(Tensor A, *, bool check_errors=False)", |b, a| {
        let function = a.get::<bool>("check_errors")?.then_some("linalg.inv_ex");
        let factored = Factored::checked(b, a.this()?, function)?;
        Ok(vec![factored.inverse(b)?, factored.info(b)?])
    })
    .with(AnyLayout),
    op("linalg_tensorinv(Tensor self, int ind=2)", invert_tensor).with(AnyLayout),
    op("det(Tensor self)", determinant).with(AnyLayout),
    op("linalg_det(Tensor A)", determinant).with(AnyLayout),
    many("_linalg_det(Tensor A)", |b, a| {
        let factored = Factored::of(b, a.this()?)?;
        let results = factored.results(b, Solver::Det)?;
        factored.with_factors(b, a, results)
    })
    .with(AnyLayout),
    many("slogdet(Tensor self)", signed_log).with(AnyLayout),
    many("linalg_slogdet(Tensor A)", signed_log).with(AnyLayout),
    many("_linalg_slogdet(Tensor A)", |b, a| {
        let factored = Factored::of(b, a.this()?)?;
        let results = factored.results(b, Solver::SignedLogDet)?;
        factored.with_factors(b, a, results)
    })
    .with(AnyLayout),
    op("logdet(Tensor self)", |b, a| {
        let parts = signed_log(b, a)?;
        let is_negative = b.with(BinaryOp::Less, parts[0], 0)?;
        b.masked(parts[1], is_negative, f64::NAN)
    })
    .with(AnyLayout),
    op("matrix_exp(Tensor self)", exponential).with(AnyLayout),
    op("linalg_matrix_exp(Tensor self)", exponential).with(AnyLayout),
];

/// Square matrices, with the results of `Lu`.
struct Factored {
    stack: Stack,
    lu: ValueId,
    pivots: ValueId,
    places: ValueId,
}

impl Factored {
    fn of(b: &mut Builder, x: ValueId) -> Result<Factored> {
        let stack = Stack::square(b, x)?;
        let [lu, pivots, places] = b.op_with_results(Solver::Lu, &[stack.matrices])?;
        Ok(Factored { stack, lu, pivots, places })
    }

    /// If there is a `function` to blame, a singular matrix fails the call.
    fn checked(b: &mut Builder, x: ValueId, function: Option<&str>) -> Result<Factored> {
        let factored = Factored::of(b, x)?;
        if let Some(function) = function {
            let info = factored.info(b)?;
            check(b, info, function)?;
        }
        Ok(factored)
    }

    fn info(&self, b: &mut Builder) -> Result<ValueId> {
        self.stack.info(b, self.lu, false)
    }

    /// `x` holds matrices, or one vector, or a vector for each matrix.
    fn solve(&self, b: &mut Builder, x: ValueId, left: bool) -> Result<ValueId> {
        let (stack, rank) = (&self.stack, b.ty(x).rank());
        let is_vector = rank == 1 || b.shape(x) == [&stack.batch[..], &[stack.rows]].concat();
        ensure!(left || !is_vector, "{} counts as vectors, which need `left`", b.ty(x));
        let x = if is_vector { b.regroup(x, rank..rank, &[1])? } else { x };
        let solution = stack.apply(b, x, left, |b, x| {
            b.op(Solver::Solve { transposed: !left }, &[stack.matrices, self.lu, self.places, x])
        })?;
        let rank = b.ty(solution).rank();
        if is_vector { b.regroup(solution, rank - 1..rank, &[]) } else { Ok(solution) }
    }

    fn inverse(&self, b: &mut Builder) -> Result<ValueId> {
        let inverse = b.op(Solver::Inverse, &[self.stack.matrices, self.lu, self.places])?;
        self.stack.unstack(b, inverse)
    }

    /// Those of a determinant.
    fn results(&self, b: &mut Builder, op: Solver) -> Result<Vec<ValueId>> {
        let operands = [self.stack.matrices, self.lu, self.pivots, self.places];
        let results = b.node(op.into(), &operands, Vec::new())?.to_vec();
        self.stack.unstack_all(b, &results)
    }

    /// `results`, and then the factors that PyTorch keeps for its own gradient. Which matrix they
    /// are of, this one or its transpose, is its own affair.
    fn with_factors(
        &self,
        b: &mut Builder,
        a: &Args,
        mut results: Vec<ValueId>,
    ) -> Result<Vec<ValueId>> {
        for x in self.stack.unstack_all(b, &[self.lu, self.pivots])? {
            let ty = b.ty(x).clone();
            results.push(a.unused(b, results.len(), "LU factors", ty)?);
        }
        Ok(results)
    }
}

pub(crate) fn inverse(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    Factored::checked(b, x, Some("linalg.inv"))?.inverse(b)
}

fn solve_with_info(b: &mut Builder, a: &Args) -> Result<(Factored, ValueId)> {
    let function = a.get::<bool>("check_errors")?.then_some("linalg.solve_ex");
    let factored = Factored::checked(b, a.this()?, function)?;
    let solution = factored.solve(b, a.tensor("B")?, a.get("left")?)?;
    Ok((factored, solution))
}

fn determinant(b: &mut Builder, a: &Args) -> Result<ValueId> {
    Ok(Factored::of(b, a.this()?)?.results(b, Solver::Det)?[0])
}

fn signed_log(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    Factored::of(b, a.this()?)?.results(b, Solver::SignedLogDet)
}

/// `x` as a square matrix, whose rows are its first `axes`.
fn as_matrix(b: &mut Builder, x: ValueId, axes: usize) -> Result<ValueId> {
    let sides = b
        .shape(x)
        .split_at_checked(axes)
        .map(|(rows, columns)| [rows, columns].map(|sizes| sizes.iter().product::<usize>()));
    let sides = sides.filter(|[rows, columns]| rows == columns).ok_or_else(|| {
        invalid!("the first {axes} axes of {} must have as many elements as the others", b.ty(x))
    })?;
    b.reshape(x, &sides)
}

fn invert_tensor(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mut shape, axes) = (b.shape(a.this()?), a.get::<usize>("ind")?);
    ensure!(axes > 0, "`ind` must be positive");
    let matrix = as_matrix(b, a.this()?, axes)?;
    let inverse = inverse(b, matrix)?;
    shape.rotate_left(axes);
    b.reshape(inverse, &shape)
}

fn solve_tensor(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (rank, other) = (b.ty(a.this()?).rank(), a.tensor("other")?);
    let last = a.axes("dims", rank)?.unwrap_or_default();
    let order = [(0..rank).filter(|axis| !last.contains(axis)).collect(), last].concat();
    let (x, axes) = (b.transpose(a.this()?, &order)?, b.ty(other).rank());
    let (matrix, vector) = (as_matrix(b, x, axes)?, b.reshape(other, &[b.ty(other).elements()])?);
    let solution = Factored::checked(b, matrix, Some("linalg.solve"))?.solve(b, vector, true)?;
    b.reshape(solution, &b.shape(x)[axes..])
}

/// Alone of these ops, it takes 16-bit floats in PyTorch.
fn exponential(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let wide = b.widen(a.this()?)?;
    let stack = Stack::square(b, wide)?;
    let result = b.op(Solver::MatrixExp, &[stack.matrices])?;
    let result = stack.unstack(b, result)?;
    b.cast(result, b.dtype(a.this()?))
}
