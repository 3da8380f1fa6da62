//! Ops that return a list of views.

use poptile_graph::{Range, Result, ValueId, broadcast_shapes, ensure};
use poptile_ir::Builder;

use super::view::{along, at_least, select, slice_range};
use crate::ops::Aliasing::View;
use crate::ops::{Args, Entry, many};

/// How many tensors one op may return.
const MAX_PIECES: usize = 1 << 16;

type Pieces = Result<Vec<ValueId>>;

const fn views(text: &'static str, rule: fn(&mut Builder, &Args) -> Pieces) -> Entry {
    many(text, rule).with(View)
}

pub(crate) const OPS: &[Entry] = &[
    views("split(Tensor self, int split_size, int dim=0)", by_size),
    views("unsafe_split(Tensor self, int split_size, int dim=0)", by_size),
    views("split(Tensor self, int[] split_size, int dim=0)", |b, a| {
        split(b, a.this()?, along(b, a)?.0, a.get("split_size")?)
    }),
    views("split_with_sizes(Tensor self, int[] split_sizes, int dim=0)", by_sizes),
    views("unsafe_split_with_sizes(Tensor self, int[] split_sizes, int dim=0)", by_sizes),
    views("chunk(Tensor self, int chunks, int dim=0)", chunk),
    views("unsafe_chunk(Tensor self, int chunks, int dim=0)", chunk),
    views("unbind(Tensor self, int dim=0)", |b, a| {
        let (axis, size) = along(b, a)?;
        ensure!(size <= MAX_PIECES, "cannot make {size} tensors at once");
        (0..size).map(|index| select(b, a.this()?, axis, index)).collect()
    }),
    views("tensor_split(Tensor self, int sections, int dim=0)", |b, a| {
        sections(b, a, along(b, a)?.0)
    }),
    views("tensor_split(Tensor self, int[] indices, int dim=0)", |b, a| {
        at_indices(b, a, along(b, a)?.0)
    }),
    views("hsplit(Tensor self, int sections)", |b, a| equal_sections(b, a, horizontal(b, a)?)),
    views("hsplit(Tensor self, int[] indices)", |b, a| at_indices(b, a, horizontal(b, a)?)),
    views("vsplit(Tensor self, int sections)", |b, a| equal_sections(b, a, vertical(b, a)?)),
    views("vsplit(Tensor self, int[] indices)", |b, a| at_indices(b, a, vertical(b, a)?)),
    views("dsplit(Tensor self, int sections)", |b, a| equal_sections(b, a, 2)),
    views("dsplit(Tensor self, int[] indices)", |b, a| at_indices(b, a, 2)),
    views("atleast_1d(Tensor[] tensors)", |b, a| each_at_least(b, a, 1)),
    views("atleast_2d(Tensor[] tensors)", |b, a| each_at_least(b, a, 2)),
    views("atleast_3d(Tensor[] tensors)", |b, a| each_at_least(b, a, 3)),
    views("broadcast_tensors(Tensor[] tensors)", |b, a| {
        let all = a.tensors("tensors")?;
        let shape = all.iter().try_fold(vec![], |s, &x| broadcast_shapes(&s, &b.ty(x).shape))?;
        all.into_iter().map(|x| b.broadcast(x, &shape)).collect()
    }),
    views("meshgrid(Tensor[] tensors, *, str indexing='ij')", |b, a| {
        let indexing = a.get::<String>("indexing")?;
        ensure!(indexing == "ij" || indexing == "xy", "`indexing` must be \"ij\" or \"xy\"");
        grid(b, &a.tensors("tensors")?, indexing == "xy")
    }),
];

/// Each vector repeated along the axes of the others. The first two may trade axes.
pub(super) fn grid(b: &mut Builder, vectors: &[ValueId], trades: bool) -> Pieces {
    ensure!(!vectors.is_empty(), "there must be at least one tensor");
    let count = vectors.len();
    let place = |index: usize| if trades && count > 1 && index < 2 { 1 - index } else { index };
    let shape: Vec<_> = (0..count).map(|axis| b.ty(vectors[place(axis)]).elements()).collect();
    let spread = |(index, &x): (usize, &ValueId)| {
        let (ty, dtype) = (b.ty(x), b.dtype(vectors[0]));
        ensure!(ty.rank() <= 1 && ty.dtype == dtype, "{ty} is not a vector of {dtype}");
        let mut line = vec![1; count];
        line[place(index)] = ty.elements();
        let line = b.reshape(x, &line)?;
        b.broadcast(line, &shape)
    };
    vectors.iter().enumerate().map(spread).collect()
}

