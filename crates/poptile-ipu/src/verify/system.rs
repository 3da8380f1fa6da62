//! Checks of what chips share: ports and meetings.

use poptile_graph::{Result, TensorType, ensure, invalid};

use crate::{Action, Link, Program, System};

/// The most replicas.
const MAX_REPLICAS: usize = 1 << 12;

pub(super) fn check_counts(system: &System) -> Result<()> {
    let System { inputs, outputs, updated_inputs, replicas, sharded, chips } = system;
    ensure!(!chips.is_empty(), "there is no chip");
    ensure!((1..=MAX_REPLICAS).contains(replicas), "there must be 1 to {MAX_REPLICAS} replicas");
    ensure!(chips.iter().all(|chip| chip.target == *system.target()), "the chips differ in kind");
    [inputs, outputs, sharded].into_iter().flatten().try_for_each(|port| port.ty.check_limits())?;
    let are_ports =
        updated_inputs.len() <= outputs.len() && updated_inputs.iter().all(|&i| i < inputs.len());
    ensure!(are_ports, "an updated input has no port");
    Ok(())
}

/// Each chip's steps must be well-formed.
pub(super) fn check_sharing(system: &System) -> Result<()> {
    let mut streams = vec![0; system.outputs.len()];
    for step in system.chips.iter().flat_map(|chip| &chip.steps) {
        if let Action::StreamOut { output, .. } = step.action {
            streams[output] += 1;
        }
    }
    for (port, streams) in system.outputs.iter().zip(streams) {
        let wanted = usize::from(port.ty.elements() > 0);
        ensure!(streams == wanted, "the output `{}` has {streams} streams", port.name);
    }

    let meetings = |chip| {
        Program::meetings(chip).into_iter().map(|at| &chip.steps[at].action).collect::<Vec<_>>()
    };
    let meetings: Vec<_> = system.chips.iter().map(meetings).collect();
    ensure!(meetings.iter().all(|own| own.len() == meetings[0].len()), "a chip misses a meeting");
    for (position, first) in meetings[0].iter().enumerate() {
        let mut links = Vec::new();
        for own in &meetings {
            match (first, own[position]) {
                (Action::Link(_), Action::Link(link)) => links.push(link),
                (Action::Repeat { count: a }, Action::Repeat { count: b }) if a == b => {}
                (Action::End, Action::End) => {}
                _ => return Err(invalid!("the chips do not agree on meeting {position}")),
            }
        }
        check_messages(&links).map_err(|error| error.context(format!("meeting {position}")))?;
    }
    Ok(())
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
