//! Reductions over axes.

use poptile_graph::{DType, Range, Result, Scalar, ValueId, ensure, unsupported};
use poptile_ir::BinaryOp::{Div, Equal, NotEqual, Or, Sub};
use poptile_ir::composite::Reduction;
use poptile_ir::{Builder, CoreOp, UnaryOp};

use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::pointwise::arithmetic::power;
use crate::ops::promotion::Operand;
use crate::ops::{Args, Entry, many, op};

pub(crate) const OPS: &[Entry] = &[
    op(
        "sum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
        |b, a| {
            let x = accumulated(b, a)?;
            Over::read(b, a)?.apply(b, SUM, x)
        },
    ),
    op(
        "prod(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
        |b, a| {
            let x = accumulated(b, a)?;
            Over::read(b, a)?.apply(b, PRODUCT, x)
        },
    ),
    op(
        "mean(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
        |b, a| {
            let x = in_dtype(b, a)?;
            Over::read(b, a)?.apply(b, MEAN, x)
        },
    ),
    op("cumsum(Tensor self, int dim, *, ScalarType? dtype=None)", |b, a| {
        let x = accumulated(b, a)?;
        let axis = a.axis("dim", b.ty(x).rank().max(1))?;
        if b.ty(x).rank() == 0 { Ok(x) } else { b.op(Reduction::CumSum { axis }, &[x]) }
    })
    .with(RowMajor),
    op(
        "diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None)",
        differences,
    )
    .with(AnyLayout),
    op("amax(Tensor self, int[1] dim=[], bool keepdim=False)", |b, a| {
        Over::read(b, a)?.extreme(b, MAX, a.this()?)
    }),
    op("amin(Tensor self, int[1] dim=[], bool keepdim=False)", |b, a| {
        Over::read(b, a)?.extreme(b, MIN, a.this()?)
    }),
    op("max(Tensor self)", |b, a| Over::all(b, a.this()?).extreme(b, MAX, a.this()?)),
    op("min(Tensor self)", |b, a| Over::all(b, a.this()?).extreme(b, MIN, a.this()?)),
    many("max(Tensor self, int[1] dim, bool keepdim=False)", |b, a| with_position(b, a, MAX)),
    many("min(Tensor self, int[1] dim, bool keepdim=False)", |b, a| with_position(b, a, MIN)),
    op("argmax(Tensor self, int[1]? dim=None, bool keepdim=False)", |b, a| {
        Ok(with_position(b, a, MAX)?[1])
    }),
    op("argmin(Tensor self, int[1]? dim=None, bool keepdim=False)", |b, a| {
        Ok(with_position(b, a, MIN)?[1])
    }),
    op("any(Tensor self, int[1]? dim=None, bool keepdim=False)", |b, a| truth(b, a, MAX)),
    op("all(Tensor self, int[1]? dim=None, bool keepdim=False)", |b, a| truth(b, a, MIN)),
    op("var(Tensor self, bool unbiased)", |b, a| {
        spread(b, a, Over::all(b, a.this()?), unbiased(a)?, None)
    }),
    op(
        "var(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False)",
        |b, a| spread(b, a, Over::read(b, a)?, correction(a)?, None),
    ),
    op("var(Tensor self, int[1]? dim, bool unbiased, bool keepdim=False)", |b, a| {
        spread(b, a, Over::read(b, a)?, unbiased(a)?, None)
    }),
    op("std(Tensor self, bool unbiased)", |b, a| {
        spread(b, a, Over::all(b, a.this()?), unbiased(a)?, Some(UnaryOp::Sqrt))
    }),
    op(
        "std(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False)",
        |b, a| spread(b, a, Over::read(b, a)?, correction(a)?, Some(UnaryOp::Sqrt)),
    ),
    op("std(Tensor self, int[1]? dim, bool unbiased, bool keepdim=False)", |b, a| {
        spread(b, a, Over::read(b, a)?, unbiased(a)?, Some(UnaryOp::Sqrt))
    }),
    op(
        "linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, \
         ScalarType? dtype=None)",
        norm,
    ),
];

/// Each element less the one before it, `n` times over. For truth values that is "not equal".
fn differences(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mut x, rounds) = (a.this()?, a.get::<usize>("n")?);
    let axis = a.axis("dim", b.ty(x).rank())?;
    let pieces: Vec<_> =
        [a.optional("prepend")?, Some(x), a.optional("append")?].into_iter().flatten().collect();
    if pieces.len() > 1 && rounds > 0 {
        if pieces.iter().any(|&piece| b.dtype(piece) != b.dtype(x)) {
            return Err(unsupported!("`prepend` and `append` must have the dtype of the tensor"));
        }
        x = b.op(CoreOp::Concat { axis }, &pieces)?;
    }
    let op = if b.dtype(x) == DType::Bool { NotEqual } else { Sub };
    for length in (0..b.size(x, axis)?).rev().take(rounds) {
        let (later, earlier) = (
            b.slice(x, axis, Range::dense(1, length))?,
            b.slice(x, axis, Range::dense(0, length))?,
        );
        x = b.binary(op, later, earlier)?;
    }
    Ok(x)
}

type Reducer = fn(Vec<usize>, bool) -> Reduction;

const SUM: Reducer = |axes, keep| Reduction::ReduceSum { axes, keep };
const PRODUCT: Reducer = |axes, keep| Reduction::ReduceProd { axes, keep };
const MEAN: Reducer = |axes, keep| Reduction::ReduceMean { axes, keep };
const MAX: Reducer = |axes, keep| Reduction::ReduceMax { axes, keep };
const MIN: Reducer = |axes, keep| Reduction::ReduceMin { axes, keep };

