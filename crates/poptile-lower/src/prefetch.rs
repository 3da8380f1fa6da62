//! Where loads into buffers on the IO tiles start.
//!
//! Each starts as early as those tiles have room for, but within its own loop or branch, and after
//! the last store to its tensor. They start in the order that they are needed.

use std::collections::VecDeque;

use poptile_graph::Location;
use poptile_ipu::{Program, Step, StepKind, VariableId};

pub(crate) fn prefetch_loads(program: &mut Program) {
    if program.io_tiles == 0 {
        return;
    }
    let streams = program.walk().filter_map(|step| match step.kind {
        StepKind::StreamIn { to, .. } => Some(*to),
        StepKind::StreamOut { transfer, .. } => Some(transfer.from),
        _ => None,
    });
    let streams = streams.filter(|&id| program.is_on_io_tiles(id));
    let taken = streams.map(|id| program[id].bytes_per_tile()).fold(0, usize::saturating_add);
    // The other half is for the gaps between buffers, and for code.
    let room = program.target.bytes_per_tile.saturating_sub(taken) / 2;
    let steps = std::mem::take(&mut program.steps);
    program.steps = Mover { program, room, waiting: VecDeque::new() }.body(steps);
}

/// It goes through a list of steps backwards, and carries the starts of later loads along.
struct Mover<'a> {
    program: &'a Program,
    /// The bytes of each IO tile that buffers of loads may take at once.
    room: usize,
    /// The loads that have no start yet, from the last.
    waiting: VecDeque<Load>,
}

struct Load {
    remote: usize,
    buffer: VariableId,
    location: Location,
}

impl Mover<'_> {
    /// A list of steps that no start may leave.
    fn body(&mut self, steps: Vec<Step>) -> Vec<Step> {
        let mut reversed = self.reversed(steps);
        self.start(self.waiting.len(), &mut reversed);
        reversed.into_iter().rev().collect()
    }

    /// `steps` from the last to the first, with the starts that lie among them.
    fn reversed(&mut self, steps: Vec<Step>) -> Vec<Step> {
        let mut reversed = Vec::new();
        for mut step in steps.into_iter().rev() {
            // The starts that have come this far lie behind the step, if they cannot pass it.
            self.start(self.stopped_by(&step.kind), &mut reversed);
            match &mut step.kind {
                &mut StepKind::Load { from, to, .. } if self.program.is_on_io_tiles(to) => {
                    // Its buffer is in use until the exchange that follows it.
                    let exchange = reversed.pop();
                    self.start(self.too_many_with(to), &mut reversed);
                    reversed.extend(exchange);
                    let location = step.location.clone();
                    self.waiting.push_back(Load { remote: from.remote, buffer: to, location });
                }
                StepKind::Call { body, .. } => {
                    *body = self.reversed(std::mem::take(body)).into_iter().rev().collect();
                }
                StepKind::Repeat { body, .. } | StepKind::When { body, .. } => self.inner(body),
                StepKind::While { body, .. } | StepKind::Entry { body, .. } => self.inner(body),
                StepKind::If { then, otherwise, .. } => {
                    [then, otherwise].into_iter().for_each(|body| self.inner(body));
                }
                _ => {}
            }
            reversed.push(step);
        }
        reversed
    }

    fn inner(&self, body: &mut Vec<Step>) {
        *body = Mover { waiting: VecDeque::new(), ..*self }.body(std::mem::take(body));
    }

    /// How many of the waiting loads must start after a step.
    fn stopped_by(&self, kind: &StepKind) -> usize {
        match kind {
            StepKind::Store { to, .. } => self
                .waiting
                .iter()
                .rposition(|load| load.remote == to.remote)
                .map_or(0, |at| at + 1),
            // A load without a buffer would have to wait for those that started before it.
            StepKind::Load { to, .. } if !self.program.is_on_io_tiles(*to) => self.waiting.len(),
            StepKind::Call { .. } => 0,
            _ if uses_streaming_memory(kind) => self.waiting.len(),
            _ => 0,
        }
    }

    /// How many of them leave no room for one more buffer.
    fn too_many_with(&self, buffer: VariableId) -> usize {
        let bytes = |buffer: VariableId| self.program[buffer].bytes_per_tile();
        let mut needed = bytes(buffer);
        let fitting = self.waiting.iter().rev().take_while(|load| {
            needed = needed.saturating_add(bytes(load.buffer));
            needed <= self.room
        });
        self.waiting.len() - fitting.count()
    }

    /// Starts the last so many of them here.
    fn start(&mut self, count: usize, reversed: &mut Vec<Step>) {
        let step =
            |Load { buffer, location, .. }| Step { kind: StepKind::Prefetch(buffer), location };
        reversed.extend(self.waiting.drain(..count).map(step));
    }
}

/// Whether a loop or a branch holds a load or a store.
fn uses_streaming_memory(kind: &StepKind) -> bool {
    kind.bodies().flatten().any(|Step { kind, .. }| {
        matches!(kind, StepKind::Load { .. } | StepKind::Store { .. })
            || uses_streaming_memory(kind)
    })
}
