//! Ops that list repetitions, combinations or positions. Their index tables are computed.

use poptile_graph::{DType, Range, Result, TensorType, ValueId, ensure, invalid, unsupported};
use poptile_ir::BinaryOp::{Add, Equal, Greater, Less, Max, Min};
use poptile_ir::composite::{Indexing, Reduction};
use poptile_ir::{Builder, CoreOp, ReduceOp};

use super::assembly::stack;
use super::split::grid;
use super::strided::concat;
use super::view::unsqueeze;
use crate::ops::Aliasing::{MaybeSame, RowMajor};
use crate::ops::arguments::wrap_axis;
use crate::ops::pointwise::marks::regardless;
use crate::ops::{Args, Entry, op};

/// The most elements in a combination, for each of which there are a few nodes.
const MAX_CHOSEN: usize = 64;

pub(crate) const OPS: &[Entry] = &[
    op(
        "repeat_interleave(Tensor self, int repeats, int? dim=None, *, int? output_size=None)",
        repeat_each,
    )
    .with(RowMajor),
    op(
        "repeat_interleave(Tensor self, Tensor repeats, int? dim=None, *, int? output_size=None)",
        |b, a| {
            let ((x, axis), repeats) = (repeated_axis(b, a)?, a.tensor("repeats")?);
            let repeats = b.broadcast(repeats, &[b.size(x, axis)?])?;
            let index = repeated_indices(b, a, repeats)?;
            b.op(Indexing::Gather { axis }, &[x, index])
        },
    )
    .with(RowMajor),
    op("repeat_interleave(Tensor repeats, *, int? output_size=None)", |b, a| {
        let index = repeated_indices(b, a, a.this()?)?;
        let index = checked(b, index, b.size(a.this()?, 0)?)?;
        b.cast(index, b.dtype(a.this()?))
    }),
    op("one_hot(Tensor self, int num_classes=-1)", one_hot).with(RowMajor),
    op("cartesian_prod(Tensor[] tensors)", cartesian_prod).with(MaybeSame),
    op("combinations(Tensor self, int r=2, bool with_replacement=False)", combinations),
    op("tril_indices(int row, int col, int offset=0, *, TensorOptions)", |b, a| {
        triangle_indices(b, a, true)
    }),
    op("triu_indices(int row, int col, int offset=0, *, TensorOptions)", |b, a| {
        triangle_indices(b, a, false)
    }),
];

fn pick(b: &mut Builder, table: ValueId, index: ValueId) -> Result<ValueId> {
    b.op(Indexing::Gather { axis: 0 }, &[table, index])
}

/// `index`, with an error at run time if it is outside `0..size`.
fn checked(b: &mut Builder, index: ValueId, size: usize) -> Result<ValueId> {
    let all = b.iota(size)?;
    pick(b, all, index)
}

/// For runs of these lengths laid end to end, the run that each of `total` positions is in.
///
/// Lengths that are negative or sum to more are an error at run time. If they sum to less, the last
/// positions get the number of runs.
fn runs(b: &mut Builder, lengths: ValueId, total: usize) -> Result<ValueId> {
    let count = b.size(lengths, 0)?;
    let ends = b.op(CoreOp::Scan { op: ReduceOp::Sum, axis: 0 }, &[lengths])?;
    let is_negative = b.with(Less, lengths, 0)?;
    let ends = b.select(is_negative, lengths, ends)?;
    let ends = b.reshape(ends, &[1, count])?;
    let ones = b.full(1, &TensorType::new(DType::I64, [1, count, 1]))?;
    let rows = total.saturating_add(1);
    let ending = b.op(CoreOp::Scatter { op: ReduceOp::Sum, rows }, &[ones, ends])?;
    let ending = b.reshape(ending, &[rows])?;
    let ending = b.slice(ending, 0, Range::dense(0, total))?;
    b.op(CoreOp::Scan { op: ReduceOp::Sum, axis: 0 }, &[ending])
}

/// The ranges `starts[i]..ends[i]` laid end to end: each position's `i`, and its number.
fn ranges(b: &mut Builder, starts: ValueId, ends: ValueId, total: usize) -> Result<[ValueId; 2]> {
    let lengths = b.sub(ends, starts)?;
    let run = runs(b, lengths, total)?;
    let passed = b.op(CoreOp::Scan { op: ReduceOp::Sum, axis: 0 }, &[lengths])?;
    let shifts = b.sub(ends, passed)?;
    let (shift, position) = (pick(b, shifts, run)?, b.iota(total)?);
    Ok([run, b.add(position, shift)?])
}

/// The first argument and its axis `dim`, or without that all its elements in a row.
fn repeated_axis(b: &mut Builder, a: &Args) -> Result<(ValueId, usize)> {
    let x = a.this()?;
    match a.get("dim")? {
        Some(dim) => Ok((x, wrap_axis(dim, b.ty(x).rank())?)),
        None => Ok((b.reshape(x, &[b.ty(x).elements()])?, 0)),
    }
}

fn repeat_each(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let ((x, axis), repeats) = (repeated_axis(b, a)?, a.get::<usize>("repeats")?);
    let mut shape = b.shape(x);
    shape.insert(axis + 1, repeats);
    let spaced = unsqueeze(b, x, axis + 1)?;
    let copies = b.broadcast(spaced, &shape)?;
    shape.remove(axis + 1);
    shape[axis] *= repeats;
    let expected = a.get::<Option<usize>>("output_size")?.unwrap_or(shape[axis]);
    ensure!(expected == shape[axis], "`output_size` is {expected}, but must be {}", shape[axis]);
    b.reshape(copies, &shape)
}

fn repeated_indices(b: &mut Builder, a: &Args, repeats: ValueId) -> Result<ValueId> {
    let repeats = lengths(b, repeats)?;
    runs(b, repeats, a.get("output_size")?)
}