/// The axes to reduce, in order, and whether they stay with size 1.
struct Over {
    axes: Vec<usize>,
    keep: bool,
}

impl Over {
    /// From `dim` and `keepdim`. Naming no axis means all of them.
    fn read(b: &Builder, a: &Args) -> Result<Over> {
        let rank = b.ty(a.this()?).rank();
        let axes = a.axes("dim", rank)?.filter(|axes| !axes.is_empty());
        let mut axes = axes.unwrap_or_else(|| (0..rank).collect());
        axes.sort_unstable();
        Ok(Over { axes, keep: a.get("keepdim")? })
    }

    fn all(b: &Builder, x: ValueId) -> Over {
        Over { axes: (0..b.ty(x).rank()).collect(), keep: false }
    }

    fn keeping(&self) -> Over {
        Over { axes: self.axes.clone(), keep: true }
    }

    /// How many elements go into each result.
    fn count(&self, b: &Builder, x: ValueId) -> usize {
        self.axes.iter().map(|&axis| b.ty(x).shape[axis]).product()
    }

    fn apply(&self, b: &mut Builder, reduction: Reducer, x: ValueId) -> Result<ValueId> {
        b.op(reduction(self.axes.clone(), self.keep), &[x])
    }

    fn extreme(&self, b: &mut Builder, reduction: Reducer, x: ValueId) -> Result<ValueId> {
        ensure!(self.count(b, x) > 0, "an empty axis of {} has no extreme", b.ty(x));
        self.apply(b, reduction, x)
    }
}

fn in_dtype(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    b.cast(x, a.get::<Option<DType>>("dtype")?.unwrap_or(b.dtype(x)))
}

/// Integers and truth values add up in `i64`, unless a dtype is given.
fn accumulated(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = in_dtype(b, a)?;
    let is_settled = b.dtype(x).is_float() || a.get::<Option<DType>>("dtype")?.is_some();
    if is_settled { Ok(x) } else { b.cast(x, DType::I64) }
}

/// The extreme, and the first position that holds it. NaN counts as the extreme.
fn with_position(b: &mut Builder, a: &Args, reduction: Reducer) -> Result<Vec<ValueId>> {
    let (x, over) = (a.this()?, Over::read(b, a)?);
    let count = over.count(b, x);
    let kept = over.keeping().extreme(b, reduction, x)?;
    let mut is_extreme = b.binary(Equal, x, kept)?;
    if b.dtype(x).is_float() {
        let is_nan = b.binary(NotEqual, x, x)?;
        is_extreme = b.binary(Or, is_extreme, is_nan)?;
    }
    let mut shape = vec![1; b.ty(x).rank()];
    over.axes.iter().for_each(|&axis| shape[axis] = b.ty(x).shape[axis]);
    let positions = b.iota(count)?;
    let (positions, beyond) = (b.reshape(positions, &shape)?, b.scalar(count as i64, DType::I64)?);
    let candidates = b.select(is_extreme, positions, beyond)?;
    let position = over.apply(b, MIN, candidates)?;
    Ok(vec![b.reshape(kept, &b.shape(position))?, position])
}

/// `any` and `all` take an empty list of axes literally, and keep `u8` as it is.
fn truth(b: &mut Builder, a: &Args, reduction: Reducer) -> Result<ValueId> {
    let (x, mut over) = (a.this()?, Over::read(b, a)?);
    if a.get::<Option<Vec<i64>>>("dim")?.is_some_and(|dims| dims.is_empty()) {
        over.axes.clear();
    }
    let flags = b.cast(x, DType::Bool)?;
    let result = over.apply(b, reduction, flags)?;
    if b.dtype(x) == DType::U8 { b.cast(result, DType::U8) } else { Ok(result) }
}

fn unbiased(a: &Args) -> Result<f64> {
    a.get::<bool>("unbiased").map(f64::from)
}

fn correction(a: &Args) -> Result<f64> {
    Ok(a.get::<Option<f64>>("correction")?.unwrap_or(1.0))
}

/// The variance, or `finish` of it.
fn spread(
    b: &mut Builder,
    a: &Args,
    over: Over,
    correction: f64,
    finish: Option<UnaryOp>,
) -> Result<ValueId> {
    let x = b.widen(a.this()?)?;
    let mean = over.keeping().apply(b, MEAN, x)?;
    let centred = b.sub(x, mean)?;
    let squares = b.mul(centred, centred)?;
    let total = over.apply(b, SUM, squares)?;
    let variance = b.with(Div, total, (over.count(b, x) as f64 - correction).max(0.0))?;
    let result = finish.map_or(Ok(variance), |op| b.unary(op, variance))?;
    b.cast(result, b.dtype(a.this()?))
}

fn norm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (given, over, order) = (in_dtype(b, a)?, Over::read(b, a)?, a.get::<f64>("ord")?);
    ensure!(b.dtype(given).is_float(), "is not defined for {}", b.dtype(given));
    let x = b.widen(given)?;
    let magnitudes = if order == 2.0 { x } else { b.unary(UnaryOp::Abs, x)? };
    let raise = |b: &mut Builder, x, exponent| {
        power(b, Operand::Tensor(x), Operand::Number(Scalar::Float(exponent)))
    };
    let result = if order.is_infinite() {
        over.extreme(b, if order > 0.0 { MAX } else { MIN }, magnitudes)?
    } else if order == 0.0 {
        let counted = b.with(NotEqual, x, 0)?;
        let counted = b.cast(counted, b.dtype(x))?;
        over.apply(b, SUM, counted)?
    } else {
        let powers = raise(b, magnitudes, order)?;
        let total = over.apply(b, SUM, powers)?;
        raise(b, total, 1.0 / order)?
    };
    b.cast(result, b.dtype(given))
}
