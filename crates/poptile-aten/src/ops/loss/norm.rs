//! Norms of vectors and matrices.

use poptile_graph::{DType, Error, Result, ValueId, ensure, invalid, unsupported};
use poptile_ir::BinaryOp::{Add, Div, Greater};
use poptile_ir::Builder;
use poptile_ir::composite::{Complex, Distance};

use crate::ops::Aliasing::AnyLayout;
use crate::ops::pointwise::marks::{kept_wide, requested};
use crate::ops::promotion::{Operand, promote, widened};
use crate::ops::reduction::over::Over;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op(
        "linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, \
         ScalarType? dtype=None)",
        |b, a| vector_norm(b, a, a.get("ord")?),
    ),
    op(
        "norm(Tensor self, Scalar? p=2, int[1] dim=[], bool keepdim=False, *, \
         ScalarType? dtype=None)",
        |b, a| vector_norm(b, a, a.get::<Option<f64>>("p")?.unwrap_or(2.0)),
    ),
    op("frobenius_norm(Tensor self, int[1] dim, bool keepdim=False)", |b, a| {
        let (x, axes) = (a.this()?, Over::dropping(b, a)?.axes);
        ensure!(a.get::<Vec<i64>>("dim")?.len() <= 2, "takes at most two axes");
        norm(b, x, axes, a.get("keepdim")?, 2.0)
    }),
    op(
        "linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, bool keepdim=False, *, \
         ScalarType? dtype=None)",
        |b, a| match (a.get::<Option<f64>>("ord")?, axis_count(b, a)?) {
            (Some(order), 2) => matrix_norm(b, a, order),
            (order, _) => vector_norm(b, a, order.unwrap_or(2.0)),
        },
    ),
    op(
        "linalg_norm(Tensor self, str ord, int[1]? dim=None, bool keepdim=False, *, \
         ScalarType? dtype=None)",
        |b, a| {
            ensure!(axis_count(b, a)? == 2, "a norm with a name takes two axes");
            named_matrix_norm(b, a)
        },
    ),
    op(
        "linalg_matrix_norm(Tensor self, Scalar ord, int[]? dim=None, bool keepdim=False, *, \
         ScalarType? dtype=None)",
        |b, a| matrix_norm(b, a, a.get("ord")?),
    ),
    op(
        "linalg_matrix_norm(Tensor self, str ord='fro', int[]? dim=None, bool keepdim=False, *, \
         ScalarType? dtype=None)",
        named_matrix_norm,
    ),
    op("renorm(Tensor self, Scalar p, int dim, Scalar maxnorm)", renorm).with(AnyLayout),
];

/// What `renorm` adds to a norm before it divides by it.
const RENORM_EPSILON: f64 = 1e-7;

pub(super) fn norm(
    b: &mut Builder,
    x: ValueId,
    axes: Vec<usize>,
    keep: bool,
    order: f64,
) -> Result<ValueId> {
    let is_empty = axes.iter().any(|&axis| b.ty(x).shape[axis] == 0);
    ensure!(!is_empty || order >= 0.0, "an empty axis has no norm of order {order}");
    let x = if b.dtype(x).is_complex() { b.op(Complex::Modulus, &[x])? } else { x };
    b.op(Distance::ReduceLp { axes, keep, order: order.into() }, &[x])
}

/// `self` in `dtype`, which may not be a narrower one.
fn in_dtype(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, given) = (a.this()?, b.dtype(a.this()?));
    let dtype = a.get::<Option<DType>>("dtype")?.unwrap_or(given);
    ensure!(promote(given, dtype)? == dtype, "{dtype} cannot hold every value of {given}");
    requested(b, x, a.get("dtype")?)
}

/// How many axes `linalg_norm` is taken over.
fn axis_count(b: &Builder, a: &Args) -> Result<usize> {
    let dims = a.get::<Option<Vec<i64>>>("dim")?;
    let count = dims.as_ref().map_or(b.ty(a.this()?).rank(), Vec::len);
    let is_flat = dims.is_none() && matches!(a.get::<Option<f64>>("ord"), Ok(None));
    ensure!(is_flat || count == 1 || count == 2, "takes one axis or two, not {count}");
    Ok(count)
}

fn vector_norm(b: &mut Builder, a: &Args, order: f64) -> Result<ValueId> {
    let (x, axes) = (in_dtype(b, a)?, Over::dropping(b, a)?.axes);
    norm(b, x, axes, a.get("keepdim")?, order)
}

/// The axes of the rows and of the columns, which are the last two unless `dim` names them.
fn matrix_axes(b: &Builder, a: &Args) -> Result<[usize; 2]> {
    let ty = b.ty(a.this()?);
    ensure!(ty.rank() >= 2, "{ty} is not a matrix");
    let axes = a.axes("dim", ty.rank())?.unwrap_or(vec![ty.rank() - 2, ty.rank() - 1]);
    axes.try_into().map_err(|_| invalid!("`dim` must name two axes"))
}

fn needs_singular_values() -> Error {
    unsupported!("this norm needs singular values, which are not supported")
}

fn named_matrix_norm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let [first, second] = matrix_axes(b, a)?;
    match a.get::<String>("ord")?.as_str() {
        "fro" => {
            let x = in_dtype(b, a)?;
            norm(b, x, vec![first.min(second), first.max(second)], a.get("keepdim")?, 2.0)
        }
        "nuc" => Err(needs_singular_values()),
        other => Err(invalid!("there is no norm `{other}`")),
    }
}

/// The greatest or least sum of magnitudes: of a column for the orders ±1, of a row for ±inf.
fn matrix_norm(b: &mut Builder, a: &Args, order: f64) -> Result<ValueId> {
    let [rows, columns] = matrix_axes(b, a)?;
    let (summed, compared) = match order.abs() {
        1.0 => (rows, columns),
        f64::INFINITY => (columns, rows),
        2.0 => return Err(needs_singular_values()),
        _ => return Err(invalid!("a matrix has no norm of order {order}")),
    };
    let (x, keep) = (in_dtype(b, a)?, a.get::<bool>("keepdim")?);
    let sums = norm(b, x, vec![summed], keep, 1.0)?;
    let compared = compared - usize::from(!keep && compared > summed);
    norm(b, sums, vec![compared], keep, f64::INFINITY.copysign(order))
}

/// The norm of each slice across `axis`, shaped to broadcast against `x`.
fn norms_across(b: &mut Builder, x: ValueId, axis: usize, order: f64) -> Result<ValueId> {
    norm(b, x, (0..b.ty(x).rank()).filter(|&other| other != axis).collect(), true, order)
}

/// Scales down each slice whose norm is over `maxnorm`.
fn renorm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, order, most) = (a.this()?, a.get::<f64>("p")?, a.get::<f64>("maxnorm")?);
    ensure!(order > 0.0 && most >= 0.0, "`p` must be positive, and `maxnorm` not negative");
    ensure!(b.ty(x).rank() >= 2, "{} must have at least two axes", b.ty(x));
    let axis = a.axis("dim", b.ty(x).rank())?;
    widened(b, [Operand::Tensor(x)], b.dtype(x), |b, [x]| {
        let x = kept_wide(b, x)?;
        let norms = norms_across(b, x, axis, order)?;
        let (is_over, divisor) =
            (b.with(Greater, norms, most)?, b.with(Add, norms, RENORM_EPSILON)?);
        let (shrink, one) = (b.number_with(Div, most, divisor)?, b.scalar(1, b.dtype(x))?);
        let factor = b.select(is_over, shrink, one)?;
        b.mul(x, factor)
    })
}
