//! Softmax in its forms, and their gradients.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::Builder;
use poptile_ir::composite::Normalization::{self, LogSoftmax, SafeSoftmax, Softmax};

use crate::ops::Aliasing::RowMajor;
use crate::ops::pointwise::marks::requested;
use crate::ops::positions::at_least_vector;
use crate::ops::{Args, Entry, op};

/// An op that converts its operand to `dtype` first.
macro_rules! with_dtype {
    ($name:literal, $keywords:literal, $op:ident) => {
        op(
            concat!($name, "(Tensor self, int dim, ", $keywords, "ScalarType? dtype=None)"),
            |b, a| softmax(b, a, a.get("dtype")?, |axis| $op { axis }),
        )
        .with(RowMajor)
    };
}

pub(crate) const OPS: &[Entry] = &[
    with_dtype!("softmax", "", Softmax),
    with_dtype!("special_softmax", "", Softmax),
    with_dtype!("_safe_softmax", "", SafeSoftmax),
    with_dtype!("log_softmax", "", LogSoftmax),
    with_dtype!("special_log_softmax", "*, ", LogSoftmax),
    op("_softmax(Tensor self, int dim, bool half_to_float)", |b, a| {
        softmax(b, a, half_to_float(a)?, |axis| Softmax { axis })
    })
    .with(RowMajor),
    op("_log_softmax(Tensor self, int dim, bool half_to_float)", |b, a| {
        softmax(b, a, half_to_float(a)?, |axis| LogSoftmax { axis })
    })
    .with(RowMajor),
    op(
        "_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType input_dtype)",
        |b, a| backward(b, a, |axis| Normalization::SoftmaxGradient { axis }),
    )
    .with(RowMajor),
    op(
        "_log_softmax_backward_data(Tensor grad_output, Tensor output, int dim, \
         ScalarType input_dtype)",
        |b, a| backward(b, a, |axis| Normalization::LogSoftmaxGradient { axis }),
    )
    .with(RowMajor),
];

fn half_to_float(a: &Args) -> Result<Option<DType>> {
    Ok(a.get::<bool>("half_to_float")?.then_some(DType::F32))
}

fn softmax(
    b: &mut Builder,
    a: &Args,
    dtype: Option<DType>,
    op: fn(usize) -> Normalization,
) -> Result<ValueId> {
    let x = requested(b, a.this()?, dtype)?;
    let vector = at_least_vector(b, x)?;
    let result = b.op(op(a.axis("dim", b.ty(vector).rank())?), &[vector])?;
    b.reshape(result, &b.shape(x))
}

fn backward(b: &mut Builder, a: &Args, op: fn(usize) -> Normalization) -> Result<ValueId> {
    let (dy, y) = (a.this()?, a.tensor("output")?);
    let ty = b.ty(y).clone();
    ensure!(ty.dtype.is_float() && *b.ty(dy) == ty, "{} is not a gradient of {ty}", b.ty(dy));
    let operands = [at_least_vector(b, dy)?, at_least_vector(b, y)?];
    let dx = b.op(op(a.axis("dim", ty.rank().max(1))?), &operands)?;
    let dx = b.reshape(dx, &ty.shape)?;
    // It differs from the output's only after `half_to_float`.
    let was_half = (a.get("input_dtype")?, ty.dtype) == (DType::F16, DType::F32);
    b.cast(dx, if was_half { DType::F16 } else { ty.dtype })
}
