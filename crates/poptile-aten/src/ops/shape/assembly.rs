//! Ops that put elements of their operands together in new memory.

use poptile_graph::{Range, Result, Scalar, ValueId, ViewOp, ensure, unsupported};
use poptile_ir::{BinaryOp, Builder, CoreOp, Pads};

use super::view::{selected, sliced, unsqueeze};
use crate::ops::Aliasing::{AnyLayout, RowMajor};
use crate::ops::arguments::wrap_axis;
use crate::ops::promotion::{check_range, promote};
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("cat(Tensor[] tensors, int dim=0)", cat),
    op("concat(Tensor[] tensors, int dim=0)", cat),
    op("stack(Tensor[] tensors, int dim=0)", |b, a| {
        let pieces = in_common_dtype(b, a)?;
        let axis = a.axis("dim", b.ty(pieces[0]).rank() + 1)?;
        let pieces =
            pieces.into_iter().map(|x| unsqueeze(b, x, axis)).collect::<Result<Vec<_>>>()?;
        concat(b, &pieces, axis)
    }),
    op("repeat(Tensor self, int[] repeats)", repeat).with(RowMajor),
    op("flip(Tensor self, int[] dims)", |b, a| {
        let mut axes = a.axes("dims", b.ty(a.this()?).rank())?.unwrap_or_default();
        axes.sort_unstable();
        b.view(a.this()?, ViewOp::Reverse(axes))
    }),
    op("roll(Tensor self, int[1] shifts, int[1] dims=[])", roll),
    op("constant_pad_nd(Tensor self, int[] pad, Scalar value=0)", |b, a| {
        pad(b, a, a.get("value")?)
    }),
    op("pad(Tensor self, int[] pad, str mode='constant', float? value=None)", |b, a| {
        match a.get::<String>("mode")?.as_str() {
            "constant" => pad(b, a, a.get::<Option<Scalar>>("value")?.unwrap_or(0.into())),
            mode => Err(unsupported!("the padding mode `{mode}` is not supported")),
        }
    }),
    op(
        "slice_scatter(Tensor self, Tensor src, int dim=0, int? start=None, int? end=None, \
         int step=1)",
        |b, a| {
            let (axis, range) = sliced(b, a)?;
            overwrite(b, a.this()?, axis, range, a.tensor("src")?)
        },
    )
    .with(AnyLayout),
    op("select_scatter(Tensor self, Tensor src, int dim, int index)", |b, a| {
        let (axis, index) = selected(b, a)?;
        let row = unsqueeze(b, a.tensor("src")?, axis)?;
        overwrite(b, a.this()?, axis, Range::dense(index, 1), row)
    })
    .with(AnyLayout),
    op("tril(Tensor self, int diagonal=0)", |b, a| triangle(b, a, BinaryOp::LessOrEqual)),
    op("triu(Tensor self, int diagonal=0)", |b, a| triangle(b, a, BinaryOp::GreaterOrEqual)),
];

/// A matrix of truth values: `(column - row) op diagonal`.
pub(crate) fn diagonal_mask(
    b: &mut Builder,
    [rows, columns]: [usize; 2],
    op: BinaryOp,
    diagonal: i64,
) -> Result<ValueId> {
    let (row, column) = (b.iota(rows)?, b.iota(columns)?);
    let row = b.reshape(row, &[rows, 1])?;
    let offset = b.sub(column, row)?;
    b.with(op, offset, diagonal)
}

fn triangle(b: &mut Builder, a: &Args, op: BinaryOp) -> Result<ValueId> {
    let x = a.this()?;
    let shape = b.shape(x);
    ensure!(shape.len() >= 2, "{} is not a matrix", b.ty(x));
    let matrix = [shape[shape.len() - 2], shape[shape.len() - 1]];
    let (stays, zero) =
        (diagonal_mask(b, matrix, op, a.get("diagonal")?)?, b.scalar(0, b.dtype(x))?);
    b.select(stays, x, zero)
}

/// The argument `tensors`, of which there is at least one.
fn in_common_dtype(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let pieces = a.tensors("tensors")?;
    ensure!(!pieces.is_empty(), "there must be at least one tensor");
    let dtype = pieces.iter().try_fold(b.dtype(pieces[0]), |all, &x| promote(all, b.dtype(x)))?;
    pieces.into_iter().map(|x| b.cast(x, dtype)).collect()
}

