//! The frequencies of a transform's results, and putting those in order.

use poptile_graph::{DType, Result, ValueId, ensure};
use poptile_ir::BinaryOp::{Less, Mul, Sub};
use poptile_ir::Builder;

use crate::ops::Aliasing::AnyLayout;
use crate::ops::arguments::wrap_axis;
use crate::ops::promotion::DEFAULT_FLOAT;
use crate::ops::shape::assembly::rolled;
use crate::ops::shape::factory::dtype;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("fft_fftfreq(int n, float d=1.0, *, TensorOptions)", |b, a| {
        let length = a.get::<usize>("n")?;
        let index = b.iota(length)?;
        let is_positive = b.with(Less, index, length.div_ceil(2) as i64)?;
        let negative = b.with(Sub, index, length as i64)?;
        let turns = b.select(is_positive, index, negative)?;
        frequencies(b, a, turns)
    }),
    op("fft_rfftfreq(int n, float d=1.0, *, TensorOptions)", |b, a| {
        let turns = b.iota(a.get::<usize>("n")? / 2 + 1)?;
        frequencies(b, a, turns)
    }),
    op("fft_fftshift(Tensor self, int[1]? dim=None)", |b, a| shift(b, a, |size| size / 2))
        .with(AnyLayout),
    op("fft_ifftshift(Tensor self, int[1]? dim=None)", |b, a| shift(b, a, |size| size.div_ceil(2)))
        .with(AnyLayout),
];

/// Those of waves that make so many `turns` in `n` samples, which are `d` apart.
fn frequencies(b: &mut Builder, a: &Args, turns: ValueId) -> Result<ValueId> {
    let (dtype, duration) = (dtype(a, DEFAULT_FLOAT)?, a.get::<f64>("n")? * a.get::<f64>("d")?);
    ensure!(dtype.is_float(), "a frequency cannot be {dtype}");
    let turns = b.cast(turns, dtype)?;
    let turns = b.cast(turns, if dtype == DType::F64 { dtype } else { DType::F32 })?;
    let values = b.with(Mul, turns, duration.recip())?;
    b.cast(values, dtype)
}

fn shift(b: &mut Builder, a: &Args, distance: fn(usize) -> usize) -> Result<ValueId> {
    let (mut x, rank) = (a.this()?, b.ty(a.this()?).rank());
    for dim in a.get::<Option<Vec<i64>>>("dim")?.unwrap_or_else(|| (0..rank as i64).collect()) {
        let axis = wrap_axis(dim, rank)?;
        x = rolled(b, x, axis, distance(b.size(x, axis)?) as i64)?;
    }
    Ok(x)
}
