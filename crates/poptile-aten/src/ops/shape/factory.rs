//! Ops that make a tensor from numbers. What PyTorch leaves uninitialised is zero here.

use poptile_graph::{DType, Result, Scalar, TensorType, ValueId, ViewOp, ensure};
use poptile_ir::BinaryOp::Equal;
use poptile_ir::Builder;

use super::assembly::diagonal_mask;
use crate::ops::Aliasing::{Chosen, Constant, RowMajor};
use crate::ops::pointwise::marks::requested;
use crate::ops::promotion::{DEFAULT_FLOAT, check_range, dtype_of};
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    // Not an op of PyTorch: it stands for a small tensor that the model closes over.
    op("constant(Literal value)", |b, a| b.constant(a.get("value")?)).with(Constant),
    op("scalar_tensor(Scalar s, *, TensorOptions)", |b, a| {
        fill(b, a, a.get("s")?, DEFAULT_FLOAT, vec![])
    }),
    op("empty(int[] size, *, TensorOptions, MemoryFormat? memory_format=None)", |b, a| {
        sized(b, a, 0)
    }),
    op("empty_permuted(int[] size, int[] physical_layout, *, TensorOptions)", |b, a| {
        let (shape, order) = (a.get::<Vec<usize>>("size")?, a.get("physical_layout")?);
        ViewOp::Transpose(order).infer(&shape)?;
        sized(b, a, 0)
    })
    .with(Chosen),
    op("empty_strided(int[] size, int[] stride, *, TensorOptions)", |b, a| {
        check_strides(a).and_then(|()| sized(b, a, 0))
    })
    .with(Chosen),
    op("new_empty_strided(Tensor self, int[] size, int[] stride, *, TensorOptions)", |b, a| {
        check_strides(a).and_then(|()| new(b, a, 0.into()))
    })
    .with(Chosen),
    op("zeros(int[] size, *, TensorOptions)", |b, a| sized(b, a, 0)),
    op("ones(int[] size, *, TensorOptions)", |b, a| sized(b, a, 1)),
    op("full(int[] size, Scalar fill_value, *, TensorOptions)", |b, a| {
        let value = a.get("fill_value")?;
        fill(b, a, value, dtype_of(value), a.get("size")?)
    }),
    op("empty_like(Tensor self, *, TensorOptions, MemoryFormat? memory_format=None)", |b, a| {
        like(b, a, 0.into())
    }),
    op("zeros_like(Tensor self, *, TensorOptions, MemoryFormat? memory_format=None)", |b, a| {
        like(b, a, 0.into())
    }),
    op("ones_like(Tensor self, *, TensorOptions, MemoryFormat? memory_format=None)", |b, a| {
        like(b, a, 1.into())
    }),
    op(
        "full_like(Tensor self, Scalar fill_value, *, TensorOptions, \
         MemoryFormat? memory_format=None)",
        |b, a| like(b, a, a.get("fill_value")?),
    ),
    op("new_empty(Tensor self, int[] size, *, TensorOptions)", |b, a| new(b, a, 0.into()))
        .with(RowMajor),
    op("new_zeros(Tensor self, int[] size, *, TensorOptions)", |b, a| new(b, a, 0.into()))
        .with(RowMajor),
    op("new_ones(Tensor self, int[] size, *, TensorOptions)", |b, a| new(b, a, 1.into()))
        .with(RowMajor),
    op("new_full(Tensor self, int[] size, Scalar fill_value, *, TensorOptions)", |b, a| {
        new(b, a, a.get("fill_value")?)
    })
    .with(RowMajor),
    op("eye(int n, int? m=None, *, TensorOptions)", |b, a| {
        let rows = a.get("n")?;
        let mask =
            diagonal_mask(b, [rows, a.get::<Option<usize>>("m")?.unwrap_or(rows)], Equal, 0)?;
        b.cast(mask, dtype(a, DEFAULT_FLOAT)?)
    }),
];

fn check_strides(a: &Args) -> Result<()> {
    let (sizes, strides) = (a.get::<Vec<usize>>("size")?, a.get::<Vec<usize>>("stride")?);
    ensure!(sizes.len() == strides.len(), "there must be one stride for each size");
    Ok(())
}

pub(crate) fn dtype(a: &Args, default: DType) -> Result<DType> {
    Ok(a.get::<Option<DType>>("dtype")?.unwrap_or(default))
}

fn fill(
    b: &mut Builder,
    a: &Args,
    value: Scalar,
    default: DType,
    shape: Vec<usize>,
) -> Result<ValueId> {
    let ty = TensorType::new(dtype(a, default)?, shape);
    check_range(value, ty.dtype)?;
    let value = b.scalar(value, ty.dtype)?;
    let value = requested(b, value, a.get("dtype")?)?;
    b.broadcast(value, &ty.shape)
}

fn sized(b: &mut Builder, a: &Args, value: i64) -> Result<ValueId> {
    fill(b, a, value.into(), DEFAULT_FLOAT, a.get("size")?)
}

fn like(b: &mut Builder, a: &Args, value: Scalar) -> Result<ValueId> {
    fill(b, a, value, b.dtype(a.this()?), b.shape(a.this()?))
}

fn new(b: &mut Builder, a: &Args, value: Scalar) -> Result<ValueId> {
    fill(b, a, value, b.dtype(a.this()?), a.get("size")?)
}
