//! Lookups and scatters with more indices than the tiles have room to work on at once.
//!
//! Every part of the table needs every index, so temporary memory grows with the product of the two.
//! The indices are then taken in slices, one after another.

use poptile_graph::{Range, Result, ViewOp};
use poptile_ir::ReduceOp;
use poptile_kernels::{Index, Kernel, Operand};

use crate::compute::Input;
use crate::emit::Emitter;
use crate::plan::Problem;
use crate::value::Value;

/// The most slices. Each has steps of its own in the program.
const MAX_SLICES: usize = 256;

impl Emitter<'_> {
    /// The kernel's output, if it is within the memory budget only in slices.
    pub fn in_slices(
        &mut self,
        problem: &Problem,
        combine: ReduceOp,
        inputs: &[Input],
    ) -> Result<Option<Value>> {
        let Problem { kernel, extents, .. } = problem;
        let axis = match kernel {
            Kernel::Gather(_) => 2,
            Kernel::Scatter(..) => 0,
            _ => return Ok(None),
        };
        let signature = kernel.signature(extents, &problem.inputs.iter().collect::<Vec<_>>())?;
        let own_axis =
            |operand: &Operand| operand.axes.iter().position(|&i| i == Index::Axis(axis));
        let own_axes: Vec<_> = signature.inputs.iter().map(own_axis).collect();
        let total = extents[axis];
        let Some(size) = self.slice_size(problem, axis, &own_axes)?.filter(|&size| size < total)
        else {
            return Ok(None);
        };

        let mut pieces: Vec<(Value, Range)> = Vec::new();
        for range in (0..total).step_by(size).map(|at| Range::dense(at, size.min(total - at))) {
            let mut sliced = Vec::new();
            for (Input { value, .. }, own_axis) in inputs.iter().zip(&own_axes) {
                let cut = own_axis.map(|axis| ViewOp::Slice(along(&value.ty.shape, axis, range)));
                let slice = self.viewed(value, cut.as_slice())?;
                sliced.push(self.settled(slice)?.into());
            }
            let mut extents = extents.clone();
            extents[axis] = range.size;
            let mut piece =
                self.searched(&self.problem(kernel, &extents, &sliced), combine, sliced)?;
            if let Some((earlier, _)) = pieces.pop_if(|_| own_axis(&signature.output).is_none()) {
                piece = self.elementwise(combine.pairwise(), &earlier, &piece)?;
            }
            pieces.push((piece, range));
        }
        let Some(axis) = own_axis(&signature.output) else {
            return Ok(pieces.pop().map(|(combined, _)| combined));
        };
        let mut ty = pieces[0].0.ty.clone();
        ty.shape[axis] = total;
        let pieces: Vec<_> =
            pieces.iter().map(|(piece, at)| (piece, along(&ty.shape, axis, *at))).collect();
        self.assemble(&ty, None, &pieces).map(Some)
    }

    /// The first size within the budget, as `axis` is halved again and again.
    fn slice_size(
        &mut self,
        whole: &Problem,
        axis: usize,
        own_axes: &[Option<usize>],
    ) -> Result<Option<usize>> {
        let mut slice = whole.clone();
        for halvings in 0..=MAX_SLICES.ilog2() {
            let size = whole.extents[axis].div_ceil(1 << halvings);
            slice.extents[axis] = size;
            for (ty, own_axis) in slice.inputs.iter_mut().zip(own_axes) {
                own_axis.iter().for_each(|&axis| ty.shape[axis] = size);
            }
            if self.planner.search(&slice)?.is_within_budget {
                return Ok(Some(size));
            }
        }
        Ok(None)
    }
}

/// The ranges that take all of `shape` but for `range` on `axis`.
fn along(shape: &[usize], axis: usize, range: Range) -> Vec<Range> {
    let mut ranges = Range::covering(shape);
    ranges[axis] = range;
    ranges
}
