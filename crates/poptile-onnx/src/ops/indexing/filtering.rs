//! Ops whose shape depends on the values of an input. Those values must follow from constants, shapes
//! and initializers: the positions that they select are found when compiling.

use std::cmp::Ordering;

use poptile_graph::{DType, Result, Scalar, Tensor, ValueId, ensure};
use poptile_ir::Builder;
use poptile_ir::composite::Indexing;

use crate::ops::axes::axis;
use crate::ops::{Args, Entry, many, op};
use crate::walk::Need;

pub(super) const OPS: &[Entry] =
    &[op("NonZero", 9, non_zero), op("Compress", 9, compress), many("Unique", 11, unique)];

fn stored(b: &Builder, a: &Args, x: ValueId) -> Result<Tensor> {
    let value = a.evaluate(b, x, Need::Stored).map_err(|error| {
        error.context(
            "its shape depends on data, which works only for values that are known when compiling \
             (mask with Where instead, or do this step on the host)",
        )
    })?;
    a.spend(value.ty().elements() / 64)?;
    Ok(value)
}

/// The row-major positions of the elements that are not zero.
fn set_positions(b: &mut Builder, a: &Args, x: ValueId) -> Result<Vec<usize>> {
    let flags = b.cast(x, DType::Bool)?;
    let flags = stored(b, a, flags)?;
    Ok(flags.as_bytes().iter().enumerate().filter(|(_, flag)| **flag != 0).map(|x| x.0).collect())
}

fn integers(b: &mut Builder, shape: &[usize], numbers: &[usize]) -> Result<ValueId> {
    b.constant(Tensor::new(shape, &Vec::from_iter(numbers.iter().map(|&x| x as i64)))?)
}

fn picked(b: &mut Builder, x: ValueId, axis: usize, positions: &[usize]) -> Result<ValueId> {
    let positions = integers(b, &[positions.len()], positions)?;
    b.op(Indexing::Gather { axis }, &[x, positions])
}

/// The first input and the node's axis. Without one, the input is made a vector.
fn input_and_axis(b: &mut Builder, a: &Args) -> Result<(ValueId, usize)> {
    let x = a.input(0)?;
    match a.maybe("axis")? {
        Some(given) => Ok((x, axis(given, b.ty(x).rank())?)),
        None => Ok((b.reshape(x, &[b.ty(x).elements()])?, 0)),
    }
}

/// As in ONNX Runtime, a scalar counts as a vector.
fn non_zero(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let shape = if b.ty(x).rank() == 0 { vec![1] } else { b.shape(x) };
    let (positions, mut rows) = (set_positions(b, a, x)?, Vec::new());
    for (axis, size) in shape.iter().enumerate().filter(|_| !positions.is_empty()) {
        let stride: usize = shape[axis + 1..].iter().product();
        rows.extend(positions.iter().map(|position| position / stride % size));
    }
    integers(b, &[shape.len(), positions.len()], &rows)
}

/// Only the condition must be known. Its flags beyond the axis select nothing.
fn compress(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let ((x, axis), condition) = (input_and_axis(b, a)?, a.input(1)?);
    ensure!(b.ty(condition).rank() == 1, "the condition is {}, not a vector", b.ty(condition));
    let (size, mut positions) = (b.size(x, axis)?, set_positions(b, a, condition)?);
    positions.retain(|&position| position < size);
    picked(b, x, axis, &positions)
}

/// The distinct slices, where each first occurs, which of them each slice is, and their counts.
fn unique(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let (x, axis) = input_and_axis(b, a)?;
    let mut axes: Vec<_> = (0..b.ty(x).rank()).collect();
    axes[..=axis].rotate_right(1);
    let slices = b.transpose(x, &axes)?;
    let elements: Vec<_> = stored(b, a, slices)?.scalars().collect();
    let count = b.size(x, axis)?;
    ensure!(count <= elements.len(), "the slices of {} are empty", b.ty(x));
    let slices: Vec<_> = elements.chunks(elements.len().checked_div(count).unwrap_or(1)).collect();
    let compare = |i: usize, j: usize| {
        let mut orders = slices[i].iter().zip(slices[j]).map(|(&x, &y)| by_value(x, y));
        orders.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let mut order: Vec<_> = (0..count).collect();
    order.sort_by(|&i, &j| compare(i, j));
    let mut groups: Vec<_> = order.chunk_by(|&i, &j| compare(i, j).is_eq()).collect();
    if !a.or("sorted", true)? {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; count];
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&position| inverse[position] = index);
    }
    let (firsts, counts): (Vec<_>, Vec<_>) = groups.iter().map(|it| (it[0], it.len())).unzip();
    let mut results = vec![picked(b, x, axis, &firsts)?];
    for numbers in [firsts, inverse, counts] {
        results.push(integers(b, &[numbers.len()], &numbers)?);
    }
    Ok(results)
}

/// Adding zero makes -0 equal to 0. Integers that round to one float are told apart as integers.
fn by_value(x: Scalar, y: Scalar) -> Ordering {
    (x.to_f64() + 0.0).total_cmp(&(y.to_f64() + 0.0)).then(x.to_i64().cmp(&y.to_i64()))
}
