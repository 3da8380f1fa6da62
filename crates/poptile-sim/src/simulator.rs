//! Programs with each step prepared for the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use poptile_graph::{Error, Monitor, Result, View};
use poptile_ipu::{Action, Lifetime, Program, Transfer, VariableId, Verified, lifetimes};
use rayon::prelude::*;

use crate::grid::Grid;
use crate::memory::Geometry;
use crate::route::Receiver;
use crate::vertex::Chain;
use crate::workers::PARALLEL_WORK;

/// The plan of a vertex has tables that grow with its blocks.
const LARGEST_BLOCK: usize = 1 << 28;

/// Programs that are ready to run. They hold no tile memory, so any number of machines can share
/// them.
pub struct Simulator {
    pub(crate) system: Arc<Verified>,
    pub(crate) chips: Vec<Resolved>,
    /// Whether any step is worth several threads.
    pub(crate) is_parallel: bool,
}

/// What the host has worked out of one chip's program.
pub(crate) struct Resolved {
    pub(crate) geometry: Geometry,
    /// One for each of the program's steps.
    pub(crate) steps: Vec<Prepared>,
    pub(crate) partners: Vec<usize>,
    /// For each step, the variables that it is the first and the last to need.
    pub(crate) births: Vec<Vec<VariableId>>,
    pub(crate) deaths: Vec<Vec<VariableId>>,
    /// For each step, whether it stores a weight outside a pipeline; for an `End`, whether its loop
    /// does.
    pub(crate) stores: Vec<bool>,
}

pub(crate) enum Prepared {
    /// One for each delivery of an exchange, one for a stream, or one for each argument and then
    /// each result of a host call, a link or a collective that is not empty.
    Copies(Vec<Receiver>),
    /// A compute step, and those fused into it.
    Compute(Chain),
    /// One of those.
    Fused,
    Nothing,
}

impl Simulator {
    /// Resolves every exchange and plans every vertex, so that a call has no such work left.
    pub fn new(system: Arc<Verified>, monitor: &Monitor) -> Result<Simulator> {
        let chips = system.chips.iter().map(|program| Resolved::new(program, monitor));
        let chips: Vec<_> = chips.collect::<Result<_>>()?;
        let is_large =
            |step: &Prepared| matches!(step, Prepared::Compute(v) if v.work() >= PARALLEL_WORK);
        let is_parallel = chips.iter().flat_map(|chip| &chip.steps).any(is_large);
        Ok(Simulator { system, chips, is_parallel })
    }

    /// The programs.
    pub fn system(&self) -> &Verified {
        &self.system
    }
}

impl Resolved {
    fn new(program: &Program, monitor: &Monitor) -> Result<Resolved> {
        if let Some(large) = program.variables.iter().find(|x| x.bytes_per_tile() > LARGEST_BLOCK) {
            let (name, bytes) = (&large.name, large.bytes_per_tile());
            let why = format!("`{name}` has {bytes} bytes on a tile; at most 2^28 are simulated");
            return Err(Error::limit(why).at(&large.location));
        }
        let geometry = Geometry::new(&program.high_water(|_| true));
        let lifetimes = lifetimes(program);
        let (total, done) = (program.steps.len(), AtomicUsize::new(0));
        let step = |at| {
            monitor.report("resolve", done.fetch_add(1, Ordering::Relaxed), total)?;
            prepare(program, at, &lifetimes, geometry.pitch)
                .map_err(|error| error.or_at(&program.steps[at].location))
        };
        let steps = (0..total).into_par_iter().with_min_len(16).map(step).collect::<Result<_>>()?;

        let mut births = vec![Vec::new(); program.steps.len()];
        let mut deaths = births.clone();
        for (id, lifetime) in
            lifetimes.iter().enumerate().filter_map(|(id, life)| Some((id, (*life)?)))
        {
            births[lifetime.first].push(VariableId(id));
            deaths[lifetime.last].push(VariableId(id));
        }
        for (at, step) in program.steps.iter().enumerate() {
            // Memory that is handed from an input to the output is never dead.
            if let Some([input, output]) = program.overwritten(&step.action) {
                births[at].retain(|&id| id != output);
                deaths[at].retain(|&id| id != input);
            }
        }
        let partners = program.partners();
        Ok(Resolved {
            geometry,
            steps,
            stores: stores(program, &partners),
            partners,
            births,
            deaths,
        })
    }
}

