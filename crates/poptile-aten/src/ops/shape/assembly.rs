//! Ops that put elements of their operands together in new memory.

use poptile_graph::{Range, Result, ValueId, ViewOp, ensure, invalid};
use poptile_ir::{BinaryOp, Builder};

use super::padding;
use super::strided::{concat, overwrite};
use super::view::{at_least, selected, sliced, unsqueeze};
use crate::ops::Aliasing::{AnyLayout, RowMajor, Scatter};
use crate::ops::arguments::wrap_axis;
use crate::ops::pointwise::marks::regardless;
use crate::ops::promotion::promote;
use crate::ops::{Args, Entry, op};

pub(crate) const OPS: &[Entry] = &[
    op("cat(Tensor[] tensors, int dim=0)", cat),
    op("concat(Tensor[] tensors, int dim=0)", cat),
    op("concatenate(Tensor[] tensors, int dim=0)", cat),
    op("stack(Tensor[] tensors, int dim=0)", |b, a| {
        let pieces = in_common_dtype(b, a)?;
        stack(b, &pieces, a.axis("dim", b.ty(pieces[0]).rank() + 1)?)
    }),
    op("hstack(Tensor[] tensors)", |b, a| {
        let pieces = of_rank(b, a, 1)?;
        join(b, &pieces, (b.ty(pieces[0]).rank() > 1).into())
    }),
    op("vstack(Tensor[] tensors)", |b, a| of_rank(b, a, 2).and_then(|all| join(b, &all, 0))),
    op("row_stack(Tensor[] tensors)", |b, a| of_rank(b, a, 2).and_then(|all| join(b, &all, 0))),
    op("dstack(Tensor[] tensors)", |b, a| of_rank(b, a, 3).and_then(|all| join(b, &all, 2))),
    op("column_stack(Tensor[] tensors)", |b, a| {
        let pieces = of_rank(b, a, 1)?.into_iter();
        let column = |x| if b.ty(x).rank() == 1 { unsqueeze(b, x, 1) } else { Ok(x) };
        let columns = pieces.map(column).collect::<Result<Vec<_>>>()?;
        join(b, &columns, 1)
    }),
    op("_chunk_cat(Tensor[] tensors, int dim, int num_chunks)", chunk_cat),
    op("repeat(Tensor self, int[] repeats)", |b, a| repeat(b, a.this()?, a.get("repeats")?))
        .with(RowMajor),
    op("tile(Tensor self, int[] dims)", |b, a| {
        let (x, dims) = (a.this()?, a.get::<Vec<usize>>("dims")?);
        repeat(b, x, [vec![1; b.ty(x).rank().saturating_sub(dims.len())], dims].concat())
    })
    .with(RowMajor),
    op("flip(Tensor self, int[] dims)", |b, a| {
        flip(b, a.this()?, a.axes("dims", b.ty(a.this()?).rank())?.unwrap_or_default())
    }),
    op("flipud(Tensor self)", |b, a| flip(b, a.this()?, vec![0])),
    op("fliplr(Tensor self)", |b, a| flip(b, a.this()?, vec![1])),
    op("rot90(Tensor self, int k=1, int[] dims=[0, 1])", rot90).with(AnyLayout),
    op("roll(Tensor self, int[1] shifts, int[1] dims=[])", roll),
    op("pixel_shuffle(Tensor self, int upscale_factor)", pixel_shuffle),
    op("pixel_unshuffle(Tensor self, int downscale_factor)", pixel_unshuffle),
    op("channel_shuffle(Tensor self, int groups)", channel_shuffle),
    op("native_channel_shuffle(Tensor self, int groups)", channel_shuffle),
    op(
        "slice_scatter(Tensor self, Tensor src, int dim=0, int? start=None, int? end=None, \
         int step=1)",
        |b, a| {
            let (axis, range) = sliced(b, a)?;
            overwrite(b, a.this()?, axis, range, a.tensor("src")?)
        },
    )
    .with(Scatter),
    op("select_scatter(Tensor self, Tensor src, int dim, int index)", |b, a| {
        let (axis, index) = selected(b, a)?;
        let row = unsqueeze(b, a.tensor("src")?, axis)?;
        overwrite(b, a.this()?, axis, Range::dense(index, 1), row)
    })
    .with(Scatter),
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

/// The argument `tensors`, of which there is at least one.
pub(super) fn in_common_dtype(b: &mut Builder, a: &Args) -> Result<Vec<ValueId>> {
    let pieces = a.tensors("tensors")?;
    ensure!(!pieces.is_empty(), "there must be at least one tensor");
    let dtype = pieces.iter().try_fold(b.dtype(pieces[0]), |all, &x| promote(all, b.dtype(x)))?;
    pieces.into_iter().map(|x| b.cast(x, dtype)).collect()
}

/// The same, each with at least `rank` axes.
fn of_rank(b: &mut Builder, a: &Args, rank: usize) -> Result<Vec<ValueId>> {
    in_common_dtype(b, a)?.into_iter().map(|x| at_least(b, x, rank)).collect()
}

fn cat(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let pieces = in_common_dtype(b, a)?;
    join(b, &pieces, a.get("dim")?)
}

fn join(b: &mut Builder, all: &[ValueId], dim: i64) -> Result<ValueId> {
    // An empty vector may be joined to a tensor of any shape.
    let (empty, pieces): (Vec<_>, Vec<_>) = all.iter().partition(|&&x| b.ty(x).shape == [0]);
    let joined = match pieces.first() {
        Some(&first) => concat(b, &pieces, wrap_axis(dim, b.ty(first).rank())?)?,
        None => all[0],
    };
    empty.into_iter().try_fold(joined, |joined, x| regardless(b, joined, x))
}

pub(super) fn stack(b: &mut Builder, pieces: &[ValueId], axis: usize) -> Result<ValueId> {
    let pieces = pieces.iter().map(|&x| unsqueeze(b, x, axis)).collect::<Result<Vec<_>>>()?;
    concat(b, &pieces, axis)
}

fn repeat(b: &mut Builder, x: ValueId, repeats: Vec<usize>) -> Result<ValueId> {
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
        x = rolled(b, x, axis, shift)?;
    }
    b.reshape(x, &shape)
}

