//! The cost model, which the planner and the profile share. `docs/cost-model.md` gives its basis.

mod elementwise;
mod exchange;
mod links;
mod products;

use poptile_graph::DType;
use poptile_kernels::{BinaryOp, Kernel};

use self::elementwise::{per_element, scalar};
pub(crate) use self::exchange::Exchange;
pub use self::exchange::{partners, receive, send};
pub use self::links::{collective, link, remote, ring};
pub use self::products::MatrixUnit;
use self::products::contraction;
use crate::Target;

/// The bytes that a tile loads or stores in a cycle.
const DATA_PATH: usize = 8;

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

/// The cycles of a vertex that copies `bytes` within its tile.
pub fn local_copy(target: &Target, bytes: usize) -> u64 {
    (bytes.div_ceil(DATA_PATH) + target.vertex_start_cycles) as u64
}

/// The cycles of a stream from or to the host, with its sync.
pub fn stream(target: &Target, bytes: usize) -> u64 {
    (bytes.div_ceil(target.host_bytes_per_cycle) + target.sync_cycles) as u64
}

/// The cycles to load, or to store, one element.
fn width(dtype: DType) -> f64 {
    dtype.size().max(2) as f64 / DATA_PATH as f64
}

fn product(sizes: &[usize]) -> f64 {
    sizes.iter().map(|&size| size as f64).product()
}