fn stores(program: &Program, partners: &[usize]) -> Vec<bool> {
    let (mut stores, mut staged_until, mut latest) = (Vec::new(), 0, None);
    for (at, action) in program.steps.iter().map(|step| &step.action).enumerate() {
        let is_store = match action {
            Action::Store { to, .. } => program.remotes[to.remote].is_weight,
            _ => action.writes().iter().any(|&id| program[id].is_resident()),
        };
        if let Action::When(_) = action {
            staged_until = partners[at].max(staged_until);
        }
        latest = (is_store && at >= staged_until).then_some(at).or(latest);
        let closes = matches!(action, Action::End).then(|| &program.steps[partners[at]].action);
        let ends_round =
            matches!(closes, Some(Action::Repeat { .. })) && latest > Some(partners[at]);
        stores.push(latest == Some(at) || ends_round);
    }
    stores
}

fn prepare(
    program: &Program,
    at: usize,
    lifetimes: &[Option<Lifetime>],
    pitch: usize,
) -> Result<Prepared> {
    let out = |sent: &Transfer| Receiver::stream(&program[sent.from], &sent.mapping, true, pitch);
    let whole = |to: VariableId| {
        let mapping = View::contiguous(&program[to].ty.shape).copy_out();
        Receiver::stream(&program[to], &mapping, false, pitch)
    };
    fn copies(receivers: impl IntoIterator<Item = Result<Receiver>>) -> Result<Prepared> {
        receivers.into_iter().collect::<Result<_>>().map(Prepared::Copies)
    }
    Ok(match &program.steps[at].action {
        Action::Exchange(deliveries) => {
            copies(deliveries.iter().map(|d| Receiver::delivery(program, d, pitch)))?
        }
        Action::StreamIn { to, mapping, .. } | Action::Load { to, mapping, .. } => {
            copies([Receiver::stream(&program[*to], mapping, false, pitch)])?
        }
        Action::StreamOut { transfer, .. } | Action::Store { transfer, .. } => {
            copies([out(transfer)])?
        }
        Action::HostCall(call) => {
            let sent = call.arguments.iter().filter_map(|(_, transfer)| transfer.as_ref());
            let received = call.results.iter().filter_map(|(_, to)| *to);
            copies(sent.map(out).chain(received.map(whole)))?
        }
        Action::Link(link) => {
            let sent = link.sends.iter().map(|message| out(&message.end));
            copies(sent.chain(link.receives.iter().map(|got| whole(got.end))))?
        }
        Action::Collective(gathering) => copies([out(&gathering.from), whole(gathering.to)])?,
        Action::Compute(compute) if compute.is_fused => Prepared::Fused,
        Action::Compute(_) => Prepared::Compute(chain(program, at, lifetimes)),
        Action::Take(_) | Action::Put(_) | Action::Check { .. } | Action::Call { .. } => {
            Prepared::Nothing
        }
        Action::Repeat { .. }
        | Action::When(_)
        | Action::If { .. }
        | Action::Else
        | Action::End => Prepared::Nothing,
    })
}

fn chain(program: &Program, at: usize, lifetimes: &[Option<Lifetime>]) -> Chain {
    let fused = program.steps[at + 1..].iter().take_while(|step| step.action.is_fused()).count();
    let computes = program.steps[at..=at + fused].iter().filter_map(|step| match &step.action {
        Action::Compute(compute) => Some(compute),
        _ => None,
    });
    let computes: Vec<_> = computes.collect();
    // A variable can be received tile by tile if it lives only until one of these steps reads it,
    // and no tile's output overwrites what another tile has yet to receive.
    let late = |id: VariableId, stage: usize| {
        let before = at.checked_sub(1)?;
        let Action::Exchange(deliveries) = &program.steps[before].action else { return None };
        let position = deliveries.iter().position(|delivery| delivery.to == id)?;
        let mut sources = deliveries[position].transfers.iter().map(|t| &program[t.from]);
        let is_safe =
            !sources.any(|source| computes.iter().any(|c| source.overlaps(&program[c.output])));
        let is_alone = !computes[..stage].iter().any(|earlier| earlier.inputs.contains(&id));
        let is_brief = lifetimes[id.0] == Some(Lifetime { first: before, last: at + stage });
        (is_safe && is_alone && is_brief).then_some(position)
    };
    let before = program.steps[..at].last().map(|step| &step.action);
    Chain::new(program, &computes, Grid::new(program, computes[0], before), late)
}
