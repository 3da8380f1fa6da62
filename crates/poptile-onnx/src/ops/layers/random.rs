//! Random draws. They follow the seed of the options, and a node's own `seed` if it has one.

use poptile_graph::{DType, Result, TensorType, ValueId, ensure};
use poptile_ir::composite::{Normalization, Random};
use poptile_ir::{BinaryOp, Builder};

use crate::ops::pointwise::widened;
use crate::ops::{Args, Entry, many, op};

pub(super) const OPS: &[Entry] = &[
    many("Dropout", 6, dropout),
    op("RandomUniform", 1, |b, a| uniform(b, a, listed(a)?)),
    op("RandomUniformLike", 1, |b, a| uniform(b, a, like(b, a)?)),
    op("RandomNormal", 1, |b, a| normal(b, a, listed(a)?)),
    op("RandomNormalLike", 1, |b, a| normal(b, a, like(b, a)?)),
    op("Bernoulli", 15, |b, a| {
        let TensorType { dtype, shape, .. } = like(b, a)?;
        let draws = draw(b, a, Random::Bernoulli { shape }, &[a.input(0)?])?;
        b.cast(draws, dtype)
    }),
    op("Multinomial", 7, |b, a| {
        let weights = b.widen(a.input(0)?)?;
        let weights = b.op(Normalization::Softmax { axis: 1 }, &[weights])?;
        let op = Random::Multinomial { count: a.or("sample_size", 1)?, repeat: true };
        let classes = draw(b, a, op, &[weights])?;
        b.cast(classes, a.or("dtype", DType::I32)?)
    }),
];

fn draw(b: &mut Builder, a: &Args, op: Random, operands: &[ValueId]) -> Result<ValueId> {
    let seed = a.maybe::<f64>("seed")?.map(|seed| seed.to_bits() as i64);
    let key = a.random_key(b, seed)?;
    b.op(op, &[operands, &[key]].concat())
}

fn listed(a: &Args) -> Result<TensorType> {
    Ok(TensorType::new(a.or("dtype", DType::F32)?, a.attribute::<Vec<usize>>("shape")?))
}

fn like(b: &Builder, a: &Args) -> Result<TensorType> {
    let x = a.input(0)?;
    Ok(TensorType::new(a.or("dtype", b.dtype(x))?, b.shape(x)))
}

fn uniform(b: &mut Builder, a: &Args, ty: TensorType) -> Result<ValueId> {
    let (low, high) = (a.or("low", 0.0)?.into(), a.or("high", 1.0)?.into());
    draw(b, a, Random::RandomUniform { ty, low, high }, &[])
}

fn normal(b: &mut Builder, a: &Args, ty: TensorType) -> Result<ValueId> {
    let (mean, scale) = (a.or("mean", 0.0)?.into(), a.or("scale", 1.0)?.into());
    draw(b, a, Random::RandomNormal { ty, mean, scale }, &[])
}

fn dropout(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let x = a.input(0)?;
    let [y, mask] = if a.opset() >= 12 {
        let seed = a.maybe("seed")?;
        let is_off = |flag| a.constant(b, flag).is_some_and(|flag| flag.to_f64_vec() == [0.0]);
        match (a.optional(1), a.optional(2).filter(|&flag| !is_off(flag))) {
            (ratio, Some(is_training)) => {
                let key = a.random_key(b, seed)?;
                dropout_by_inputs(b, x, ratio, is_training, key)?
            }
            (_, None) => keep_all(b, x)?,
        }
    } else {
        let ratio: f64 = a.or("ratio", 0.5)?;
        ensure!((0.0..=1.0).contains(&ratio), "the ratio is {ratio}");
        match a.opset() >= 7 || a.or("is_test", false)? {
            true => keep_all(b, x)?,
            false => b.draw(Random::Dropout { ratio: ratio.into(), shared: 0 }, &[x])?,
        }
    };
    Ok(vec![y, if a.opset() < 10 { b.cast(mask, b.dtype(x))? } else { mask }])
}

fn keep_all(b: &mut Builder, x: ValueId) -> Result<[ValueId; 2]> {
    Ok([x, b.full(true, &TensorType::new(DType::Bool, b.shape(x)))?])
}

/// Outside training, the chance to keep an element is 1.
fn dropout_by_inputs(
    b: &mut Builder,
    x: ValueId,
    ratio: Option<ValueId>,
    is_training: ValueId,
    key: ValueId,
) -> Result<[ValueId; 2]> {
    let dtype = b.dtype(x).accumulator();
    let ratio = ratio.map_or_else(|| b.scalar(0.5, dtype), Ok)?;
    let (ratio, one) = (b.cast(ratio, dtype)?, b.scalar(1, dtype)?);
    let rest = b.number_with(BinaryOp::Sub, 1, ratio)?;
    let chance = b.select(is_training, rest, one)?;
    let chance = b.reshape(chance, &[])?;
    let mask = b.op(Random::Bernoulli { shape: b.shape(x) }, &[chance, key])?;
    let y = widened(b, x, |b, x| {
        let (scaled, zero) = (b.div(x, chance)?, b.scalar(0, dtype)?);
        b.select(mask, scaled, zero)
    })?;
    Ok([y, mask])
}
