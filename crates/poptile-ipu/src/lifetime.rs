//! When each temporary variable holds its memory.

use crate::{Action, Program};

/// Positions in [`Program::steps`], both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// The step that first writes the variable.
    pub first: usize,
    /// The last step that needs it.
    pub last: usize,
}

/// The lifetime of each variable, or `None` for one that is resident or never used.
///
/// A variable from before a loop that is used inside it lives until the loop's `End`. A sequence
/// that a loop fills lives from the loop's start.
pub fn lifetimes(program: &Program) -> Vec<Option<Lifetime>> {
    let partners = program.partners();
    let mut all: Vec<Option<Lifetime>> = vec![None; program.variables.len()];
    // The `Repeat` and `End` of each loop that we are in, outermost first.
    let mut loops: Vec<(usize, usize)> = Vec::new();
    for (position, step) in program.steps.iter().enumerate() {
        loops.pop_if(|(_, end)| *end == position);
        if let Action::Repeat { .. } = step.action {
            loops.push((position, partners[position]));
        }
        if let (Action::Put(slot), Some(&(first, last))) = (&step.action, loops.last()) {
            all[slot.sequence.0].get_or_insert(Lifetime { first, last });
        }
        let used = step.action.reads().into_iter().chain(step.action.writes());
        for id in used.filter(|&id| !program[id].is_resident()) {
            let lifetime = all[id.0].get_or_insert(Lifetime { first: position, last: position });
            let entered_since = loops.iter().find(|(start, _)| *start > lifetime.first);
            lifetime.last = lifetime.last.max(entered_since.map_or(position, |(_, end)| *end));
        }
    }
    all
}
