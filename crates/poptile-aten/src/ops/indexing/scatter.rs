//! Placing along one axis.

use poptile_graph::{DType, Range, Result, Scalar, TensorType, ValueId, ViewOp, ensure, invalid};
use poptile_ir::BinaryOp::{Equal, Less, Mul, Rem};
use poptile_ir::composite::{Annotation, Indexing};
use poptile_ir::{Builder, ReduceOp};

use super::advanced::sum_or_replace;
use super::gather::index_vector;
use crate::ops::Aliasing::AnyLayout;
use crate::ops::pointwise::marks::{kept_wide, regardless};
use crate::ops::positions::{
    along, at_least_vector, flattened, indices, leading, like_this, wrapped,
};
use crate::ops::promotion::{Operand, one_step};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("scatter(Tensor self, int dim, Tensor index, Tensor src, *, str? reduce=None)", |b, a| {
        Target::elements(b, a, "src")?.place(b, a, plain_reduction(a)?)
    })
    .with(AnyLayout),
    op("scatter(Tensor self, int dim, Tensor index, Scalar value, *, str? reduce=None)", |b, a| {
        Target::elements(b, a, "value")?.place(b, a, plain_reduction(a)?)
    })
    .with(AnyLayout),
    op("scatter_add(Tensor self, int dim, Tensor index, Tensor src)", |b, a| {
        Target::elements(b, a, "src")?.place(b, a, Some(ReduceOp::Sum))
    })
    .with(AnyLayout),
    op(
        "scatter_reduce(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, \
         bool include_self=True)",
        |b, a| Target::elements(b, a, "src")?.reduce(b, a),
    )
    .with(AnyLayout),
    op("index_copy(Tensor self, int dim, Tensor index, Tensor source)", |b, a| {
        Target::slices(b, a)?.place(b, a, REPLACE)
    })
    .with(AnyLayout),
    op(
        "index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1)",
        |b, a| {
            let mut target = Target::slices(b, a)?;
            if a.get::<f64>("alpha")? != 1.0 {
                let factors = [Operand::Tensor(target.updates), a.operand("alpha")?];
                target.updates = one_step(b, factors, b.dtype(target.updates), Mul)?;
            }
            target.place(b, a, Some(ReduceOp::Sum))
        },
    )
    .with(AnyLayout),
    op(
        "index_reduce(Tensor self, int dim, Tensor index, Tensor source, str reduce, *, \
         bool include_self=True)",
        |b, a| Target::slices(b, a)?.reduce(b, a),
    )
    .with(AnyLayout),
    op("index_fill(Tensor self, int dim, Tensor index, Operand value)", |b, a| {
        let ((data, axis), index) = (along(b, a)?, index_vector(b, a)?);
        let updates = a.operand("value")?.to_exactly(b, b.dtype(data))?;
        ensure!(b.ty(updates).rank() == 0, "the value is {}, not a scalar", b.ty(updates));
        let index = wrapped(b, index, b.size(data, axis)?)?;
        // Through a mask, so that the value gets the gradient of a repeated index once.
        let none = b.full(false, &TensorType::new(DType::Bool, [b.size(data, axis)?]))?;
        let marks = [none, index, b.scalar(true, DType::Bool)?];
        let is_filled = b.op(Indexing::ScatterSlices { axis: 0 }, &marks)?;
        let is_filled = leading(b, is_filled, b.ty(data).rank() - axis)?;
        let filled = b.select(is_filled, updates, data)?;
        like_this(b, a, filled)
    }),
    op("put(Tensor self, Tensor index, Tensor source, bool accumulate=False)", |b, a| {
        let (data, updates) = (flattened(b, a.this()?)?, flattened(b, a.tensor("source")?)?);
        let index = flattened(b, indices(b, a, "index")?)?;
        ensure!(b.shape(index) == b.shape(updates), "`index` and `source` differ in length");
        let index = wrapped(b, index, b.size(data, 0)?)?;
        let op = sum_or_replace(a.get("accumulate")?);
        Target { scatter: SLICES, axis: 0, data, index, updates }.place(b, a, op)
    }),
];

type Scatter = fn(usize, Option<ReduceOp>) -> Indexing;

const REPLACE: Option<ReduceOp> = None;
const SLICES: Scatter = Indexing::scatter_slices;
const ELEMENTS: Scatter = Indexing::scatter_elements;

/// What is written where, with scalars as vectors.
struct Target {
    scatter: Scatter,
    axis: usize,
    data: ValueId,
    index: ValueId,
    updates: ValueId,
}

impl Target {
    /// An index for each element. The argument `source` is a number, or may be larger than the index.
    fn elements(b: &mut Builder, a: &Args, source: &str) -> Result<Target> {
        let ((data, axis), source) = (along(b, a)?, a.operand(source)?);
        // An empty index may have any shape and dtype.
        if b.ty(a.tensor("index")?).elements() == 0 {
            let (index, updates) = (b.iota(0)?, b.scalar(0, b.dtype(data))?);
            let updates = match source {
                Operand::Tensor(source) => regardless(b, updates, source)?,
                Operand::Number(_) => updates,
            };
            return Ok(Target { scatter: SLICES, axis, data, index, updates });
        }
        let index = at_least_vector(b, indices(b, a, "index")?)?;
        let updates = match source {
            Operand::Number(_) => source.to_exactly(b, b.dtype(data))?,
            Operand::Tensor(source) => {
                let (source, used) =
                    (at_least_vector(b, source)?, Range::covering(&b.shape(index)));
                b.view(source, ViewOp::Slice(used))
                    .map_err(|_| invalid!("{} is too small for {}", b.ty(source), b.ty(index)))?
            }
        };
        Ok(Target { scatter: ELEMENTS, axis, data, index, updates })
    }

