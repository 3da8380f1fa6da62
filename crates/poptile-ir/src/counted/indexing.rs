//! The masked forms of gathers and scatters.

use poptile_graph::{DType, Range, Result, ValueId};

use super::masker::{Masker, Step};
use super::matching::no_masked_form;
use super::padded::{Padded, resized};
use super::size::Size;
use crate::BinaryOp::{GreaterOrEqual, Max};
use crate::composite::Indexing;
use crate::{Builder, ReduceOp};

impl Masker<'_> {
    pub(super) fn indexing(
        &mut self,
        b: &mut Builder,
        step: &Step,
        op: &Indexing,
    ) -> Result<Vec<Padded>> {
        if let Indexing::GatherElements { axis }
        | Indexing::ScatterElements { axis }
        | Indexing::ReduceIntoElements { axis, .. } = *op
        {
            // Across the other axes, the indices may cover a part of the data.
            let pairs = step.operands[0].sizes.iter().zip(&step.operands[1].sizes).enumerate();
            for (_, (data, indices)) in pairs.filter(|(other, _)| *other != axis) {
                self.require(b, &data.minus(indices))?;
            }
        }
        match *op {
            Indexing::Gather { axis } | Indexing::GatherElements { axis } => {
                self.gather(b, step, axis)
            }
            Indexing::Embedding { by_frequency: false, .. } => self.gather(b, step, 0),
            Indexing::Embedding { .. } => Err(no_masked_form()),
            Indexing::ReduceIntoSlices { axis, op: ReduceOp::Sum }
            | Indexing::ReduceIntoElements { axis, op: ReduceOp::Sum } => {
                self.add_into(b, step, op, axis)
            }
            Indexing::ScatterSlices { axis }
            | Indexing::ScatterElements { axis }
            | Indexing::ReduceIntoSlices { axis, .. }
            | Indexing::ReduceIntoElements { axis, .. } => self.scatter(b, step, axis),
        }
    }

    /// The padding of the indices picks the first row.
    pub(super) fn gather(
        &mut self,
        b: &mut Builder,
        step: &Step,
        axis: usize,
    ) -> Result<Vec<Padded>> {
        let (data, indices) = (&step.operands[0], &step.operands[1]);
        let mut table = data.value;
        if data.sizes[axis].is_counted() {
            // Rules pick the first row where they need none, and have a case of their own for no rows.
            let rows = self.build(b, &data.sizes[axis])?;
            let rows = b.with(Max, rows, 1)?;
            self.check_below(b, indices, rows)?;
            table = self.filled(b, data, 0)?;
        }
        let indices = self.filled(b, indices, 0)?;
        self.rebuilt(b, step, step.ops[0].clone(), &[table, indices])
    }

    /// The padding adds zeros to the first row.
    fn add_into(
        &mut self,
        b: &mut Builder,
        step: &Step,
        op: &Indexing,
        axis: usize,
    ) -> Result<Vec<Padded>> {
        let [data, indices, updates] = step.operands else { return Err(no_masked_form()) };
        if data.sizes[axis].is_counted() {
            let rows = self.build(b, &data.sizes[axis])?;
            self.check_below(b, indices, rows)?;
        }
        let sizes = match op {
            Indexing::ReduceIntoElements { .. } => indices.sizes.clone(),
            _ => [&data.sizes[..axis], &indices.sizes, &data.sizes[axis + 1..]].concat(),
        };
        let updates =
            Padded { value: b.broadcast(updates.value, &self.capacities(&sizes))?, sizes };
        let operands = [data, indices, &updates].map(|x| self.filled(b, x, 0));
        let operands = operands.into_iter().collect::<Result<Vec<_>>>()?;
        self.rebuilt(b, step, op.clone(), &operands)
    }

    /// The padding goes to a spare row.
    fn scatter(&mut self, b: &mut Builder, step: &Step, axis: usize) -> Result<Vec<Padded>> {
        let [data, indices, updates] = step.operands else { return Err(no_masked_form()) };
        let (mut shape, rows) = (b.shape(data.value), self.build(b, &data.sizes[axis])?);
        self.check_below(b, indices, rows)?;
        let spare = shape[axis];
        shape[axis] += 1;
        let (table, wide) = (self.filled(b, data, 0)?, b.cast(indices.value, DType::I64)?);
        let operands = [
            resized(b, table, &shape)?,
            self.filled(b, &indices.with(wide), spare as i64)?,
            self.filled(b, updates, 1)?,
        ];
        let placed = b.op(step.ops[0].clone(), &operands)?;
        Ok(vec![data.with(b.slice(placed, axis, Range::dense(0, spare))?)])
    }

    /// The op itself checks its indices only against the capacity.
    fn check_below(&mut self, b: &mut Builder, indices: &Padded, rows: ValueId) -> Result<()> {
        let wide = b.cast(indices.value, DType::I64)?;
        let is_beyond = b.binary(GreaterOrEqual, wide, rows)?;
        let is_beyond = self.filled(b, &indices.with(is_beyond), false)?;
        b.check(is_beyond, "an index is out of range for its axis")
    }

    /// The first `count` elements along `axis` in sorted order, and their positions.
    pub(super) fn first_of(
        &mut self,
        b: &mut Builder,
        x: &Padded,
        order: ValueId,
        axis: usize,
        count: Size,
    ) -> Result<Vec<Padded>> {
        let positions = b.slice(order, axis, Range::dense(0, count.capacity(self.counts)))?;
        let mut result = x.with(b.op(Indexing::GatherElements { axis }, &[x.value, positions])?);
        result.sizes[axis] = count;
        Ok(vec![result.clone(), result.with(positions)])
    }
}
