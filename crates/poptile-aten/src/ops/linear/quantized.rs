//! Products of 8-bit operands, and the rounding that imitates them in training.

use poptile_graph::{DType, Result, Scalar, ValueId, ensure, unsupported};
use poptile_ir::BinaryOp::{Div, Equal};
use poptile_ir::composite::{Activation, Product};
use poptile_ir::{Builder, CoreOp, UnaryOp};

use crate::ops::Aliasing::AnyLayout;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op(
        "_scaled_mm(Tensor self, Tensor mat2, Tensor scale_a, Tensor scale_b, Tensor? bias=None, \
         Tensor? scale_result=None, ScalarType? out_dtype=None, bool use_fast_accum=False)",
        scaled_mm,
    )
    .with(AnyLayout),
    op("_int_mm(Tensor self, Tensor mat2)", |b, a| {
        let operands = [b.cast(a.this()?, DType::I32)?, b.cast(a.tensor("mat2")?, DType::I32)?];
        b.op(Product::MatMul, &operands)
    }),
    op("_weight_int8pack_mm(Tensor self, Tensor mat2, Tensor scales)", |b, a| {
        let (x, scales) = (a.this()?, b.widen(a.tensor("scales")?)?);
        let weight = b.swap_axes(a.tensor("mat2")?, 0, 1)?;
        let sums = wide_product(b, [x, weight], b.dtype(x))?;
        let scaled = b.mul(sums, scales)?;
        b.cast(scaled, b.dtype(x))
    }),
    op(
        "fake_quantize_per_tensor_affine(Tensor self, float scale, int zero_point, \
         int quant_min, int quant_max)",
        |b, a| {
            let scale = b.scalar(a.get::<f64>("scale")?, DType::F32)?;
            let zero_point = b.scalar(a.get::<i64>("zero_point")?, DType::F32)?;
            fake_quantize(b, a, scale, zero_point)
        },
    ),
    op(
        "fake_quantize_per_tensor_affine(Tensor self, Tensor scale, \
         Tensor zero_point, int quant_min, int quant_max)",
        |b, a| {
            let scale = b.reshape(a.tensor("scale")?, &[])?;
            let zero_point = b.reshape(a.tensor("zero_point")?, &[])?;
            fake_quantize(b, a, scale, zero_point)
        },
    ),
    op(
        "fake_quantize_per_channel_affine(Tensor self, Tensor scale, Tensor zero_point, int axis, \
         int quant_min, int quant_max)",
        |b, a| {
            let (x, zero_points) = (a.this()?, a.tensor("zero_point")?);
            if b.dtype(zero_points).is_float() {
                return Err(unsupported!("the zero points must be integers"));
            }
            let axis = a.get("axis")?;
            let (scale, zero_point) =
                (b.along(a.tensor("scale")?, x, axis)?, b.along(zero_points, x, axis)?);
            fake_quantize(b, a, scale, zero_point)
        },
    ),
];

/// The product of two matrices in `dtype`, with its sums not yet rounded to that.
fn wide_product(b: &mut Builder, matrices: [ValueId; 2], dtype: DType) -> Result<ValueId> {
    let mut operands = Vec::new();
    for matrix in matrices {
        ensure!(b.ty(matrix).rank() == 2, "{} is no matrix", b.ty(matrix));
        let matrix = b.cast(matrix, dtype)?;
        operands.push(b.regroup(matrix, 0..0, &[1])?);
    }
    let sums = b.op(CoreOp::Dot, &operands)?;
    b.regroup(sums, 0..1, &[])
}

/// `bf16` holds every 8-bit float exactly, and its sums never overflow before they are scaled.
/// Each scale is one number, or one for each row or column.
fn scaled_mm(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, w) = (a.this()?, a.tensor("mat2")?);
    for operand in [x, w] {
        ensure!(b.dtype(operand).float8().is_some(), "{} is no 8-bit float", b.ty(operand));
    }
    // It allows a coarser sum, and asks for none.
    a.get::<bool>("use_fast_accum")?;
    let mut result = wide_product(b, [x, w], DType::BF16)?;
    let (rows, columns) = (b.size(result, 0)?, b.size(result, 1)?);
    for (name, shape) in [("scale_a", [rows, 1]), ("scale_b", [1, columns])] {
        let scale = a.tensor(name)?;
        let scale = match b.ty(scale) {
            ty if ty.dtype == DType::F32 && ty.elements() == 1 => b.reshape(scale, &[])?,
            ty if ty.dtype == DType::F32 && ty.shape == shape => scale,
            ty => return Err(unsupported!("`{name}` is {ty}; scales of blocks are not supported")),
        };
        result = b.mul(result, scale)?;
    }
    if let Some(bias) = a.optional("bias")? {
        let bias = b.cast(bias, DType::F32)?;
        result = b.add(result, bias)?;
    }
    let dtype = a.get::<Option<DType>>("out_dtype")?.unwrap_or(b.dtype(x));
    if a.optional("scale_result")?.is_some() && dtype.float8().is_some() {
        return Err(unsupported!(
            "PyTorch's back ends differ on `scale_result`; scale the operands"
        ));
    }
    b.cast(result, dtype)
}

/// Rounds to the steps of `scale`. The gradient passes straight through, except where `x` is clamped.
fn fake_quantize(b: &mut Builder, a: &Args, scale: ValueId, zero: ValueId) -> Result<ValueId> {
    let (given, least, most): (_, i64, i64) = (a.this()?, a.get("quant_min")?, a.get("quant_max")?);
    ensure!(least <= most, "`quant_min` is above `quant_max`");
    let (x, scale) = (b.widen(given)?, b.cast(scale, DType::F32)?);
    let inverse = b.number_with(Div, 1, scale)?;
    let [scale, inverse, zero] = [scale, inverse, zero].map(|it| b.cast(it, b.dtype(x)));
    let (steps, zero) = (b.mul(x, inverse?)?, zero?);
    let steps = b.unary(UnaryOp::Round, steps)?;
    let steps = b.add(steps, zero)?;
    // PyTorch takes NaN to the least step.
    let is_number = b.binary(Equal, steps, steps)?;
    let (clamped, least) =
        (b.clamp(steps, least, most)?, b.scalar(Scalar::Int(least), b.dtype(x))?);
    let clamped = b.select(is_number, clamped, least)?;
    let (is_within, centred) = (b.binary(Equal, steps, clamped)?, b.sub(clamped, zero)?);
    let rounded = b.mul(centred, scale?)?;
    let (rounded, fixed) =
        (b.op(Activation::StopGradient, &[rounded])?, b.op(Activation::StopGradient, &[x])?);
    // This is 0, and has the gradient of `x`.
    let passing = b.sub(x, fixed)?;
    let passing = b.only_where(is_within, passing)?;
    let result = b.add(rounded, passing)?;
    b.cast(result, b.dtype(given))
}
