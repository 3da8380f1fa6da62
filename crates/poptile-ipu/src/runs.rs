//! How often each step counts in a profile, where that depends on the data.
//!
//! Before a call, a `While` counts with one round each time that it starts, and a branch with its
//! costlier side. After a call, a `While` counts with the rounds that it took. So that none of those
//! is lost, a branch that holds one then counts as it was taken.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{Body, Cycles, Numbered, Program, StepKind};

/// What the data decided on one chip in a call. For the number of each `While` that was reached, it
/// has all its rounds. For that of each `If`, it has how often the condition was true.
pub type Decisions = BTreeMap<usize, u64>;

/// A loop that ends on a value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LoopProfile {
    /// The op's name in the `ir` stage.
    pub op: String,
    /// The module path; empty for the top module.
    pub scope: String,
    /// The file and line, if the front end gave them.
    pub source: Option<String>,
    /// The chip that it runs on.
    pub ipu: usize,
    /// The cycles of one round with its test. They count one round of each such loop within it.
    pub round_cycles: u64,
    /// All its rounds in the latest call, which the other figures then count. Without this, they
    /// count one round each time that the loop starts.
    pub rounds: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Counter<'a> {
    /// By step number, the cycles of one run.
    pub each: &'a [Cycles],
    pub decisions: &'a Decisions,
}

impl Counter<'_> {
    /// By step number, how often each step counts. The end of a `While` counts once for each round.
    pub fn runs(&self, program: &Program) -> Vec<u64> {
        let mut runs = vec![0; self.each.len()];
        self.count(&mut runs, program.body(), (1, 1));
        runs
    }

    /// The cycles of the steps with these numbers.
    pub fn total(&self, runs: &[u64], numbers: impl Iterator<Item = usize>) -> u64 {
        numbers.map(|at| self.each[at] * runs[at]).sum::<Cycles>().total
    }

    /// The innermost loop around `body` starts `starts` times, and `body` runs in `rounds` of its
    /// rounds.
    fn count(&self, runs: &mut [u64], body: Body, (starts, rounds): (u64, u64)) {
        for step in body {
            let all = starts.saturating_mul(rounds);
            runs[step.at] = all;
            let inner = match *step.kind {
                StepKind::Repeat { count, .. } => (all, count as u64),
                StepKind::When { rounds, .. } => (starts, rounds.count as u64),
                StepKind::While { .. } => {
                    runs[step.last] = self.decided(step, all).unwrap_or(all);
                    (runs[step.last], 1)
                }
                StepKind::If { .. } => {
                    self.count_branch(runs, step, all);
                    continue;
                }
                _ => (starts, rounds),
            };
            step.bodies().for_each(|body| self.count(runs, body, inner));
        }
    }

    fn count_branch(&self, runs: &mut [u64], branch: Numbered, all: u64) {
        let taken = self.decided(branch, all).filter(|_| holds_while(branch.kind));
        let counts = taken.map_or([all, all], |then| [then, all.saturating_sub(then)]);
        branch.bodies().zip(counts).for_each(|(side, count)| self.count(runs, side, (count, 1)));
        if let (None, [then, otherwise]) = (taken, &Vec::from_iter(branch.bodies())[..]) {
            let total = |side: &&Body| self.total(runs, side.numbers());
            let cheaper = std::cmp::min_by_key(otherwise, then, total);
            runs[cheaper.numbers()].fill(0);
        }
    }

    /// The decision for a step that runs so often. One that does not run has none.
    fn decided(&self, step: Numbered, runs: u64) -> Option<u64> {
        self.decisions.get(&step.at).copied().filter(|_| runs > 0)
    }
}

/// The loops of one chip. `runs` are what `call` has counted.
pub(crate) fn loops(
    program: &Program,
    ipu: usize,
    call: &Counter,
    runs: &[u64],
) -> Vec<LoopProfile> {
    let Counter { each, decisions } = *call;
    // A loop in a branch that the call did not take has no decision. Nor has one in another entry.
    let is_known = |at| decisions.contains_key(&at) || (runs[at] == 0 && !decisions.is_empty());
    let (counter, mut once) = (Counter { each, decisions: &Decisions::new() }, vec![0; each.len()]);
    let profile = |step: Numbered| {
        step.bodies().for_each(|body| counter.count(&mut once, body, (1, 1)));
        once[step.last] = 1;
        LoopProfile {
            op: step.location.op().unwrap_or_default().to_owned(),
            scope: step.location.scope().to_owned(),
            source: step.location.source().map(str::to_owned),
            ipu,
            round_cycles: counter.total(&once, step.at + 1..=step.last),
            rounds: is_known(step.at).then_some(runs[step.last]),
        }
    };
    program.walk().filter(|step| matches!(step.kind, StepKind::While { .. })).map(profile).collect()
}

/// Whether a step is a `While`, or has one in a body.
pub(crate) fn holds_while(kind: &StepKind) -> bool {
    matches!(kind, StepKind::While { .. })
        || kind.bodies().flatten().any(|step| holds_while(&step.kind))
}
