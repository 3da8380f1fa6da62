//! Views that give their operand's memory other strides or another dtype, and their inverses.

use poptile_graph::{
    DType, Result, Scalar, Tensor, TensorType, ValueId, ensure, invalid, unsupported,
};
use poptile_ir::composite::Activation;
use poptile_ir::{BinaryOp, Builder, ReduceOp};

use super::strided;
use crate::ops::Aliasing::{Memory, MemoryScatter, Retype, RowMajor, Scatter};
use crate::ops::{Args, Entry, op, restride};
use crate::strides::Geometry;

pub(crate) const OPS: &[Entry] = &[
    restride("diagonal(Tensor self, int offset=0, int dim1=0, int dim2=1)", diagonal),
    restride("linalg_diagonal(Tensor A, *, int offset=0, int dim1=-2, int dim2=-1)", diagonal),
    restride("unfold(Tensor self, int dimension, int size, int step)", unfold),
    op("view(Tensor self, ScalarType dtype)", retype).with(Retype),
    op("as_strided(Tensor self, int[] size, int[] stride, int? storage_offset=None)", |b, a| {
        in_memory(b, a, given(a)?.shape)
    })
    .with(Memory),
    op(
        "as_strided_scatter(Tensor self, Tensor src, int[] size, int[] stride, \
         int? storage_offset=None)",
        |b, a| {
            let (src, view) = (b.ty(a.tensor("src")?), given(a)?);
            ensure!(src.shape == view.shape, "{src} does not have the given size");
            in_memory(b, a, b.shape(a.this()?))
        },
    )
    .with(MemoryScatter),
    op(
        "diagonal_scatter(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1)",
        |b, a| {
            let x = a.this()?;
            let view = diagonal(a, Geometry::row_major(&b.ty(x).shape))?;
            strided::write(b, x, &view, a.tensor("src")?)
        },
    )
    .with(Scatter),
    op("resize(Tensor self, int[] size, *, MemoryFormat? memory_format=None)", |b, a| {
        resize(b, a.this()?, a.get("size")?)
    })
    .with(RowMajor),
    op(
        "resize_as(Tensor self, Tensor the_template, *, MemoryFormat? memory_format=None)",
        |b, a| resize(b, a.this()?, b.shape(a.tensor("the_template")?)),
    )
    .with(RowMajor),
];

/// What functionalization makes of `as_strided` and of writes through the views above. Positions
/// count in the row-major order of `self`, however PyTorch would lay that out.
pub(crate) const INTERNAL: &[Entry] = &[
    op("poptile.strided(Tensor self, int[] size, int[] stride, int storage_offset=0)", |b, a| {
        strided::read(b, a.this()?, &given(a)?)
    }),
    op(
        "poptile.strided_scatter(Tensor self, Tensor src, int[] size, int[] stride, \
         int storage_offset=0)",
        |b, a| strided::write(b, a.this()?, &given(a)?, a.tensor("src")?),
    ),
];

/// The geometry that the arguments spell out.
pub(crate) fn given(a: &Args) -> Result<Geometry> {
    let (shape, strides) = (a.get::<Vec<usize>>("size")?, a.get::<Vec<usize>>("stride")?);
    ensure!(shape.len() == strides.len(), "there must be one stride for each size");
    let offset = a.get::<Option<usize>>("storage_offset")?.unwrap_or(0);
    Ok(Geometry { shape, strides, offset })
}

/// The type of an op whose value depends on memory beyond its operand. Functionalization, which
/// knows that memory, replaces the op.
fn in_memory(b: &mut Builder, a: &Args, shape: Vec<usize>) -> Result<ValueId> {
    let ty = TensorType::new(b.dtype(a.this()?), shape);
    a.unused(b, 0, "result before functionalization", ty)
}

/// The diagonal `offset` places above the main one of the axes `dim1` and `dim2`, as the last axis.
pub(super) fn diagonal(a: &Args, of: Geometry) -> Result<Geometry> {
    let rank = of.shape.len();
    diagonal_of(of, [a.axis("dim1", rank)?, a.axis("dim2", rank)?], a.get("offset")?)
}

