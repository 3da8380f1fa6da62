//! Running a kernel on whole tensors, in slabs on several threads.

use poptile_graph::{Buffer, Location, Result, SharedBytes, TensorType, View, ordered_strides};
use poptile_kernels::{Block, FloatState, Index, Kernel, Operand, Plan, Scratch};
use rayon::prelude::*;

use super::value::Value;
use crate::{Feed, Task};

/// The fewest iteration points that are worth a thread.
const SLAB_WORK: usize = 1 << 16;

pub(super) fn run(
    task: &Task,
    operands: &[Value],
    location: &Location,
    floats: &mut FloatState,
) -> Result<Value> {
    let Task { kernel, extents, .. } = task;
    let inputs: Vec<_> = task.feeds.iter().zip(operands).map(fed).collect::<Result<_>>()?;
    let signature = kernel.signature(extents, &inputs.iter().map(|v| &v.ty).collect::<Vec<_>>())?;
    let block = |value: &Value| Block {
        dtype: value.ty.dtype,
        strides: value.view.strides().expect("`fed` gives one stride per axis"),
    };
    let blocks: Vec<_> = inputs.iter().map(block).collect();

    let size = |index: &Index| if let Index::Axis(axis) = index { extents[*axis] } else { 1 };
    let shape: Vec<_> = signature.output.axes.iter().map(size).collect();
    let order = signature.output.order.clone().unwrap_or_else(|| (0..shape.len()).collect());
    let output = Block { dtype: signature.dtype, strides: ordered_strides(&shape, &order) };
    let mut buffer = Buffer::zeroed(TensorType::new(output.dtype, shape.clone()).bytes())?;

    // Slabs are cut along the outermost output axis, so each writes one range of the buffer.
    let outermost = order.iter().find(|&&axis| shape[axis] > 1);
    let cut = outermost.filter(|&&axis| Some(axis) != kernel.whole_axis()).map(|&axis| {
        let Index::Axis(along) = signature.output.axes[axis] else {
            unreachable!("parts have size 1")
        };
        let thickness = shape[axis].div_ceil(slab_count(task));
        (along, thickness, thickness * output.strides[axis] * output.dtype.size())
    });
    let slab_bytes = cut.map_or(buffer.len(), |(_, _, bytes)| bytes);
    let slab = |(index, bytes): (usize, &mut [u8])| {
        let (along, start) = cut.map_or((0, 0), |(along, thickness, _)| (along, index * thickness));
        let mut extents = extents.clone();
        if let Some((_, thickness, _)) = cut {
            extents[along] = thickness.min(extents[along] - start);
        }
        let slice = |i: usize| {
            let first =
                inputs[i].view.offset() + start * pace(&signature.inputs[i], &blocks[i], along);
            &inputs[i].data[first * blocks[i].dtype.size()..]
        };
        let slices: Vec<_> = (0..inputs.len()).map(slice).collect();
        let origin = if along == kernel.origin_axis() { start } else { 0 };
        let mut scratch = Scratch::default();
        scratch.floats.control = floats.control;
        Plan::new(kernel, &extents, &blocks, &output).run(origin, &slices, bytes, &mut scratch)?;
        Ok(scratch.floats)
    };
    let results: Vec<_> = buffer.par_chunks_mut(slab_bytes).enumerate().map(slab).collect();
    let units: Result<Vec<_>> = results.into_iter().collect();
    floats.absorb(&mut units.map_err(|error| error.or_at(location))?, location);

    let view = View::strided(0, &shape, &output.strides);
    Value::new(output.dtype, SharedBytes::new(buffer), view).viewed(&task.result)
}

/// An operand as the kernel reads it.
fn fed((feed, operand): (&Feed, &Value)) -> Result<Value> {
    let value = operand.viewed(&feed.views)?;
    match &feed.padding {
        Some((pads, fill)) => {
            let (shape, ranges) = pads.around(&value.ty.shape);
            let padded = TensorType::new(value.ty.dtype, shape);
            Value::assemble(&padded, Some(*fill), [(&value, &ranges[..])])
        }
        None if value.view.strides().is_some() => Ok(value),
        None => value.contiguous(),
    }
}

fn slab_count(task: &Task) -> usize {
    let work = task.extents.iter().fold(1, |work, &size| size.saturating_mul(work));
    // Each slab of a product packs the weights again, so there are few. Its bits do not depend on
    // the cut; those of a reduction may, so its cut must not depend on the threads.
    let most =
        if let Kernel::Contract(..) = task.kernel { rayon::current_num_threads() } else { 16 };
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
