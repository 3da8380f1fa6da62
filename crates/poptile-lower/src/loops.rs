//! Lowering a `Repeat`.
//!
//! A sequence lies with its own axis whole on each tile, so that a round finds its item there.

use poptile_graph::{Result, TensorType};
use poptile_ipu::{Action as Step, Place, Slot};
use poptile_ir::{Graph, Loop};

use crate::control::{Boundary, Walker};
use crate::emit::Emitter;
use crate::value::Value;

/// A sequence gets as many tiles as one item in this many would.
const ITEMS_PER_SHARE: usize = 16;

impl Walker<'_> {
    pub fn repeat(
        &mut self,
        rounds: &Loop,
        body: &Graph,
        mut operands: Vec<Value>,
        results: &[&TensorType],
    ) -> Result<Vec<Value>> {
        let emitter = &mut self.emitter;
        let (carried, stacked) = results.split_at(results.len() - rounds.stacked);
        if rounds.count == 0 {
            operands.truncate(carried.len());
            return Ok(operands
                .into_iter()
                .chain(stacked.iter().map(|ty| Value::empty(ty)))
                .collect());
        }
        operands.iter().for_each(|operand| emitter.stream_now(operand));
        let carried = Boundary::new(emitter, carried);
        carried.assign(emitter, &operands)?;
        operands.splice(..carried.values.len(), carried.values.clone());

        let mut taken = Vec::new();
        for operand in operands.iter_mut().rev().take(rounds.scanned) {
            let item = TensorType::new(operand.ty.dtype, &operand.ty.shape[1..]);
            let Some(slot) = emitter.slot(rounds, &operand.ty) else {
                *operand = Value::empty(&item);
                continue;
            };
            emitter.assign(&[(slot.sequence, operand.clone())])?;
            *operand = emitter.whole(slot.item);
            taken.push(slot);
        }
        emitter.step(Step::Repeat { count: rounds.count });
        taken.into_iter().rev().for_each(|slot| emitter.step(Step::Take(slot)));

        let outputs = self.nested(body, operands)?;
        let (emitter, mut values) = (&mut self.emitter, carried.values.clone());
        // An item may be a view of a carried value, so those change last.
        for (ty, item) in stacked.iter().zip(&outputs[values.len()..]) {
            let slot = emitter.slot(rounds, ty);
            if let Some(slot) = slot {
                emitter.assign(&[(slot.item, item.clone())])?;
                emitter.step(Step::Put(slot));
            }
            values.push(slot.map_or_else(|| Value::empty(ty), |slot| emitter.whole(slot.sequence)));
        }
        carried.assign(emitter, &outputs)?;
        emitter.step(Step::End);
        Ok(values)
    }
}

impl Emitter<'_> {
    /// Variables for a sequence of this type and for one of its items, unless they are empty.
    fn slot(&mut self, rounds: &Loop, ty: &TensorType) -> Option<Slot> {
        (ty.elements() > 0).then(|| {
            let item = TensorType::new(ty.dtype, &ty.shape[1..]);
            let order: Vec<_> = (0..item.rank()).collect();
            let work = rounds.count.div_ceil(ITEMS_PER_SHARE);
            let layout = self.planner.spread(&item.shape, order.clone(), work).own_layout(order);
            let sequence = self.temporary(".sequence", ty.clone(), layout.repeated(rounds.count));
            let place = if rounds.reverse { Place::Backwards } else { Place::Forwards };
            Slot { sequence, item: self.temporary(".item", item, layout), place }
        })
    }
}
