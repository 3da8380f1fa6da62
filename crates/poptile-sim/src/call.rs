//! One call of all chips. They take turns, each running until it needs the others.

#![allow(unsafe_code, reason = "it gives messages the types that their receivers were made for")]

use std::collections::{HashMap, VecDeque};

use poptile_graph::{Error, Result};
use poptile_ipu::{Action, Link};

use crate::member::{Member, Shared};

/// `members` has each chip's replicas in a row.
pub(crate) fn run(members: &mut [Member], shared: &mut Shared) -> Result<()> {
    loop {
        let mut links = Vec::new();
        for replicas in members.chunks_mut(shared.system.replicas) {
            links.extend(until_link(replicas, shared)?);
        }
        if links.is_empty() {
            return Ok(());
        }
        trade(members, &links)?;
        shared.is_storing &= !members[0].is_at_end_of_round();
    }
}

/// Runs the replicas of one chip up to their next link, or to their end.
fn until_link<'a>(replicas: &mut [Member<'a>], shared: &mut Shared) -> Result<Option<&'a Link>> {
    loop {
        // No branch holds a meeting, so they all stop at the same step.
        let mut stop = None;
        for replica in replicas.iter_mut() {
            stop = replica.advance(shared)?;
        }
        match stop {
            Some(Action::Collective(gathering)) => {
                // SAFETY: this is the type of the step's operand.
                let operands = replicas.iter_mut().map(|own| unsafe { own.send(0, &gathering.ty) });
                let results = gathering.op.apply(&operands.collect::<Result<Vec<_>>>()?)?;
                replicas
                    .iter_mut()
                    .zip(results)
                    .try_for_each(|(own, result)| own.resume(&[result]))?;
            }
            Some(Action::Link(link)) => return Ok(Some(link)),
            _ => return Ok(None),
        }
    }
}

/// Carries out one meeting, given each chip's part in it.
fn trade(members: &mut [Member], links: &[&Link]) -> Result<()> {
    let replicas = members.len() / links.len();
    for replica in 0..replicas {
        let mut in_flight: HashMap<_, VecDeque<_>> = HashMap::new();
        for (chip, link) in links.iter().enumerate() {
            for (position, message) in link.sends.iter().enumerate() {
                // SAFETY: this is the type of the step's message.
                let tensor =
                    unsafe { members[chip * replicas + replica].send(position, &message.ty) }?;
                in_flight.entry((chip, message.peer)).or_default().push_back(tensor);
            }
        }
        for (chip, link) in links.iter().enumerate() {
            let arrived =
                link.receives.iter().map(|got| in_flight.get_mut(&(got.peer, chip))?.pop_front());
            let arrived: Option<Vec<_>> = arrived.collect();
            let arrived = arrived.ok_or_else(|| Error::internal("a message was never sent"))?;
            members[chip * replicas + replica].resume(&arrived)?;
        }
    }
    Ok(())
}
