//! Streaming memory. A tensor there is loaded for each op that reads it, where that op wants it.

use poptile_graph::{Result, TensorType};
use poptile_ipu::{Remote, RemoteSlot, StepKind};

use super::host_tensors::Origin;
use super::planner::ChipPlanner;
use super::value::{Storage, Value};

impl ChipPlanner<'_> {
    /// Room for so many tensors, named after the current layer.
    pub fn new_remote(&mut self, ty: &TensorType, slots: usize) -> RemoteSlot {
        let name = self.fresh_name();
        self.add_remote(Remote { name, ty: ty.clone(), slots, is_weight: false })
    }

    pub fn add_remote(&mut self, remote: Remote) -> RemoteSlot {
        self.chip.remotes.push(remote);
        RemoteSlot { remote: self.chip.remotes.len() - 1, delay: 0 }
    }

    /// What `slot` holds when the value is read.
    pub fn remote_value(&mut self, slot: RemoteSlot) -> Value {
        let Remote { name, ty, .. } = &self.chip.remotes[slot.remote];
        self.host_tensors.add(name, ty, Origin::Remote(Some(slot)))
    }

    /// `value`, moved to streaming memory.
    pub fn offload(&mut self, value: &Value) -> Result<Value> {
        let slot = self.new_remote(&value.ty, 1);
        self.store(slot, value)?;
        Ok(self.remote_value(slot))
    }

    pub fn store(&mut self, to: RemoteSlot, value: &Value) -> Result<()> {
        self.store_step(to, value).map(|step| self.step(step))
    }

    pub fn store_step(&mut self, to: RemoteSlot, value: &Value) -> Result<StepKind> {
        let shape = &value.ty.shape;
        let transfer = self.transfer(value, shape, &poptile_graph::Range::covering(shape))?;
        Ok(StepKind::Store { to, transfer })
    }

    /// `value` in a temporary variable, which no update of a weight changes.
    pub fn owned(&mut self, value: &Value) -> Result<Value> {
        let held = self.on_tiles(value)?;
        if self.chip[held.variable].is_resident() {
            return self.copy(value);
        }
        Ok(Value { ty: value.ty.clone(), storage: Storage::Tiles(held) })
    }
}
