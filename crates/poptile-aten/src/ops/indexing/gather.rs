//! Picking along one axis.

use poptile_graph::{Result, ValueId, broadcast_shapes, ensure};
use poptile_ir::Builder;
use poptile_ir::composite::Indexing;

use crate::ops::Aliasing::RowMajor;
use crate::ops::arguments::wrap_axis;
use crate::ops::pointwise::marks::regardless;
use crate::ops::positions::{along, at_least_vector, flattened, indices, wrapped};
use crate::ops::{Args, Entry, op};

pub(super) const OPS: &[Entry] = &[
    op("index_select(Tensor self, int dim, Tensor index)", |b, a| {
        let ((x, axis), index) = (along(b, a)?, index_vector(b, a)?);
        let picked = b.op(Indexing::Gather { axis }, &[x, index])?;
        if b.ty(a.this()?).rank() == 0 { b.reshape(picked, &[]) } else { Ok(picked) }
    })
    .with(RowMajor),
    op("gather(Tensor self, int dim, Tensor index, *, bool ~sparse_grad)", |b, a| {
        let ((x, axis), given) = (along(b, a)?, b.ty(a.tensor("index")?).clone());
        // An empty index may have any shape and dtype.
        if given.elements() == 0 {
            let nothing = b.scalar(0, b.dtype(x))?;
            let nothing = b.broadcast(nothing, &given.shape)?;
            return regardless(b, nothing, x);
        }
        let index = at_least_vector(b, indices(b, a, "index")?)?;
        let picked = b.op(Indexing::GatherElements { axis }, &[x, index])?;
        b.reshape(picked, &given.shape)
    })
    .with(RowMajor),
    op("take(Tensor self, Tensor index)", |b, a| take(b, a.this()?, indices(b, a, "index")?))
        .with(RowMajor),
    op("take_along_dim(Tensor self, Tensor indices, int? dim=None)", take_along).with(RowMajor),
];

/// The argument `index`, which may also be a scalar.
pub(super) fn index_vector(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let index = at_least_vector(b, indices(b, a, "index")?)?;
    ensure!(b.ty(index).rank() == 1, "the index is {}, not a vector", b.ty(index));
    Ok(index)
}

fn take(b: &mut Builder, x: ValueId, index: ValueId) -> Result<ValueId> {
    let (x, index) = (flattened(b, x)?, wrapped(b, index, b.ty(x).elements())?);
    b.op(Indexing::Gather { axis: 0 }, &[x, index])
}

/// `gather`, after the operands have been broadcast along the other axes.
fn take_along(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, index) = (a.this()?, indices(b, a, "indices")?);
    let Some(dim) = a.get("dim")? else {
        let index = flattened(b, index)?;
        return take(b, x, index);
    };
    let (mut shape, mut given) = (b.shape(x), b.shape(index));
    ensure!(shape.len() == given.len(), "cannot index {} with {}", b.ty(x), b.ty(index));
    let axis = wrap_axis(dim, shape.len())?;
    let sizes = [&mut shape, &mut given].map(|sizes| std::mem::replace(&mut sizes[axis], 1));
    let common = broadcast_shapes(&shape, &given)?;
    let [shape, given] = sizes.map(|size| [&common[..axis], &[size], &common[axis + 1..]].concat());
    let index = wrapped(b, index, shape[axis])?;
    let operands = [b.broadcast(x, &shape)?, b.broadcast(index, &given)?];
    b.op(Indexing::GatherElements { axis }, &operands)
}
