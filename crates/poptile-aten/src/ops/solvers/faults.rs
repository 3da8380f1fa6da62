//! Failing a call where PyTorch raises for LAPACK's `info`.

use poptile_graph::{Result, ValueId};
use poptile_ir::{BinaryOp, Builder};

use crate::ops::{Entry, many};

pub(super) const OPS: &[Entry] =
    &[many("_linalg_check_errors(Tensor info, str api_name, *, bool ~is_matrix)", |b, a| {
        check(b, a.this()?, &a.get::<String>("api_name")?).map(|()| Vec::new())
    })];

/// Makes the call fail unless all of `info` is zero. `function` is PyTorch's name for the caller.
pub(super) fn check(b: &mut Builder, info: ValueId, function: &str) -> Result<()> {
    let why = if function.contains("inv") {
        "the inversion could not be completed because the input matrix is singular"
    } else if function.contains("solve") {
        "the solver failed because the input matrix is singular"
    } else if function.contains("cholesky") {
        "the factorization could not be completed because the input is not positive-definite"
    } else {
        "a pivot is zero, so the input matrix is singular"
    };
    let faults = b.with(BinaryOp::NotEqual, info, 0)?;
    b.check(faults, &format!("{function}: {why}"))
}
