//! Discrete Fourier transforms. A last axis of size 2 holds the parts of complex numbers.
//!
//! Each is a product with the transform's matrix. That takes `n²` steps, whose rounding would add
//! up to more than a fast transform's does, so it is in `f64`.

use std::f64::consts::TAU;

use poptile_graph::{DType, Range, Result, ValueId, ensure, invalid};
use poptile_ir::BinaryOp::{Div, Equal, Mul, Rem};
use poptile_ir::composite::{Convolution, Product};
use poptile_ir::{Builder, CoreOp, Pads, UnaryOp};

use crate::ops::axes::axis;
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[op("DFT", 17, whole), op("STFT", 17, short_time)];

#[derive(Clone, Copy)]
struct Transform {
    /// The signal is cut or padded to this.
    length: usize,
    inverse: bool,
    /// Whether the signal is real, and the spectrum has no negative frequencies.
    onesided: bool,
}

impl Transform {
    /// Along the last axis but one.
    fn apply(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let (Transform { length, inverse, onesided }, mut shape) = (self, b.shape(x));
        let (Some(parts @ 1..=2), Some(given), 1..) = (shape.pop(), shape.pop(), length) else {
            return Err(invalid!("cannot take a transform of length {length} of {}", b.ty(x)));
        };
        let (half, is_real) = (length / 2 + 1, inverse && onesided);
        let inputs = given.min(if is_real { half } else { length });
        let outputs = if onesided && !inverse { half } else { length };

        // `[inputs, 1, outputs, 1]`
        let (rows, columns) = (b.iota(inputs)?, b.iota(outputs)?);
        let (rows, columns) =
            (b.reshape(rows, &[inputs, 1, 1, 1])?, b.reshape(columns, &[outputs, 1])?);
        let steps = b.mul(rows, columns)?;
        let steps = b.with(Rem, steps, length as i64)?;
        let steps = b.cast(steps, DType::F64)?;
        let angles = b.with(Mul, steps, if inverse { TAU } else { -TAU } / length as f64)?;
        let (cos, sin) = (b.unary(UnaryOp::Cos, angles)?, b.unary(UnaryOp::Sin, angles)?);
        let (minus_sin, results) = (b.unary(UnaryOp::Neg, sin)?, if is_real { 1 } else { 2 });
        let blocks = [[cos, sin], [minus_sin, cos]];
        let block = |row: &[ValueId; 2]| b.op(CoreOp::Concat { axis: 3 }, &row[..results]);
        let blocks = blocks[..parts].iter().map(block).collect::<Result<Vec<_>>>()?;
        let mut matrix = b.op(CoreOp::Concat { axis: 1 }, &blocks)?;
        if is_real {
            // A frequency stands for its mirror image too, unless it is its own.
            let twice = b.with(Mul, rows, 2)?;
            let turn = b.with(Rem, twice, length as i64)?;
            let (is_own, doubled) = (b.with(Equal, turn, 0)?, b.with(Mul, matrix, 2)?);
            matrix = b.select(is_own, matrix, doubled)?;
        }
        if inverse {
            matrix = b.with(Div, matrix, length as i64)?;
        }

        let matrix = b.reshape(matrix, &[inputs * parts, outputs * results])?;
        let signal = b.slice(x, shape.len(), Range::dense(0, inputs))?;
        let signal = b.reshape(signal, &[&shape[..], &[inputs * parts]].concat())?;
        let signal = b.cast(signal, DType::F64)?;
        let y = b.op(Product::MatMul, &[signal, matrix])?;
        let y = b.reshape(y, &[&shape[..], &[outputs, results]].concat())?;
        b.cast(y, b.dtype(x))
    }
}

fn whole(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let rank = b.ty(x).rank();
    let given = a.moved(b, "axis", 2, 20)?.unwrap_or(if a.opset() < 20 { 1 } else { -2 });
    let axis = axis(given, rank)?;
    ensure!(axis + 1 < rank, "the last axis holds the parts of numbers, and is no signal");
    let (inverse, onesided, size) =
        (a.or("inverse", false)?, a.or("onesided", false)?, b.size(x, axis)?);
    let usual = if inverse && onesided { 2 * size.saturating_sub(1) } else { size };
    let length = a.maybe_known(b, 1)?.unwrap_or(usual);
    let x = b.swap_axes(x, axis, rank - 2)?;
    let y = Transform { length, inverse, onesided }.apply(b, x)?;
    b.swap_axes(y, axis, rank - 2)
}

fn short_time(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, step, window) = (a.input(0)?, a.known(b, 1)?, a.optional(2));
    let &[batch, size, parts] = &b.shape(x)[..] else {
        return Err(invalid!("{} is not a batch of signals", b.ty(x)));
    };
    let length =
        a.maybe_known(b, 3)?.unwrap_or(window.map_or(size, |window| b.ty(window).elements()));
    let (strides, dilations, pads) = (vec![step], vec![1], Pads::symmetric(&[0]));
    let by_part = b.swap_axes(x, 1, 2)?;
    let frames =
        b.op(Convolution::Im2Col { window: vec![length], strides, dilations, pads }, &[by_part])?;
    let frames = b.reshape(frames, &[batch, parts, length, b.size(frames, 2)?])?;
    let mut frames = b.swap_axes(frames, 1, 3)?;
    if let Some(window) = window {
        let window = b.reshape(window, &[length, 1])?;
        frames = b.mul(frames, window)?;
    }
    Transform { length, inverse: false, onesided: a.or("onesided", true)? }.apply(b, frames)
}
