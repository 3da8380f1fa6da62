//! Draws of floats.

use std::f64::consts::PI;

use poptile_graph::{Result, TensorType, ValueId, broadcast_shapes, ensure};
use poptile_ir::BinaryOp::{Add, Div, GreaterOrEqual, Mul};
use poptile_ir::composite::{Activation, Random};
use poptile_ir::{Builder, UnaryOp};

use super::{draw, like, real, require, sized, subject_type};
use crate::ops::Aliasing::RowMajor;
use crate::ops::promotion::{DEFAULT_FLOAT, Operand};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("rand(int[] size, *, Generator? generator=None, TensorOptions)", |b, a| {
        uniform(b, sized(a, DEFAULT_FLOAT)?, 0.0, 1.0)
    }),
    op(
        "rand_like(Tensor self, *, Generator? generator=None, TensorOptions, \
         MemoryFormat? memory_format=None)",
        |b, a| uniform(b, like(b, a)?, 0.0, 1.0),
    ),
    op("uniform(Tensor self, float from=0, float to=1, *, Generator? generator=None)", |b, a| {
        uniform(b, subject_type(b, a)?, a.get("from")?, a.get("to")?)
    }),
    op("randn(int[] size, *, Generator? generator=None, TensorOptions)", |b, a| {
        normal(b, sized(a, DEFAULT_FLOAT)?, 0.0, 1.0)
    }),
    op(
        "randn_like(Tensor self, *, Generator? generator=None, TensorOptions, \
         MemoryFormat? memory_format=None)",
        |b, a| normal(b, like(b, a)?, 0.0, 1.0),
    ),
    op(
        "normal(float mean, float std, int[] size, *, Generator? generator=None, TensorOptions)",
        |b, a| normal(b, sized(a, DEFAULT_FLOAT)?, a.get("mean")?, a.get("std")?),
    ),
    op("normal(Operand mean, Operand std=1.0, *, Generator? generator=None)", normal_by_element)
        .with(RowMajor),
    op(
        "normal_functional(Tensor self, float mean=0, float std=1, *, Generator? generator=None)",
        |b, a| normal(b, subject_type(b, a)?, a.get("mean")?, a.get("std")?),
    ),
    op(
        "log_normal(Tensor self, float mean=1, float std=2, *, Generator? generator=None)",
        |b, a| {
            transformed(b, a, |b, ty| {
                let log = normal(b, ty, a.get("mean")?, positive(a, "std")?)?;
                b.unary(UnaryOp::Exp, log)
            })
        },
    ),
    op("exponential(Tensor self, float lambd=1, *, Generator? generator=None)", |b, a| {
        let rate = positive(a, "lambd")?;
        if rate == 1.0 {
            return draw(b, Random::RandomExponential { ty: subject_type(b, a)? });
        }
        transformed(b, a, |b, ty| {
            let time = draw(b, Random::RandomExponential { ty })?;
            b.with(Div, time, rate)
        })
    }),
    op(
        "cauchy(Tensor self, float median=0, float sigma=1, *, Generator? generator=None)",
        |b, a| {
            transformed(b, a, |b, ty| {
                let angle = uniform(b, ty, -PI / 2.0, PI / 2.0)?;
                let slope = b.unary(UnaryOp::Tan, angle)?;
                let spread = b.with(Mul, slope, positive(a, "sigma")?)?;
                b.with(Add, spread, a.real("median")?)
            })
        },
    ),
];

pub(super) fn uniform(b: &mut Builder, ty: TensorType, low: f64, high: f64) -> Result<ValueId> {
    draw(b, Random::RandomUniform { ty, low: low.into(), high: high.into() })
}

pub(super) fn normal(b: &mut Builder, ty: TensorType, mean: f64, scale: f64) -> Result<ValueId> {
    draw(b, Random::RandomNormal { ty, mean: mean.into(), scale: scale.into() })
}

fn positive(a: &Args, name: &str) -> Result<f64> {
    let number = a.get(name)?;
    ensure!(number > 0.0, "`{name}` is {number}, but must be positive");
    Ok(number)
}

/// A tensor like the first argument, by a `formula` that is given the type to compute in.
fn transformed(
    b: &mut Builder,
    a: &Args,
    formula: impl FnOnce(&mut Builder, TensorType) -> Result<ValueId>,
) -> Result<ValueId> {
    let ty = subject_type(b, a)?;
    let wide = formula(b, TensorType::new(ty.dtype.accumulator(), ty.shape))?;
    b.cast(wide, ty.dtype)
}

/// It has the dtype of its first tensor. As in PyTorch, no gradient passes it.
fn normal_by_element(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mean, deviation) = (a.operand("mean")?, a.operand("std")?);
    ensure!(!a.operands().is_empty(), "takes a size if neither `mean` nor `std` is a tensor");
    let shape = a.operands().iter().try_fold(vec![], |s, &x| broadcast_shapes(&s, &b.shape(x)))?;
    let ty = real(b.dtype(a.operands()[0]), shape)?;
    let wide = TensorType::new(ty.dtype.accumulator(), ty.shape);
    let mean = mean.to(b, wide.dtype)?;
    let spread = match deviation {
        Operand::Number(deviation) => normal(b, wide, 0.0, deviation.to_f64())?,
        Operand::Tensor(deviation) => {
            let deviation = b.cast(deviation, wide.dtype)?;
            let is_valid = b.with(GreaterOrEqual, deviation, 0)?;
            require(b, is_valid, "each element of `std` must be 0 or more")?;
            let z = normal(b, wide, 0.0, 1.0)?;
            b.mul(z, deviation)?
        }
    };
    let drawn = b.add(spread, mean)?;
    let drawn = b.cast(drawn, ty.dtype)?;
    b.op(Activation::StopGradient, &[drawn])
}
