//! Tensors as the core ops `Lookup` and `Scatter` take them: `[batch, rows, columns]`.

use poptile_graph::{Range, Result, ValueId, ViewOp, ensure};

use crate::{Builder, CoreOp, Op};

/// The axes of a tensor that make up the batch, the rows and the columns.
pub(super) struct Grouping {
    shape: Vec<usize>,
    groups: [Vec<usize>; 3],
}

impl Grouping {
    /// The rows are the `count` axes from `first`, between the batch and the columns.
    pub fn in_order(shape: Vec<usize>, first: usize, count: usize) -> Grouping {
        let groups = [0..first, first..first + count, first + count..shape.len()];
        Grouping { shape, groups: groups.map(Iterator::collect) }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The size of each group.
    pub fn sizes(&self) -> [usize; 3] {
        self.groups.each_ref().map(|axes| axes.iter().map(|&axis| self.shape[axis]).product())
    }

    /// `x`, which broadcasts to the shape, with each group as one axis. A group along which `x`
    /// only repeats has size 1.
    pub fn join(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let x = with_rank(b, x, self.shape.len())?;
        let (mut shape, mut sizes) = (b.shape(x), self.sizes());
        for (axes, size) in self.groups.iter().zip(&mut sizes) {
            if axes.iter().all(|&axis| shape[axis] == 1) {
                *size = 1;
            } else {
                axes.iter().for_each(|&axis| shape[axis] = self.shape[axis]);
            }
        }
        let x = b.broadcast(x, &shape)?;
        let x = b.transpose(x, &self.groups.concat())?;
        b.reshape(x, &sizes)
    }

    /// The inverse of [`Self::join`].
    pub fn split(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let order = self.groups.concat();
        let x = b.reshape(x, &order.iter().map(|&axis| self.shape[axis]).collect::<Vec<_>>())?;
        let mut inverse = vec![0; order.len()];
        order.iter().enumerate().for_each(|(position, &axis)| inverse[axis] = position);
        b.transpose(x, &inverse)
    }
}

/// How an op's data, and what its indices pick of that, are tables.
pub(super) struct Access {
    pub data: Grouping,
    pub picked: Grouping,
    /// `[batch, count]`, or `[1, count]` if the whole batch has the same.
    pub indices: ValueId,
}

impl Access {
    /// Each index picks a slice across `axis`.
    pub fn slices(b: &mut Builder, data: ValueId, indices: ValueId, axis: usize) -> Result<Access> {
        b.size(data, axis)?;
        let (shape, given) = (b.shape(data), b.ty(indices).clone());
        let picked = [&shape[..axis], &given.shape, &shape[axis + 1..]].concat();
        Ok(Access {
            data: Grouping::in_order(shape, axis, 1),
            picked: Grouping::in_order(picked, axis, given.rank()),
            indices: b.reshape(indices, &[1, given.elements()])?,
        })
    }

    /// Each index picks one element along `axis`, of the part of the data that [`reach`] gives.
    /// Axes along which the indices only repeat are columns, so that one index serves a whole row.
    pub fn elements(
        b: &mut Builder,
        reach: &[Range],
        indices: ValueId,
        axis: usize,
    ) -> Result<Access> {
        let shape = b.shape(indices);
        let indices = without_repeats(b, indices)?;
        let others = (0..shape.len()).filter(|&other| other != axis);
        let (columns, batch) = others.partition(|&other| b.ty(indices).shape[other] == 1);
        let groups = [batch, vec![axis], columns];
        let data =
            Grouping { shape: reach.iter().map(|r| r.size).collect(), groups: groups.clone() };
        let picked = Grouping { shape, groups };
        let ([batch, count, _], indices) = (picked.sizes(), picked.join(b, indices)?);
        let indices = b.broadcast(indices, &[batch, count, 1])?;
        Ok(Access { data, picked, indices: b.reshape(indices, &[batch, count])? })
    }
}

/// The part of `data` that `indices` of its rank can pick from along `axis`.
pub(super) fn reach(
    b: &Builder,
    data: ValueId,
    indices: ValueId,
    axis: usize,
) -> Result<Vec<Range>> {
    let ranges = b.ranges(indices, axis, Range::dense(0, b.size(data, axis)?))?;
    let (data, indices) = (b.ty(data), b.ty(indices));
    let fits = ranges.iter().zip(&data.shape).all(|(range, &size)| range.size <= size);
    ensure!(fits && data.rank() == indices.rank(), "cannot index {data} with {indices}");
    Ok(ranges)
}

/// `Lookup`, with the batch of either operand broadcast to that of the other.
pub(super) fn look_up(b: &mut Builder, table: ValueId, indices: ValueId) -> Result<ValueId> {
    let batch = common_batch(b, table, indices);
    let operands = [in_batch(b, table, batch)?, in_batch(b, indices, batch)?];
    b.op(CoreOp::Lookup, &operands)
}

pub(super) fn common_batch(b: &Builder, x: ValueId, y: ValueId) -> usize {
    let (batch, other) = (b.ty(x).shape[0], b.ty(y).shape[0]);
    if batch == 1 { other } else { batch }
}

pub(super) fn in_batch(b: &mut Builder, x: ValueId, batch: usize) -> Result<ValueId> {
    b.broadcast(x, &[&[batch], &b.ty(x).shape[1..]].concat())
}

/// What `x` is a broadcast of, if it is one, with the rank of `x`.
pub(super) fn without_repeats(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let mut source = x;
    while let Some(node) = b.producer(source)
        && matches!(node.op, Op::Core(CoreOp::View(ViewOp::Broadcast(_))))
    {
        source = node.operands[0];
    }
    with_rank(b, source, b.ty(x).rank())
}

fn with_rank(b: &mut Builder, x: ValueId, rank: usize) -> Result<ValueId> {
    b.reshape(x, &[vec![1; rank - b.ty(x).rank()], b.shape(x)].concat())
}
