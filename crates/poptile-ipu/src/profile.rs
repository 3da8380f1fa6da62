//! The cycles and memory of a program, per step, op and tile.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;

use poptile_graph::Location;
use poptile_graph::text::{Name, Style};
use poptile_kernels::Kernel;
use serde::Serialize;

use crate::{Action, HostCall, Program, Transfer, cost};

/// What one call of a program costs.
#[derive(Clone, Debug)]
pub struct Profile {
    /// Of the whole call. A branch counts with its costlier side.
    pub cycles: Cycles,
    /// Of each step, over all the times that it runs.
    pub steps: Vec<Cycles>,
    /// Of each op in each layer, in the order that they first run.
    pub ops: Vec<OpProfile>,
    /// Of the chip.
    pub memory: Memory,
    /// The bytes that each tile needs.
    pub tile_bytes: Vec<usize>,
}

/// Tile cycles, by what the tiles are doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cycles {
    /// The sum of the others.
    pub total: u64,
    /// Running vertices. A step lasts as long as its slowest tile.
    pub compute: u64,
    /// Moving data between tiles.
    pub exchange: u64,
    /// Synchronising.
    pub sync: u64,
    /// Streaming inputs and outputs, with the syncs that this takes.
    pub host_io: u64,
}

impl Cycles {
    fn new([compute, exchange, sync, host_io]: [u64; 4]) -> Cycles {
        let total = [compute, exchange, sync, host_io].into_iter().fold(0, u64::saturating_add);
        Cycles { total, compute, exchange, sync, host_io }
    }

    fn parts(self) -> [u64; 4] {
        [self.compute, self.exchange, self.sync, self.host_io]
    }

    fn sum(all: &[Cycles]) -> Cycles {
        let part =
            |i: usize| all.iter().map(|cycles| cycles.parts()[i]).fold(0, u64::saturating_add);
        Cycles::new(std::array::from_fn(part))
    }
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
    /// All its cycles in one call.
    pub cycles: u64,
    /// The most tiles that one of its steps computes on; for a product, the tiles that multiply.
    pub tiles: usize,
    /// The multiply-adds of its matrix products and convolutions in one call.
    pub macs: u64,
}

impl Profile {
    /// Works out the profile of a well-formed program, which need not fit. Nothing runs: no cost
    /// depends on the data.
    pub fn of(program: &Program) -> Profile {
        let runs = run_counts(program);
        let scaled = |(step, &runs): (&crate::Step, &u64)| {
            Cycles::new(step_cycles(program, &step.action).parts().map(|n| n.saturating_mul(runs)))
        };
        let steps: Vec<_> = program.steps.iter().zip(&runs).map(scaled).collect();
        let (data, overhead) = (program.high_water(|_| true), program.overhead());
        let tile_bytes: Vec<_> =
            data.iter().zip(&overhead).map(|(a, b)| a.saturating_add(*b)).collect();
        let fullest = (0..tile_bytes.len()).max_by_key(|&tile| tile_bytes[tile]).unwrap_or(0);
        let memory = Memory {
            max_tile_bytes: tile_bytes[fullest],
            total_bytes: tile_bytes.iter().copied().fold(0, usize::saturating_add),
            overhead_tile_bytes: overhead[fullest],
            available_tile_bytes: program.target.bytes_per_tile,
        };
        let ops = by_op(program, &steps, &runs);
        Profile { cycles: Cycles::sum(&steps), steps, ops, memory, tile_bytes }
    }

    /// How many tiles hold anything.
    pub fn tiles_used(&self) -> usize {
        self.tile_bytes.iter().filter(|&&bytes| bytes > 0).count()
    }

    /// The text of the `profile` stage.
    pub fn text(&self, program: &Program, style: Style) -> String {
        let Cycles { total, compute, exchange, sync, host_io } = self.cycles;
        let Memory { max_tile_bytes, total_bytes, overhead_tile_bytes, available_tile_bytes } =
            self.memory;
        let mut text = format!(
            "profile on {}\n\
             cycles: {total} = {compute} compute + {exchange} exchange + {sync} sync + {host_io} host_io\n\
             memory: {max_tile_bytes} of {available_tile_bytes} bytes on the fullest tile ({overhead_tile_bytes} for code and stacks), {total_bytes} in all\n\
             tiles: {} of {}\n\n    cycles  tiles  op\n",
            Name(&program.target.name),
            self.tiles_used(),
            program.target.tiles,
        );
        for OpProfile { op, scope, source, cycles, tiles, .. } in &self.ops {
            let place = style.place(&Location::new(scope, source.as_deref().unwrap_or("")));
            let _ = writeln!(text, "{cycles:>10} {tiles:>6}  {}{place}", Name(op));
        }
        text
    }
}

