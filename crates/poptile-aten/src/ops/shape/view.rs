//! Ops that alias their operand, always or where its strides allow.
//!
//! A rule here may cut one axis and then rearrange. Functionalization reads those steps off the IR
//! to write through the view.

use poptile_graph::text::join;
use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::Builder;
use poptile_ir::composite::{Activation, Indexing};

use crate::ops::Aliasing::{Contiguous, Reinterpret, Reshape, View};
use crate::ops::arguments::wrap_index;
use crate::ops::positions::wrapped;
use crate::ops::{Args, Entry, op};

const fn view(text: &'static str, rule: fn(&mut Builder, &Args) -> Result<ValueId>) -> Entry {
    op(text, rule).with(View)
}

pub(crate) const OPS: &[Entry] = &[
    view("alias(Tensor self)", |_, a| a.this()),
    view("lift_fresh(Tensor self)", |_, a| a.this()),
    view("positive(Tensor self)", |b, a| {
        ensure!(b.dtype(a.this()?) != DType::Bool, "is not defined for bool");
        a.this()
    }),
    view("detach(Tensor self)", |b, a| match a.this()? {
        x if b.dtype(x).is_float() || b.dtype(x).is_complex() => {
            b.op(Activation::StopGradient, &[x])
        }
        x => Ok(x),
    }),
    op("contiguous(Tensor self, *, MemoryFormat? memory_format=None)", |_, a| a.this())
        .with(Contiguous),
    view("view(Tensor self, int[] size)", |b, a| reshape(b, a, "size")),
    view("_unsafe_view(Tensor self, int[] size)", |b, a| reshape(b, a, "size")),
    view("_reshape_alias(Tensor self, int[] size, int[] ~stride)", |b, a| reshape(b, a, "size")),
    op("ravel(Tensor self)", |b, a| b.reshape(a.this()?, &[b.ty(a.this()?).elements()]))
        .with(Contiguous),
    view("atleast_1d(Tensor self)", |b, a| at_least(b, a.this()?, 1)),
    view("atleast_2d(Tensor self)", |b, a| at_least(b, a.this()?, 2)),
    view("atleast_3d(Tensor self)", |b, a| at_least(b, a.this()?, 3)),
    view("view_as(Tensor self, Tensor other)", reshape_as),
    op("reshape(Tensor self, int[] shape)", |b, a| reshape(b, a, "shape")).with(Reshape),
    op("reshape_as(Tensor self, Tensor other)", reshape_as).with(Reshape),
    op("flatten(Tensor self, int start_dim=0, int end_dim=-1)", flatten).with(Reshape),
    view("unflatten(Tensor self, int dim, int[] sizes)", unflatten),
    view("squeeze(Tensor self, int[1]? dim=None)", squeeze),
    view("unsqueeze(Tensor self, int dim)", |b, a| {
        let x = a.this()?;
        unsqueeze(b, x, a.axis("dim", b.ty(x).rank() + 1)?)
    }),
    view("expand(Tensor self, int[] size, *, bool ~implicit)", expand),
    view("broadcast_to(Tensor self, int[] size)", expand),
    view("expand_as(Tensor self, Tensor other)", |b, a| {
        b.broadcast(a.this()?, &b.shape(a.tensor("other")?))
    }),
    view("permute(Tensor self, int[] dims)", |b, a| {
        let x = a.this()?;
        b.transpose(x, &a.axes("dims", b.ty(x).rank())?.unwrap_or_default())
    }),
    view("transpose(Tensor self, int dim0, int dim1)", |b, a| swap(b, a, ["dim0", "dim1"])),
    view("swapdims(Tensor self, int dim0, int dim1)", |b, a| swap(b, a, ["dim0", "dim1"])),
    view("swapaxes(Tensor self, int axis0, int axis1)", |b, a| swap(b, a, ["axis0", "axis1"])),
    view("t(Tensor self)", |b, a| {
        ensure!(b.ty(a.this()?).rank() <= 2, "{} has more than two axes", b.ty(a.this()?));
        reverse_axes(b, a)
    }),
    view("numpy_T(Tensor self)", reverse_axes),
    view("mT(Tensor self)", transpose_matrices),
    op("mH(Tensor self)", adjoint).with(Reinterpret),
    op("adjoint(Tensor self)", adjoint).with(Reinterpret),
    op("matrix_H(Tensor self)", |b, a| {
        ensure!(b.ty(a.this()?).rank() <= 2, "{} has more than two axes", b.ty(a.this()?));
        adjoint(b, a)
    })
    .with(Reinterpret),
    view("moveaxis(Tensor self, int[1] source, int[1] destination)", move_axes),
    view("movedim(Tensor self, int[1] source, int[1] destination)", move_axes),
    view("slice(Tensor self, int dim=0, int? start=None, int? end=None, int step=1)", |b, a| {
        let (axis, range) = sliced(b, a)?;
        b.slice(a.this()?, axis, range)
    }),
    view("narrow(Tensor self, int dim, int start, int length)", |b, a| {
        let (x, (axis, size), start) = (a.this()?, along(b, a)?, a.get::<i64>("start")?);
        let first = usize::try_from(if start < 0 { start + size as i64 } else { start });
        let first = first.map_err(|_| invalid!("{start} is outside an axis of size {size}"))?;
        b.slice(x, axis, Range::dense(first, a.get("length")?))
    }),
    op("narrow(Tensor self, int dim, Tensor start, int length)", narrow_from).with(Reinterpret),
    view("select(Tensor self, int dim, int index)", |b, a| {
        let (axis, index) = selected(b, a)?;
        select(b, a.this()?, axis, index)
    }),
];

