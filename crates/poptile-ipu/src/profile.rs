//! The cycles and memory of a program, per step, op and tile.

use std::collections::HashMap;
use std::fmt::Write;

use poptile_graph::text::{Name, Style};
use poptile_graph::{Location, Mapping};
use poptile_kernels::Kernel;
use serde::Serialize;

use crate::clock::overlapped;
use crate::cost::{Crossing, Pod};
use crate::lockstep::{Segment, segments};
use crate::runs::{Counter, Decisions, LoopProfile, loops};
use crate::timeline::critical_path;
use crate::{
    CollectiveCall, Cycles, HostCall, Link, Pass, Program, RemoteSlot, StepKind, System, Transfer,
    cost,
};

/// What one call costs.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Of the whole call. A branch counts with its costlier side, and chips with the slowest. Each
    /// [`LoopProfile`] says how many of its rounds count.
    pub cycles: Cycles,
    /// If the chips hold several entries, the name and the cycles of each. All else is then of one run
    /// of each.
    pub entries: Vec<(String, Cycles)>,
    /// The part of those in which chips meet and trade tensors.
    pub link_cycles: u64,
    /// Of each op in each layer, chip by chip, in the order that they first run.
    pub ops: Vec<OpProfile>,
    /// Of one replica.
    pub memory: Memory,
    /// Of each chip of one replica.
    pub chips: Vec<ChipProfile>,
}

/// One chip's part in a call.
#[derive(Clone, Debug)]
pub struct ChipProfile {
    /// Of all its steps but links.
    pub cycles: Cycles,
    /// By step number, the cycles of all the step's runs, without those of the steps that it holds.
    pub steps: Vec<Cycles>,
    /// By step number, how often the step runs.
    pub runs: Vec<u64>,
    /// Of its tiles.
    pub memory: Memory,
    /// The bytes that each tile needs.
    pub tile_bytes: Vec<usize>,
    /// What enters and leaves it.
    pub traffic: Traffic,
    /// The cycles that its products would take at the peak rate of all its tiles.
    pub peak_cycles: f64,
    /// Its loops that end on a value, in the order of the program.
    pub loops: Vec<LoopProfile>,
}

/// What enters and leaves one chip in a call, apart from the host's streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Traffic {
    /// To other chips and replicas.
    pub link_bytes_sent: u64,
    /// From them.
    pub link_bytes_received: u64,
    /// Loaded from streaming memory, and stored there.
    pub streamed_bytes: u64,
    /// The cycles that this takes.
    pub streaming_cycles: u64,
}

/// Tile memory: variables with the gaps between them, code, exchange tables and stacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// On the fullest tile.
    pub max_tile_bytes: usize,
    /// On all tiles together.
    pub total_bytes: usize,
    /// The part of the fullest tile that is an estimate for code, exchange tables and stacks.
    pub overhead_tile_bytes: usize,
    /// What each tile has.
    pub available_tile_bytes: usize,
}

/// What one op of one layer costs. Ops that were fused count under the last of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OpProfile {
    /// Its name in the `ir` stage.
    pub op: String,
    /// The module path; empty for the top module.
    pub scope: String,
    /// The file and line, if the front end gave them.
    pub source: Option<String>,
    /// The chip that it runs on.
    pub ipu: usize,
    /// All its cycles in one call.
    pub cycles: u64,
    /// The most tiles that one of its steps computes on; for a product, the tiles that multiply.
    pub tiles: usize,
    /// The multiply-adds of its matrix products and convolutions in one call.
    pub macs: u64,
}

impl ChipProfile {
    /// `replicas` has each one's decisions in a call, if there has been one.
    fn of(system: &System, ipu: usize, replicas: &[Decisions]) -> ChipProfile {
        let program = &system.chips[ipu];
        let mut each = cycles_alone(program, system);
        let unrun = Counter { each: &each, decisions: &Decisions::new() };
        let counter = (replicas.iter().map(|decisions| Counter { decisions, ..unrun }))
            .max_by_key(|counter| counter.total(&counter.runs(program), 0..each.len()))
            .unwrap_or(unrun);
        let runs = counter.runs(program);
        let loops = loops(program, ipu, &counter, &runs);
        if program.io_tiles > 0 {
            each = overlapped(program, &each, &runs);
        }
        let steps: Vec<_> = each.iter().zip(&runs).map(|(&cycles, &runs)| cycles * runs).collect();
        let overhead = program.overhead();
        let tile_bytes = program.tile_bytes(&overhead);
        let fullest = (0..tile_bytes.len()).max_by_key(|&tile| tile_bytes[tile]).unwrap_or(0);
        let memory = Memory {
            max_tile_bytes: tile_bytes[fullest],
            total_bytes: tile_bytes.iter().copied().fold(0, usize::saturating_add),
            overhead_tile_bytes: overhead[fullest],
            available_tile_bytes: program.target.bytes_per_tile,
        };
        let (mut traffic, mut peak_cycles) = (Traffic::default(), 0.0);
        for step in program.walk() {
            let (runs, cycles) = (runs[step.at], steps[step.at]);
            traffic.add(program, step.kind, runs, cycles.total);
            peak_cycles += cost::peak_cycles(program, step.kind, runs).unwrap_or(0.0);
        }
        ChipProfile {
            cycles: steps.iter().copied().sum(),
            steps,
            runs,
            memory,
            tile_bytes,
            traffic,
            peak_cycles,
            loops,
        }
    }