/// How often each step counts: its loops' counts together, or 0 in the cheaper side of a branch.
fn run_counts(program: &Program) -> Vec<u64> {
    let partners = program.partners();
    let mut runs = vec![1u64; program.steps.len()];
    // From the last step back, so that inner loops and branches are settled before outer ones.
    for (start, step) in program.steps.iter().enumerate().rev() {
        let middle = partners[start];
        let (scaled, factor) = match step.action {
            Action::Repeat { count } => (start + 1..middle, count as u64),
            Action::If { .. } => {
                let cycles = |at: usize| {
                    step_cycles(program, &program.steps[at].action).total.saturating_mul(runs[at])
                };
                let total =
                    |side: &Range<usize>| side.clone().map(cycles).fold(0, u64::saturating_add);
                (std::cmp::min_by_key(middle..partners[middle], start + 1..middle, total), 0)
            }
            _ => continue,
        };
        runs[scaled].iter_mut().for_each(|runs| *runs = runs.saturating_mul(factor));
    }
    runs
}

fn step_cycles(program: &Program, action: &Action) -> Cycles {
    let target = &program.target;
    let sync = target.sync_cycles as u64;
    Cycles::new(match action {
        Action::Compute(step) => {
            let dtype = program[*step.inputs.first().unwrap_or(&step.output)].ty.dtype;
            let cycles = if step.is_fused { cost::fused } else { cost::vertex };
            [cycles(target, &step.kernel, &step.split.block, dtype), 0, 0, 0]
        }
        Action::Take(slot) | Action::Put(slot) => {
            [cost::local_copy(target, program[slot.item].bytes_per_tile()), 0, 0, 0]
        }
        Action::Exchange(deliveries) => {
            let cost::Exchange { rearranging, crossing, sync } =
                cost::Exchange::of(program, deliveries);
            [rearranging, crossing, sync, 0]
        }
        Action::StreamIn { to, .. } => [0, 0, 0, cost::stream(target, program[*to].ty.bytes())],
        Action::StreamOut { transfer: Transfer { from, mapping }, .. } => {
            [0, 0, 0, cost::stream(target, mapping.elements() * program[*from].ty.dtype.size())]
        }
        // The host's own time is not the chip's to know.
        Action::HostCall(HostCall { arguments, results, .. }) => {
            let types = arguments.iter().map(|(ty, _)| ty).chain(results.iter().map(|(ty, _)| ty));
            [0, 0, 0, sync + cost::stream(target, types.map(|ty| ty.bytes()).sum())]
        }
        Action::If { .. } | Action::Check { .. } => [0, 0, sync, 0],
        Action::Repeat { .. } | Action::Call { .. } | Action::Else | Action::End => [0; 4],
    })
}

fn by_op(program: &Program, cycles: &[Cycles], runs: &[u64]) -> Vec<OpProfile> {
    let mut ops: Vec<OpProfile> = Vec::new();
    let mut positions = HashMap::new();
    for (at, step) in program.steps.iter().enumerate().filter(|(at, _)| cycles[*at].total > 0) {
        let position = *positions.entry(&step.location).or_insert_with(|| {
            ops.push(OpProfile {
                op: step.location.op().unwrap_or_default().to_owned(),
                scope: step.location.scope().to_owned(),
                source: step.location.source().map(str::to_owned),
                ..OpProfile::default()
            });
            ops.len() - 1
        });
        let op = &mut ops[position];
        op.cycles = op.cycles.saturating_add(cycles[at].total);
        let Action::Compute(compute) = &step.action else { continue };
        if let Kernel::Contract(window, _) = &compute.kernel {
            op.tiles = compute.split.tiles().max(if op.macs > 0 { op.tiles } else { 0 });
            let sizes = compute.split.extents.iter().chain(&window.sizes).map(|&size| size as u64);
            op.macs = op.macs.saturating_add(sizes.fold(runs[at], u64::saturating_mul));
        } else if op.macs == 0 {
            op.tiles = op.tiles.max(compute.split.tiles());
        }
    }
    ops
}