fn each_at_least(b: &mut Builder, a: &Args, rank: usize) -> Pieces {
    a.tensors("tensors")?.into_iter().map(|x| at_least(b, x, rank)).collect()
}

fn by_size(b: &mut Builder, a: &Args) -> Pieces {
    split_evenly(b, a, a.get("split_size")?)
}

fn by_sizes(b: &mut Builder, a: &Args) -> Pieces {
    split(b, a.this()?, along(b, a)?.0, a.get("split_sizes")?)
}

fn chunk(b: &mut Builder, a: &Args) -> Pieces {
    let ((axis, size), chunks) = (along(b, a)?, count(a, "chunks")?);
    if size == 0 {
        split(b, a.this()?, axis, vec![0; chunks])
    } else {
        split_evenly(b, a, size.div_ceil(chunks))
    }
}

fn count(a: &Args, name: &str) -> Result<usize> {
    let count = a.get(name)?;
    ensure!((1..=MAX_PIECES).contains(&count), "cannot make {count} {name}");
    Ok(count)
}

fn horizontal(b: &Builder, a: &Args) -> Result<usize> {
    Ok(usize::from(b.ty(a.this()?).rank() > 1))
}

fn vertical(b: &Builder, a: &Args) -> Result<usize> {
    ensure!(b.ty(a.this()?).rank() >= 2, "{} has fewer than two axes", b.ty(a.this()?));
    Ok(0)
}

/// Pieces whose sizes differ by at most 1, the larger ones first.
fn sections(b: &mut Builder, a: &Args, axis: usize) -> Pieces {
    let (size, count) = (b.size(a.this()?, axis)?, count(a, "sections")?);
    let sizes = (0..count).map(|index| size / count + usize::from(index < size % count));
    split(b, a.this()?, axis, sizes.collect())
}

fn equal_sections(b: &mut Builder, a: &Args, axis: usize) -> Pieces {
    let (size, count) = (b.size(a.this()?, axis)?, count(a, "sections")?);
    ensure!(size.is_multiple_of(count), "an axis of size {size} has no {count} equal sections");
    sections(b, a, axis)
}

/// The Python slices between neighbouring indices, which may be empty or overlap.
fn at_indices(b: &mut Builder, a: &Args, axis: usize) -> Pieces {
    let (x, indices) = (a.this()?, a.get::<Vec<Option<i64>>>("indices")?);
    ensure!(indices.len() < MAX_PIECES, "cannot split at {} indices at once", indices.len());
    let (size, bounds) = (b.size(x, axis)?, [vec![None], indices, vec![None]].concat());
    bounds.windows(2).map(|ends| b.slice(x, axis, slice_range(size, ends[0], ends[1], 1))).collect()
}

/// Pieces of size `piece`, of which the last may be shorter.
fn split_evenly(b: &mut Builder, a: &Args, piece: usize) -> Pieces {
    let (axis, size) = along(b, a)?;
    let count = size.div_ceil(piece.max(1)).max(1);
    ensure!(count <= MAX_PIECES, "cannot make {count} tensors at once");
    split(b, a.this()?, axis, (0..count).map(|index| piece.min(size - index * piece)).collect())
}

fn split(b: &mut Builder, x: ValueId, axis: usize, sizes: Vec<usize>) -> Pieces {
    let (size, total) = (b.size(x, axis)?, sizes.iter().copied().fold(0, usize::saturating_add));
    ensure!(total == size, "pieces of {total} in all do not make an axis of size {size}");
    let mut end = 0;
    let piece = |size| {
        end += size;
        b.slice(x, axis, Range::dense(end - size, size))
    };
    sizes.into_iter().map(piece).collect()
}