/// The axis `dim` of the first argument, and its size.
pub(crate) fn along(b: &Builder, a: &Args) -> Result<(usize, usize)> {
    let ty = b.ty(a.this()?);
    let axis = a.axis("dim", ty.rank())?;
    Ok((axis, ty.shape[axis]))
}

/// The axis `dim`, and the range on it of the Python slice `start:end:step`.
pub(crate) fn sliced(b: &Builder, a: &Args) -> Result<(usize, Range)> {
    let ((axis, size), step) = (along(b, a)?, a.get::<usize>("step")?);
    ensure!(step > 0, "the step must be positive");
    Ok((axis, slice_range(size, a.get("start")?, a.get("end")?, step)))
}

/// The Python slice `start:end:step` of an axis of `size`.
pub(super) fn slice_range(size: usize, start: Option<i64>, end: Option<i64>, step: usize) -> Range {
    let clamped = |at: i64| (if at < 0 { at + size as i64 } else { at }).clamp(0, size as i64);
    let bound = |at: Option<i64>, default| at.map_or(default, |at| clamped(at) as usize);
    let (start, end) = (bound(start, 0), bound(end, size));
    let size = end.saturating_sub(start).div_ceil(step);
    if size > 1 { Range { start, size, step } } else { Range::dense(start * size, size) }
}

/// The axis `dim`, and the position `index` on it.
pub(crate) fn selected(b: &Builder, a: &Args) -> Result<(usize, usize)> {
    let ((axis, size), index) = (along(b, a)?, a.get("index")?);
    let out_of_range = || invalid!("index {index} is out of range for an axis of size {size}");
    Ok((axis, wrap_index(index, size).ok_or_else(out_of_range)?))
}

pub(crate) fn unsqueeze(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let mut shape = b.shape(x);
    ensure!(axis <= shape.len(), "{} cannot get an axis {axis}", b.ty(x));
    shape.insert(axis, 1);
    b.reshape(x, &shape)
}

/// `x` with at least `rank` axes, which is 1, 2 or 3. Its rows stay rows.
pub(super) fn at_least(b: &mut Builder, x: ValueId, rank: usize) -> Result<ValueId> {
    let mut shape = b.shape(x);
    while shape.len() < rank {
        shape.insert(if shape.len() == 2 { 2 } else { 0 }, 1);
    }
    b.reshape(x, &shape)
}

/// A `start` that leaves too few elements is an error at run time.
fn narrow_from(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let ((axis, size), start, length) = (along(b, a)?, a.tensor("start")?, a.get("length")?);
    let ty = b.ty(start);
    ensure!(ty.rank() == 0 && ty.dtype.is_integer(), "`start` is {ty}, but must be an integer");
    ensure!(length <= size, "an axis of size {size} has no {length} elements");
    let (first, steps) = (wrapped(b, start, size)?, b.iota(length)?);
    let positions = b.add(first, steps)?;
    b.op(Indexing::Gather { axis }, &[a.this()?, positions])
}

fn swap(b: &mut Builder, a: &Args, names: [&str; 2]) -> Result<ValueId> {
    let (x, rank) = (a.this()?, b.ty(a.this()?).rank());
    let (first, second) = (a.axis(names[0], rank.max(1))?, a.axis(names[1], rank.max(1))?);
    if rank == 0 { Ok(x) } else { b.swap_axes(x, first, second) }
}

