//! Letting a map write straight to the variable that its result would be copied to.
//!
//! So a gradient is added to its sum where that lies, and the optimizer changes its state in place.

use std::collections::{HashMap, HashSet};

use poptile_ipu::{Compute, Step, StepKind, Variable, VariableId};
use poptile_kernels::Kernel;

use crate::steps::{can_fail, plain_copy, turn_reads};

/// Removes such copies from `steps`. The weights in `waiting` must not change before their copy.
pub(crate) fn write_in_place(
    steps: &mut Vec<Step>,
    variables: &[Variable],
    waiting: &HashSet<VariableId>,
) {
    let mut uses = vec![0; variables.len()];
    steps.iter().flat_map(|step| used_within(&step.kind)).for_each(|id| uses[id.0] += 1);
    Rewriter { variables, waiting, uses }.body(steps);
}

/// The variable of each read and each write, in a step and in its bodies.
fn used_within(kind: &StepKind) -> Vec<VariableId> {
    let inner = kind.bodies().flatten().flat_map(|step| used_within(&step.kind));
    kind.reads().into_iter().chain(kind.writes()).chain(inner).collect()
}

struct Rewriter<'a> {
    variables: &'a [Variable],
    waiting: &'a HashSet<VariableId>,
    /// How often the program reads or writes each variable.
    uses: Vec<usize>,
}

impl Rewriter<'_> {
    fn body(&self, steps: &mut Vec<Step>) {
        let mut flat = Vec::new();
        self.flatten(steps, &mut flat);
        // The steps that have used each variable so far, once for each use.
        let (mut users, mut last_stop) = (HashMap::<VariableId, Vec<usize>>::new(), None);
        for at in 0..flat.len() {
            used_within(flat[at]).into_iter().for_each(|id| users.entry(id).or_default().push(at));
            let (before, [StepKind::Exchange(deliveries), ..]) = flat.split_at_mut(at) else {
                last_stop = may_stop(flat[at]).then_some(at).or(last_stop);
                continue;
            };
            let mut turned = Vec::new();
            deliveries.retain(|delivery| {
                let copy = plain_copy(delivery, self.variables);
                let Some((value, to)) = copy.filter(|&(value, to)| {
                    let (made, is_weight) = (users[&value][0], self.variables[to.0].is_resident());
                    // A call that fails must not have changed a weight too soon.
                    let is_safe =
                        !is_weight || (last_stop < Some(made) && !self.waiting.contains(&to));
                    is_safe
                        && users[&to].iter().rev().nth(1).is_none_or(|&last| last <= made)
                        && self.is_only_for_copy(value, &users[&value], before)
                }) else {
                    return true;
                };
                turned.push((value, to));
                false
            });
            for (value, to) in turned {
                let earlier = users[&value].iter().filter(|&&user| user < at);
                earlier.for_each(|&user| rename(before[user], value, to));
            }
        }
        remove_empty_exchanges(steps);
    }

    /// Lists `steps`, with the bodies of calls in their places. Other bodies are rewritten by themselves.
    fn flatten<'s>(&self, steps: &'s mut [Step], flat: &mut Vec<&'s mut StepKind>) {
        for Step { kind, .. } in steps {
            match kind {
                StepKind::Repeat { body, .. } | StepKind::When { body, .. } => self.body(body),
                StepKind::While { body, .. } | StepKind::Entry { body, .. } => self.body(body),
                StepKind::If { then, otherwise, .. } => {
                    [then, otherwise].into_iter().for_each(|x| self.body(x))
                }
                StepKind::Call { body, .. } => {
                    self.flatten(body, flat);
                    continue;
                }
                _ => {}
            }
            flat.push(kind);
        }
    }

    /// Whether a map among the steps `before` makes `value`, and only vertices and exchanges there
    /// read it, apart from one copy. `users` has the position of each use, with that copy last.
    fn is_only_for_copy(
        &self,
        value: VariableId,
        users: &[usize],
        before: &[&mut StepKind],
    ) -> bool {
        let [made, readers @ .., _] = users else { return false };
        let is_map = |kind: &StepKind| matches!(kind, StepKind::Compute(Compute { kernel: Kernel::Map(_), output, .. }) if *output == value);
        let only_reads = |kind: &StepKind| {
            matches!(kind, StepKind::Compute(_) | StepKind::Exchange(_))
                && !kind.writes().contains(&value)
        };
        users.len() == self.uses[value.0]
            && !self.variables[value.0].is_resident()
            && before.get(*made).is_some_and(|kind| is_map(kind))
            && readers.iter().all(|&at| before.get(at).is_some_and(|kind| only_reads(kind)))
    }
}

/// Whether a call can end at a step, on this chip or on one that it waits for.
fn may_stop(kind: &StepKind) -> bool {
    can_fail(kind)
        || matches!(kind, StepKind::Link(_))
        || kind.bodies().flatten().any(|step| may_stop(&step.kind))
}

fn rename(kind: &mut StepKind, old: VariableId, new: VariableId) {
    let turned = |id| if id == old { new } else { id };
    turn_reads(kind, &turned);
    if let StepKind::Compute(Compute { output, .. }) = kind {
        *output = turned(*output);
    }
}

fn remove_empty_exchanges(steps: &mut Vec<Step>) {
    steps.retain_mut(|step| {
        if let StepKind::Call { body, .. } = &mut step.kind {
            remove_empty_exchanges(body);
        }
        !matches!(&step.kind, StepKind::Exchange(all) if all.is_empty())
    });
}