fn lengths(b: &mut Builder, repeats: ValueId) -> Result<ValueId> {
    let ty = b.ty(repeats);
    let suits = ty.rank() == 1 && matches!(ty.dtype, DType::I32 | DType::I64);
    ensure!(suits, "`repeats` is {ty}, but must be a vector of i32 or i64");
    b.cast(repeats, DType::I64)
}

/// `repeat_interleave(repeats)` without `output_size`, in a vector of `room`.
pub(in crate::ops) fn repeated_within(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (repeats, room) = (lengths(b, a.this()?)?, a.get::<usize>("room")?);
    let is_negative = b.with(Less, repeats, 0)?;
    b.check(is_negative, "`repeats` has a negative number")?;
    let repeats = b.with(Min, repeats, room as i64 + 1)?;
    let total = b.op(Reduction::ReduceSum { axes: vec![0], keep: false }, &[repeats])?;
    let overflows = b.with(Greater, total, room as i64)?;
    let message = format!(
        "`repeats` sums to over {room}, which is all that there is room for; give `output_size`, or \
         state a bound with `repeats.clamp(max=...)`"
    );
    b.check(overflows, &message)?;
    a.select(total, [(0, 0)]);
    let index = runs(b, repeats, room)?;
    b.cast(index, b.dtype(a.this()?))
}

fn one_hot(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.this()?;
    ensure!(b.dtype(x) == DType::I64, "the classes are {}, but must be i64", b.ty(x));
    if a.get::<i64>("num_classes")? == -1 {
        return Err(unsupported!("the result's shape depends on the classes; give `num_classes`"));
    }
    let count = a.get::<usize>("num_classes")?;
    ensure!(count > 0, "there must be at least one class");
    let class = checked(b, x, count)?;
    let (class, all) = (unsqueeze(b, class, b.ty(x).rank())?, b.iota(count)?);
    let is_hot = b.binary(Equal, class, all)?;
    b.cast(is_hot, DType::I64)
}

fn cartesian_prod(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let vectors = a.tensors("tensors")?;
    ensure!(vectors.iter().all(|&x| b.ty(x).rank() == 1), "every tensor must be a vector");
    let grids = grid(b, &vectors, false)?;
    let flatten = |x| b.reshape(x, &[b.ty(x).elements()]);
    let columns = grids.into_iter().map(flatten).collect::<Result<Vec<_>>>()?;
    if let [only] = columns[..] { Ok(only) } else { stack(b, &columns, 1) }
}

/// Lists the sequences of `r` symbols that never fall, one symbol longer in each round. Adding
/// `0, 1, ...` makes those the sequences that always rise.
fn combinations(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, r, may_repeat) = (a.this()?, a.get::<usize>("r")?, a.get::<bool>("with_replacement")?);
    ensure!(b.ty(x).rank() == 1, "{} is not a vector", b.ty(x));
    let length = b.size(x, 0)?;
    let symbols = if may_repeat { length } else { (length + 1).saturating_sub(r) };
    if r == 0 || symbols == 0 {
        let shape = if r == 0 { vec![0] } else { vec![0, r] };
        let nothing = b.full(0, &TensorType::new(b.dtype(x), shape))?;
        return regardless(b, nothing, x);
    }
    if r > MAX_CHOSEN {
        return Err(unsupported!("a combination may have at most {MAX_CHOSEN} elements"));
    }
    let (mut count, mut last) = (symbols, b.iota(symbols)?);
    let (mut table, end) = (unsqueeze(b, last, 1)?, b.scalar(symbols as i64, DType::I64)?);
    for known in 1..r {
        let product = count.checked_mul(symbols + known);
        count = product.ok_or_else(|| invalid!("there are too many combinations"))? / (known + 1);
        let [prefix, next] = ranges(b, last, end, count)?;
        let columns = [pick(b, table, prefix)?, unsqueeze(b, next, 1)?];
        (table, last) = (concat(b, &columns, 1)?, next);
    }
    if !may_repeat {
        let rise = b.iota(r)?;
        table = b.add(table, rise)?;
    }
    pick(b, x, table)
}

fn triangle_indices(b: &mut Builder, a: &Args, is_lower: bool) -> Result<ValueId> {
    let (rows, columns) = (a.get::<usize>("row")?, a.get::<usize>("col")?);
    let dtype = a.get::<Option<DType>>("dtype")?.unwrap_or(DType::I64);
    ensure!(matches!(dtype, DType::I32 | DType::I64), "indices cannot be {dtype}");
    TensorType::new(dtype, [rows, columns]).check_limits()?;
    let (height, width) = (rows as i64, columns as i64);

    // The two triangles meet in row `i` before column `clamp(i + first, 0, width)`.
    let first = a.get::<i64>("offset")?.saturating_add(is_lower.into()).clamp(-height, width);
    let left_of_edge_below = |end: i64| {
        let (end, width) = (i128::from(end.max(0)), i128::from(width));
        let rising = end.min(width);
        rising * (rising - 1) / 2 + (end - rising) * width
    };
    let lower = (left_of_edge_below(first + height) - left_of_edge_below(first)) as usize;
    let total = if is_lower { lower } else { rows * columns - lower };
    let mut edge = b.iota(rows)?;
    for (op, number) in [(Add, first), (Max, 0), (Min, width)] {
        edge = b.with(op, edge, number)?;
    }
    let side = b.scalar(if is_lower { 0 } else { width }, DType::I64)?;
    let (starts, ends) = if is_lower { (side, edge) } else { (edge, side) };
    let coordinates = ranges(b, starts, ends, total)?;
    let indices = stack(b, &coordinates, 0)?;
    b.cast(indices, dtype)
}