    /// An index for each slice of `source`.
    fn slices(b: &mut Builder, a: &Args) -> Result<Target> {
        let ((data, axis), index) = (along(b, a)?, index_vector(b, a)?);
        let (updates, mut wanted) = (at_least_vector(b, a.tensor("source")?)?, b.ty(data).clone());
        wanted.shape[axis] = b.size(index, 0)?;
        ensure!(*b.ty(updates) == wanted, "the source is {}, but must be {wanted}", b.ty(updates));
        Ok(Target { scatter: SLICES, axis, data, index, updates })
    }

    fn apply(
        &self,
        b: &mut Builder,
        op: Option<ReduceOp>,
        data: ValueId,
        updates: ValueId,
    ) -> Result<ValueId> {
        b.op((self.scatter)(self.axis, op), &[data, self.index, updates])
    }

    fn place(&self, b: &mut Builder, a: &Args, op: Option<ReduceOp>) -> Result<ValueId> {
        let placed = self.apply(b, op, self.data, self.updates)?;
        like_this(b, a, placed)
    }

    /// `extremes`, which the updates made of `start`, with PyTorch's gradient: an old element that was
    /// left out, but equals the extreme, still counts among the ties. Its share is lost.
    fn counting_old_ties(
        &self,
        b: &mut Builder,
        op: ReduceOp,
        start: ValueId,
        extremes: ValueId,
    ) -> Result<ValueId> {
        let is_tied = b.binary(Equal, self.data, extremes)?;
        let rivals = b.select(is_tied, self.data, start)?;
        let rivals = b.op(Annotation::ReplaceValue, &[start, rivals])?;
        let shared = self.apply(b, Some(op), rivals, self.updates)?;
        b.op(Annotation::ReplaceValue, &[shared, extremes])
    }

    /// By the arguments `reduce` and `include_self`.
    fn reduce(&self, b: &mut Builder, a: &Args) -> Result<ValueId> {
        let (name, includes_self) = (a.get::<String>("reduce")?, a.get::<bool>("include_self")?);
        let (dtype, mut data) = (b.dtype(self.data), self.data);
        let (op, identity) = reduction(&name, dtype)?;
        if !includes_self {
            let identity = b.scalar(identity, dtype)?;
            data = self.apply(b, REPLACE, data, identity)?;
        }
        if name != "mean" {
            let mut reduced = self.apply(b, Some(op), data, self.updates)?;
            if !includes_self && dtype.is_float() && matches!(op, ReduceOp::Max | ReduceOp::Min) {
                reduced = self.counting_old_ties(b, op, data, reduced)?;
            }
            return like_this(b, a, reduced);
        }
        ensure!(dtype == b.dtype(self.updates), "cannot write {} to {dtype}", b.ty(self.updates));
        let (data, updates) = (b.widen(data)?, kept_wide(b, self.updates)?);
        let totals = self.apply(b, Some(op), data, updates)?;
        let start =
            b.full(i64::from(includes_self), &TensorType::new(DType::I32, b.shape(data)))?;
        let one = b.scalar(1, DType::I32)?;
        let counts = self.apply(b, Some(ReduceOp::Sum), start, one)?;
        let mean = mean(b, totals, counts)?;
        let mean = b.cast(mean, dtype)?;
        like_this(b, a, mean)
    }
}

/// The reduction of this name, and its identity. A mean starts as a sum.
pub(super) fn reduction(name: &str, dtype: DType) -> Result<(ReduceOp, Scalar)> {
    Ok(match name {
        "sum" | "mean" => (ReduceOp::Sum, Scalar::Int(0)),
        "prod" => (ReduceOp::Prod, Scalar::Int(1)),
        "amax" | "max" => (ReduceOp::Max, Scalar::lowest(dtype)),
        "amin" | "min" => (ReduceOp::Min, Scalar::highest(dtype)),
        _ => return Err(invalid!("`reduce` is {name:?}, not sum, prod, mean, amax or amin")),
    })
}

fn plain_reduction(a: &Args) -> Result<Option<ReduceOp>> {
    match a.get::<Option<String>>("reduce")?.as_deref() {
        None => Ok(REPLACE),
        Some("add") => Ok(Some(ReduceOp::Sum)),
        Some("multiply") => Ok(Some(ReduceOp::Prod)),
        Some(other) => Err(invalid!("`reduce` is {other:?}, not add or multiply")),
    }
}

/// `totals / counts`, where a count of 0 is taken for 1. Integers round down, and come as `i64`.
pub(super) fn mean(b: &mut Builder, totals: ValueId, counts: ValueId) -> Result<ValueId> {
    let dtype = if b.dtype(totals).is_float() { b.dtype(totals) } else { DType::I64 };
    let is_empty = b.with(Equal, counts, 0)?;
    let counts = b.masked(counts, is_empty, 1)?;
    let (totals, counts) = (b.cast(totals, dtype)?, b.cast(counts, dtype)?);
    let quotient = b.div(totals, counts)?;
    if dtype.is_float() {
        return Ok(quotient);
    }
    let remainder = b.binary(Rem, totals, counts)?;
    let was_rounded_up = b.with(Less, remainder, 0)?;
    let excess = b.cast(was_rounded_up, dtype)?;
    b.sub(quotient, excess)
}