/// PyTorch lets a scalar pass for a matrix.
fn transpose_matrices(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, rank) = (a.this()?, b.ty(a.this()?).rank());
    ensure!(rank != 1, "{} is not a matrix", b.ty(x));
    if rank == 0 { Ok(x) } else { b.swap_axes(x, rank - 2, rank - 1) }
}

fn adjoint(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let transposed = transpose_matrices(b, a)?;
    b.conjugate(transposed)
}

pub(super) fn select(b: &mut Builder, x: ValueId, axis: usize, index: usize) -> Result<ValueId> {
    let row = b.slice(x, axis, Range::dense(index, 1))?;
    let mut shape = b.shape(x);
    shape.remove(axis);
    b.reshape(row, &shape)
}

fn reshape(b: &mut Builder, a: &Args, name: &str) -> Result<ValueId> {
    let x = a.this()?;
    b.reshape(x, &complete(&a.get::<Vec<i64>>(name)?, b.ty(x).elements(), b.ty(x))?)
}

fn reshape_as(b: &mut Builder, a: &Args) -> Result<ValueId> {
    b.reshape(a.this()?, &b.shape(a.tensor("other")?))
}

/// `sizes` with its one -1 replaced by what makes them hold `elements`.
fn complete(sizes: &[i64], elements: usize, ty: &TensorType) -> Result<Vec<usize>> {
    let known = sizes.iter().filter_map(|&size| usize::try_from(size).ok());
    let product = known.fold(1, usize::saturating_mul);
    let fits = match sizes.iter().filter(|&&size| size < 0).collect::<Vec<_>>()[..] {
        [] => product == elements,
        [-1] => product > 0 && elements.is_multiple_of(product),
        _ => false,
    };
    ensure!(fits, "the sizes [{}] do not suit {ty}", join(sizes, ","));
    Ok(sizes
        .iter()
        .map(|&size| usize::try_from(size).unwrap_or_else(|_| elements / product))
        .collect())
}

fn flatten(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let mut shape = b.shape(a.this()?);
    shape.resize(shape.len().max(1), 1);
    let (first, last) = (a.axis("start_dim", shape.len())?, a.axis("end_dim", shape.len())?);
    ensure!(first <= last, "axis {first} comes after axis {last}");
    let joined = shape[first..=last].iter().product();
    shape.splice(first..=last, [joined]);
    b.reshape(a.this()?, &shape)
}

fn unflatten(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, (axis, size)) = (a.this()?, along(b, a)?);
    let mut shape = b.shape(x);
    shape.splice(axis..=axis, complete(&a.get::<Vec<i64>>("sizes")?, size, b.ty(x))?);
    b.reshape(x, &shape)
}

fn squeeze(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let shape = b.shape(a.this()?);
    let named = a.axes("dim", shape.len())?;
    let goes = |axis| shape[axis] == 1 && named.as_ref().is_none_or(|axes| axes.contains(&axis));
    let kept: Vec<_> =
        (0..shape.len()).filter(|&axis| !goes(axis)).map(|axis| shape[axis]).collect();
    b.reshape(a.this()?, &kept)
}

fn expand(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, sizes) = (a.this()?, a.get::<Vec<i64>>("size")?);
    let old = b.shape(x);
    let shape = sizes.iter().enumerate().map(|(axis, &size)| match size {
        -1 => (axis + old.len()).checked_sub(sizes.len()).map(|axis| old[axis]),
        _ => usize::try_from(size).ok(),
    });
    let shape: Option<Vec<_>> = shape.collect();
    let unsuited = || invalid!("cannot expand {} to [{}]", b.ty(x), join(&sizes, ","));
    b.broadcast(x, &shape.ok_or_else(unsuited)?)
}

fn reverse_axes(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    b.transpose(x, &(0..b.ty(x).rank()).rev().collect::<Vec<_>>())
}

fn move_axes(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let rank = b.ty(a.this()?).rank();
    let from = a.axes("source", rank)?.unwrap_or_default();
    let to = a.axes("destination", rank)?.unwrap_or_default();
    ensure!(from.len() == to.len(), "{} axes cannot go to {} places", from.len(), to.len());
    let mut staying = (0..rank).filter(|axis| !from.contains(axis));
    let moved = |place| to.iter().position(|&at| at == place).map(|index| from[index]);
    let order: Vec<_> =
        (0..rank).filter_map(|place| moved(place).or_else(|| staying.next())).collect();
    b.transpose(a.this()?, &order)
}
