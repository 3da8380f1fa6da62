//! Programs with each step prepared for the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use poptile_graph::{Error, Mapping, Monitor, Result, View};
use poptile_ipu::{
    Body, Lifetime, Numbered, Program, StepKind, Transfer, VariableId, Verified, lifetimes,
};
use rayon::prelude::*;

use crate::grid::Grid;
use crate::memory::Geometry;
use crate::route::Receiver;
use crate::vertex::Chain;
use crate::workers::PARALLEL_WORK;

/// A vertex's prepared kernel has tables that grow with its blocks.
const LARGEST_BLOCK: usize = 1 << 28;

/// Programs that are ready to run. They hold no tile memory, so any number of machines can share
/// them.
pub struct Simulator {
    pub(crate) system: Arc<Verified>,
    pub(crate) chips: Vec<Resolved>,
    /// Whether any step is worth several threads.
    pub(crate) is_parallel: bool,
}

/// The tables that the host has computed for one chip's program.
pub(crate) struct Resolved {
    pub(crate) geometry: Geometry,
    /// By step number, as are the lists below.
    pub(crate) steps: Vec<Prepared>,
    /// For each step, the variables that it is the first and the last to need.
    pub(crate) births: Vec<Vec<VariableId>>,
    pub(crate) deaths: Vec<Vec<VariableId>>,
    /// For each step, whether it stores a weight outside a pipeline. For the end of a loop, whether
    /// any step in the loop does.
    pub(crate) stores: Vec<bool>,
}

pub(crate) enum Prepared {
    /// One for each delivery of an exchange, one for a stream, or one for each argument and then
    /// each result of a host call, a link, a pass or a collective that is not empty.
    Copies(Vec<Receiver>),
    /// A compute step, and those fused into it.
    Compute(Chain),
    /// The numbers of the ends of a step's first and last bodies, which a run may jump to.
    Bodies { first_end: usize, last: usize },
    /// A step that needs no tables, or is fused into an earlier one.
    Nothing,
}

impl Simulator {
    /// Resolves every exchange and prepares every vertex, so that a call has no such work left.
    pub fn new(system: Arc<Verified>, monitor: &Monitor) -> Result<Simulator> {
        Simulator::ensure_blocks_fit(&system)?;
        let chips = system.chips.iter().map(|program| Resolved::new(program, monitor));
        let chips: Vec<_> = chips.collect::<Result<_>>()?;
        let is_large =
            |step: &Prepared| matches!(step, Prepared::Compute(v) if v.work() >= PARALLEL_WORK);
        let is_parallel = chips.iter().flat_map(|chip| &chip.steps).any(is_large);
        Ok(Simulator { system, chips, is_parallel })
    }

    /// Refuses programs whose blocks are too large to simulate, without preparing anything.
    pub fn ensure_blocks_fit(system: &Verified) -> Result<()> {
        let mut variables = system.chips.iter().flat_map(|program| &program.variables);
        let Some(large) = variables.find(|x| x.bytes_per_tile() > LARGEST_BLOCK) else {
            return Ok(());
        };
        let (name, bytes) = (&large.name, large.bytes_per_tile());
        let why = format!("`{name}` has {bytes} bytes on a tile; at most 2^28 are simulated");
        Err(Error::limit(why).at(&large.location))
    }

    /// The programs.
    pub fn system(&self) -> &Verified {
        &self.system
    }
}

impl Resolved {
    fn new(program: &Program, monitor: &Monitor) -> Result<Resolved> {
        let geometry = Geometry::new(&program.high_water(|_| true));
        let lifetimes = lifetimes(program);
        let numbered = program.by_number();
        let (total, done) = (numbered.len(), AtomicUsize::new(0));
        let step = |at: usize| {
            monitor.report("resolve", done.fetch_add(1, Ordering::Relaxed), total)?;
            prepare(program, &numbered, at, &lifetimes, geometry.pitch)
                .map_err(|error| error.or_at(numbered[at].location))
        };
        let steps = (0..total).into_par_iter().with_min_len(16).map(step).collect::<Result<_>>()?;

        let mut births = vec![Vec::new(); total];
        let mut deaths = births.clone();
        for (id, lifetime) in
            lifetimes.iter().enumerate().filter_map(|(id, life)| Some((id, (*life)?)))
        {
            births[lifetime.first].push(VariableId(id));
            deaths[lifetime.last].push(VariableId(id));
        }
        for &Numbered { at, kind, .. } in &numbered {
            // Memory that is handed from an input to the output is never dead.
            if let Some([input, output]) = program.overwritten(kind) {
                births[at].retain(|&id| id != output);
                deaths[at].retain(|&id| id != input);
            }
        }
        let mut stores = vec![false; total];
        mark_stores(&mut stores, program, program.body());
        Ok(Resolved { geometry, steps, births, deaths, stores })
    }
}

