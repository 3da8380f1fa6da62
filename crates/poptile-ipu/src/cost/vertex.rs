//! The cycles of a vertex, by its kernel.

use poptile_graph::DType;
use poptile_kernels::{BinaryOp, Kernel};

use super::data_path::width;
use super::elementwise::{per_element, scalar};
use super::products::{contraction, product};
use crate::Target;

/// The cycles of one vertex over a box of `extents`. `dtype` is that of the first input, or of the
/// output if there is none.
pub fn vertex(target: &Target, kernel: &Kernel, extents: &[usize], dtype: DType) -> u64 {
    let points = product(extents);
    let width = width(dtype);
    let work = match kernel {
        Kernel::Map(program) => points * per_element(program),
        Kernel::Reduce(..) => points * width,
        Kernel::Window(_, window) => points * product(&window.sizes) * 3.0 * width,
        Kernel::Contract(window, partials) => {
            contraction(target, window, extents, dtype, *partials)
        }
        Kernel::Gather(_) => product(&extents[1..3]) * (19.0 + extents[3] as f64),
        Kernel::Scatter(..) => {
            let cleared = product(&extents[1..]) * width;
            cleared + product(&extents[..2]) * (19.0 + 2.0 * extents[3] as f64)
        }
        Kernel::Scan(op) => points * 2.0 * scalar(op.pairwise().into(), dtype),
        Kernel::Sort => {
            points * (extents[1] as f64).log2().max(1.0) * scalar(BinaryOp::Less.into(), dtype)
        }
        Kernel::Iota => points,
    };
    (work.ceil() as u64).saturating_add(target.vertex_start_cycles as u64)
}

/// The same for a kernel that is fused into the vertex before it, and so only restarts the workers.
pub fn fused(target: &Target, kernel: &Kernel, extents: &[usize], dtype: DType) -> u64 {
    let saved = target.vertex_start_cycles.saturating_sub(target.pass_start_cycles);
    vertex(target, kernel, extents, dtype) - saved as u64
}
