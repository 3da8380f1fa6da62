//! A kernel prepared for blocks of one size.

use poptile_graph::Result;

use crate::contract::PreparedContract;
use crate::gather::{PreparedGather, iota};
use crate::map::PreparedMap;
use crate::ordered::Rows;
use crate::reduce::PreparedReduce;
use crate::scatter::PreparedScatter;
use crate::{Block, Kernel, ReduceOp, Scratch};

/// A kernel with everything worked out that does not depend on the data.
pub struct PreparedKernel(Kind);

enum Kind {
    Map(PreparedMap),
    Reduce(PreparedReduce),
    Contract(PreparedContract),
    Gather(PreparedGather),
    Scatter(PreparedScatter),
    Scan(ReduceOp, Rows),
    Sort(Rows),
    Iota(usize),
}

impl PreparedKernel {
    /// Prepares `kernel` for a box of `extents` in its iteration space. The operands must suit its
    /// [`Kernel::signature`].
    pub fn new(
        kernel: &Kernel,
        extents: &[usize],
        inputs: &[Block],
        output: &Block,
    ) -> PreparedKernel {
        PreparedKernel(match kernel {
            Kernel::Map(program) => Kind::Map(PreparedMap::new(program, extents, inputs, output)),
            Kernel::Reduce(op, axes) => {
                Kind::Reduce(PreparedReduce::over_axes(*op, axes, extents, &inputs[0], output))
            }
            Kernel::Window(op, window) => {
                Kind::Reduce(PreparedReduce::over_window(*op, window, extents, &inputs[0], output))
            }
            Kernel::Contract(window, _) => {
                Kind::Contract(PreparedContract::new(window, extents, inputs, output))
            }
            Kernel::Gather(rows) => {
                Kind::Gather(PreparedGather::new(*rows, extents, inputs, output))
            }
            Kernel::Scatter(op, rows) => {
                Kind::Scatter(PreparedScatter::new(*op, *rows, extents, inputs, output))
            }
            Kernel::Scan(op) => Kind::Scan(*op, Rows::new(extents, &inputs[0], output)),
            Kernel::Sort => Kind::Sort(Rows::new(extents, &inputs[0], output)),
            Kernel::Iota => Kind::Iota(extents[0]),
        })
    }

    /// Computes one box, which starts at `origin` on [`Kernel::origin_axis`]. Each slice must be
    /// aligned for its dtype. Only the data can make this fail.
    pub fn run(
        &self,
        origin: usize,
        inputs: &[&[u8]],
        output: &mut [u8],
        scratch: &mut Scratch,
    ) -> Result<()> {
        match &self.0 {
            Kind::Map(kernel) => return kernel.run(inputs, output, scratch),
            Kind::Gather(kernel) => return kernel.run(origin, inputs[0], inputs[1], output),
            Kind::Scatter(kernel) => return kernel.run(origin, inputs, output, scratch),
            Kind::Scan(op, rows) => return rows.scan(*op, inputs[0], output, scratch),
            Kind::Sort(rows) => rows.sort(inputs[0], output, scratch),
            Kind::Reduce(kernel) => return kernel.run(inputs[0], output, scratch),
            Kind::Contract(kernel) => return kernel.run(inputs[0], inputs[1], output, scratch),
            Kind::Iota(length) => iota(origin, *length, output),
        }
        Ok(())
    }
}
