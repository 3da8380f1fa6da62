//! Evenly spaced numbers, and the windows of signal processing. Both are worked out in 64 bits.

use poptile_graph::{DType, Result, Scalar, TensorType, ValueId, ensure};
use poptile_ir::BinaryOp::{Add, Div, Less, Mul, Pow, Sub};
use poptile_ir::composite::Special;
use poptile_ir::{Builder, UnaryOp};

use super::factory::dtype;
use crate::ops::promotion::{DEFAULT_FLOAT, dtype_of};
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("arange(Scalar end, *, TensorOptions)", |b, a| {
        arange(b, a, [0.into(), a.get("end")?, 1.into()])
    }),
    op("arange(Scalar start, Scalar end, Scalar step=1, *, TensorOptions)", |b, a| {
        arange(b, a, [a.get("start")?, a.get("end")?, a.get("step")?])
    }),
    op("linspace(Operand start, Operand end, int steps, *, TensorOptions)", |b, a| {
        let dtype = dtype(a, DEFAULT_FLOAT)?;
        let values = spaced(b, a, dtype)?;
        b.cast(values, dtype)
    }),
    op(
        "logspace(Operand start, Operand end, int steps, float base=10.0, *, TensorOptions)",
        |b, a| {
            let dtype = dtype(a, DEFAULT_FLOAT)?;
            // PyTorch does not round a lone exponent.
            let is_alone = a.get::<usize>("steps")? == 1;
            let exponents = spaced(b, a, if is_alone { DType::F64 } else { dtype })?;
            let values = b.number_with(Pow, a.real("base")?, exponents)?;
            b.cast(values, dtype)
        },
    ),
    op("hann_window(int window_length, bool periodic=True, *, TensorOptions)", |b, a| {
        window(b, a, |b, steps| cosines(b, steps, &[0.5, -0.5]))
    }),
    op(
        "hamming_window(int window_length, bool periodic=True, float alpha=0.54, \
         float beta=0.46, *, TensorOptions)",
        |b, a| {
            let weights = [a.get("alpha")?, -a.get::<f64>("beta")?];
            window(b, a, |b, steps| cosines(b, steps, &weights))
        },
    ),
    op("blackman_window(int window_length, bool periodic=True, *, TensorOptions)", |b, a| {
        window(b, a, |b, steps| cosines(b, steps, &[0.42, -0.5, 0.08]))
    }),
    op("bartlett_window(int window_length, bool periodic=True, *, TensorOptions)", |b, a| {
        window(b, a, |b, steps| {
            let centred = centred(b, steps)?;
            let distance = b.unary(UnaryOp::Abs, centred)?;
            b.number_with(Sub, 1, distance)
        })
    }),
    op(
        "kaiser_window(int window_length, bool periodic=True, float beta=12.0, *, TensorOptions)",
        |b, a| {
            let beta = a.get("beta")?;
            window(b, a, |b, steps| kaiser(b, steps, beta))
        },
    ),
];

/// `start + step · i`. For an integer dtype, `start` and `step` are truncated once they have given
/// the length.
fn arange(b: &mut Builder, a: &Args, numbers: [Scalar; 3]) -> Result<ValueId> {
    let [start, end, step] = numbers;
    let is_whole = numbers.iter().all(|&number| !dtype_of(number).is_float());
    let dtype = dtype(a, if is_whole { DType::I64 } else { DEFAULT_FLOAT })?;
    let steps = match is_whole {
        true => (i128::from(end.to_i64()) - i128::from(start.to_i64())) as f64 / step.to_f64(),
        false => (end.to_f64() - start.to_f64()) / step.to_f64(),
    };
    ensure!(steps.is_finite() && steps >= 0.0, "steps of {step} do not lead from {start} to {end}");
    let index = b.iota(steps.ceil() as usize)?;
    let mut values =
        b.cast(index, if is_whole || dtype.is_integer() { DType::I64 } else { DType::F64 })?;
    for (op, number, neutral) in [(Mul, step, 1.0), (Add, start, 0.0)] {
        if number.to_f64() != neutral {
            values = b.with(op, values, number)?;
        }
    }
    b.cast(values, dtype)
}

