//! A call laid out in time: what each chip does from one cycle to the next.
//!
//! A step gets spans of its own the first time that it runs. Its later runs are summed by activity,
//! round by round; and the middle of a long loop is one block. So there are few more spans than
//! steps.

use crate::lockstep::{Segment, segments};
use crate::runs::holds_while;
use crate::timeline::link_cycles;
use crate::{ChipProfile, Cycles, Numbered, Profile, StepKind, System};

/// How many rounds at each end of a loop over batches are laid out one by one.
const ROUNDS_SHOWN: usize = 64;

/// What tiles are doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the parts of `Cycles`, and meetings of chips")]
pub enum Activity {
    Sync,
    Exchange,
    Compute,
    HostIo,
    Link,
}

impl Activity {
    /// Its name in a trace.
    pub fn name(self) -> &'static str {
        ["sync", "exchange", "compute", "host_io", "link"][self as usize]
    }
}

/// A stretch of one chip's time. Between spans, a chip is idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The chip.
    pub ipu: usize,
    /// What it does.
    pub activity: Activity,
    /// In cycles from the start of the call.
    pub start: u64,
    /// How long.
    pub cycles: u64,
    /// The number of the step, unless the span is a sum over steps that have run before.
    pub step: Option<usize>,
}

/// The spans of one call, chip by chip in order of time.
pub fn spans(system: &System, profile: &Profile) -> Vec<Span> {
    let lane = |(ipu, profile)| Lane::new(ipu, profile);
    let mut lanes: Vec<_> = profile.chips.iter().enumerate().map(lane).collect();
    let segments = segments(system).expect("the programs have a profile");
    run(system, &mut lanes, &segments, 0);
    lanes.into_iter().flat_map(|lane| lane.spans).collect()
}

/// Lays out one round of `segments`.
fn run(system: &System, lanes: &mut [Lane], segments: &[Segment], round: usize) {
    for segment in segments {
        match segment {
            Segment::Apart(chips) => {
                for (lane, steps) in lanes.iter_mut().zip(chips) {
                    steps.iter().for_each(|&step| _ = lane.step(step, round));
                    lane.flush();
                }
                let latest = lanes.iter().map(|lane| lane.now).max().unwrap_or(0);
                lanes.iter_mut().for_each(|lane| lane.now = latest);
            }
            Segment::Link(links) => {
                let cycles = link_cycles(system, links).total;
                lanes.iter_mut().for_each(|lane| lane.add(Activity::Link, cycles, None));
            }
            Segment::Loop(count, body) => repeat(system, lanes, body, *count),
            Segment::Entry(_, body) => run(system, lanes, body, round),
        }
    }
}

fn repeat(system: &System, lanes: &mut [Lane], body: &[Segment], count: usize) {
    let holds_loop = body.iter().any(|segment| matches!(segment, Segment::Loop(..)));
    let shown = if holds_loop { 1 } else { ROUNDS_SHOWN };
    let skipped = count.saturating_sub(2 * shown);
    for round in
        (0..count - skipped).map(|round| if round < shown { round } else { round + skipped })
    {
        let (start, marks) =
            (lanes[0].now, Vec::from_iter(lanes.iter().map(|lane| lane.spans.len())));
        run(system, lanes, body, round);
        for (lane, mark) in lanes.iter_mut().zip(marks).filter(|_| round + 1 == shown) {
            lane.again(mark, start, skipped as u64);
        }
    }
}

/// One chip's spans so far.
struct Lane<'a> {
    ipu: usize,
    profile: &'a ChipProfile,
    has_run: Vec<bool>,
    /// The cycles of steps that have run before, and have no spans yet.
    repeated: Cycles,
    now: u64,
    spans: Vec<Span>,
}

impl<'a> Lane<'a> {
    fn new(ipu: usize, profile: &'a ChipProfile) -> Self {
        let (has_run, repeated) = (vec![false; profile.steps.len()], Cycles::default());
        Lane { ipu, profile, has_run, repeated, now: 0, spans: Vec::new() }
    }

    /// Lays out one run of a step with its bodies, and gives its cycles.
    fn step(&mut self, step: Numbered, round: usize) -> Cycles {
        let (ChipProfile { steps, runs, .. }, at) = (self.profile, step.at);
        let mean = || steps[at..=step.last].iter().copied().sum::<Cycles>() / runs[at].max(1);
        // Some of its runs may have had no round at all, so only their mean time can be shown.
        let is_uneven = match step.kind {
            StepKind::While { .. } => runs[step.last] < runs[at].max(1),
            StepKind::If { .. } => holds_while(step.kind),
            _ => false,
        };
        match step.kind {
            _ if is_uneven => {
                self.flush();
                self.add_all(mean(), Some(at));
                mean()
            }
            StepKind::Repeat { .. } | StepKind::While { .. } if runs[at] > 0 => {
                let (all, first) = (mean(), self.bodies(step, 0));
                self.repeated = self.repeated + (all - first);
                all
            }
            StepKind::When { rounds, .. } if rounds.contains(round) => {
                let cycles = self.bodies(step, round);
                self.flush();
                cycles
            }
            StepKind::Repeat { .. } | StepKind::When { .. } => Cycles::default(),
            _ => {
                let once = steps[at] / runs[at].max(1);
                if std::mem::replace(&mut self.has_run[at], true) {
                    self.repeated = self.repeated + once;
                } else if once.total > 0 {
                    self.flush();
                    self.add_all(once, Some(at));
                }
                once + self.bodies(step, round)
            }
        }
    }

    fn bodies(&mut self, step: Numbered, round: usize) -> Cycles {
        step.bodies().flatten().map(|step| self.step(step, round)).sum()
    }

    /// Adds `rounds` more rounds like the last one, which began at `first_span` and time `start`.
    fn again(&mut self, first_span: usize, start: u64, rounds: u64) {
        let end = self.now.saturating_add((self.now - start).saturating_mul(rounds));
        let spans = self.spans[first_span..].to_vec();
        use Activity::{Compute, Exchange, HostIo, Link, Sync};
        for activity in [Sync, Exchange, Compute, HostIo, Link] {
            let parts =
                spans.iter().filter(|span| span.activity == activity).map(|span| span.cycles);
            self.add(activity, parts.fold(0, u64::saturating_add).saturating_mul(rounds), None);
        }
        self.now = end;
    }

    fn flush(&mut self) {
        let repeated = std::mem::take(&mut self.repeated);
        self.add_all(repeated, None);
    }

    fn add_all(&mut self, cycles: Cycles, step: Option<usize>) {
        self.add(Activity::Sync, cycles.sync, step);
        self.add(Activity::Exchange, cycles.exchange, step);
        self.add(Activity::Compute, cycles.compute, step);
        self.add(Activity::HostIo, cycles.host_io, step);
    }

    fn add(&mut self, activity: Activity, cycles: u64, step: Option<usize>) {
        if cycles > 0 {
            self.spans.push(Span { ipu: self.ipu, activity, start: self.now, cycles, step });
            self.now = self.now.saturating_add(cycles);
        }
    }
}