    /// How many tiles hold anything.
    pub fn tiles_used(&self) -> usize {
        self.tile_bytes.iter().filter(|&&bytes| bytes > 0).count()
    }
}

impl Memory {
    /// Whether every tile has room.
    pub fn fits(&self) -> bool {
        self.max_tile_bytes <= self.available_tile_bytes
    }
}

impl Traffic {
    fn add(&mut self, program: &Program, kind: &StepKind, runs: u64, cycles: u64) {
        let add = |total: &mut u64, bytes: usize| {
            *total = total.saturating_add(runs.saturating_mul(bytes as u64));
        };
        match kind {
            StepKind::Link(Link { sends, receives }) => {
                sends.iter().for_each(|sent| add(&mut self.link_bytes_sent, sent.ty.bytes()));
                receives.iter().for_each(|got| add(&mut self.link_bytes_received, got.ty.bytes()));
            }
            StepKind::Collective(CollectiveCall { op, group, ty, .. }) => {
                let bytes = cost::bytes_sent(*op, *group, ty.bytes());
                add(&mut self.link_bytes_sent, bytes);
                add(&mut self.link_bytes_received, bytes);
            }
            StepKind::Pass(Pass { hops, .. }) => {
                let bytes = hops.iter().map(|hop| program[hop.to].ty.bytes()).sum();
                add(&mut self.link_bytes_sent, bytes);
                add(&mut self.link_bytes_received, bytes);
            }
            StepKind::Load { from: slot, mapping, .. }
            | StepKind::Store { to: slot, transfer: Transfer { mapping, .. } } => {
                let dtype = program.remotes[slot.remote].ty.dtype;
                add(&mut self.streamed_bytes, dtype.bytes(mapping.elements()));
                self.streaming_cycles = self.streaming_cycles.saturating_add(cycles);
            }
            _ => {}
        }
    }
}

impl Profile {
    /// Works out the profile of well-formed programs, which need not fit. Nothing runs: no step's
    /// cost depends on the data.
    pub fn of(system: &System) -> Profile {
        Profile::of_call(system, &[])
    }

    /// The same with the rounds that the loops took in a call. `decisions` has each chip's replicas
    /// in a row. Of those, the one that took longest counts.
    pub fn of_call(system: &System, decisions: &[Decisions]) -> Profile {
        let mut decisions = decisions.chunks(system.replicas);
        let chip = |ipu| ChipProfile::of(system, ipu, decisions.next().unwrap_or_default());
        let chips: Vec<_> = (0..system.chips.len()).map(chip).collect();
        let steps: Vec<_> = chips.iter().map(|chip| &chip.steps[..]).collect();
        let segments = segments(system).expect("well-formed programs agree on their meetings");
        let (cycles, link_cycles) = critical_path(system, &steps, &segments, (1, 1));
        let entry = |segment: &Segment| {
            let Segment::Entry(name, body) = segment else { return None };
            Some(((*name).to_owned(), critical_path(system, &steps, body, (1, 1)).0))
        };
        let entries = segments.iter().filter_map(entry).collect();
        let memories = || chips.iter().map(|chip| chip.memory);
        let fullest = memories().max_by_key(|memory| memory.max_tile_bytes).unwrap_or_default();
        let total_bytes =
            memories().map(|memory| memory.total_bytes).fold(0, usize::saturating_add);
        let ops_of = |ipu: usize| by_op(&system.chips[ipu], &chips[ipu], ipu);
        let ops = (0..chips.len()).flat_map(ops_of).collect();
        let memory = Memory { total_bytes, ..fullest };
        Profile { cycles, entries, link_cycles, ops, memory, chips }
    }

