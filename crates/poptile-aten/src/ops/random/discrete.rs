//! Draws of whole numbers, in any dtype.

use std::ops::RangeInclusive;

use poptile_graph::{DType, Result, Scalar, TensorType, ValueId, ensure, invalid, unsupported};
use poptile_ir::BinaryOp::{And, Div, Greater, GreaterOrEqual, Less, LessOrEqual};
use poptile_ir::composite::{Ordering, Random};
use poptile_ir::{Builder, ReduceOp, UnaryOp};

use super::{draw, like, real, require, sized, subject_type};
use crate::ops::Aliasing::RowMajor;
use crate::ops::promotion::Operand;
use crate::ops::shape::factory::dtype;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("randint(int high, int[] size, *, Generator? generator=None, TensorOptions)", |b, a| {
        below(b, sized(a, DType::I64)?, 0, a.get("high")?)
    }),
    op(
        "randint(int low, int high, int[] size, *, Generator? generator=None, TensorOptions)",
        |b, a| below(b, sized(a, DType::I64)?, a.get("low")?, a.get("high")?),
    ),
    op(
        "randint_like(Tensor self, int high, *, Generator? generator=None, TensorOptions, \
         MemoryFormat? memory_format=None)",
        |b, a| below(b, like(b, a)?, 0, a.get("high")?),
    ),
    op(
        "randint_like(Tensor self, int low, int high, *, Generator? generator=None, \
         TensorOptions, MemoryFormat? memory_format=None)",
        |b, a| below(b, like(b, a)?, a.get("low")?, a.get("high")?),
    ),
    op("random(Tensor self, int? to=None, *, Generator? generator=None)", |b, a| random(b, a, 0)),
    op("random(Tensor self, int from, int? to, *, Generator? generator=None)", |b, a| {
        random(b, a, a.get("from")?)
    }),
    op("randperm(int n, *, Generator? generator=None, TensorOptions)", permutation),
    op("bernoulli(Tensor self, *, Generator? generator=None)", |b, a| {
        bernoulli(b, a, Operand::Tensor(a.this()?))
    })
    .with(RowMajor),
    op("bernoulli(Tensor self, Operand p, *, Generator? generator=None)", |b, a| {
        bernoulli(b, a, a.operand("p")?)
    })
    .with(RowMajor),
    // Not an op of PyTorch: it is the pure form of `bernoulli_`, in which `p` has a default.
    op("bernoulli_functional(Tensor self, Operand p=0.5, *, Generator? generator=None)", |b, a| {
        bernoulli(b, a, a.operand("p")?)
    }),
    op("geometric(Tensor self, float p, *, Generator? generator=None)", geometric),
    op(
        "multinomial(Tensor self, int num_samples, bool replacement=False, *, \
         Generator? generator=None)",
        multinomial,
    )
    .with(RowMajor),
];

/// The integers that `dtype` holds without a gap, as far as they are `i64`.
fn whole_numbers(dtype: DType) -> RangeInclusive<i64> {
    match dtype.float_format() {
        Some(format) => -(1 << format.digits)..=1 << format.digits,
        None if dtype == DType::U64 => 0..=i64::MAX,
        None => Scalar::lowest(dtype).to_i64()..=Scalar::highest(dtype).to_i64(),
    }
}

fn check_held(dtype: DType, number: i64) -> Result<()> {
    match whole_numbers(dtype).contains(&number) {
        true => Ok(()),
        false if dtype.is_float() => {
            Err(unsupported!("{dtype} does not hold each integer up to {number}; draw i64"))
        }
        false => Err(invalid!("{number} does not fit {dtype}")),
    }
}

fn between(b: &mut Builder, ty: TensorType, first: i64, last: i64) -> Result<ValueId> {
    check_held(ty.dtype, first)?;
    check_held(ty.dtype, last)?;
    let drawn = draw(b, Random::RandomInteger { shape: ty.shape, first, last })?;
    b.cast(drawn, ty.dtype)
}

fn below(b: &mut Builder, ty: TensorType, low: i64, high: i64) -> Result<ValueId> {
    ensure!(low < high, "the lower bound {low} must be less than the upper bound {high}");
    between(b, ty, low, high - 1)
}

fn random(b: &mut Builder, a: &Args, first: i64) -> Result<ValueId> {
    let ty = subject_type(b, a)?;
    let last = *whole_numbers(ty.dtype).end();
    match a.get("to")? {
        Some(high) => below(b, ty, first, high),
        None => between(b, ty, first, last),
    }
}

/// The order of random keys. They have 64 bits, since a tie would keep the original order.
fn permutation(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let count: usize = a.get("n")?;
    let ty = real(dtype(a, DType::I64)?, vec![count])?;
    check_held(ty.dtype, count.saturating_sub(1) as i64)?;
    let keys = between(b, TensorType::new(DType::I64, ty.shape), i64::MIN, i64::MAX)?;
    let order = b.op(Ordering::ArgSort { axis: 0, descending: false }, &[keys])?;
    b.cast(order, ty.dtype)
}

fn bernoulli(b: &mut Builder, a: &Args, p: Operand) -> Result<ValueId> {
    let p = match p {
        Operand::Number(p) => {
            ensure!((0.0..=1.0).contains(&p.to_f64()), "the probability {p} is not in [0, 1]");
            b.scalar(p, DType::F32)?
        }
        Operand::Tensor(p) => {
            let (above, below) = (b.with(GreaterOrEqual, p, 0)?, b.with(LessOrEqual, p, 1)?);
            let is_valid = b.binary(And, above, below)?;
            require(b, is_valid, "each probability must be from 0 to 1")?;
            p
        }
    };
    let ty = subject_type(b, a)?;
    let [drawn] = b.draw(Random::Bernoulli { shape: ty.shape }, &[p])?;
    b.cast(drawn, ty.dtype)
}

/// The trials up to the first success: an exponential time at the rate `-log(1 - p)`, rounded up.
fn geometric(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (ty, p): (_, f64) = (subject_type(b, a)?, a.get("p")?);
    ensure!(p > 0.0 && p < 1.0, "the probability {p} is not in (0, 1)");
    let holds_large_counts = *whole_numbers(ty.dtype).end() > 1 << f32::MANTISSA_DIGITS;
    let wide = if holds_large_counts { DType::F64 } else { DType::F32 };
    let time = draw(b, Random::RandomExponential { ty: TensorType::new(wide, ty.shape) })?;
    let trials = b.with(Div, time, -(-p).ln_1p())?;
    let trials = b.unary(UnaryOp::Ceil, trials)?;
    b.cast(trials, ty.dtype)
}

fn multinomial(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (weights, count, repeat) = (a.this()?, a.get("num_samples")?, a.get("replacement")?);
    let rank = b.ty(weights).rank();
    ensure!(matches!(rank, 1 | 2), "the weights are {}, but must have 1 or 2 axes", b.ty(weights));
    ensure!(count > 0, "`num_samples` must be positive");
    let (above, below) =
        (b.with(GreaterOrEqual, weights, 0)?, b.with(Less, weights, f64::INFINITY)?);
    let is_valid = b.binary(And, above, below)?;
    require(b, is_valid, "a weight of the distribution is negative, infinite or NaN")?;
    let greatest = b.reduce(ReduceOp::Max, weights, &[rank - 1])?;
    let is_valid = b.with(Greater, greatest, 0)?;
    require(b, is_valid, "all the weights of a distribution are 0")?;
    b.draw(Random::Multinomial { count, repeat }, &[weights]).map(|[drawn]| drawn)
}
