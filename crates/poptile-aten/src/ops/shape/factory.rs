//! Ops that make a tensor from numbers. What PyTorch leaves uninitialised is zero here.

use poptile_graph::{DType, Result, Scalar, TensorType, ValueId, ensure};
use poptile_ir::BinaryOp::{Add, Equal, Mul};
use poptile_ir::Builder;

use super::assembly::diagonal_mask;
use crate::ops::Aliasing::{AnyLayout, Constant, RowMajor};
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
    op("empty_permuted(int[] size, int[] ~physical_layout, *, TensorOptions)", |b, a| {
        sized(b, a, 0)
    })
    .with(AnyLayout),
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
    op("arange(Scalar end, *, TensorOptions)", |b, a| {
        arange(b, a, [0.into(), a.get("end")?, 1.into()])
    }),
    op("arange(Scalar start, Scalar end, Scalar step=1, *, TensorOptions)", |b, a| {
        arange(b, a, [a.get("start")?, a.get("end")?, a.get("step")?])
    }),
    op("eye(int n, int? m=None, *, TensorOptions)", |b, a| {
        let rows = a.get("n")?;
        let mask =
            diagonal_mask(b, [rows, a.get::<Option<usize>>("m")?.unwrap_or(rows)], Equal, 0)?;
        b.cast(mask, dtype(a, DEFAULT_FLOAT)?)
    }),
];

fn dtype(a: &Args, default: DType) -> Result<DType> {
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
    b.full(value, &ty)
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

/// `start + step · i`, worked out in 64 bits.
fn arange(b: &mut Builder, a: &Args, numbers: [Scalar; 3]) -> Result<ValueId> {
    let [start, end, step] = numbers;
    let is_whole = numbers.iter().all(|&number| !dtype_of(number).is_float());
    let dtype = dtype(a, if is_whole { DType::I64 } else { DEFAULT_FLOAT })?;
    let has_fraction = numbers.iter().any(|number| number.to_f64().fract() != 0.0);
    ensure!(dtype.is_float() || !has_fraction, "a range of {dtype} needs whole numbers");
    let steps = match is_whole {
        true => (i128::from(end.to_i64()) - i128::from(start.to_i64())) as f64 / step.to_f64(),
        false => (end.to_f64() - start.to_f64()) / step.to_f64(),
    };
    ensure!(steps.is_finite() && steps >= 0.0, "steps of {step} do not lead from {start} to {end}");
    let index = b.iota(steps.ceil() as usize)?;
    let mut values = b.cast(index, if is_whole { DType::I64 } else { DType::F64 })?;
    for (op, number, neutral) in [(Mul, step, 1.0), (Add, start, 0.0)] {
        if number.to_f64() != neutral {
            values = b.with(op, values, number)?;
        }
    }
    b.cast(values, dtype)
}
