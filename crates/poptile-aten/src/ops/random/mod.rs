//! Ops that draw random numbers. They follow PyTorch's distributions, not its sequence of draws.

mod continuous;
mod counts;
mod discrete;
pub(super) mod dropout;
mod gamma;
mod rounds;

use poptile_graph::{DType, Result, TensorType, ValueId, ensure, unsupported};
use poptile_ir::composite::{Activation, Random};
use poptile_ir::{Builder, UnaryOp};

use super::shape::factory::dtype;
use super::{Args, Family};

pub(super) const FAMILIES: &[Family] = &[
    ("random", continuous::OPS),
    ("random", discrete::OPS),
    ("random", gamma::OPS),
    ("random", counts::OPS),
    ("dropout", dropout::OPS),
];

/// The result of `op`, which has no operand but its key.
fn draw(b: &mut Builder, op: Random) -> Result<ValueId> {
    b.draw(op, &[]).map(|[drawn]| drawn)
}

/// The type that the arguments `size` and `dtype` give.
fn sized(a: &Args, default: DType) -> Result<TensorType> {
    real(dtype(a, default)?, a.get("size")?)
}

/// The first argument's type, unless `dtype` is given.
fn like(b: &Builder, a: &Args) -> Result<TensorType> {
    real(dtype(a, b.dtype(a.this()?))?, b.shape(a.this()?))
}

/// The first argument's type.
fn subject_type(b: &Builder, a: &Args) -> Result<TensorType> {
    real(b.dtype(a.this()?), b.shape(a.this()?))
}

fn real(dtype: DType, shape: Vec<usize>) -> Result<TensorType> {
    if dtype.is_complex() {
        return Err(unsupported!("drawing complex numbers is not supported; draw their parts"));
    }
    Ok(TensorType::new(dtype, shape))
}

/// A distribution's parameter in `f64`, with no gradient.
fn exact_parameter(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    ensure!(b.dtype(x).is_float(), "is not defined for {}", b.dtype(x));
    let fixed = b.op(Activation::StopGradient, &[x])?;
    b.cast(fixed, DType::F64)
}

/// Makes the call fail unless every element `is_valid`. NaN fails each comparison, and so this.
fn require(b: &mut Builder, is_valid: ValueId, message: &str) -> Result<()> {
    let faults = b.unary(UnaryOp::Not, is_valid)?;
    b.check(faults, message)
}
