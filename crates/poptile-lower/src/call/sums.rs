//! The sums of gradients over the batches of an update.

use poptile_graph::{Result, Scalar};
use poptile_ipu::RemoteSlot;
use poptile_ir::BinaryOp;

use crate::emit::Emitter;
use crate::value::Value;

#[derive(Clone)]
pub(super) enum Sum {
    OnTiles(Value),
    Remote(RemoteSlot),
}

impl Sum {
    /// Emits the steps that add `value` to a sum over `count` batches. On the tiles, the sum lies
    /// as the value does.
    pub fn of(emitter: &mut Emitter, value: Value, count: usize, is_remote: bool) -> Result<Sum> {
        if value.ty.elements() == 0 {
            return Ok(Sum::OnTiles(value));
        }
        if count == 1 {
            // It must outlast the updates that end the batch.
            return emitter.owned(&value).map(Sum::OnTiles);
        }
        if is_remote {
            let slot = emitter.new_remote(&value.ty, 1);
            let zeros = emitter.hosts.splat(&value.ty, Scalar::Int(0))?;
            let clear = emitter.store_action(slot, &zeros)?;
            emitter.before_batches(clear);
            let so_far = emitter.remote_value(slot);
            let sum = emitter.elementwise(BinaryOp::Add, &so_far, &value)?;
            return emitter.store(slot, &sum).map(|()| Sum::Remote(slot));
        }
        let (variable, back) = emitter.as_variable(&value)?;
        let total = emitter.like(variable, ".sum");
        emitter.keep(total);
        let sum =
            emitter.elementwise(BinaryOp::Add, &emitter.whole(total), &emitter.whole(variable))?;
        emitter.assign(&[(total, sum)])?;
        emitter.viewed(&emitter.whole(total), &back).map(Sum::OnTiles)
    }

    /// The sum, once the batches have ended.
    pub fn total(self, emitter: &mut Emitter) -> Value {
        match self {
            Sum::OnTiles(value) => value,
            Sum::Remote(slot) => emitter.remote_value(slot),
        }
    }
}
