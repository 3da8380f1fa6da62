//! Running a map in the vertices that make one of its operands.
//!
//! So a bias, an activation and a residual cost a product neither a sync nor a vertex of their own.

use poptile_ipu::{Action, Delivery, Split, Step, VariableId};

use crate::emit::Emitter;

/// The most steps that one vertex does.
const MAX_STAGES: usize = 4;

impl Emitter<'_> {
    /// Whether a map over `split` can be fused into the last step. If so, its `deliveries` are
    /// taken into the exchange before that step's vertices start.
    pub fn fuse(
        &mut self,
        split: &Split,
        inputs: &[VariableId],
        deliveries: &mut Vec<Delivery>,
    ) -> bool {
        let steps = &self.program.steps;
        let Some(Action::Compute(last)) = steps.last().map(|step| &step.action) else {
            return false;
        };
        let stages = 1 + steps.iter().rev().take_while(|step| step.action.is_fused()).count();
        let tiles = |split: &Split| (split.first_tile, split.tiles());
        if tiles(&last.split) != tiles(split)
            || !inputs.contains(&last.output)
            || stages == MAX_STAGES
        {
            return false;
        }
        if deliveries.is_empty() {
            return true;
        }
        let first = steps.len() - stages;
        let has_exchange =
            matches!(steps[..first].last(), Some(Step { action: Action::Exchange(_), .. }));
        let start = first - usize::from(has_exchange);
        let written: Vec<_> = steps[start..].iter().flat_map(|step| step.action.writes()).collect();
        if deliveries.iter().flat_map(|d| &d.transfers).any(|t| written.contains(&t.from)) {
            return false;
        }
        match &mut self.program.steps[start].action {
            Action::Exchange(earlier) => earlier.append(deliveries),
            _ => {
                let action = Action::Exchange(std::mem::take(deliveries));
                self.program.steps.insert(start, Step { action, location: self.location.clone() });
            }
        }
        true
    }
}
