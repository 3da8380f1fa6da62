//! A kernel prepared for blocks of one size.

use poptile_graph::Result;

use crate::contract::ContractPlan;
use crate::gather::{GatherPlan, iota};
use crate::map::MapPlan;
use crate::ordered::Rows;
use crate::reduce::ReducePlan;
use crate::scatter::ScatterPlan;
use crate::{Block, Kernel, ReduceOp, Scratch};

/// A kernel with everything worked out that does not depend on the data.
pub struct Plan(Kind);

enum Kind {
    Map(MapPlan),
    Reduce(ReducePlan),
    Contract(ContractPlan),
    Gather(GatherPlan),
    Scatter(ScatterPlan),
    Scan(ReduceOp, Rows),
    Sort(Rows),
    Iota(usize),
}

impl Plan {
    /// Prepares `kernel` for a box of `extents` in its iteration space. The operands must suit its
    /// [`Kernel::signature`].
    pub fn new(kernel: &Kernel, extents: &[usize], inputs: &[Block], output: &Block) -> Plan {
        Plan(match kernel {
            Kernel::Map(program) => Kind::Map(MapPlan::new(program, extents, inputs, output)),
            Kernel::Reduce(op, axes) => {
                Kind::Reduce(ReducePlan::over_axes(*op, axes, extents, &inputs[0], output))
            }
            Kernel::Window(op, window) => {
                Kind::Reduce(ReducePlan::over_window(*op, window, extents, &inputs[0], output))
            }
            Kernel::Contract(window, _) => {
                Kind::Contract(ContractPlan::new(window, extents, inputs, output))
            }
            Kernel::Gather(rows) => Kind::Gather(GatherPlan::new(*rows, extents, inputs, output)),
            Kernel::Scatter(op, rows) => {
                Kind::Scatter(ScatterPlan::new(*op, *rows, extents, inputs, output))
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
            Kind::Map(plan) => return plan.run(inputs, output, scratch),
            Kind::Gather(plan) => return plan.run(origin, inputs[0], inputs[1], output),
            Kind::Scatter(plan) => return plan.run(origin, inputs, output, scratch),
            Kind::Scan(op, rows) => return rows.scan(*op, inputs[0], output, scratch),
            Kind::Sort(rows) => rows.sort(inputs[0], output, scratch),
            Kind::Reduce(plan) => return plan.run(inputs[0], output, scratch),
            Kind::Contract(plan) => return plan.run(inputs[0], inputs[1], output, scratch),
            Kind::Iota(length) => iota(origin, *length, output),
        }
        Ok(())
    }
}
