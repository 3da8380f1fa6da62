//! Factorizations of matrices, and what follows from them.
//!
//! Matrices come in stacks, `[count, rows, columns]`, which do not broadcast. The expansions are
//! loops, so their code does not grow with the matrices, and no gradient goes through those loops.
//! No op here fails on a matrix that is singular or not positive definite; `FailedPivot` finds those.

mod cholesky;
mod exponential;
mod inverse;
mod lu;
mod matrices;
mod orientation;
mod qr;
mod sweep;
mod triangular;

composites! {
    /// A factorization of each matrix of a stack, or a use of one.
    Solver:

    /// `(a, b)`: the `x` of `a · x = b`. Only the lower or the `upper` triangle of `a` is read, and
    /// with `unit` its diagonal counts as ones.
    TriangularSolve { upper: bool, unit: bool }, 2..=2, Float => triangular::solve, triangular::gradient;
    /// The lower triangular `l` of `a = l · lᵀ`, from the lower triangle of `a`. A pivot that is not
    /// positive is left on the diagonal, and the columns from there on have no meaning.
    Cholesky, 1..=1, Float => cholesky::factor, cholesky::gradient;
    /// `(l, b)`: the `x` of `l · lᵀ · x = b`.
    CholeskySolve, 2..=2, Float => cholesky::solve, cholesky::solve_gradient;
    /// `(lu, pivots, places)` of `a = p · l · u`, with partial pivoting. The first two are those of
    /// LAPACK's `getrf`. Row `i` of `a` is row `places[i]` of `l · u`. Both lists are `i32`.
    Lu, 1..=1, Float => lu::factor, lu::gradient;
    /// The `places` of so many rows after the swaps that `pivots` lists.
    PivotPlaces { rows: usize }, 1..=1, Own => lu::places;
    /// `(lu, places, b)`: the `x` of `a · x = b`, or if `transposed` of `aᵀ · x = b`.
    LuSolve { transposed: bool }, 3..=3, Float => lu::solve;
    /// `(a, lu, places, b)`: the same, but its gradient goes straight to `a`, and not to its factors.
    Solve { transposed: bool }, 4..=4, Float => inverse::solve, inverse::solve_gradient;
    /// `(a, lu, places)`: the inverse of `a`, likewise.
    Inverse, 3..=3, Float => inverse::invert, inverse::invert_gradient;
    /// `(a, lu, pivots, places)`: the determinant of `a`, likewise.
    Det, 4..=4, Float => inverse::determinant, inverse::determinant_gradient;
    /// The same as its sign and the logarithm of its magnitude.
    SignedLogDet, 4..=4, Float => inverse::signed_log, inverse::signed_log_gradient;
    /// LAPACK's `info` for each factor, in `i32`: the position from 1 of the first diagonal element
    /// that is zero, or with `positive` is not positive. It is 0 if there is none.
    FailedPivot { positive: bool }, 1..=1, Own => matrices::failed_pivot;
    /// `(reflectors, scales)` of LAPACK's `geqrf`: `r` on and above the diagonal, and below it the
    /// Householder vectors whose reflections multiply to `q`.
    Householder, 1..=1, Float => qr::householder, qr::no_gradient;
    /// `(reflectors, scales, c)`: `q · c`, or if `transposed` `qᵀ · c`.
    Reflect { transposed: bool }, 3..=3, Float => qr::reflect;
    /// `(q, r)` of `a = q · r`. If `complete`, `q` is square even where `a` is tall.
    Qr { complete: bool }, 1..=1, Float => qr::factor, qr::gradient;
    /// The matrix exponential.
    MatrixExp, 1..=1, Float => exponential::exponential, exponential::gradient;
}
