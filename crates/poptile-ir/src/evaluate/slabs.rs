//! A kernel on whole tensors, in slabs for several threads.

use poptile_graph::{Location, Result};
use poptile_kernels::{
    Block, FloatState, Index, Kernel, Operand, PreparedKernel, Scratch, Signature,
};
use rayon::prelude::*;

use super::memory::{Memory, Place, Slot};
use super::value::Value;
use crate::Task;

/// The fewest iteration points that are worth a thread.
const SLAB_WORK: usize = 1 << 14;

/// A kernel that is cut along its outermost output axis, so that each slab writes one range.
pub(super) struct Slabs {
    /// For the last slab, and for the others if there are any.
    kernels: Vec<PreparedKernel>,
    /// Where the first slab reads each input, and the bytes from there to the next.
    inputs: Vec<(Place, usize)>,
    output_bytes: usize,
    /// From one slab to the next on the kernel's origin axis.
    origin_step: usize,
}

impl Slabs {
    pub fn new(
        task: &Task,
        signature: &Signature,
        inputs: &[Value],
        output: &Value,
        order: &[usize],
    ) -> Slabs {
        let (Task { kernel, extents, .. }, shape) = (task, &output.ty.shape);
        let (blocks, result): (Vec<_>, _) = (inputs.iter().map(block).collect(), block(output));
        let outermost = order.iter().copied().find(|&axis| shape[axis] > 1);
        let cut =
            outermost.filter(|&axis| Some(axis) != kernel.whole_axis() && slab_count(task) > 1);
        let Some((axis, Index::Axis(along))) = cut.map(|axis| (axis, signature.output.axes[axis]))
        else {
            return Slabs {
                kernels: vec![PreparedKernel::new(kernel, extents, &blocks, &result)],
                inputs: inputs.iter().map(|value| (value.place(), 0)).collect(),
                output_bytes: output.ty.bytes(),
                origin_step: 0,
            };
        };
        let thickness = shape[axis].div_ceil(slab_count(task));
        let prepare = |thickness: usize| {
            let mut extents = extents.clone();
            extents[along] = thickness;
            PreparedKernel::new(kernel, &extents, &blocks, &result)
        };
        let input = |i: usize| {
            let elements = thickness * pace(&signature.inputs[i], &blocks[i], along);
            (inputs[i].place(), blocks[i].dtype.bytes(elements))
        };
        Slabs {
            kernels: vec![prepare((shape[axis] - 1) % thickness + 1), prepare(thickness)],
            inputs: (0..inputs.len()).map(input).collect(),
            output_bytes: result.dtype.bytes(thickness * result.strides[axis]),
            origin_step: if along == kernel.origin_axis() { thickness } else { 0 },
        }
    }

    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        self.inputs.iter().map(|(place, _)| place.slot)
    }

    pub fn run(
        &self,
        memory: &Memory,
        output: &mut [u8],
        floats: &mut FloatState,
        location: &Location,
    ) -> Result<()> {
        let count = output.len().div_ceil(self.output_bytes);
        let slab = |(index, bytes): (usize, &mut [u8])| {
            let input = |&(place, step): &(Place, usize)| &memory.bytes(place)[index * step..];
            let inputs: Vec<_> = self.inputs.iter().map(input).collect();
            let mut scratch = Scratch::default();
            scratch.floats.control = floats.control;
            let kernel = &self.kernels[usize::from(index + 1 < count)];
            kernel.run(index * self.origin_step, &inputs, bytes, &mut scratch)?;
            Ok(scratch.floats)
        };
        let results: Vec<_> = match count {
            1 => vec![slab((0, output))],
            _ => output.par_chunks_mut(self.output_bytes).enumerate().map(slab).collect(),
        };
        floats.absorb(&mut results.into_iter().collect::<Result<Vec<_>>>()?, location);
        Ok(())
    }
}

pub(super) fn block(value: &Value) -> Block {
    let strides = value.view.strides().expect("`fed` gives one stride per axis");
    Block { dtype: value.ty.dtype, strides }
}

/// The bits of a sum may depend on its cut, so that must not depend on the threads.
pub(super) fn slab_count(task: &Task) -> usize {
    let taps = match &task.kernel {
        Kernel::Contract(window, _) | Kernel::Window(_, window) => &window.sizes[..],
        _ => &[],
    };
    let work = task.extents.iter().chain(taps).fold(1, |work, &size| size.saturating_mul(work));
    // Each slab of a product packs the weights again.
    let most = if let Kernel::Contract(..) = task.kernel { 8 } else { 16 };
    (work / SLAB_WORK).clamp(1, most)
}

/// How many elements an operand moves for one step along an iteration axis.
fn pace(operand: &Operand, block: &Block, along: usize) -> usize {
    let moved = |(index, by): (&Index, &usize)| match *index {
        Index::Axis(axis) if axis == along => *by,
        Index::Window { axis, stride, .. } if axis == along => stride * by,
        _ => 0,
    };
    operand.axes.iter().zip(&block.strides).map(moved).sum()
}
