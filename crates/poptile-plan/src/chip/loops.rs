//! Planning a `Repeat`.
//!
//! A sequence lies with its own axis whole on each tile, so that a round finds its item there.

use poptile_graph::{Result, TensorType};
use poptile_ipu::{Place, Slot, StepKind};
use poptile_ir::{Graph, Loop};

use super::control::{RegionResults, Walker};
use super::planner::ChipPlanner;
use super::value::Value;
use crate::plan::Work;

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
        let planner = &mut self.planner;
        let (carried, stacked) = results.split_at(results.len() - rounds.stacked);
        if rounds.count == 0 {
            operands.truncate(carried.len());
            return Ok(operands
                .into_iter()
                .chain(stacked.iter().map(|ty| Value::empty(ty)))
                .collect());
        }
        operands.iter().for_each(|operand| planner.stream_now(operand));
        let carried = RegionResults::new(planner, carried);
        carried.assign(planner, &operands)?;
        operands.splice(..carried.values.len(), carried.values.clone());

        let mut taken = Vec::new();
        for operand in operands.iter_mut().rev().take(rounds.scanned) {
            let item = TensorType::new(operand.ty.dtype, &operand.ty.shape[1..]);
            let Some(slot) = planner.slot(rounds, &operand.ty) else {
                *operand = Value::empty(&item);
                continue;
            };
            planner.assign(&[(slot.sequence, operand.clone())])?;
            *operand = planner.whole(slot.item);
            taken.push(slot);
        }
        let open = planner.open();
        taken.into_iter().rev().for_each(|slot| planner.step(StepKind::Take(slot)));

        let outputs = self.nested(body, operands)?;
        let (planner, mut values) = (&mut self.planner, carried.values.clone());
        // An item may be a view of a carried value, so those change last.
        for (ty, item) in stacked.iter().zip(&outputs[values.len()..]) {
            let slot = planner.slot(rounds, ty);
            if let Some(slot) = slot {
                planner.assign(&[(slot.item, item.clone())])?;
                planner.step(StepKind::Put(slot));
            }
            values.push(planner.whole_or_empty(slot.map(|slot| slot.sequence), ty));
        }
        carried.assign(planner, &outputs)?;
        planner.close(open, |body| Work::Repeat { count: rounds.count, body });
        Ok(values)
    }
}

impl ChipPlanner<'_> {
    /// Variables for a sequence of this type and for one of its items, unless they are empty.
    fn slot(&mut self, rounds: &Loop, ty: &TensorType) -> Option<Slot> {
        (ty.elements() > 0).then(|| {
            let item = TensorType::new(ty.dtype, &ty.shape[1..]);
            let work = rounds.count.div_ceil(ITEMS_PER_SHARE);
            let layout = self.splitter.even_layout(&item.shape, work);
            let sequence = self.temporary(".sequence", ty.clone(), layout.repeated(rounds.count));
            let place = if rounds.reverse { Place::Backwards } else { Place::Forwards };
            Slot { sequence, item: self.temporary(".item", item, layout), place }
        })
    }
}
