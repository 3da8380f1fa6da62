//! Checks of what chips share: ports and meetings.

use poptile_graph::{Result, TensorType, ensure};

use crate::lockstep::{Segment, segments};
use crate::{Link, MAX_REPLICAS, Program, StepKind, System};

pub(super) fn check_counts(system: &System) -> Result<()> {
    let System { inputs, outputs, updated_inputs, replicas, sharded, chips, .. } = system;
    ensure!(!chips.is_empty(), "there is no chip");
    ensure!((1..=MAX_REPLICAS).contains(replicas), "there must be 1 to {MAX_REPLICAS} replicas");
    let mut groups = system.weight_groups.values().chain([&system.input_group]);
    groups.try_for_each(|group| group.check(*replicas))?;
    let is_shared = system.input_group.size > 1;
    ensure!(!is_shared || updated_inputs.is_empty(), "replicas change an input that they share");
    ensure!(chips.iter().all(|chip| chip.target == *system.target()), "the chips differ in kind");
    [inputs, outputs, sharded].into_iter().flatten().try_for_each(|port| port.ty.check_limits())?;
    let are_ports =
        updated_inputs.len() <= outputs.len() && updated_inputs.iter().all(|&i| i < inputs.len());
    let has_entries = system.entries().next().is_some();
    ensure!(!has_entries || updated_inputs.is_empty(), "an entry changes an input in place");
    ensure!(are_ports, "an updated input has no port");
    Ok(())
}

/// Each chip's steps must be well-formed.
pub(super) fn check_sharing(system: &System) -> Result<()> {
    let mut streams = vec![0; system.outputs.len()];
    for step in system.chips.iter().flat_map(Program::walk) {
        if let StepKind::StreamOut { output, .. } = *step.kind {
            streams[output] += 1;
        }
    }
    for (port, streams) in system.outputs.iter().zip(streams) {
        let wanted = usize::from(port.ty.elements() > 0);
        ensure!(streams == wanted, "the output `{}` has {streams} streams", port.name);
    }
    check_links(&segments(system)?)
}

fn check_links(segments: &[Segment]) -> Result<()> {
    segments.iter().try_for_each(|segment| match segment {
        Segment::Apart(_) => Ok(()),
        Segment::Link(links) => check_messages(links),
        Segment::Loop(_, body) | Segment::Entry(_, body) => check_links(body),
    })
}

fn check_messages(links: &[&Link]) -> Result<()> {
    let [mut sent, mut received] = <[Vec<(usize, usize, &TensorType)>; 2]>::default();
    for (chip, Link { sends, receives }) in links.iter().enumerate() {
        sent.extend(sends.iter().map(|message| (chip, message.peer, &message.ty)));
        received.extend(receives.iter().map(|message| (message.peer, chip, &message.ty)));
    }
    [&mut sent, &mut received]
        .into_iter()
        .for_each(|all| all.sort_by_key(|&(from, to, _)| (from, to)));
    ensure!(sent == received, "what the chips send is not what they receive");
    Ok(())
}
