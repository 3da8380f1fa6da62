//! Factorizations of matrices, linear systems, inverses and determinants.
//!
//! LAPACK gives its results in column-major order, so no entry here says how they lie in memory.

mod cholesky;
mod faults;
mod inverse;
mod lu;
mod qr;
mod stack;

pub(super) use self::inverse::inverse;
use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("solvers", cholesky::OPS),
    ("solvers", lu::OPS),
    ("solvers", inverse::OPS),
    ("solvers", qr::OPS),
    ("solvers", faults::OPS),
];

/// What an op needs that no solver finds, if that is why it has no rule.
pub(super) fn lacking(name: &str) -> Option<&'static str> {
    match name.strip_prefix("aten.")?.trim_start_matches('_') {
        "linalg_eig"
        | "linalg_eigh"
        | "linalg_eigvals"
        | "linalg_eigvalsh"
        | "linalg_matrix_sqrth" => Some("eigenvalues"),
        "svd" | "linalg_svd" | "linalg_svdvals" | "pinverse" | "linalg_pinv" | "linalg_polar"
        | "linalg_matrix_rank" | "linalg_lstsq" => Some("singular values"),
        _ => None,
    }
}
