//! The sums of gradients over the batches of an update.

use poptile_graph::{Result, Scalar};
use poptile_ipu::RemoteSlot;
use poptile_ir::BinaryOp;

use crate::chip::planner::ChipPlanner;
use crate::chip::value::Value;

#[derive(Clone)]
pub(super) enum Sum {
    OnTiles(Value),
    Remote(RemoteSlot),
}

impl Sum {
    /// Plans the ops that add `value` to a sum over `count` batches. On the tiles, the sum lies
    /// as the value does.
    pub fn of(
        planner: &mut ChipPlanner,
        value: Value,
        count: usize,
        is_remote: bool,
    ) -> Result<Sum> {
        if value.ty.elements() == 0 {
            return Ok(Sum::OnTiles(value));
        }
        if count == 1 {
            // It must outlast the updates that end the batch.
            return planner.owned(&value).map(Sum::OnTiles);
        }
        if is_remote {
            let slot = planner.new_remote(&value.ty, 1);
            let zeros = planner.host_tensors.splat(&value.ty, Scalar::Int(0))?;
            let clear = planner.store_step(slot, &zeros)?;
            planner.before_batches(clear);
            let so_far = planner.remote_value(slot);
            let sum = planner.elementwise(BinaryOp::Add, &so_far, &value)?;
            return planner.store(slot, &sum).map(|()| Sum::Remote(slot));
        }
        let (variable, back) = planner.as_variable(&value)?;
        let total = planner.like(variable, ".sum");
        planner.keep(total);
        let sum =
            planner.elementwise(BinaryOp::Add, &planner.whole(total), &planner.whole(variable))?;
        planner.assign(&[(total, sum)])?;
        planner.viewed(&planner.whole(total), &back).map(Sum::OnTiles)
    }

    /// The sum, once the batches have ended.
    pub fn total(self, planner: &mut ChipPlanner) -> Value {
        match self {
            Sum::OnTiles(value) => value,
            Sum::Remote(slot) => planner.remote_value(slot),
        }
    }
}
