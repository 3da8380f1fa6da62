//! How long chips take together. Between two meetings, all wait for the slowest.

use crate::cost::{Crossing, Pod};
use crate::lockstep::Segment;
use crate::{Cycles, Link, Numbered, Rounds, StepKind, System};

/// What one chip does between two meetings: for each run of steps, the rounds that it is limited
/// to, and its cycles each time.
type Stretch = Vec<(Option<Rounds>, Cycles)>;

/// The cycles of `segments`, and the part of them that is in `Link` steps. They are the body of a
/// loop of `count` rounds, which itself starts `starts` times.
///
/// `steps` has, for each chip, the cycles of each of its steps over the whole call.
pub(crate) fn critical_path(
    system: &System,
    steps: &[&[Cycles]],
    segments: &[Segment],
    (starts, count): (u64, usize),
) -> (Cycles, u64) {
    let (mut total, mut linking) = (Cycles::default(), 0u64);
    let runs = starts.saturating_mul(count as u64);
    for segment in segments {
        let (cycles, in_links) = match segment {
            Segment::Apart(chips) => {
                let mut stretches = vec![Stretch::new(); chips.len()];
                for ((stretch, chip), cycles) in stretches.iter_mut().zip(chips).zip(steps) {
                    chip.iter().for_each(|&step| add(stretch, step, None, cycles));
                    for (rounds, sum) in stretch {
                        *sum =
                            *sum / starts.saturating_mul(rounds.map_or(count, |r| r.count) as u64);
                    }
                }
                (slowest(&stretches, count) * starts, 0)
            }
            Segment::Link(links) => {
                let all = link_cycles(system, links) * runs;
                (all, all.total)
            }
            Segment::Loop(count, body) => critical_path(system, steps, body, (runs, *count)),
            Segment::Entry(_, body) => critical_path(system, steps, body, (starts, count)),
        };
        (total, linking) = (total + cycles, linking.saturating_add(in_links));
    }
    (total, linking)
}

/// The cycles of one meeting, given each chip's part in it.
pub(crate) fn link_cycles(system: &System, links: &[&Link]) -> Cycles {
    let target = system.target();
    let (mut reordering, mut moving) = (0, Pod::of(system).link(links));
    for (program, Link { sends, receives }) in system.chips.iter().zip(links) {
        let crossing = sends.iter().fold(Crossing::new(program), |it, sent| it.leaving(&sent.end));
        let crossing = receives.iter().fold(crossing, |it, got| it.entering(got.end, None));
        reordering = crossing.reordering().max(reordering);
        moving = crossing.on_buses().max(moving);
    }
    Cycles::new([reordering, moving, target.sync_cycles as u64, 0])
}

/// Adds a step that runs in `rounds`. An inner loop counts as one step, whatever it holds.
fn add(stretch: &mut Stretch, step: Numbered, rounds: Option<Rounds>, cycles: &[Cycles]) {
    if let StepKind::When { rounds, .. } = *step.kind {
        return step.bodies().flatten().for_each(|step| add(stretch, step, Some(rounds), cycles));
    }
    let cycles = cycles[step.at..=step.last].iter().copied().sum();
    match stretch.last_mut() {
        Some((same, sum)) if *same == rounds => *sum = *sum + cycles,
        _ => stretch.push((rounds, cycles)),
    }
}

/// The sum over `count` rounds of the slowest chip's cycles in each.
fn slowest(stretches: &[Stretch], count: usize) -> Cycles {
    let all = || stretches.iter().flatten().filter_map(|(rounds, _)| *rounds);
    let dense = all().filter(|rounds| rounds.step == 1);
    let mut edges: Vec<_> =
        dense.flat_map(|rounds| [rounds.first, rounds.last() + 1]).chain([0, count]).collect();
    edges.sort_unstable();
    edges.dedup();
    let most = |times: &dyn Fn(Option<Rounds>) -> u64| {
        let sum =
            |chip: &Stretch| chip.iter().map(|&(rounds, cycles)| cycles * times(rounds)).sum();
        stretches.iter().map(sum).max_by_key(|cycles: &Cycles| cycles.total).unwrap_or_default()
    };
    let run = |edges: &[usize]| {
        let is_on = |rounds: Rounds| rounds.step == 1 && rounds.contains(edges[0]);
        most(&|rounds| u64::from(rounds.is_none_or(is_on))) * (edges[1] - edges[0]) as u64
    };
    // Outputs that are streamed only now and then are taken to hold up every chip.
    let rare = most(&|rounds| rounds.filter(|r| r.step > 1).map_or(0, |r| r.count as u64));
    edges.windows(2).map(run).sum::<Cycles>() + rare
}