    /// The cycles in which a chip waits for others.
    pub fn idle_cycles(&self, chip: &ChipProfile) -> u64 {
        self.cycles.total.saturating_sub(self.link_cycles).saturating_sub(chip.cycles.total)
    }

    /// The text of the `profile` stage.
    pub fn text(&self, system: &System, style: Style) -> String {
        let Cycles { total, compute, exchange, sync, host_io } = self.cycles;
        let mut text = format!(
            "profile on {}\n\
             cycles: {total} = {compute} compute + {exchange} exchange + {sync} sync + {host_io} host_io\n",
            system.title(),
        );
        for (name, Cycles { total, .. }) in &self.entries {
            let _ = writeln!(text, "entry {}: {total}", Name(name));
        }
        for (ipu, chip) in self.chips.iter().enumerate() {
            if !system.is_alone() {
                let Traffic { link_bytes_sent, link_bytes_received, .. } = chip.traffic;
                let (busy, linking, idle) =
                    (chip.cycles.total, self.link_cycles, self.idle_cycles(chip));
                let _ = writeln!(
                    text,
                    "\nipu {ipu}: {busy} busy + {linking} in links + {idle} idle\n\
                     links: {link_bytes_sent} bytes sent, {link_bytes_received} received"
                );
            }
            let Memory { max_tile_bytes, total_bytes, overhead_tile_bytes, available_tile_bytes } =
                chip.memory;
            let _ = writeln!(
                text,
                "memory: {max_tile_bytes} of {available_tile_bytes} bytes on the fullest tile ({overhead_tile_bytes} for code and stacks), {total_bytes} in all"
            );
            if let held @ 1.. = system.chips[ipu].remote_bytes() {
                let Traffic { streamed_bytes, streaming_cycles, .. } = chip.traffic;
                let _ = writeln!(
                    text,
                    "streaming memory: {held} bytes held, {streamed_bytes} moved in {streaming_cycles} cycles"
                );
            }
            for LoopProfile { scope, source, round_cycles, rounds, .. } in &chip.loops {
                let place = style.place(&Location::new(scope, source.as_deref().unwrap_or("")));
                let counted =
                    rounds.map_or("one at each start".to_owned(), |all| format!("all {all}"));
                let _ = writeln!(
                    text,
                    "while{place}: {round_cycles} cycles a round; the totals count {counted}"
                );
            }
            let (used, tiles) = (chip.tiles_used(), system.target().tiles);
            let _ = writeln!(text, "tiles: {used} of {tiles}\n\n    cycles  tiles  op");
            for OpProfile { op, scope, source, cycles, tiles, .. } in
                self.ops.iter().filter(|op| op.ipu == ipu)
            {
                let location = Location::new(scope, source.as_deref().unwrap_or("")).within(op);
                let (place, mark) = (style.place(&location), style.mark([&location]));
                let _ = writeln!(text, "{cycles:>10} {tiles:>6}  {}{place}{mark}", Name(op));
            }
        }
        text
    }
}

/// By step number, the cycles of one run if nothing overlaps.
pub(crate) fn cycles_alone(program: &Program, system: &System) -> Vec<Cycles> {
    let mut each = vec![Cycles::default(); program.step_count()];
    for step in program.walk() {
        each[step.at] = step_cycles(program, step.kind, system);
        // The end of each round tests the condition again.
        if let StepKind::While { .. } = step.kind {
            each[step.last] = each[step.at];
        }
    }
    each
}