fn cat(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (all, dim) = (in_common_dtype(b, a)?, a.get("dim")?);
    // An empty vector may be joined to a tensor of any shape.
    let pieces: Vec<_> = all.iter().copied().filter(|&x| b.ty(x).shape != [0]).collect();
    let Some(&first) = pieces.first() else { return Ok(all[0]) };
    concat(b, &pieces, wrap_axis(dim, b.ty(first).rank())?)
}

fn concat(b: &mut Builder, pieces: &[ValueId], axis: usize) -> Result<ValueId> {
    if let [only] = pieces { Ok(*only) } else { b.op(CoreOp::Concat { axis }, pieces) }
}

fn repeat(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, repeats) = (a.this()?, a.get::<Vec<usize>>("repeats")?);
    ensure!(repeats.len() >= b.ty(x).rank(), "{} repeats do not suit {}", repeats.len(), b.ty(x));
    let sizes = [vec![1; repeats.len() - b.ty(x).rank()], b.shape(x)].concat();
    let axes = || repeats.iter().zip(&sizes);
    let spaced = b.reshape(x, &axes().flat_map(|(_, &size)| [1, size]).collect::<Vec<_>>())?;
    let copies =
        b.broadcast(spaced, &axes().flat_map(|(&n, &size)| [n, size]).collect::<Vec<_>>())?;
    b.reshape(copies, &axes().map(|(n, size)| n * size).collect::<Vec<_>>())
}

fn roll(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mut x, shifts, mut dims) =
        (a.this()?, a.get::<Vec<i64>>("shifts")?, a.get::<Vec<i64>>("dims")?);
    let shape = b.shape(x);
    if dims.is_empty() {
        (x, dims) = (b.reshape(x, &[b.ty(x).elements()])?, vec![0]);
    }
    ensure!(shifts.len() == dims.len(), "{} shifts do not suit {} axes", shifts.len(), dims.len());
    for (shift, dim) in shifts.into_iter().zip(dims) {
        let axis = wrap_axis(dim, b.ty(x).rank())?;
        let size = b.size(x, axis)?;
        let wrapped = shift.checked_rem_euclid(size as i64).unwrap_or(0) as usize;
        if wrapped > 0 {
            let tail = b.slice(x, axis, Range::dense(size - wrapped, wrapped))?;
            let head = b.slice(x, axis, Range::dense(0, size - wrapped))?;
            x = concat(b, &[tail, head], axis)?;
        }
    }
    b.reshape(x, &shape)
}

/// `pad` has two amounts for each axis, from the last. A negative one crops.
fn pad(b: &mut Builder, a: &Args, value: Scalar) -> Result<ValueId> {
    let (mut x, amounts) = (a.this()?, a.get::<Vec<i64>>("pad")?);
    let (rank, dtype) = (b.ty(x).rank(), b.dtype(x));
    let suits = amounts.len().is_multiple_of(2) && amounts.len() <= 2 * rank;
    ensure!(suits, "{} amounts of padding do not suit {}", amounts.len(), b.ty(x));
    check_range(value, dtype)?;
    let mut pads = Vec::new();
    for (sides, axis) in amounts.chunks_exact(2).zip((0..rank).rev()) {
        let [before, after] = [sides[0], sides[1]].map(|side| side.min(0).unsigned_abs() as usize);
        let (size, cropped) = (b.size(x, axis)?, before.saturating_add(after));
        ensure!(cropped <= size, "cannot crop {cropped} from an axis of size {size}");
        x = b.slice(x, axis, Range::dense(before, size - cropped))?;
        pads.insert(0, [sides[0], sides[1]].map(|side| side.max(0) as usize));
    }
    let (pads, value) = (Pads(pads), value.shortest(dtype));
    if pads.is_zero() { Ok(x) } else { b.op(CoreOp::Pad { pads, value }, &[x]) }
}

fn overwrite(
    b: &mut Builder,
    x: ValueId,
    axis: usize,
    range: Range,
    new: ValueId,
) -> Result<ValueId> {
    let (ranges, new) = (b.ranges(x, axis, range)?, b.cast(new, b.dtype(x))?);
    b.op(CoreOp::UpdateSlice { ranges }, &[x, new])
}
