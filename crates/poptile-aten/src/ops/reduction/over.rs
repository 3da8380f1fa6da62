//! The axes that a reduction runs over.

use poptile_graph::{Result, ValueId, ensure};
use poptile_ir::Builder;
use poptile_ir::composite::{Indexing, Reduction};

use crate::ops::Args;
use crate::ops::arguments::wrap_axis;
use crate::ops::positions::{at_least_vector, flattened};

pub(crate) type Reducer = fn(Vec<usize>, bool) -> Reduction;

pub(super) const SUM: Reducer = |axes, keep| Reduction::ReduceSum { axes, keep };
pub(super) const MEAN: Reducer = |axes, keep| Reduction::ReduceMean { axes, keep };
pub(super) const MAX: Reducer = |axes, keep| Reduction::ReduceMax { axes, keep };
pub(super) const MIN: Reducer = |axes, keep| Reduction::ReduceMin { axes, keep };

/// The axes to reduce, in order, and whether they stay with size 1.
pub(crate) struct Over {
    pub axes: Vec<usize>,
    pub keep: bool,
}

impl Over {
    /// From `dim` and `keepdim`.
    pub fn read(b: &Builder, a: &Args) -> Result<Over> {
        Ok(Over { keep: a.get("keepdim")?, ..Over::dropping(b, a)? })
    }

    /// From `dim`. Naming no axis means all of them.
    pub fn dropping(b: &Builder, a: &Args) -> Result<Over> {
        let rank = b.ty(a.this()?).rank();
        let axes = a.axes("dim", rank)?.filter(|axes| !axes.is_empty());
        let mut axes = axes.unwrap_or_else(|| (0..rank).collect());
        axes.sort_unstable();
        Ok(Over { axes, keep: false })
    }

    pub fn all(b: &Builder, x: ValueId) -> Over {
        Over { axes: (0..b.ty(x).rank()).collect(), keep: false }
    }

    pub fn apply(&self, b: &mut Builder, reduction: Reducer, x: ValueId) -> Result<ValueId> {
        b.op(reduction(self.axes.clone(), self.keep), &[x])
    }

    pub fn extreme(&self, b: &mut Builder, reduction: Reducer, x: ValueId) -> Result<ValueId> {
        let is_empty = self.axes.iter().any(|&axis| b.ty(x).shape[axis] == 0);
        ensure!(!is_empty, "an empty axis of {} has no extreme", b.ty(x));
        self.apply(b, reduction, x)
    }
}

/// The lines of a tensor along one axis, from each of which an op picks one element.
pub(super) struct Lines {
    pub x: ValueId,
    pub axis: usize,
    pub length: usize,
    /// The shape of the op's results.
    pub shape: Vec<usize>,
}

impl Lines {
    /// From `dim` and `keepdim`.
    pub fn read(b: &mut Builder, a: &Args) -> Result<Lines> {
        Lines::new(b, a.this()?, a.get("dim")?, a.get("keepdim")?)
    }

    /// Without `dim`, the whole tensor is one line.
    pub fn new(b: &mut Builder, given: ValueId, dim: Option<i64>, keep: bool) -> Result<Lines> {
        let x = if dim.is_some() { at_least_vector(b, given)? } else { flattened(b, given)? };
        let axis = wrap_axis(dim.unwrap_or(0), b.ty(x).rank())?;
        let length = b.size(x, axis)?;
        ensure!(length > 0, "an empty axis of {} has no element to pick", b.ty(given));
        let size = |(other, &size)| {
            if dim.is_none() || other == axis { keep.then_some(1) } else { Some(size) }
        };
        let shape = b.ty(given).shape.iter().enumerate().filter_map(size).collect();
        Ok(Lines { x, axis, length, shape })
    }

    /// The elements at `positions`, which have size 1 along the axis, and those positions.
    pub fn pick(&self, b: &mut Builder, positions: ValueId) -> Result<Vec<ValueId>> {
        let values = b.op(Indexing::GatherElements { axis: self.axis }, &[self.x, positions])?;
        Ok(vec![b.reshape(values, &self.shape)?, b.reshape(positions, &self.shape)?])
    }
}
