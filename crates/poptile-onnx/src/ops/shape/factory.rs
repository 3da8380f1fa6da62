//! Tensors from attributes and sizes.

use std::f64::consts::TAU;

use poptile_graph::{DType, Result, Tensor, TensorType, ValueId, ensure, invalid, unsupported};
use poptile_ir::BinaryOp::{Add, Equal, Mul};
use poptile_ir::counted::Size;
use poptile_ir::{Builder, CoreOp, UnaryOp};

use super::slicing::{clamped, diagonals};
use crate::ops::pointwise::widened;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("Constant", 1, |b, a| b.constant(constant(a)?)),
    op("ConstantOfShape", 9, filled),
    op("Shape", 1, shape).taking_padding(),
    op("Size", 1, |b, a| {
        let counted = &a.graph().counted;
        counted.number(b, &Size::product(&counted.padded(b, a.input(0)?).sizes))
    })
    .taking_padding(),
    op("Range", 11, range),
    op("EyeLike", 9, eye),
    op("HannWindow", 17, |b, a| window(b, a, &[0.5, -0.5])),
    op("HammingWindow", 17, |b, a| match a.opset() {
        ..29 => window(b, a, &[25.0 / 46.0, -21.0 / 46.0]),
        _ => window(b, a, &[a.or("alpha", 0.54)?, -a.or("beta", 0.46)?]),
    }),
    op("BlackmanWindow", 17, |b, a| window(b, a, &[0.42, -0.5, 0.08])),
];

/// Any attribute after the first that is found stays unread, which is an error.
fn constant(a: &Args) -> Result<Tensor> {
    if let Some(tensor) = a.maybe("value")? {
        Ok(tensor)
    } else if let Some(number) = a.maybe::<i64>("value_int")? {
        Tensor::new(&[], &[number])
    } else if let Some(numbers) = a.maybe::<Vec<i64>>("value_ints")? {
        Tensor::new(&[numbers.len()], &numbers)
    } else if let Some(number) = a.maybe::<f64>("value_float")? {
        Tensor::new(&[], &[number as f32])
    } else if let Some(numbers) = a.maybe::<Vec<f64>>("value_floats")? {
        Tensor::new(&[numbers.len()], &numbers.iter().map(|&x| x as f32).collect::<Vec<_>>())
    } else {
        Err(unsupported!("a value other than a dense tensor of numbers is not supported"))
    }
}

fn filled(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (shape, value): (Vec<usize>, _) =
        (a.known(b, 0)?, a.or("value", Tensor::new(&[], &[0f32])?)?);
    let value = b.constant(Tensor::from_bytes(value.dtype(), &[], value.as_bytes())?)?;
    b.broadcast(value, &shape)
}

fn shape(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let counted = &a.graph().counted;
    let sizes = counted.padded(b, a.input(0)?).sizes;
    let rank = sizes.len() as i64;
    let [start, end] = [a.or("start", 0)?, a.or("end", rank)?].map(|at| clamped(at, rank, 0, rank));
    let sizes = &sizes[start as usize..end.max(start) as usize];
    if !sizes.iter().any(Size::is_counted) {
        let sizes: Vec<_> = sizes.iter().map(|size| size.signed_at(|_| 0)).collect();
        return b.constant(Tensor::new(&[sizes.len()], &sizes)?);
    }
    let item = |size| counted.number(b, size).and_then(|number| b.reshape(number, &[1]));
    let items = sizes.iter().map(item).collect::<Result<Vec<_>>>()?;
    b.op(CoreOp::Concat { axis: 0 }, &items)
}

/// The inputs' values give the length alone. The elements are computed from them on the tiles.
fn range(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (start, step) = (b.reshape(a.input(0)?, &[])?, b.reshape(a.input(2)?, &[])?);
    let length = if b.dtype(start).is_float() {
        let [start, end, step]: [f64; 3] = [a.known(b, 0)?, a.known(b, 1)?, a.known(b, 2)?];
        let length = ((end - start) / step).ceil();
        length.is_finite().then_some(length as usize)
    } else {
        let [start, end, step]: [i64; 3] = [a.known(b, 0)?, a.known(b, 1)?, a.known(b, 2)?];
        let distance = (i128::from(end) - i128::from(start)) * i128::from(step.signum());
        (step != 0).then(|| (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize)
    };
    let count = b.iota(length.ok_or_else(|| invalid!("the range has no end"))?)?;
    let stash = a.or("stash_type", DType::F32)?;
    widened(b, start, |b, wide| {
        let dtype = if wide == start { b.dtype(start) } else { stash };
        let (count, start, step) =
            (b.cast(count, dtype)?, b.cast(wide, dtype)?, b.cast(step, dtype)?);
        let offsets = b.mul(count, step)?;
        b.add(offsets, start)
    })
}

fn eye(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    ensure!(b.ty(x).rank() == 2, "{} is not a matrix", b.ty(x));
    let diagonals = diagonals(b, x)?;
    let is_set = b.with(Equal, diagonals, a.or("k", 0i64)?)?;
    b.cast(is_set, a.or("dtype", b.dtype(x))?)
}

/// `Σ weights[k] · cos(2π k n / period)`
fn window(b: &mut Builder, a: &Args, weights: &[f64]) -> Result<ValueId> {
    let (size, dtype): (usize, _) = (a.known(b, 0)?, a.or("output_datatype", DType::F32)?);
    let period = size as f64 - if a.or("periodic", true)? { 0.0 } else { 1.0 };
    let ty = TensorType::new(if dtype == DType::F64 { dtype } else { DType::F32 }, [size]);
    let count = b.iota(size)?;
    let (count, mut sum) = (b.cast(count, ty.dtype)?, b.full(weights[0], &ty)?);
    for (harmonic, &weight) in weights.iter().enumerate().skip(1) {
        let angle = b.with(Mul, count, TAU * harmonic as f64 / period)?;
        let wave = b.unary(UnaryOp::Cos, angle)?;
        let term = b.with(Mul, wave, weight)?;
        sum = b.binary(Add, sum, term)?;
    }
    b.cast(sum, dtype)
}
