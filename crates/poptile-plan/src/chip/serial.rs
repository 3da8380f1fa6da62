//! Products, lookups and scatters that are within their memory budget only in slices, one after
//! another.
//!
//! A product's operands are each held on many tiles. Every part of a table needs every index.

use poptile_graph::{Range, Result, ViewOp};
use poptile_ir::ReduceOp;
use poptile_kernels::{Index, Kernel, Operand, Signature};

use super::kernels::Input;
use super::planner::ChipPlanner;
use super::value::{Value, along};
use crate::search::Problem;

/// The most slices. Each has steps of its own in the program.
const MAX_SLICES: usize = 256;

impl ChipPlanner<'_> {
    /// The kernel's output, if it is within the memory budget only in slices.
    pub fn in_slices(
        &mut self,
        problem: &Problem,
        combine: ReduceOp,
        inputs: &[Input],
    ) -> Result<Option<Value>> {
        let Problem { kernel, extents, .. } = problem;
        if self.searcher.best(problem)?.is_within_budget() {
            return Ok(None);
        }
        let axes: &[usize] = match kernel {
            Kernel::Gather(_) => &[2],
            Kernel::Scatter(..) => &[0],
            _ => &[3, 1, 2, 0],
        };
        let signature = kernel.signature(extents, &problem.inputs.iter().collect::<Vec<_>>())?;
        let mut ways = Vec::new();
        for &axis in axes {
            ways.extend(self.slice_size(problem, &signature, axis)?.map(|way| (way, axis)));
        }
        let Some(((_, size), axis)) = ways.into_iter().min_by_key(|&((cycles, _), _)| cycles)
        else {
            return Ok(None);
        };
        let (total, operand_axis) = (extents[axis], |operand| operand_axis(operand, axis));

        let mut pieces: Vec<(Value, Range)> = Vec::new();
        for range in (0..total).step_by(size).map(|at| Range::dense(at, size.min(total - at))) {
            let mut sliced = Vec::new();
            for (Input { value, pads, fill }, operand) in inputs.iter().zip(&signature.inputs) {
                let cut = operand_axis(operand)
                    .map(|axis| ViewOp::Slice(along(&value.ty.shape, axis, range)));
                let value = self.settled(value, cut.as_slice())?;
                sliced.push(Input { value, pads: pads.clone(), fill: *fill });
            }
            let mut extents = extents.clone();
            extents[axis] = range.size;
            let mut piece =
                self.searched(&self.problem(kernel, &extents, &sliced), combine, sliced)?;
            if let Some((earlier, _)) = pieces.pop_if(|_| operand_axis(&signature.output).is_none())
            {
                piece = self.elementwise(combine.pairwise(), &earlier, &piece)?;
            }
            pieces.push((piece, range));
        }
        let Some(axis) = operand_axis(&signature.output) else {
            return Ok(pieces.pop().map(|(combined, _)| combined));
        };
        let mut ty = pieces[0].0.ty.clone();
        ty.shape[axis] = total;
        let pieces: Vec<_> =
            pieces.iter().map(|(piece, at)| (piece, along(&ty.shape, axis, *at))).collect();
        self.assemble(&ty, None, &pieces).map(Some)
    }

    /// The cycles of all slices, and the first size within the budget as `axis` is halved.
    fn slice_size(
        &mut self,
        whole: &Problem,
        signature: &Signature,
        axis: usize,
    ) -> Result<Option<(u64, usize)>> {
        let (mut slice, total) = (whole.clone(), whole.extents[axis]);
        // A weight that is read in slices cannot lie where each of them wants it.
        slice.are_new_weights.fill(false);
        while slice.extents[axis] > total.div_ceil(MAX_SLICES) {
            let size = slice.extents[axis].div_ceil(2);
            slice.extents[axis] = size;
            for (ty, operand) in slice.inputs.iter_mut().zip(&signature.inputs) {
                operand_axis(operand, axis).iter().for_each(|&axis| ty.shape[axis] = size);
            }
            let choice = self.searcher.best(&slice)?;
            if choice.is_within_budget() {
                let cycles = choice.score.cycles.saturating_mul(total.div_ceil(size) as u64);
                return Ok(Some((cycles, size)));
            }
        }
        Ok(None)
    }
}

/// The axis of `operand` that is this axis of the iteration space.
fn operand_axis(operand: &Operand, axis: usize) -> Option<usize> {
    operand.axes.iter().position(|&index| index == Index::Axis(axis))
}
