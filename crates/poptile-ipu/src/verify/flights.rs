//! Checks of the transfers that run beside computing. A variable that one of them fills or empties
//! is in flight, and no other step may use it.

use std::collections::{BTreeMap, HashMap};

use poptile_graph::{Result, ensure, invalid};

use crate::{Body, Lifetime, Numbered, Program, StepKind, VariableId, lifetimes};

#[derive(Clone, Copy, PartialEq)]
enum Way {
    In,
    Out,
}

/// The variables that may be in flight at some point, whichever path has led there.
type Flights = BTreeMap<VariableId, Way>;

/// The program's steps must be well-formed.
pub(super) fn check(program: &Program) -> Result<()> {
    let mut sources = HashMap::new();
    for Numbered { kind, .. } in program.walk() {
        match *kind {
            StepKind::StreamIn { to, .. } => sources.entry(to).or_insert_with(Vec::new).push(None),
            StepKind::Load { from, to, .. } => {
                sources.entry(to).or_default().push(Some(from.remote))
            }
            _ => {}
        }
    }
    let (checker, mut flights) =
        (Checker { program, sources, lifetimes: lifetimes(program) }, Flights::new());
    checker.body(program.body(), &mut flights)?;
    match flights.into_iter().find(|&(_, way)| way == Way::Out) {
        Some((id, _)) => Err(invalid!("%{} is in flight when the call ends", program[id].name)),
        None => Ok(()),
    }
}

struct Checker<'a> {
    program: &'a Program,
    /// What fills each variable from outside: a tensor of streaming memory, or else the host.
    sources: HashMap<VariableId, Vec<Option<usize>>>,
    lifetimes: Vec<Option<Lifetime>>,
}

impl Checker<'_> {
    fn body(&self, body: Body, flights: &mut Flights) -> Result<()> {
        for step in body {
            self.step(step.kind, flights)
                .map_err(|error| error.context(format!("step {}", step.at)).at(step.location))?;
            self.bodies(step, flights)?;
        }
        Ok(())
    }

    fn bodies(&self, step: Numbered, flights: &mut Flights) -> Result<()> {
        match step.kind {
            StepKind::Repeat { .. } | StepKind::While { .. } => loop {
                let mut before = flights.clone();
                step.bodies().try_for_each(|body| self.body(body, flights))?;
                // A variable that is born in the loop has no memory between two rounds.
                let is_new =
                    |id: &&VariableId| self.lifetimes[id.0].is_some_and(|it| it.first > step.at);
                if let Some(&id) = flights.keys().find(is_new) {
                    return Err(invalid!(
                        "%{} is in flight when its round ends",
                        self.program[id].name
                    ));
                }
                // The condition is read again.
                self.step(step.kind, flights)?;
                let has_grown = self.join(&mut before, flights)?;
                // A `While` may end before any round.
                if has_grown || matches!(step.kind, StepKind::While { .. }) {
                    *flights = before;
                }
                if !has_grown {
                    return Ok(());
                }
            },
            StepKind::If { .. } | StepKind::When { .. } => {
                // The second side of a `When` is empty.
                let mut other = flights.clone();
                let mut sides = step.bodies().zip([&mut *flights, &mut other]);
                sides.try_for_each(|(body, flights)| self.body(body, flights))?;
                drop(sides);
                self.join(flights, &other).map(drop)
            }
            _ => step.bodies().try_for_each(|body| self.body(body, flights)),
        }
    }

    /// Adds the flights of another path, and tells whether any is new.
    fn join(&self, flights: &mut Flights, others: &Flights) -> Result<bool> {
        let known = flights.len();
        for (&id, &way) in others {
            let agrees = *flights.entry(id).or_insert(way) == way;
            ensure!(agrees, "%{} may be in flight in either direction", self.program[id].name);
        }
        Ok(flights.len() > known)
    }

    fn step(&self, kind: &StepKind, flights: &mut Flights) -> Result<()> {
        let program = self.program;
        let landing = match *kind {
            StepKind::StreamIn { to, .. } | StepKind::Load { to, .. } => Some((to, Way::In)),
            StepKind::Drain(from) => Some((from, Way::Out)),
            _ => None,
        };
        flights.retain(|&id, &mut way| Some((id, way)) != landing);
        for id in kind.reads().into_iter().chain(kind.writes()) {
            ensure!(
                !flights.contains_key(&id),
                "%{} is used while it is in flight",
                program[id].name
            );
        }
        match kind {
            &StepKind::Prefetch(to) => {
                let has_one_source = self.sources.get(&to).is_some_and(|all| all.len() == 1);
                let is_buffer = has_one_source && program.is_on_io_tiles(to);
                ensure!(is_buffer, "%{} is no buffer of one stream or load", program[to].name);
                flights.insert(to, Way::In);
            }
            StepKind::StreamOut { transfer, .. } if program.is_on_io_tiles(transfer.from) => {
                flights.insert(transfer.from, Way::Out);
            }
            StepKind::Store { to, .. } => {
                let loads =
                    |id| self.sources.get(id).is_some_and(|it| it.contains(&Some(to.remote)));
                let name = &program.remotes[to.remote].name;
                ensure!(
                    !flights.keys().any(loads),
                    "remote.{name} is stored while it is in flight"
                );
            }
            StepKind::Compute(compute) => {
                ensure!(!program.is_on_io_tiles(compute.output), "an IO tile computes");
            }
            _ => {}
        }
        Ok(())
    }
}
