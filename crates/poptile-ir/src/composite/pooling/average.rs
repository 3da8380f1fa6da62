//! Means of sliding windows.

use poptile_graph::{Result, TensorType, ValueId, ensure};

use super::{Divisor, followed_by, multiples, overhang, pool, split_field};
use crate::BinaryOp::{Add, Div, Max, Min, Mul};
use crate::composite::convolution::taps::Sliding;
use crate::core_op::slide;
use crate::{Builder, Pads, ReduceOp, Window};

fn dense(sizes: Vec<usize>, strides: Vec<usize>) -> Window {
    Window { dilations: vec![1; sizes.len()], sizes, strides }
}

pub(super) fn average(
    b: &mut Builder,
    x: &[ValueId],
    sizes: Vec<usize>,
    strides: Vec<usize>,
    pads: Pads,
    ceil: bool,
    divisor: Divisor,
) -> Result<ValueId> {
    let window = dense(sizes, strides);
    let sums = pool(b, ReduceOp::Sum, x[0], &window, &pads, ceil)?;
    let (_, field) = split_field(b, x[0], window.rank())?;
    divide(b, sums, &field, &window, &pads, divisor)
}

#[allow(clippy::too_many_arguments, reason = "one for each attribute")]
pub(super) fn average_gradient(
    b: &mut Builder,
    y: &[ValueId],
    sizes: Vec<usize>,
    strides: Vec<usize>,
    pads: Pads,
    ceil: bool,
    divisor: Divisor,
    field: Vec<usize>,
) -> Result<ValueId> {
    let window = dense(sizes, strides);
    let (outer, positions) = split_field(b, y[0], window.rank())?;
    TensorType::new(b.dtype(y[0]), field.clone()).check_limits()?;
    let widened = overhang(&field, &window, &pads, ceil)?;
    let suits = slide(&field, &window, &widened)? == positions;
    ensure!(suits, "{} is not what the pooling gives", b.ty(y[0]));

    let mut shares = divide(b, y[0], &field, &window, &pads, divisor)?;
    for (i, sliding) in Sliding::each(&window, &widened, &field, &positions)?.iter().enumerate() {
        let axis = outer.len() + i;
        shares = b.copies(shares, axis, sliding.taps)?;
        shares = sliding.fold(b, shares, axis, pads.0[i][0] as i64, field[i])?;
    }
    Ok(shares)
}

/// Divides the element for each window by its divisor.
fn divide(
    b: &mut Builder,
    sums: ValueId,
    field: &[usize],
    window: &Window,
    pads: &Pads,
    divisor: Divisor,
) -> Result<ValueId> {
    if let Divisor::Fixed(number) = divisor {
        ensure!(number != 0, "the divisor must not be 0");
        return b.with(Div, sums, number);
    }
    // It is the product over the axes of how many of the window's taps count.
    let (_, positions) = split_field(b, sums, window.rank())?;
    let (mut constant, mut varying) = (1.0, None);
    for (i, &[before, after]) in pads.0.iter().enumerate() {
        let (taps, stride) = (window.sizes[i], window.strides[i]);
        let end = before + field[i];
        let counted = if divisor == Divisor::Padded { 0..end + after } else { before..end };
        if counted.start == 0 && (positions[i] - 1) * stride + taps <= counted.end {
            constant *= taps as f64;
            continue;
        }
        let starts = multiples(b, positions[i], stride)?;
        let ends = b.with(Add, starts, taps as i64)?;
        let starts = b.with(Max, starts, counted.start as i64)?;
        let ends = b.with(Min, ends, counted.end as i64)?;
        let counts = b.sub(ends, starts)?;
        let counts = followed_by(b, counts, window.rank() - 1 - i)?;
        varying = Some(varying.map_or(Ok(counts), |others| b.mul(others, counts))?);
    }
    let Some(varying) = varying else { return b.with(Div, sums, constant) };
    let varying = b.cast(varying, b.dtype(sums))?;
    let divisor = b.with(Mul, varying, constant)?;
    b.div(sums, divisor)
}