/// Fills in [`Resolved::stores`] for `body`.
fn mark_stores(stores: &mut [bool], program: &Program, body: Body) {
    for step in body.filter(|step| !matches!(step.kind, StepKind::When { .. })) {
        stores[step.at] = match step.kind {
            StepKind::Store { to, .. } => program.remotes[to.remote].is_weight,
            kind => kind.writes().iter().any(|&id| program[id].is_resident()),
        };
        step.bodies().for_each(|body| mark_stores(stores, program, body));
        if let StepKind::Repeat { .. } = step.kind {
            stores[step.last] = stores[step.at..step.last].contains(&true);
        }
    }
}

fn prepare(
    program: &Program,
    steps: &[Numbered],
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
    let kind = steps[at].kind;
    Ok(match kind {
        StepKind::Exchange(deliveries) => {
            copies(deliveries.iter().map(|d| Receiver::delivery(program, d, pitch)))?
        }
        // The interpreter finds where a run of streaming memory starts.
        StepKind::StreamIn { to, mapping, .. } | StepKind::Load { to, mapping, .. } => {
            let run = Mapping { from: 0, ..mapping.clone() };
            copies([Receiver::stream(&program[*to], &run, false, pitch)])?
        }
        StepKind::Store { transfer: Transfer { from, mapping }, .. } => {
            copies([out(&Transfer { from: *from, mapping: Mapping { to: 0, ..mapping.clone() } })])?
        }
        StepKind::StreamOut { .. }
        | StepKind::HostCall(_)
        | StepKind::Link(_)
        | StepKind::Pass(_)
        | StepKind::Collective(_) => {
            let (sent, received) = (kind.transfers().into_iter(), kind.writes().into_iter());
            copies(sent.map(out).chain(received.map(whole)))?
        }
        StepKind::Compute(compute) if compute.is_fused => Prepared::Nothing,
        StepKind::Compute(_) => Prepared::Compute(chain(program, steps, at, lifetimes)),
        StepKind::Take(_) | StepKind::Put(_) | StepKind::Check { .. } => Prepared::Nothing,
        StepKind::Prefetch(_) | StepKind::Drain(_) => Prepared::Nothing,
        StepKind::Repeat { .. }
        | StepKind::While { .. }
        | StepKind::When { .. }
        | StepKind::Call { .. }
        | StepKind::Entry { .. }
        | StepKind::If { .. } => {
            let first_end = steps[at].bodies().next().map_or(at, |body| body.numbers().end);
            Prepared::Bodies { first_end, last: steps[at].last }
        }
    })
}

fn chain(
    program: &Program,
    steps: &[Numbered],
    at: usize,
    lifetimes: &[Option<Lifetime>],
) -> Chain {
    let fused = steps[at + 1..].iter().take_while(|step| step.kind.is_fused()).count();
    let computes = steps[at..=at + fused].iter().filter_map(|step| match step.kind {
        StepKind::Compute(compute) => Some(compute),
        _ => None,
    });
    let computes: Vec<_> = computes.collect();
    // A variable can be received tile by tile if it lives only until one of these steps reads it,
    // and no tile's output overwrites what another tile has yet to receive.
    let late = |id: VariableId, stage: usize| {
        let before = at.checked_sub(1)?;
        let StepKind::Exchange(deliveries) = steps[before].kind else { return None };
        let position = deliveries.iter().position(|delivery| delivery.to == id)?;
        let mut sources = deliveries[position].transfers.iter().map(|t| &program[t.from]);
        let is_safe =
            !sources.any(|source| computes.iter().any(|c| source.overlaps(&program[c.output])));
        let is_alone = !computes[..stage].iter().any(|x| x.inputs.contains(&id) || x.output == id);
        let is_brief = lifetimes[id.0] == Some(Lifetime { first: before, last: at + stage });
        (is_safe && is_alone && is_brief).then_some(position)
    };
    let before = steps[..at].last().map(|step| step.kind);
    Chain::new(program, &computes, Grid::new(program, computes[0], before), late)
}
