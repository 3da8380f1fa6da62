//! The programs of all chips side by side, divided at the steps that they take together.

use poptile_graph::{Result, ensure};

use crate::{Body, Link, Numbered, StepKind, System};

/// A part of a call. No chip starts one before all have finished the one before.
pub(crate) enum Segment<'a> {
    /// For each chip, steps that it runs without waiting for another.
    Apart(Vec<Vec<Numbered<'a>>>),
    /// Each chip's part in one `Link` step.
    Link(Vec<&'a Link>),
    /// A loop that holds a link, with its count and its body.
    Loop(usize, Vec<Segment<'a>>),
    /// An entry, with its name and its body.
    Entry(&'a str, Vec<Segment<'a>>),
}

/// Fails unless all chips have the same links in the same loops.
pub(crate) fn segments(system: &System) -> Result<Vec<Segment<'_>>> {
    align(system.chips.iter().map(|chip| chip.body()).collect())
}

fn align(mut chips: Vec<Body<'_>>) -> Result<Vec<Segment<'_>>> {
    let mut segments = Vec::new();
    loop {
        let (mut apart, mut meeting) = (vec![Vec::new(); chips.len()], Vec::new());
        for (body, steps) in chips.iter_mut().zip(&mut apart) {
            steps.extend(body.clone().take_while(|step| !is_joint(step.kind)));
            meeting.extend(body.nth(steps.len()));
        }
        segments.push(Segment::Apart(apart));
        let Some(first) = meeting.first() else { return Ok(segments) };
        let (mut links, mut bodies) = (Vec::new(), Vec::new());
        for step in &meeting {
            match (first.kind, step.kind) {
                (_, StepKind::Link(link)) => links.push(link),
                (StepKind::Repeat { count: a, .. }, StepKind::Repeat { count: b, .. })
                    if a == b =>
                {
                    bodies.extend(step.bodies())
                }
                (StepKind::Entry { name: a, .. }, StepKind::Entry { name: b, .. }) if a == b => {
                    bodies.extend(step.bodies())
                }
                _ => {}
            }
        }
        let agree = links.len().max(bodies.len()) == chips.len();
        ensure!(agree, "the chips do not agree on the meeting at step {}", first.at);
        segments.push(match first.kind {
            StepKind::Repeat { count, .. } => Segment::Loop(*count, align(bodies)?),
            StepKind::Entry { name, .. } => Segment::Entry(name, align(bodies)?),
            _ => Segment::Link(links),
        });
    }
}

fn is_joint(kind: &StepKind) -> bool {
    matches!(kind, StepKind::Link(_) | StepKind::Entry { .. })
        || kind.bodies().flatten().any(|step| is_joint(&step.kind))
}
