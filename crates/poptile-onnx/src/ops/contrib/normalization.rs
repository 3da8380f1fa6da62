//! Layer normalization together with the sum before it.

use poptile_graph::{DType, Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Add, Equal};
use poptile_ir::composite::{Indexing, Normalization, Reduction};
use poptile_ir::{Builder, ReduceOp, UnaryOp};

use super::{Quantization, biased};
use crate::ops::axes::axis;
use crate::ops::layers::normalization::root_mean_square;
use crate::ops::{Args, Entry, general, many};
use crate::walk::Value;

pub(super) const OPS: &[Entry] = &[
    many("SimplifiedLayerNormalization", 1, simplified),
    general("com.microsoft.SkipLayerNormalization", 1, |b, a| {
        skip(b, a, a.optional(3), a.optional(4), |axis, epsilon| {
            Normalization::LayerNormalization { axis, epsilon: epsilon.into() }
        })
    }),
    general("com.microsoft.SkipSimplifiedLayerNormalization", 1, |b, a| {
        skip(b, a, None, a.optional(3), |axis, epsilon| Normalization::RmsNormalization {
            axis,
            epsilon: epsilon.into(),
        })
    }),
    many("com.microsoft.EmbedLayerNormalization", 1, |b, a| {
        // It says what later nodes expect, and the kernel gives the lengths whatever it says.
        a.ignore("mask_index_type");
        embed(b, a, a.optional(8), |b, _, x| b.widen(x))
    }),
    many("com.microsoft.QEmbedLayerNormalization", 1, |b, a| {
        let mut results = embed(b, a, None, |b, index, x| {
            Quantization::read(b, a, [index + 6, index + 11], x)?.dequantize(b, x)
        })?;
        results.truncate(2);
        Ok(results)
    }),
];

const EPSILON: f64 = 1e-12;

/// `RMSNormalization`, and the factor that it scales each row by.
fn simplified(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (y, x) = (root_mean_square(b, a)?, a.input(0)?);
    if !a.wants(1) {
        return Ok(vec![y]);
    }
    let (rank, x) = (b.ty(x).rank(), b.cast(x, a.or("stash_type", DType::F32)?)?);
    let (axes, squares) = ((axis(a.or("axis", -1)?, rank)?..rank).collect(), b.mul(x, x)?);
    let mean = b.op(Reduction::ReduceMean { axes, keep: true }, &[squares])?;
    let padded = b.with(Add, mean, a.or("epsilon", 1e-5)?)?;
    Ok(vec![y, b.unary(UnaryOp::Rsqrt, padded)?])
}

/// The norm of `input + skip + bias`, and that sum. The statistics between them are for training.
fn skip(
    b: &mut Builder,
    a: &Args,
    shift: Option<ValueId>,
    bias: Option<ValueId>,
    norm: fn(usize, f64) -> Normalization,
) -> Result<Vec<Value>> {
    let x = a.input(0)?;
    let sum = b.widen(x)?;
    let sum = biased(b, sum, Some(a.input(1)?))?;
    let sum = biased(b, sum, bias)?;
    let operands = [sum, a.input(2)?].into_iter().chain(shift).map(|x| b.widen(x));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let y = b.op(norm(axis(-1, b.ty(x).rank())?, a.or("epsilon", EPSILON)?), &operands)?;
    let (y, sum) = (b.cast(y, b.dtype(x))?, b.cast(sum, b.dtype(x))?);
    Ok(vec![Value::Tensor(y), Value::Absent, Value::Absent, Value::Tensor(sum)])
}

/// The norm of the embeddings of words, positions and segments; the number of ones in each row of the
/// mask; and the sum of the embeddings. `floats` converts a part of the input at an index.
fn embed(
    b: &mut Builder,
    a: &Args,
    positions: Option<ValueId>,
    floats: impl Fn(&mut Builder, usize, ValueId) -> Result<ValueId>,
) -> Result<Vec<ValueId>> {
    let words = a.input(0)?;
    let &[batch, steps] = &b.shape(words)[..] else {
        return Err(invalid!("{} is not a batch of tokens", b.ty(words)));
    };
    let rows = |b: &mut Builder, index: usize, ids: ValueId| {
        let table = a.input(index)?;
        ensure!(b.ty(table).rank() == 2, "{} is not a table of embeddings", b.ty(table));
        let rows = b.op(Indexing::Gather { axis: 0 }, &[table, ids])?;
        floats(b, index, rows)
    };
    let positions = positions.map_or_else(|| b.iota(steps), Ok)?;
    let (sum, places) = (rows(b, 2, words)?, rows(b, 3, positions)?);
    let sum = biased(b, sum, Some(places))?;
    let segments = a.optional(1).map(|ids| rows(b, 4, ids)).transpose()?;
    let sum = biased(b, sum, segments)?;
    let operands = [sum, floats(b, 5, a.input(5)?)?, floats(b, 6, a.input(6)?)?];
    let epsilon = a.or("epsilon", EPSILON)?.into();
    let y = b.op(Normalization::LayerNormalization { axis: 2, epsilon }, &operands)?;

    let zeros = TensorType::new(DType::I32, [batch, steps]);
    let mask = a.optional(7).map_or_else(|| b.full(0, &zeros), Ok)?;
    ensure!(b.shape(mask) == zeros.shape, "{} is no mask for {}", b.ty(mask), b.ty(words));
    let ones = b.with(Equal, mask, 1)?;
    let ones = b.cast(ones, DType::I32)?;
    let lengths = b.reduce(ReduceOp::Sum, ones, &[1])?;
    let dtype = Some(b.dtype(a.input(2)?)).filter(|it| it.is_float()).unwrap_or(b.dtype(y));
    Ok(vec![b.cast(y, dtype)?, b.reshape(lengths, &[batch])?, b.cast(sum, dtype)?])
}