/// `x` moved on by `shift` along `axis`. What leaves at one end comes in at the other.
pub(crate) fn rolled(b: &mut Builder, x: ValueId, axis: usize, shift: i64) -> Result<ValueId> {
    let size = b.size(x, axis)?;
    let wrapped = shift.checked_rem_euclid(size as i64).unwrap_or(0) as usize;
    if wrapped == 0 {
        return Ok(x);
    }
    let tail = b.slice(x, axis, Range::dense(size - wrapped, wrapped))?;
    let head = b.slice(x, axis, Range::dense(0, size - wrapped))?;
    concat(b, &[tail, head], axis)
}

/// Turns the plane of `dims` by `k` quarters, from the first axis towards the second.
fn rot90(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    let Some(&[first, second]) = a.axes("dims", b.ty(x).rank())?.as_deref() else {
        return Err(invalid!("`dims` must be two axes of {}", b.ty(x)));
    };
    let quarters = a.get::<i64>("k")?.rem_euclid(4) as usize;
    let x = flip(b, x, [&[][..], &[second], &[first, second], &[first]][quarters].to_vec())?;
    if quarters % 2 == 1 { b.swap_axes(x, first, second) } else { Ok(x) }
}

fn flip(b: &mut Builder, x: ValueId, mut axes: Vec<usize>) -> Result<ValueId> {
    axes.sort_unstable();
    b.view(x, ViewOp::Reverse(axes))
}

/// Factors the axes of `x` as `factors`, puts those in `order`, and joins them as `shape`.
fn rearrange(
    b: &mut Builder,
    x: ValueId,
    factors: &[usize],
    order: &[usize],
    shape: &[usize],
) -> Result<ValueId> {
    let factored = b.reshape(x, factors)?;
    let ordered = b.transpose(factored, order)?;
    b.reshape(ordered, shape)
}

/// The leading sizes of the first argument, its channels, height and width, and the factor `name`.
fn image(b: &Builder, a: &Args, name: &str) -> Result<(Vec<usize>, [usize; 3], usize)> {
    let (ty, factor) = (b.ty(a.this()?), a.get::<usize>(name)?);
    let (batch, image) = ty.shape.split_last_chunk().ok_or_else(|| invalid!("{ty} is no image"))?;
    ensure!(factor > 0 && factor < 1 << 15, "`{name}` cannot be {factor}");
    Ok((batch.to_vec(), *image, factor))
}

fn pixel_shuffle(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (batch, [c, h, w], r) = image(b, a, "upscale_factor")?;
    ensure!(c.is_multiple_of(r * r), "{c} channels do not make squares of side {r}");
    let (n, c) = (batch.iter().product(), c / (r * r));
    let shape = [&batch[..], &[c, h * r, w * r]].concat();
    rearrange(b, a.this()?, &[n, c, r, r, h, w], &[0, 1, 4, 2, 5, 3], &shape)
}

fn pixel_unshuffle(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (batch, [c, h, w], r) = image(b, a, "downscale_factor")?;
    ensure!(h.is_multiple_of(r) && w.is_multiple_of(r), "{h} by {w} is not in squares of side {r}");
    let (n, h, w) = (batch.iter().product(), h / r, w / r);
    let shape = [&batch[..], &[c.saturating_mul(r * r), h, w]].concat();
    rearrange(b, a.this()?, &[n, c, h, r, w, r], &[0, 1, 3, 5, 2, 4], &shape)
}

fn channel_shuffle(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, shape, groups) = (a.this()?, b.shape(a.this()?), a.get::<usize>("groups")?);
    let suits = shape.len() > 2 && groups > 0 && shape[1].is_multiple_of(groups);
    ensure!(suits, "the channels of {} are not in {groups} groups", b.ty(x));
    let factors = [shape[0], groups, shape[1] / groups, shape[2..].iter().product()];
    rearrange(b, x, &factors, &[0, 2, 1, 3], &shape)
}

/// Pads `dim` of each tensor to whole chunks, and joins the tensors chunk by chunk.
fn chunk_cat(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (mut pieces, chunks) = (in_common_dtype(b, a)?, a.get::<usize>("num_chunks")?);
    let axis = a.axis("dim", b.ty(pieces[0]).rank())?;
    ensure!(chunks > 0, "there must be at least one chunk");
    for piece in &mut pieces {
        let (size, shape) = (b.size(*piece, axis)?, b.shape(*piece));
        let mut sides = vec![[0; 2]; shape.len() - axis];
        sides[0][1] = (size.next_multiple_of(chunks) - size) as i64;
        let padded = padding::constant(b, *piece, &sides, 0.into())?;
        let chunk = b.shape(padded)[axis..].iter().product::<usize>() / chunks;
        *piece = b.reshape(padded, &[&shape[..axis], &[chunks, chunk]].concat())?;
    }
    concat(b, &pieces, axis + 1)
}
