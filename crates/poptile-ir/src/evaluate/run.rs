//! One call of the evaluator.

use poptile_graph::{
    Buffer, Error, HostFunctions, Monitor, Result, SharedBytes, Tensor, TensorType,
};

use super::memory::{Memory, Place, Slot};
use super::step::{Block, Step, Whole, Work};
use crate::{FloatState, Loop};

pub(super) struct Run<'a> {
    pub memory: &'a mut Memory,
    pub host: &'a HostFunctions,
    pub floats: &'a mut FloatState,
    pub monitor: &'a Monitor,
    pub updates: Vec<(String, Tensor)>,
}

impl Run<'_> {
    pub fn block(
        &mut self,
        block: &Block,
        arguments: impl IntoIterator<Item = Tensor>,
    ) -> Result<Vec<Tensor>> {
        self.give(block.parameters.iter().copied(), arguments);
        for (done, step) in block.steps.iter().enumerate() {
            self.monitor.report("evaluate", done, block.steps.len())?;
            self.step(step).map_err(|error| error.or_at(&step.location))?;
            step.frees.iter().for_each(|&slot| self.memory.free(slot));
        }
        let results = self.tensors(&block.results);
        block.frees.iter().for_each(|&slot| self.memory.free(slot));
        results
    }

    fn step(&mut self, Step { work, location, .. }: &Step) -> Result<()> {
        match work {
            Work::Assemble { to, ty, fill, pieces } => {
                self.memory.make(*to, ty.bytes(), |memory, bytes| {
                    fill.iter().for_each(|&number| poptile_kernels::fill(ty.dtype, number, bytes));
                    for &(slot, ref mapping) in pieces {
                        let from = memory.bytes(Place { slot, start: 0 });
                        poptile_kernels::copy(ty.dtype, mapping, from, bytes);
                    }
                    Ok(())
                })?;
            }
            Work::Compute { to, bytes, slabs } => {
                let floats = &mut *self.floats;
                self.memory
                    .make(*to, *bytes, |all, bytes| slabs.run(all, bytes, floats, location))?;
            }
            Work::Pack(packing) => packing.run(self.memory)?,
            Work::Multiply { to, bytes, product, x, packed } => {
                self.memory.make(*to, *bytes, |memory, bytes| {
                    let packed = memory.bytes(Place { slot: *packed, start: 0 });
                    product.run(memory.bytes(*x), packed, bytes);
                    Ok(())
                })?;
            }
            Work::Check { condition, message } => {
                if self.is_true(condition) {
                    return Err(Error::runtime(message));
                }
            }
            Work::Update { name, value } => {
                self.updates.push((name.clone(), self.memory.tensor(value.place, &value.ty)?));
            }
            Work::HostCall { function, arguments, results } => {
                let types: Vec<_> = results.iter().map(|(_, ty)| ty).collect();
                let tensors = self.host.call(function, &self.tensors(arguments)?, &types)?;
                self.give(results.iter().map(|(slot, _)| *slot), tensors);
            }
            Work::If { condition, branches, results } => {
                let tensors = self.block(&branches[usize::from(!self.is_true(condition))], [])?;
                self.give(results.iter().copied(), tensors);
            }
            Work::Repeat { rounds, operands, body, results } => {
                let stacked = &results[results.len() - rounds.stacked..];
                let tensors = self.repeat(rounds, operands, body, stacked)?;
                self.give(results.iter().map(|(slot, _)| *slot), tensors);
            }
            Work::While { operands, body, results } => {
                let mut tensors = self.tensors(operands)?;
                while tensors.remove(0).as_bytes() != [0] {
                    tensors = self.round(body, tensors)?;
                }
                self.give(results.iter().copied(), tensors);
            }
        }
        Ok(())
    }

    fn repeat(
        &mut self,
        rounds: &Loop,
        operands: &[Whole],
        body: &Block,
        stacked: &[(Slot, TensorType)],
    ) -> Result<Vec<Tensor>> {
        let (carried, sequences) = operands.split_at(operands.len() - rounds.scanned);
        let mut tensors = self.tensors(carried)?;
        let stacks = stacked.iter().map(|(_, ty)| Buffer::zeroed(ty.bytes()));
        let mut stacks = stacks.collect::<Result<Vec<_>>>()?;
        for position in (0..rounds.count).map(|round| rounds.position(round)) {
            for Whole { place, ty } in sequences {
                let item = TensorType::new(ty.dtype, &ty.shape[1..]);
                let place = Place { start: place.start + position * item.bytes(), ..*place };
                tensors.push(self.memory.tensor(place, &item)?);
            }
            tensors = self.round(body, tensors)?;
            for (item, stack) in tensors.drain(carried.len()..).zip(&mut stacks) {
                let bytes = item.as_bytes();
                stack[position * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        for ((_, ty), stack) in stacked.iter().zip(stacks) {
            tensors.push(Tensor::from_shared(ty.clone(), SharedBytes::new(stack))?);
        }
        Ok(tensors)
    }

    /// One run of a loop's body. It can be cancelled even if the body has no steps.
    fn round(&mut self, body: &Block, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if body.steps.is_empty() {
            self.monitor.report("evaluate", 0, 1)?;
        }
        self.block(body, arguments)
    }

    fn is_true(&self, condition: &Whole) -> bool {
        self.memory.bytes(condition.place)[0] != 0
    }

    fn tensors(&mut self, all: &[Whole]) -> Result<Vec<Tensor>> {
        all.iter().map(|Whole { place, ty }| self.memory.tensor(*place, ty)).collect()
    }

    fn give(
        &mut self,
        slots: impl Iterator<Item = Slot>,
        tensors: impl IntoIterator<Item = Tensor>,
    ) {
        slots.zip(tensors).for_each(|(slot, tensor)| self.memory.give(slot, &tensor));
    }
}
