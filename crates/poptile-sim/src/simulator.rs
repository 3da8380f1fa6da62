//! A program with each step prepared for the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use poptile_graph::{Monitor, Result, View};
use poptile_ipu::{Action, Lifetime, Program, VariableId, Verified, lifetimes};
use rayon::prelude::*;

use crate::memory::Geometry;
use crate::route::Receiver;
use crate::vertex::Chain;
use crate::workers::PARALLEL_WORK;

/// A program that is ready to run. It holds no tile memory, so any number of machines can share it.
pub struct Simulator {
    pub(crate) program: Arc<Verified>,
    pub(crate) geometry: Geometry,
    /// One for each of the program's steps.
    pub(crate) steps: Vec<Prepared>,
    pub(crate) partners: Vec<usize>,
    /// For each step, the variables that it is the first and the last to need.
    pub(crate) births: Vec<Vec<VariableId>>,
    pub(crate) deaths: Vec<Vec<VariableId>>,
}

pub(crate) enum Prepared {
    /// One for each delivery of an exchange, one for a stream, or one for each argument and then
    /// each result of a host call that is not empty.
    Copies(Vec<Receiver>),
    /// A compute step, and those fused into it.
    Compute(Chain),
    /// One of those.
    Fused,
    Nothing,
}

impl Simulator {
    /// Resolves every exchange and plans every vertex, so that a call has no such work left.
    pub fn new(program: Arc<Verified>, monitor: &Monitor) -> Result<Simulator> {
        let geometry = Geometry::new(&program.high_water(|_| true));
        let lifetimes = lifetimes(&program);
        let (total, done) = (program.steps.len(), AtomicUsize::new(0));
        let step = |at| {
            monitor.report("resolve", done.fetch_add(1, Ordering::Relaxed), total)?;
            Ok(prepare(&program, at, &lifetimes, geometry.pitch))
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
        Ok(Simulator { geometry, steps, partners: program.partners(), births, deaths, program })
    }

    /// The program.
    pub fn program(&self) -> &Verified {
        &self.program
    }

    /// Whether any step is worth several threads.
    pub(crate) fn is_parallel(&self) -> bool {
        self.steps
            .iter()
            .any(|step| matches!(step, Prepared::Compute(v) if v.work() >= PARALLEL_WORK))
    }
}

fn prepare(program: &Program, at: usize, lifetimes: &[Option<Lifetime>], pitch: usize) -> Prepared {
    match &program.steps[at].action {
        Action::Exchange(deliveries) => Prepared::Copies(
            deliveries.iter().map(|d| Receiver::delivery(program, d, pitch)).collect(),
        ),
        Action::StreamIn { to, mapping, .. } => {
            Prepared::Copies(vec![Receiver::stream(&program[*to], mapping, false, pitch)])
        }
        Action::StreamOut { transfer, .. } => Prepared::Copies(vec![Receiver::stream(
            &program[transfer.from],
            &transfer.mapping,
            true,
            pitch,
        )]),
        Action::HostCall(call) => {
            let sent = call.arguments.iter().filter_map(|(_, transfer)| transfer.as_ref());
            let sent = sent.map(|t| Receiver::stream(&program[t.from], &t.mapping, true, pitch));
            let received = call.results.iter().filter_map(|(ty, to)| {
                Some(Receiver::stream(
                    &program[(*to)?],
                    &View::contiguous(&ty.shape).copy_out(),
                    false,
                    pitch,
                ))
            });
            Prepared::Copies(sent.chain(received).collect())
        }
        Action::Compute(compute) if compute.is_fused => Prepared::Fused,
        Action::Compute(_) => Prepared::Compute(chain(program, at, lifetimes)),
        Action::Take(_) | Action::Put(_) | Action::Check { .. } | Action::Call { .. } => {
            Prepared::Nothing
        }
        Action::Repeat { .. } | Action::If { .. } | Action::Else | Action::End => Prepared::Nothing,
    }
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
    Chain::new(program, &computes, late)
}
