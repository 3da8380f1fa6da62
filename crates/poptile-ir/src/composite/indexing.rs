//! Picking elements by index.

use poptile_graph::{Range, Result, ValueId, ViewOp, ensure};

use crate::{Builder, CoreOp};

composites! {
    /// Picking or placing elements by index.
    Indexing:

    /// `(data, indices)`: the axes of `indices` take the place of `axis`. No index may be negative.
    Gather { axis: usize }, 2..=2, Own => gather;
    /// `(data, indices)` of one rank: each index picks along `axis` at its own position.
    GatherElements { axis: usize }, 2..=2, Own => gather_elements;
}

fn gather(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let (data, indices) = (x[0], x[1]);
    let rows = b.size(data, axis)?;
    let (shape, index_shape) = (b.shape(data), b.shape(indices));
    let (before, after) = (&shape[..axis], &shape[axis + 1..]);
    let [batch, count, columns] = [before, &index_shape, after].map(|axes| axes.iter().product());

    let table = b.reshape(data, &[batch, rows, columns])?;
    let indices = b.reshape(indices, &[1, count])?;
    let indices = b.broadcast(indices, &[batch, count])?;
    let picked = b.op(CoreOp::Lookup, &[table, indices])?;
    b.reshape(picked, &[before, &index_shape, after].concat())
}

fn gather_elements(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let (data, indices) = (x[0], x[1]);
    let (rows, count) = (b.size(data, axis)?, b.size(indices, axis)?);
    let rank = b.ty(data).rank();
    ensure!(rank == b.ty(indices).rank(), "cannot index {} with {}", b.ty(data), b.ty(indices));

    // With `axis` last, each position of the other axes is a table of one column.
    let mut used = Range::covering(&b.ty(indices).shape);
    used[axis].size = rows;
    let data = b.view(data, ViewOp::Slice(used))?;
    let data = b.swap_axes(data, axis, rank - 1)?;
    let indices = b.swap_axes(indices, axis, rank - 1)?;
    let shape = b.shape(indices);
    let batch = shape[..rank - 1].iter().product();
    let table = b.reshape(data, &[batch, rows, 1])?;
    let indices = b.reshape(indices, &[batch, count])?;
    let picked = b.op(CoreOp::Lookup, &[table, indices])?;
    let picked = b.reshape(picked, &shape)?;
    b.swap_axes(picked, axis, rank - 1)
}
