//! Running a map in the vertices that make one of its operands.
//!
//! So a bias, an activation and a residual cost a product neither a sync nor a vertex of their own.

use poptile_graph::Location;
use poptile_ipu::{Compute, Delivery, Split, Step, StepKind};
use poptile_kernels::Kernel;

/// The most steps that one vertex does.
const MAX_STAGES: usize = 4;

/// Whether `map` can be fused into the last of `steps`. If so, its `deliveries` are moved into the
/// exchange before that step's vertices start.
pub(crate) fn fuse(
    steps: &mut Vec<Step>,
    map: &Compute,
    deliveries: &mut Vec<Delivery>,
    location: &Location,
) -> bool {
    let Compute { kernel: Kernel::Map(_), split, inputs, .. } = map else { return false };
    let Some(StepKind::Compute(last)) = steps.last().map(|step| &step.kind) else {
        return false;
    };
    let stages = 1 + steps.iter().rev().take_while(|step| step.kind.is_fused()).count();
    let tiles = |split: &Split| (split.first_tile, split.tiles());
    if tiles(&last.split) != tiles(split) || !inputs.contains(&last.output) || stages == MAX_STAGES
    {
        return false;
    }
    if deliveries.is_empty() {
        return true;
    }
    let first = steps.len() - stages;
    let has_exchange =
        matches!(steps[..first].last(), Some(Step { kind: StepKind::Exchange(_), .. }));
    let start = first - usize::from(has_exchange);
    let written: Vec<_> = steps[start..].iter().flat_map(|step| step.kind.writes()).collect();
    if deliveries.iter().flat_map(|d| &d.transfers).any(|t| written.contains(&t.from)) {
        return false;
    }
    match &mut steps[start].kind {
        StepKind::Exchange(earlier) => earlier.append(deliveries),
        _ => {
            let kind = StepKind::Exchange(std::mem::take(deliveries));
            steps.insert(start, Step { kind, location: location.clone() });
        }
    }
    true
}
