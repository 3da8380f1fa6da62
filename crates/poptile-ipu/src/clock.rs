//! One chip's time from step to step, with the transfers that run beside its computing.
//!
//! The host's two directions and streaming memory are three channels. Each carries one transfer at a
//! time, in the order that they start. So overlap hides a transfer, but never makes it faster.

use std::collections::HashMap;

use crate::{Cycles, Numbered, Program, StepKind, VariableId};

/// The rounds that a sample runs of a loop, after the last of its stages has begun.
const STEADY_ROUNDS: usize = 4;

/// The most rounds that a sample runs of any loop.
const MOST_ROUNDS: usize = 256;

/// The start and the end of a transfer, in cycles.
pub(crate) type Flight = [u64; 2];

/// One run of a stream, a load, a store or a drain.
pub(crate) struct Event<'a> {
    pub step: Numbered<'a>,
    pub flight: Flight,
    /// How long the tiles spend in the step.
    pub cycles: u64,
    /// How many runs it stands for.
    pub weight: f64,
}

pub(crate) struct Clock<'a> {
    program: &'a Program,
    /// By step number: the cycles of one run if nothing overlaps, and how often it runs.
    each: &'a [Cycles],
    runs: &'a [u64],
    /// For each step number, the cycles of all runs of the steps before it, and how many of those
    /// steps use a channel.
    before: Vec<(u128, usize)>,
    /// The step that fills each variable from outside.
    fillers: HashMap<VariableId, Numbered<'a>>,
    /// Whether a loop's first rounds stand for all of them.
    pub is_sample: bool,
    pub now: u64,
    /// When each channel has done all that it has been given.
    free: [u64; 3],
    flights: HashMap<VariableId, Flight>,
}

fn channel(kind: &StepKind) -> Option<usize> {
    match kind {
        StepKind::StreamIn { .. } => Some(0),
        StepKind::StreamOut { .. } => Some(1),
        StepKind::Load { .. } | StepKind::Store { .. } => Some(2),
        _ => None,
    }
}

impl<'a> Clock<'a> {
    pub fn new(program: &'a Program, each: &'a [Cycles], runs: &'a [u64]) -> Self {
        let (mut before, mut fillers) = (vec![(0, 0)], HashMap::new());
        for (at, step) in program.by_number().into_iter().enumerate() {
            if let StepKind::StreamIn { to, .. } | StepKind::Load { to, .. } = *step.kind {
                fillers.insert(to, step);
            }
            let is_marker = matches!(step.kind, StepKind::Prefetch(_) | StepKind::Drain(_));
            let ((cycles, transfers), own) = (before[at], each[at] * runs[at]);
            let is_transfer = is_marker || channel(step.kind).is_some();
            before.push((cycles + u128::from(own.total), transfers + usize::from(is_transfer)));
        }
        let (is_sample, now, free, flights) = Default::default();
        Clock { program, each, runs, before, fillers, is_sample, now, free, flights }
    }

    /// Runs a step, with its bodies, in this round of the innermost loop.
    pub fn run(
        &mut self,
        step: Numbered<'a>,
        round: usize,
        weight: f64,
        see: &mut impl FnMut(Event<'a>),
    ) {
        let ((cycles, transfers), after) = (self.before[step.at], self.before[step.last + 1]);
        let mut bodies = |clock: &mut Self, round, weight| {
            step.bodies().flatten().for_each(|inner| clock.run(inner, round, weight, see));
        };
        match *step.kind {
            // It is in the cheaper side of a branch.
            _ if self.runs[step.at] == 0 => {}
            StepKind::When { rounds, .. } if rounds.contains(round) => bodies(self, round, weight),
            StepKind::When { .. } => {}
            _ if transfers == after.1 => {
                let once = (after.0 - cycles) / u128::from(self.runs[step.at]);
                self.pass(u64::try_from(once).unwrap_or(u64::MAX));
            }
            StepKind::Repeat { count, .. } => {
                let shown = if self.is_sample { sampled_rounds(step).min(count) } else { count };
                (0..shown - 1).for_each(|round| bodies(self, round, weight));
                bodies(self, shown - 1, weight * (count - shown + 1) as f64);
            }
            StepKind::Call { .. }
            | StepKind::If { .. }
            | StepKind::While { .. }
            | StepKind::Entry { .. } => {
                self.pass(self.each[step.at].total);
                bodies(self, round, weight);
                self.pass(self.each[step.last].total);
            }
            StepKind::Prefetch(to) => {
                let flight = self.fillers.get(&to).copied().map(|filler| self.start(filler));
                self.flights.extend(flight.map(|flight| (to, flight)));
            }
            _ => {
                let (start, flight) = (self.now, self.transfer(step));
                see(Event { step, flight, cycles: self.now - start, weight });
            }
        }
    }

    /// Runs a step that starts a transfer, or waits for one, or both.
    fn transfer(&mut self, step: Numbered) -> Flight {
        self.pass(self.sync_of(step));
        let flight = match step.kind {
            StepKind::Drain(from) => self.flights.remove(from).unwrap_or([self.now; 2]),
            StepKind::StreamIn { to, .. } | StepKind::Load { to, .. } => {
                self.flights.remove(to).unwrap_or_else(|| self.start(step))
            }
            StepKind::StreamOut { transfer, .. } if self.program.is_on_io_tiles(transfer.from) => {
                let flight = self.start(step);
                self.flights.insert(transfer.from, flight);
                return flight;
            }
            _ => self.start(step),
        };
        self.now = self.now.max(flight[1]);
        flight
    }

    /// Gives a step's transfer to its channel.
    fn start(&mut self, step: Numbered) -> Flight {
        let cycles = self.each[step.at].total - self.sync_of(step);
        let free = &mut self.free[channel(step.kind).expect("only a transfer is started")];
        *free = self.now.max(*free).saturating_add(cycles);
        [self.now, *free]
    }

    fn sync_of(&self, step: Numbered) -> u64 {
        self.each[step.at].total.min(self.program.target.sync_cycles as u64)
    }

    fn pass(&mut self, cycles: u64) {
        self.now = self.now.saturating_add(cycles);
    }
}

/// After so many rounds of a loop, the later ones wait as long as the last did.
fn sampled_rounds(repeat: Numbered) -> usize {
    fn latest(step: Numbered) -> usize {
        let starts = step.bodies().flatten().map(|inner| match *inner.kind {
            StepKind::When { rounds, .. } => {
                rounds.first.saturating_add(rounds.step).max(latest(inner))
            }
            _ => 0,
        });
        starts.max().unwrap_or(0)
    }
    latest(repeat).saturating_add(STEADY_ROUNDS).min(MOST_ROUNDS)
}

/// `each`, but a step that waits for a transfer has the mean time that it does wait.
pub(crate) fn overlapped(program: &Program, each: &[Cycles], runs: &[u64]) -> Vec<Cycles> {
    let (mut clock, mut sums) = (Clock::new(program, each, runs), vec![[0.0; 2]; each.len()]);
    clock.is_sample = true;
    let mut see = |Event { step, cycles, weight, .. }| {
        let [waited, runs] = &mut sums[step.at];
        (*waited, *runs) = (*waited + weight * cycles as f64, *runs + weight);
    };
    program.body().for_each(|step| clock.run(step, 0, 1.0, &mut see));
    let mean = |(&alone, [waited, runs]): (&Cycles, [f64; 2])| match runs > 0.0 {
        true => Cycles::new([0, 0, 0, (waited / runs).ceil() as u64]),
        false => alone,
    };
    each.iter().zip(sums).map(mean).collect()
}