/// The cycles of one run of a step. A link's cycles depend on all chips, so the timeline adds them.
fn step_cycles(program: &Program, kind: &StepKind, system: &System) -> Cycles {
    let target = &program.target;
    let sync = target.sync_cycles as u64;
    let crossing = Crossing::new(program);
    // `way` is the time outside the chip, during which the blocks pass over their tiles' buses.
    let off_chip = |crossing: Crossing, way: u64| {
        let parts = [sync, crossing.reordering(), way.max(crossing.on_buses())];
        [0, 0, 0, parts.into_iter().fold(0, u64::saturating_add)]
    };
    let remote = |slot: &RemoteSlot, elements| {
        cost::remote(target, program.remotes[slot.remote].ty.dtype.bytes(elements))
    };
    Cycles::new(match kind {
        StepKind::Compute(step) => [cost::compute(program, step), 0, 0, 0],
        StepKind::Take(slot) | StepKind::Put(slot) => {
            [cost::local_copy(target, program[slot.item].bytes_per_tile()), 0, 0, 0]
        }
        StepKind::Exchange(deliveries) => {
            return cost::exchange(target, &program.variables, deliveries);
        }
        StepKind::StreamIn { .. } | StepKind::StreamOut { .. } if system.has_synthetic_data => {
            [0; 4]
        }
        StepKind::Prefetch(_) | StepKind::Drain(_) => [0; 4],
        StepKind::StreamIn { to, mapping, .. } => {
            let way = cost::stream(target, program[*to].ty.bytes());
            off_chip(crossing.entering(*to, Some(mapping)), way)
        }
        StepKind::StreamOut { transfer, .. } => {
            let bytes = program[transfer.from].ty.dtype.bytes(transfer.mapping.elements());
            off_chip(crossing.leaving(transfer), cost::stream(target, bytes))
        }
        StepKind::Load { from, to, mapping } => {
            let run = Mapping { from: 0, ..mapping.clone() };
            off_chip(crossing.entering(*to, Some(&run)), remote(from, run.elements()))
        }
        StepKind::Store { to, transfer: Transfer { from, mapping } } => {
            let run = Transfer { from: *from, mapping: Mapping { to: 0, ..mapping.clone() } };
            off_chip(crossing.leaving(&run), remote(to, mapping.elements()))
        }
        StepKind::Collective(CollectiveCall { op, group, ty, from, to }) => {
            let crossing = crossing.leaving(from).entering(*to, None);
            let way = Pod::of(system).collective(*op, *group, ty.bytes());
            [crossing.reordering(), way.max(crossing.on_buses()), sync, 0]
        }
        StepKind::Pass(Pass { group, hops }) => {
            let crossing =
                hops.iter().fold(crossing, |it, hop| it.leaving(&hop.from).entering(hop.to, None));
            let mut bytes = [0, 0];
            for hop in hops {
                // In a ring of two, both ways are the same one.
                let way = usize::from(hop.is_forward || group.size == 2);
                bytes[way] = program[hop.to].ty.bytes().saturating_add(bytes[way]);
            }
            let way = Pod::of(system).pass(*group, bytes[0].max(bytes[1]));
            [crossing.reordering(), way.max(crossing.on_buses()), sync, 0]
        }
        StepKind::Link(_) | StepKind::When { .. } => [0; 4],
        // The time that the function takes on the host is not modelled.
        StepKind::HostCall(HostCall { arguments, results, .. }) => {
            let sent =
                arguments.iter().flat_map(|(_, sent)| sent).fold(crossing, Crossing::leaving);
            let received = (results.iter().flat_map(|(_, to)| to))
                .fold(Crossing::new(program), |crossing, &to| crossing.entering(to, None));
            let out = cost::stream(target, arguments.iter().map(|(ty, _)| ty.bytes()).sum());
            let back = cost::stream(target, results.iter().map(|(ty, _)| ty.bytes()).sum());
            return Cycles::new(off_chip(sent, out)) + Cycles::new(off_chip(received, back));
        }
        StepKind::If { .. } | StepKind::While { .. } | StepKind::Check { .. } => [0, 0, sync, 0],
        StepKind::Repeat { .. } | StepKind::Call { .. } | StepKind::Entry { .. } => [0; 4],
    })
}

fn by_op(program: &Program, profile: &ChipProfile, ipu: usize) -> Vec<OpProfile> {
    let ChipProfile { steps: cycles, runs, .. } = profile;
    let mut ops: Vec<OpProfile> = Vec::new();
    let mut positions = HashMap::new();
    for step in program.walk().filter(|step| cycles[step.at].total > 0) {
        let position = *positions.entry(step.location).or_insert_with(|| {
            ops.push(OpProfile {
                op: step.location.op().unwrap_or_default().to_owned(),
                scope: step.location.scope().to_owned(),
                source: step.location.source().map(str::to_owned),
                ipu,
                ..OpProfile::default()
            });
            ops.len() - 1
        });
        let op = &mut ops[position];
        let at_end = if step.last > step.at { cycles[step.last] } else { Cycles::default() };
        op.cycles = op.cycles.saturating_add((cycles[step.at] + at_end).total);
        let StepKind::Compute(compute) = step.kind else { continue };
        if let Kernel::Contract(window, _) = &compute.kernel {
            op.tiles = compute.split.tiles().max(if op.macs > 0 { op.tiles } else { 0 });
            let sizes = compute.split.extents.iter().chain(&window.sizes).map(|&size| size as u64);
            op.macs = op.macs.saturating_add(sizes.fold(runs[step.at], u64::saturating_mul));
        } else if op.macs == 0 {
            op.tiles = op.tiles.max(compute.split.tiles());
        }
    }
    ops
}
