//! When each temporary variable holds its memory.

use crate::{Body, Numbered, Program, StepKind};

/// Step numbers, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime {
    /// The step that first writes the variable.
    pub first: usize,
    /// The last step that needs it.
    pub last: usize,
}

/// The lifetime of each variable, or `None` for one that is resident or never used.
///
/// A variable from before a loop that is used inside it lives until the loop's end, and so does
/// the loop's condition. A sequence that a loop fills lives from the loop's start.
pub fn lifetimes(program: &Program) -> Vec<Option<Lifetime>> {
    let mut all = vec![None; program.variables.len()];
    extend(&mut all, program, program.body(), &mut Vec::new());
    all
}

/// The same, but an input that hands its memory to an output ends just before that starts to live.
pub fn disjoint_lifetimes(program: &Program) -> Vec<Option<Lifetime>> {
    let mut all = lifetimes(program);
    for Numbered { at, kind, .. } in program.walk() {
        if let Some([input, output]) = program.overwritten(kind)
            && all[output.0].is_some_and(|life| life.first == at)
            && let Some(life) = all[input.0].as_mut().filter(|life| life.last == at)
        {
            life.last -= 1;
        }
    }
    all
}

/// Extends the lifetimes over the uses in `body`. `loops` are those around it, outermost first.
fn extend(all: &mut [Option<Lifetime>], program: &Program, body: Body, loops: &mut Vec<Lifetime>) {
    for step in body {
        let depth = loops.len();
        match (step.kind, loops.last()) {
            (StepKind::Repeat { .. } | StepKind::While { .. }, _) => {
                loops.push(Lifetime { first: step.at, last: step.last })
            }
            (StepKind::Put(slot), Some(&around)) => _ = all[slot.sequence.0].get_or_insert(around),
            _ => {}
        }
        let used = step.kind.reads().into_iter().chain(step.kind.writes());
        for id in used.filter(|&id| !program[id].is_resident()) {
            let life = all[id.0].get_or_insert(Lifetime { first: step.at, last: step.at });
            let entered_since = loops.iter().find(|around| around.first > life.first);
            life.last = life.last.max(entered_since.map_or(step.at, |around| around.last));
        }
        step.bodies().for_each(|body| extend(all, program, body, loops));
        loops.truncate(depth);
    }
}
