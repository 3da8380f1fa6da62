//! Planning a `Repeat` or a `While`.
//!
//! A sequence lies with its own axis whole on each tile, so that a round finds its item there.

use std::collections::{HashMap, HashSet};

use poptile_graph::{Result, TensorType};
use poptile_ipu::{Layout, Place, Slot, StepKind, VariableId};
use poptile_ir::{Graph, Loop};

use super::control::{Frame, RegionResults, Walker};
use super::planner::ChipPlanner;
use super::value::{Storage, Value};
use crate::plan::Work;

/// A sequence gets as many tiles as one item in this many would.
const ITEMS_PER_SHARE: usize = 16;

/// A carried value of less than one part in this many of a tile waits for the end of the round, and
/// shares one sync there.
const NEGLIGIBLE: usize = 1024;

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
        let place = if rounds.reverse { Place::Backwards } else { Place::Forwards };
        let whole = operands.len() - rounds.scanned;
        let carried = planner.carry(&mut operands[..whole], carried)?;

        let mut taken = Vec::new();
        for operand in operands.iter_mut().rev().take(rounds.scanned) {
            let Some(layout) = planner.item_layout(&operand.ty) else {
                *operand = Value::empty(&item_of(&operand.ty));
                continue;
            };
            let slot = planner.slot_to_read(operand, layout, place)?;
            *operand = planner.whole(slot.item);
            taken.push(slot);
        }
        let open = planner.open();
        taken.into_iter().rev().for_each(|slot| planner.step(StepKind::Take(slot)));

        let outputs = self.nested(|walker| walker.round(body, operands, &carried))?;
        let (planner, mut values) = (&mut self.planner, carried.values.clone());
        // An item may be a view of a carried value, so those change last.
        for (ty, item) in stacked.iter().zip(&outputs[values.len()..]) {
            let layout = planner.item_layout(ty);
            let slot = layout.map(|layout| planner.slot(&item.ty, rounds.count, layout, place));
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

    /// The condition is carried like the other values, though the body does not take it.
    pub fn repeat_while(&mut self, body: &Graph, mut operands: Vec<Value>) -> Result<Vec<Value>> {
        let types = Vec::from_iter(body.outputs().iter().map(|output| body.ty(output.value)));
        let carried = self.planner.carry(&mut operands, &types)?;
        let condition = carried.variables[0].expect("a condition has one element");
        let open = self.planner.open();
        let outputs = self.nested(|walker| walker.round(body, operands.split_off(1), &carried))?;
        carried.assign(&mut self.planner, &outputs)?;
        self.planner.close(open, |body| Work::While { condition, body });
        Ok(carried.values[1..].to_vec())
    }

    /// Plans the body, and gives its outputs. A large carried value is stored as soon as its old one
    /// is no longer needed, so that the two are not both held to the end of the round.
    fn round(
        &mut self,
        body: &Graph,
        operands: Vec<Value>,
        carried: &RegionResults,
    ) -> Result<Vec<Value>> {
        let mut frame = Frame::new(body, operands);
        let outputs: Vec<_> = body.outputs().iter().map(|output| output.value).collect();
        let least = self.planner.chip.target.bytes_per_tile / NEGLIGIBLE;
        let mut waiting: Vec<_> = (carried.variables.iter().enumerate())
            .filter_map(|(position, variable)| Some((position, (*variable)?)))
            .filter(|&(_, variable)| self.planner.chip[variable].bytes_per_tile() >= least)
            .collect();
        // For each variable, the last node that reads any view of it. Outputs are read at the end.
        let (mut needed, mut stored) = (HashMap::new(), Vec::new());
        let is_output: HashSet<_> = outputs.iter().copied().collect();
        let mut defined: Vec<_> = body.inputs().iter().map(|input| input.value).collect();
        for (at, node) in body.nodes().iter().enumerate() {
            self.walk(&mut frame, at)?;
            for value in defined.drain(..).chain(node.results.iter().copied()) {
                let Storage::Tiles(held) = frame.value(value).storage else { continue };
                let last = frame.users(value).last().copied().unwrap_or(0);
                let last = if is_output.contains(&value) { usize::MAX } else { last };
                let so_far = needed.entry(held.variable).or_insert(0);
                *so_far = last.max(*so_far);
            }
            let is_ready = |&mut (position, variable): &mut (usize, VariableId)| {
                needed.get(&variable).is_none_or(|&last| last <= at)
                    && frame.planned(outputs[position]).is_some()
            };
            for (position, variable) in Vec::from_iter(waiting.extract_if(.., is_ready)) {
                self.planner.assign(&[(variable, frame.value(outputs[position]))])?;
                stored.push(position);
            }
        }
        let mut results: Vec<_> = outputs.into_iter().map(|value| frame.value(value)).collect();
        stored.into_iter().for_each(|at| results[at] = carried.values[at].clone());
        Ok(results)
    }
}

impl ChipPlanner<'_> {
    /// Readies a loop's carried and fixed operands. The carried ones, which have these types, are
    /// replaced by variables of their own.
    fn carry(&mut self, operands: &mut [Value], types: &[&TensorType]) -> Result<RegionResults> {
        operands.iter().for_each(|operand| self.stream_now(operand));
        let carried = RegionResults::new(self, types);
        carried.assign(self, operands)?;
        operands[..types.len()].clone_from_slice(&carried.values);
        Ok(carried)
    }

    /// A variable for `count` items of this type and layout.
    pub fn sequence(&mut self, item: &TensorType, count: usize, layout: &Layout) -> VariableId {
        let ty = TensorType::new(item.dtype, [&[count], &item.shape[..]].concat());
        self.temporary(".sequence", ty, layout.repeated(count))
    }

    /// Variables for such a sequence and for one of its items.
    pub fn slot(&mut self, item: &TensorType, count: usize, layout: Layout, place: Place) -> Slot {
        let sequence = self.sequence(item, count, &layout);
        Slot { sequence, item: self.temporary(".item", item.clone(), layout), place }
    }

    /// A slot whose sequence holds `items`. They get this layout, unless they lie as a sequence does.
    pub fn slot_to_read(&mut self, items: &Value, layout: Layout, place: Place) -> Result<Slot> {
        let (items, count) = (self.settled(items, &[])?, items.ty.shape[0]);
        let item = item_of(&items.ty);
        let sequence = match self.host_tensors.unplaced(&items) {
            Some(unplaced) => Some(self.place_anywhere(unplaced, layout.repeated(count))),
            None => self.variable_of(&items),
        };
        if let Some(sequence) = sequence
            && let Some(layout) = self.chip[sequence].layout.of_items()
        {
            return Ok(Slot { sequence, item: self.temporary(".item", item, layout), place });
        }
        let slot = self.slot(&item, count, layout, place);
        self.assign(&[(slot.sequence, items)]).map(|()| slot)
    }

    /// The layout of the items of a loop's sequence, unless they are empty.
    fn item_layout(&self, sequence: &TensorType) -> Option<Layout> {
        let work = sequence.shape[0].div_ceil(ITEMS_PER_SHARE);
        (sequence.elements() > 0).then(|| self.splitter.even_layout(&sequence.shape[1..], work))
    }
}

fn item_of(sequence: &TensorType) -> TensorType {
    TensorType::new(sequence.dtype, &sequence.shape[1..])
}
