//! Variances and covariances.

use poptile_graph::{DType, Range, Result, Scalar, TensorType, ValueId, ensure};
use poptile_ir::BinaryOp::{Less, Max, Min};
use poptile_ir::composite::Reduction;
use poptile_ir::{Builder, CoreOp, ReduceOp, UnaryOp};

use super::over::{MEAN, Over};
use crate::ops::Aliasing::RowMajor;
use crate::ops::positions::flattened;
use crate::ops::promotion::floating;
use crate::ops::{Args, Entry, many, op};

/// Each op has three ways to give its axes and its correction.
macro_rules! spreads {
    ($($entry:ident $name:literal => $rule:ident($root:literal)),*) => {
        &[$(
            $entry(concat!($name, "(Tensor self, bool unbiased)"), |b, a| {
                $rule(b, a, &Over::all(b, a.this()?), unbiased(a)?, $root)
            }),
            $entry(
                concat!($name, "(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False)"),
                |b, a| $rule(b, a, &Over::read(b, a)?, correction(a)?, $root),
            ),
            $entry(
                concat!($name, "(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)"),
                |b, a| $rule(b, a, &Over::read(b, a)?, unbiased(a)?, $root),
            ),
        )*]
    };
}

pub(super) const SPREADS: &[Entry] = spreads!(
    op "var" => spread(false),
    op "std" => spread(true),
    many "var_mean" => spread_and_mean(false),
    many "std_mean" => spread_and_mean(true)
);

pub(super) const OPS: &[Entry] = &[
    op(
        "cov(Tensor self, *, int correction=1, Tensor? fweights=None, Tensor? aweights=None)",
        |b, a| {
            let x = observations(b, a)?;
            let weights = [weights(b, a, "fweights", x)?, weights(b, a, "aweights", x)?];
            let matrix = covariance(b, x, weights, a.get("correction")?)?;
            finish_matrix(b, a, matrix)
        },
    )
    .with(RowMajor),
    op("corrcoef(Tensor self)", correlation).with(RowMajor),
];

fn unbiased(a: &Args) -> Result<f64> {
    a.get::<bool>("unbiased").map(f64::from)
}

fn correction(a: &Args) -> Result<f64> {
    Ok(a.get::<Option<f64>>("correction")?.unwrap_or(1.0))
}

fn spread(b: &mut Builder, a: &Args, over: &Over, correction: f64, root: bool) -> Result<ValueId> {
    let (axes, keep, correction) = (over.axes.clone(), over.keep, Scalar::Float(correction));
    b.op(Reduction::ReduceVariance { axes, keep, correction, root }, &[a.this()?])
}

fn spread_and_mean(
    b: &mut Builder,
    a: &Args,
    over: &Over,
    correction: f64,
    root: bool,
) -> Result<Vec<ValueId>> {
    Ok(vec![spread(b, a, over, correction, root)?, over.apply(b, MEAN, a.this()?)?])
}

/// The first argument as wide floats, with a row for each variable.
fn observations(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, ty) = (a.this()?, b.ty(a.this()?).clone());
    ensure!(ty.rank() <= 2 && ty.dtype != DType::Bool, "is not defined for {ty}");
    let x = b.cast(x, floating(ty.dtype).accumulator())?;
    if ty.rank() == 2 { Ok(x) } else { b.reshape(x, &[1, ty.elements()]) }
}

/// A weight for each column of `x`. A negative one is an error at run time.
fn weights(b: &mut Builder, a: &Args, name: &str, x: ValueId) -> Result<Option<ValueId>> {
    let (Some(given), count) = (a.optional(name)?, b.size(x, 1)?) else { return Ok(None) };
    let suits = b.ty(given).rank() <= 1 && b.ty(given).elements() == count;
    ensure!(suits, "`{name}` is {}, but there are {count} observations", b.ty(given));
    let weights = b.cast(given, b.dtype(x))?;
    let (weights, is_negative) = (b.reshape(weights, &[1, count])?, b.with(Less, weights, 0)?);
    b.check(is_negative, &format!("`{name}` cannot be negative"))?;
    Ok(Some(weights))
}

/// `Σ w (x - μ)(x - μ)ᵀ / (Σ w - correction · Σ w a / Σ w)`, where `w` is the product of the
/// frequencies and the reliabilities `a`, either of which is 1 if it is not given.
fn covariance(
    b: &mut Builder,
    x: ValueId,
    weights: [Option<ValueId>; 2],
    correction: f64,
) -> Result<ValueId> {
    let (variables, count) = (b.size(x, 0)?, b.size(x, 1)?);
    let ones = b.full(1, &TensorType::new(b.dtype(x), [1, count]))?;
    let [frequencies, reliabilities] = weights;
    let w = b.mul(frequencies.unwrap_or(ones), reliabilities.unwrap_or(ones))?;
    let total = b.reduce(ReduceOp::Sum, w, &[1])?;
    let average = |b: &mut Builder, x| {
        let weighted = b.mul(x, w)?;
        let sum = b.reduce(ReduceOp::Sum, weighted, &[1])?;
        b.div(sum, total)
    };
    let mut lost = b.scalar(correction, b.dtype(x))?;
    if let Some(reliabilities) = reliabilities.filter(|_| correction != 0.0) {
        let typical = average(b, reliabilities)?;
        lost = b.mul(lost, typical)?;
    }
    let freedom = b.sub(total, lost)?;
    let (freedom, mean) = (b.with(Max, freedom, 0)?, average(b, x)?);
    let centred = b.sub(x, mean)?;
    let weighted = b.mul(centred, w)?;
    let weighted = b.swap_axes(weighted, 0, 1)?;
    let factors =
        [b.reshape(centred, &[1, variables, count])?, b.reshape(weighted, &[1, count, variables])?];
    let products = b.op(CoreOp::Dot, &factors)?;
    let products = b.reshape(products, &[variables, variables])?;
    b.div(products, freedom)
}

fn correlation(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = observations(b, a)?;
    let (matrix, size) = (covariance(b, x, [None; 2], 1.0)?, b.size(x, 0)?);
    let flat = flattened(b, matrix)?;
    let variances = b.slice(flat, 0, Range { start: 0, size, step: size + 1 })?;
    let across = b.unary(UnaryOp::Sqrt, variances)?;
    let down = b.reshape(across, &[size, 1])?;
    let matrix = b.div(matrix, down)?;
    let matrix = b.div(matrix, across)?;
    let matrix = b.with(Max, matrix, -1)?;
    let matrix = b.with(Min, matrix, 1)?;
    finish_matrix(b, a, matrix)
}

/// Rounds the matrix, which for one variable is a scalar.
fn finish_matrix(b: &mut Builder, a: &Args, matrix: ValueId) -> Result<ValueId> {
    let matrix = b.cast(matrix, floating(b.dtype(a.this()?)))?;
    if b.ty(matrix).elements() == 1 { b.reshape(matrix, &[]) } else { Ok(matrix) }
}