fn counting(b: &mut Builder, count: usize) -> Result<ValueId> {
    let index = b.iota(count)?;
    b.cast(index, DType::F64)
}

/// `steps` numbers from `start` to `end`, both first rounded to `dtype`. Each is measured from the
/// nearer end, so that the ends are exact.
fn spaced(b: &mut Builder, a: &Args, dtype: DType) -> Result<ValueId> {
    let steps = a.get::<usize>("steps")?;
    ensure!(dtype != DType::Bool || steps <= 1, "truth values cannot be evenly spaced");
    let mut bound = |name| {
        let value = a.operand(name)?.to_exactly(b, dtype)?;
        ensure!(b.ty(value).rank() == 0, "`{name}` is {}, but must be a scalar", b.ty(value));
        b.cast(value, DType::F64)
    };
    let (start, end) = (bound("start")?, bound("end")?);
    if steps <= 1 {
        return b.broadcast(start, &[steps]);
    }
    let (index, last) = (counting(b, steps)?, steps as f64 - 1.0);
    let (from_end, distance) = (b.with(Sub, index, last)?, b.sub(end, start)?);
    let is_early = b.with(Less, index, (steps / 2) as f64)?;
    let (origin, count) = (b.select(is_early, start, end)?, b.select(is_early, index, from_end)?);
    let step = b.with(Div, distance, last)?;
    let travelled = b.mul(step, count)?;
    b.add(origin, travelled)
}

/// So many values of `t`, from 0 in steps of `1 / period`.
struct Steps {
    count: usize,
    period: usize,
}

/// `shape` at even steps from 0 to 1. A periodic window stops a step short, and one point is 1.
fn window(
    b: &mut Builder,
    a: &Args,
    shape: impl FnOnce(&mut Builder, Steps) -> Result<ValueId>,
) -> Result<ValueId> {
    let (length, is_periodic) = (a.get::<usize>("window_length")?, a.get::<bool>("periodic")?);
    let dtype = dtype(a, DEFAULT_FLOAT)?;
    ensure!(dtype.is_float(), "a window cannot be {dtype}");
    if length <= 1 {
        return b.full(1, &TensorType::new(dtype, [length]));
    }
    TensorType::new(dtype, [length]).check_limits()?;
    let values = shape(b, Steps { count: length, period: length - usize::from(!is_periodic) })?;
    b.cast(values, dtype)
}

/// `2t - 1`
fn centred(b: &mut Builder, steps: Steps) -> Result<ValueId> {
    let index = counting(b, steps.count)?;
    let doubled = b.with(Div, index, steps.period as f64 / 2.0)?;
    b.with(Sub, doubled, 1)
}

/// `Σ weights[k] · cos(2πkt)`
fn cosines(b: &mut Builder, steps: Steps, weights: &[f64]) -> Result<ValueId> {
    let mut sum = b.scalar(weights[0], DType::F64)?;
    for (k, &weight) in weights.iter().enumerate().skip(1) {
        let cosine = b.cosine_wave(steps.count, k, steps.period)?;
        let term = b.with(Mul, cosine, weight)?;
        sum = b.add(sum, term)?;
    }
    Ok(sum)
}

/// `I₀(beta · √(1 - (2t - 1)²)) / I₀(beta)`
fn kaiser(b: &mut Builder, steps: Steps, beta: f64) -> Result<ValueId> {
    let centred = centred(b, steps)?;
    let square = b.mul(centred, centred)?;
    let rest = b.number_with(Sub, 1, square)?;
    let (height, beta) = (b.unary(UnaryOp::Sqrt, rest)?, b.scalar(beta, DType::F64)?);
    let (scaled, bessel) = (b.mul(beta, height)?, Special::BesselI { order: 0, scaled: false });
    let (values, peak) = (b.op(bessel.clone(), &[scaled])?, b.op(bessel, &[beta])?);
    b.div(values, peak)
}
