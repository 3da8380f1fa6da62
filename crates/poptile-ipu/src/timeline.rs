//! How long chips take together. Between two meetings, all wait for the slowest.

use crate::{Action, Cycles, Program, Rounds, System, cost};

/// What one chip does between two meetings: for each run of steps, the rounds that it is limited
/// to, and its cycles each time.
type Stretch = Vec<(Option<Rounds>, Cycles)>;

/// The cycles of one call, and the part of them that is in `Link` steps.
///
/// `steps` has, for each chip, the cycles of each of its steps over the whole call.
pub(crate) fn critical_path(system: &System, steps: &[&[Cycles]]) -> (Cycles, u64) {
    let meetings: Vec<_> = system.chips.iter().map(Program::meetings).collect();
    let (mut total, mut linking) = (Cycles::default(), 0u64);
    // The count of each shared loop that we are in.
    let mut loops: Vec<u64> = Vec::new();
    for meeting in 0..=meetings[0].len() {
        let count = loops.last().copied().unwrap_or(1);
        let outer = loops.iter().rev().skip(1).copied().fold(1, u64::saturating_mul);
        let stretch = |((chip, own), cycles): ((&Program, &Vec<usize>), &&[Cycles])| {
            let start = meeting.checked_sub(1).map_or(0, |before| own[before] + 1);
            let end = own.get(meeting).copied().unwrap_or(chip.steps.len());
            stretch(chip, start..end, cycles, outer, count)
        };
        let stretches: Vec<_> =
            system.chips.iter().zip(&meetings).zip(steps).map(stretch).collect();
        total = total + slowest(&stretches, count as usize) * outer;

        let actions = system.chips.iter().zip(&meetings);
        let actions: Vec<_> = actions
            .filter_map(|(chip, own)| Some(&chip.steps[*own.get(meeting)?].action))
            .collect();
        match actions.first() {
            Some(Action::Repeat { count }) => loops.push(*count as u64),
            Some(Action::Link(_)) => {
                let links = actions.iter().filter_map(|action| match action {
                    Action::Link(link) => Some(link),
                    _ => None,
                });
                let crossing = cost::link(system.target(), &links.collect::<Vec<_>>());
                let once = Cycles::new([0, crossing, system.target().sync_cycles as u64, 0]);
                let all = once * count.saturating_mul(outer);
                (total, linking) = (total + all, linking.saturating_add(all.total));
            }
            _ => drop(loops.pop()),
        }
    }
    (total, linking)
}

/// The steps `range`, in a loop of `count` rounds that itself runs `outer` times.
fn stretch(
    chip: &Program,
    range: std::ops::Range<usize>,
    cycles: &[Cycles],
    outer: u64,
    count: u64,
) -> Stretch {
    let (mut runs, mut open) = (Stretch::new(), Vec::new());
    for (step, &cycles) in chip.steps[range.clone()].iter().zip(&cycles[range]) {
        // The rounds of a loop within the stretch are that loop's own business.
        let (mut rounds, is_nested) = open.last().copied().unwrap_or((None, false));
        match runs.last_mut() {
            Some((same, sum)) if *same == rounds => *sum = *sum + cycles,
            _ => runs.push((rounds, cycles)),
        }
        if matches!(step.action, Action::Else | Action::End) {
            open.pop();
        }
        if let (Action::When(own), false) = (&step.action, is_nested) {
            rounds = Some(*own);
        }
        if step.action.opens() {
            open.push((rounds, is_nested || matches!(step.action, Action::Repeat { .. })));
        }
    }
    let times = |rounds: Option<Rounds>| rounds.map_or(count, |own| own.count as u64);
    runs.into_iter()
        .map(|(rounds, sum)| (rounds, sum / times(rounds).saturating_mul(outer)))
        .collect()
}

/// The sum over `count` rounds of the slowest chip's cycles in each.
fn slowest(stretches: &[Stretch], count: usize) -> Cycles {
    let all = || stretches.iter().flatten().filter_map(|(rounds, _)| *rounds);
    let dense = all().filter(|rounds| rounds.step == 1);
    let mut edges: Vec<_> =
        dense.flat_map(|own| [own.first, own.last() + 1]).chain([0, count]).collect();
    edges.sort_unstable();
    edges.dedup();
    let most = |times: &dyn Fn(Option<Rounds>) -> u64| {
        let sum = |own: &Stretch| own.iter().map(|&(rounds, cycles)| cycles * times(rounds)).sum();
        stretches.iter().map(sum).max_by_key(|cycles: &Cycles| cycles.total).unwrap_or_default()
    };
    let run = |edges: &[usize]| {
        let is_on = |own: Rounds| own.step == 1 && own.contains(edges[0]);
        most(&|rounds| u64::from(rounds.is_none_or(is_on))) * (edges[1] - edges[0]) as u64
    };
    // Outputs that are streamed only now and then are taken to hold up every chip.
    let rare = most(&|rounds| rounds.filter(|own| own.step > 1).map_or(0, |own| own.count as u64));
    edges.windows(2).map(run).sum::<Cycles>() + rare
}