pub(super) fn diagonal_of(of: Geometry, axes: [usize; 2], above: i64) -> Result<Geometry> {
    ensure!(axes[0] != axes[1], "a diagonal needs two different axes");
    let [shifted, other] = if above < 0 { axes } else { [axes[1], axes[0]] };
    let shift = above.unsigned_abs() as usize;
    let size = of.shape[shifted].saturating_sub(shift).min(of.shape[other]);
    let skipped = if size == 0 { 0 } else { shift.saturating_mul(of.strides[shifted]) };
    let kept = |values: &[usize], last| {
        let kept = (0..values.len()).filter(|axis| !axes.contains(axis));
        kept.map(|axis| values[axis]).chain([last]).collect()
    };
    Ok(Geometry {
        shape: kept(&of.shape, size),
        strides: kept(&of.strides, of.strides[shifted].saturating_add(of.strides[other])),
        offset: of.offset.saturating_add(skipped),
    })
}

/// Windows along one axis, with the position within a window as the last axis.
fn unfold(a: &Args, mut view: Geometry) -> Result<Geometry> {
    let axis = a.axis("dimension", view.shape.len().max(1))?;
    let (size, step) = (a.get::<usize>("size")?, a.get::<usize>("step")?);
    let [length, stride] = [&view.shape, &view.strides].map(|all| *all.get(axis).unwrap_or(&1));
    ensure!(step > 0, "the step must be positive");
    ensure!(size <= length, "a window of {size} is larger than an axis of size {length}");
    if axis < view.shape.len() {
        view.shape[axis] = (length - size) / step + 1;
        view.strides[axis] = stride.saturating_mul(step);
    }
    view.shape.push(size);
    view.strides.push(stride);
    Ok(view)
}

/// New memory for a tensor that has none. The recorder makes a view of `resize_` that needs none.
fn resize(b: &mut Builder, x: ValueId, shape: Vec<usize>) -> Result<ValueId> {
    match b.ty(x) {
        ty if ty.shape == shape => Ok(x),
        ty if ty.elements() == 0 => b.full(0, &TensorType::new(ty.dtype, shape)),
        ty => Err(unsupported!("only an empty tensor can be given new memory, and this is {ty}")),
    }
}

/// The same little-endian bytes as another dtype. The last axis takes up any change of size.
fn retype(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, to) = (a.this()?, a.get::<DType>("dtype")?);
    let (from, mut shape) = (b.dtype(x), b.shape(x));
    // PyTorch detaches it, even if the dtype stays.
    let x = if from.is_float() { b.op(Activation::StopGradient, &[x])? } else { x };
    if from.size() == to.size() {
        return same_bits(b, x, to);
    }
    let bytes = shape.pop().map(|last| last * from.size()).filter(|n| n.is_multiple_of(to.size()));
    let bytes = bytes.ok_or_else(|| invalid!("the last axis of {} is not whole {to}s", b.ty(x)))?;
    shape.push(bytes / to.size());

    // Each wide element is a number whose digits are the narrow ones.
    let (narrow, wide) = (from.size().min(to.size()), from.size().max(to.size()));
    let (digits, count) = (wide / narrow, b.ty(x).elements() * from.size() / wide);
    let per_digit = |b: &mut Builder, value: i64| {
        let shifted: Vec<Scalar> =
            (0..digits).map(|at| (value << (8 * narrow * at)).into()).collect();
        b.constant(Tensor::from_scalars(TensorType::new(DType::I64, [digits]), &shifted)?)
    };
    let (units, masks) = (per_digit(b, 1)?, per_digit(b, (1 << (8 * narrow)) - 1)?);
    let bits = same_bits(b, x, integer_of(from)?)?;
    let bits = b.cast(bits, DType::I64)?;
    let bits = if from.size() == wide {
        let numbers = b.reshape(bits, &[count, 1])?;
        let parts = b.binary(BinaryOp::And, numbers, masks)?;
        b.div(parts, units)?
    } else {
        let digits = b.reshape(bits, &[count, digits])?;
        let parts = b.mul(digits, units)?;
        let parts = b.binary(BinaryOp::And, parts, masks)?;
        b.reduce(ReduceOp::Sum, parts, &[1])?
    };
    let bits = b.cast(bits, integer_of(to)?)?;
    let values = same_bits(b, bits, to)?;
    b.reshape(values, &shape)
}

fn integer_of(dtype: DType) -> Result<DType> {
    let found = [DType::U8, DType::I16, DType::I32, DType::I64].into_iter();
    let mut found = found.filter(|integer| integer.size() == dtype.size());
    found.next().ok_or_else(|| unsupported!("the bytes of {dtype} cannot be viewed"))
}

fn same_bits(b: &mut Builder, x: ValueId, to: DType) -> Result<ValueId> {
    if b.dtype(x) == to || [b.dtype(x), to].contains(&DType::Bool) {
        b.cast(x, to)
    } else {
        b.bitcast(x, to)
    }
}
