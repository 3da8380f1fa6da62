//! A call laid out in time: what each chip does from one cycle to the next.
//!
//! A step gets spans of its own the first time that it runs. Its later runs are summed by activity,
//! round by round; and the middle of a long loop is one block. So there are few more spans than
//! steps.

use std::ops::Range;

use crate::{Action, ChipProfile, Cycles, Profile, Program, System, cost};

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
    /// The position of the step, unless the span is a sum over steps that have run before.
    pub step: Option<usize>,
}

/// The spans of one call, chip by chip in order of time.
pub fn spans(system: &System, profile: &Profile) -> Vec<Span> {
    let lane = |(ipu, (program, profile)): (usize, (_, _))| Lane::new(ipu, program, profile);
    let mut lanes: Vec<_> = system.chips.iter().zip(&profile.chips).enumerate().map(lane).collect();
    let meetings = 0..lanes[0].meetings.len();
    run(system, &mut lanes, meetings, 0);
    lanes.into_iter().flat_map(|lane| lane.spans).collect()
}

/// Lays out one round of what lies around `meetings`.
fn run(system: &System, lanes: &mut [Lane], meetings: Range<usize>, round: usize) {
    let mut next = meetings.start;
    loop {
        lanes.iter_mut().for_each(|lane| lane.up_to_meeting(next, round));
        let latest = lanes.iter().map(|lane| lane.now).max().unwrap_or(0);
        lanes.iter_mut().for_each(|lane| lane.now = latest);
        if next == meetings.end {
            return;
        }
        let (first, at) = (&lanes[0], lanes[0].meetings[next]);
        if let Action::Repeat { count } = first.program.steps[at].action {
            let end = first.meetings.partition_point(|&other| other < first.partners[at]);
            repeat(system, lanes, next + 1..end, count);
            next = end;
        } else {
            let links = lanes.iter().filter_map(|lane| {
                match &lane.program.steps[lane.meetings[next]].action {
                    Action::Link(link) => Some(link),
                    _ => None,
                }
            });
            let cycles = cost::link(system.target(), &links.collect::<Vec<_>>());
            let cycles = cycles.saturating_add(system.target().sync_cycles as u64);
            lanes.iter_mut().for_each(|lane| lane.add(Activity::Link, cycles, None));
        }
        next += 1;
    }
}

fn repeat(system: &System, lanes: &mut [Lane], body: Range<usize>, count: usize) {
    let first = &lanes[0];
    let is_loop = |&at: &usize| matches!(first.program.steps[at].action, Action::Repeat { .. });
    let shown = if first.meetings[body.clone()].iter().any(is_loop) { 1 } else { ROUNDS_SHOWN };
    let skipped = count.saturating_sub(2 * shown);
    for round in
        (0..count - skipped).map(|round| if round < shown { round } else { round + skipped })
    {
        let (start, marks) =
            (lanes[0].now, Vec::from_iter(lanes.iter().map(|lane| lane.spans.len())));
        run(system, lanes, body.clone(), round);
        for (lane, mark) in lanes.iter_mut().zip(marks).filter(|_| round + 1 == shown) {
            lane.again(mark, start, skipped as u64);
        }
    }
}

/// One chip's spans so far.
struct Lane<'a> {
    ipu: usize,
    program: &'a Program,
    profile: &'a ChipProfile,
    meetings: Vec<usize>,
    partners: Vec<usize>,
    has_run: Vec<bool>,
    /// The cycles of steps that have run before, and have no spans yet.
    repeated: Cycles,
    now: u64,
    spans: Vec<Span>,
}

impl<'a> Lane<'a> {
    fn new(ipu: usize, program: &'a Program, profile: &'a ChipProfile) -> Self {
        let (meetings, partners) = (program.meetings(), program.partners());
        let (has_run, repeated) = (vec![false; partners.len()], Cycles::default());
        Lane {
            ipu,
            program,
            profile,
            meetings,
            partners,
            has_run,
            repeated,
            now: 0,
            spans: Vec::new(),
        }
    }

    fn up_to_meeting(&mut self, meeting: usize, round: usize) {
        let start = meeting.checked_sub(1).map_or(0, |before| self.meetings[before] + 1);
        self.steps(
            start..self.meetings.get(meeting).copied().unwrap_or(self.partners.len()),
            round,
        );
        self.flush();
    }

    /// Lays out one round of some steps, and gives their cycles.
    fn steps(&mut self, range: Range<usize>, round: usize) -> Cycles {
        let ChipProfile { steps, runs, .. } = self.profile;
        let (mut at, mut total) = (range.start, Cycles::default());
        while at < range.end {
            let (body, mut next) = (at + 1..self.partners[at], self.partners[at] + 1);
            match self.program.steps[at].action {
                Action::Repeat { .. } if runs[at] > 0 => {
                    let all = steps[body.clone()].iter().copied().sum::<Cycles>() / runs[at];
                    let first = self.steps(body, 0);
                    (self.repeated, total) = (self.repeated + (all - first), total + all);
                }
                Action::When(rounds) if rounds.contains(round) => {
                    total = total + self.steps(body, round);
                    self.flush();
                }
                Action::Repeat { .. } | Action::When(_) => {}
                _ => {
                    let once = steps[at] / runs[at].max(1);
                    (total, next) = (total + once, at + 1);
                    if std::mem::replace(&mut self.has_run[at], true) {
                        self.repeated = self.repeated + once;
                    } else if once.total > 0 {
                        self.flush();
                        self.add_all(once, Some(at));
                    }
                }
            }
            at = next;
        }
        total
    }

    /// So many more rounds like the one that has just ended, which began at this span and time.
    fn again(&mut self, first_span: usize, start: u64, rounds: u64) {
        let end = self.now.saturating_add((self.now - start).saturating_mul(rounds));
        let spans = self.spans[first_span..].to_vec();
        for activity in [
            Activity::Sync,
            Activity::Exchange,
            Activity::Compute,
            Activity::HostIo,
            Activity::Link,
        ] {
            let own = spans.iter().filter(|span| span.activity == activity).map(|span| span.cycles);
            self.add(activity, own.fold(0, u64::saturating_add).saturating_mul(rounds), None);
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
