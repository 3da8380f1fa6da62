//! The interpreter of one chip's steps. It can stop at a step that needs other chips, and resume.

#![allow(unsafe_code, reason = "it upholds what the exchanges and vertices ask of tile memory")]

use std::collections::HashMap;
use std::ops::Range;

use poptile_graph::{
    Buffer, DeviceFault, Error, HostFunctions, Location, Monitor, Result, SharedBytes, Tensor,
    TensorType,
};
use poptile_ipu::{Decisions, HostCall, Program, RemoteSlot, Step, StepKind, System, VariableId};
use poptile_kernels::{FloatState, Group};

use crate::chip::Chip;
use crate::route::Receiver;
use crate::simulator::{Prepared, Resolved, Simulator};
use crate::workers::Worker;

/// What dead memory holds in strict mode: NaN as any float, and -1 as any signed integer.
const POISON: u8 = 0xff;

/// How closely a run follows the chip. Both modes give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Tile by tile: what a tile receives only to use up in the next step goes to a buffer of the
    /// host thread, where it stays in cache. All else is at its true address.
    Tiles,
    /// Phase by phase, with everything at its true address, and dead memory poisoned. So is a
    /// buffer that a transfer is still filling.
    Strict,
}

/// What all chips share during a call.
pub(crate) struct Shared<'a> {
    pub system: &'a System,
    /// The entry to run, if the programs have any. Only its own ports have bytes.
    pub entry: Option<&'a str>,
    /// With the types of the ports.
    pub inputs: Vec<&'a [u8]>,
    pub outputs: Vec<Buffer>,
    pub host: &'a HostFunctions,
    pub floats: &'a mut FloatState,
    pub monitor: &'a Monitor,
    /// Whether an update has stored only some of its weights. The call cannot be cancelled then.
    pub is_storing: bool,
}

/// One chip of one replica, and how far it has come.
pub(crate) struct Interpreter<'a> {
    pub program: &'a Program,
    resolved: &'a Resolved,
    chip: &'a mut Chip,
    replica: usize,
    mode: Mode,
    pub fault: Option<DeviceFault>,
    pub decisions: Decisions,
    /// The number of the next step.
    at: usize,
    /// The steps of the innermost body that have yet to run.
    rest: &'a [Step],
    /// The steps whose bodies it is in, outermost first.
    stack: Vec<Frame<'a>>,
    /// How often it has streamed each input, and then each output.
    streams: Vec<usize>,
    /// The streams out of IO tiles that have started, by their variables.
    leaving: HashMap<VariableId, Leaving<'a>>,
}

/// A stream to these bytes of an output.
struct Leaving<'a> {
    receiver: &'a Receiver,
    output: usize,
    part: Range<usize>,
}

/// A step whose body is running.
#[derive(Clone, Copy)]
struct Frame<'a> {
    kind: &'a StepKind,
    /// Its number, and that of the end of its last body.
    at: usize,
    last: usize,
    /// The current round of the innermost loop.
    round: usize,
    /// The steps that follow it.
    after: &'a [Step],
}

impl<'a> Interpreter<'a> {
    /// `position` is that of `chip` in a list with each chip's replicas in a row.
    pub fn new(simulator: &'a Simulator, position: usize, chip: &'a mut Chip, mode: Mode) -> Self {
        let system = &simulator.system;
        let (ipu, replica) = (position / system.replicas, position % system.replicas);
        let (program, resolved) = (&system.chips[ipu], &simulator.chips[ipu]);
        let streams = vec![0; system.inputs.len() + system.outputs.len()];
        let (fault, at, rest, stack) = (None, 0, &program.steps[..], Vec::new());
        let leaving = HashMap::new();
        Interpreter {
            program,
            resolved,
            chip,
            replica,
            mode,
            fault,
            decisions: Decisions::new(),
            at,
            rest,
            stack,
            streams,
            leaving,
        }
    }

    /// Runs up to the next step that needs other chips, and gives it; or up to the end.
    pub fn advance(&mut self, shared: &mut Shared) -> Result<Option<&'a StepKind>> {
        let (resolved, total) = (self.resolved, self.resolved.steps.len());
        while self.at < total {
            if !shared.is_storing {
                shared.monitor.report("run", self.at, total)?;
            }
            if let Some(fault) = self.fault.filter(|fault| fault.step == self.at) {
                return Err(Error::Device(fault));
            }
            self.poison(&resolved.births[self.at]);
            let Some(Step { kind, location }) = self.rest.first() else {
                shared.is_storing &= !(resolved.stores[self.at] && shared.system.is_alone());
                self.end_body(shared)?;
                continue;
            };
            if let StepKind::Link(_) | StepKind::Collective(_) | StepKind::Pass(_) = kind {
                return Ok(Some(kind));
            }
            shared.is_storing |= resolved.stores[self.at];
            self.rest = &self.rest[1..];
            let next = match resolved.steps[self.at] {
                Prepared::Bodies { first_end, last } => self.enter(kind, [first_end, last], shared),
                _ => {
                    self.step(kind, location, shared).map_err(|error| error.or_at(location))?;
                    self.at + 1
                }
            };
            self.go_to(next);
        }
        Ok(None)
    }

    /// What it sends as the message at `position` of the step that it has stopped at.
    ///
    /// # Safety
    /// `ty` must be the type that the step has for that message, or for its one operand.
    pub unsafe fn send(&mut self, position: usize, ty: &TensorType) -> Result<Tensor> {
        // SAFETY: the step's first receivers were made for what it sends, in order.
        unsafe { self.chip.collect(ty, &self.receivers()[position]) }
    }

    /// Takes in all that the step receives, in order, and goes past it.
    pub fn resume(&mut self, received: &[Tensor]) -> Result<()> {
        let (variables, receivers) = (self.rest[0].kind.writes(), self.receivers());
        let suits =
            variables.iter().map(|&to| &self.program[to].ty).eq(received.iter().map(Tensor::ty));
        if !suits {
            return Err(Error::internal("a chip is sent what it does not expect"));
        }
        let receivers = &receivers[receivers.len() - variables.len()..];
        for ((to, receiver), tensor) in variables.into_iter().zip(receivers).zip(received) {
            // SAFETY: the last receivers were made for these variables, whose types the tensors
            // have.
            unsafe { self.chip.deliver(&self.program[to], receiver, Some(tensor.as_bytes())) }?;
        }
        self.rest = &self.rest[1..];
        self.go_to(self.at + 1);
        Ok(())
    }

    /// Whether it has run the last step of a round.
    pub fn is_at_end_of_round(&self) -> bool {
        self.rest.is_empty() && !self.stack.is_empty()
    }

    /// Enters the body that `kind` chooses, if any, and gives the number of the next step.
    fn enter(
        &mut self,
        kind: &'a StepKind,
        [first_end, last]: [usize; 2],
        shared: &Shared,
    ) -> usize {
        let (at, round) = (self.at, self.round());
        let (body, next, round) = match kind {
            StepKind::Repeat { body, .. } => (&body[..], at + 1, 0),
            // It starts at the end of its body, which tests the condition.
            StepKind::While { .. } => (&[][..], last, 0),
            StepKind::When { rounds, .. } if !rounds.contains(round) => return last + 1,
            StepKind::When { body, .. } | StepKind::Call { body, .. } => (&body[..], at + 1, round),
            StepKind::Entry { name, .. } if shared.entry != Some(name) => return last + 1,
            StepKind::Entry { body, .. } => (&body[..], at + 1, round),
            StepKind::If { condition, then, .. } if self.decide(at, *condition) => {
                (&then[..], at + 1, round)
            }
            StepKind::If { otherwise, .. } => (&otherwise[..], first_end + 1, round),
            _ => unreachable!("no other step has a body"),
        };
        let after = std::mem::replace(&mut self.rest, body);
        self.stack.push(Frame { kind, at, last, round, after });
        next
    }

    /// Starts the next round of a loop, or else leaves the step whose body has ended.
    fn end_body(&mut self, shared: &Shared) -> Result<()> {
        let innermost = self.stack.len() - 1;
        let frame = self.stack[innermost];
        let next = match frame.kind {
            StepKind::Repeat { count, body } if frame.round + 1 < *count => {
                (self.stack[innermost].round, self.rest) = (frame.round + 1, body);
                frame.at + 1
            }
            StepKind::While { condition, body } if self.decide(frame.at, *condition) => {
                // It may never end, so it can be cancelled even in the middle of an update.
                if shared.is_storing {
                    shared.monitor.report("run", self.at, self.resolved.steps.len())?;
                }
                self.rest = body;
                frame.at + 1
            }
            // The first side of a branch jumps to the end of the second.
            _ if self.at < frame.last => frame.last,
            _ => {
                self.rest = frame.after;
                self.stack.pop();
                self.at + 1
            }
        };
        self.go_to(next);
        Ok(())
    }

    /// Tests the condition of the step with this number, and notes the answer.
    fn decide(&mut self, step: usize, condition: VariableId) -> bool {
        let is_true = self.is_true(condition);
        *self.decisions.entry(step).or_default() += u64::from(is_true);
        is_true
    }

    fn receivers(&self) -> &'a [Receiver] {
        match &self.resolved.steps[self.at] {
            Prepared::Copies(receivers) => receivers,
            _ => &[],
        }
    }

    fn go_to(&mut self, next: usize) {
        // What a loop needs in every round dies only when the loop is left.
        if next > self.at {
            self.poison(&self.resolved.deaths[self.at]);
        }
        self.at = next;
    }

    /// The bytes of this replica's next part of a port. Those of a `group` have the same.
    fn next_part(
        &mut self,
        port: usize,
        bytes: usize,
        replicas: usize,
        group: Group,
    ) -> Range<usize> {
        let start =
            (self.streams[port] * (replicas / group.size) + group.index(self.replica)) * bytes;
        self.streams[port] += 1;
        start..start + bytes
    }

    fn round(&self) -> usize {
        self.stack.last().map_or(0, |frame| frame.round)
    }

    fn slot(&mut self, RemoteSlot { remote, delay }: RemoteSlot) -> &mut Option<Tensor> {
        let (batch, slots) = (self.round().saturating_sub(delay), &mut self.chip.remotes[remote]);
        let position = batch % slots.len();
        &mut slots[position]
    }

    /// Runs the current step, which has no body and needs no other chip.
    fn step(&mut self, kind: &StepKind, location: &Location, shared: &mut Shared) -> Result<()> {
        let (program, steps, at) = (self.program, &self.resolved.steps, self.at);
        let (is_fast, replicas) = (self.mode == Mode::Tiles, shared.system.replicas);
        let receivers = self.receivers();
        match kind {
            StepKind::Exchange(deliveries) => {
                for (position, (delivery, receiver)) in deliveries.iter().zip(receivers).enumerate()
                {
                    if !(is_fast
                        && matches!(steps.get(at + 1), Some(Prepared::Compute(v)) if v.receives(position)))
                    {
                        // SAFETY: the receiver was made for this delivery.
                        unsafe { self.chip.deliver(&program[delivery.to], receiver, None) }?;
                    }
                }
            }
            StepKind::Compute(_) => self.compute(location, shared.floats)?,
            StepKind::StreamIn { input, to, .. } => {
                let (bytes, group) = (program[*to].ty.bytes(), shared.system.input_group);
                let part = self.next_part(*input, bytes, replicas, group);
                let part = &shared.inputs[*input][part];
                // SAFETY: the receiver was made for this stream, and the part has the variable's
                // size.
                unsafe { self.chip.deliver(&program[*to], &receivers[0], Some(part)) }?;
            }
            &StepKind::StreamOut { output, ref transfer } => {
                let (port, receiver) = (shared.inputs.len() + output, &receivers[0]);
                let part = self.next_part(port, receiver.bytes, replicas, Group::ALONE);
                let stream = Leaving { receiver, output, part };
                if program.is_on_io_tiles(transfer.from) {
                    self.leaving.insert(transfer.from, stream);
                } else {
                    self.finish(stream, shared);
                }
            }
            // A transfer beside computing moves its data as late as it could. So a step that used
            // the buffer too early would read poison, or spoil the output.
            &StepKind::Prefetch(to) => self.poison(&[to]),
            StepKind::Drain(from) => {
                if let Some(stream) = self.leaving.remove(from) {
                    self.finish(stream, shared);
                }
            }
            StepKind::Load { from, to, mapping } => {
                let tensor = self.slot(*from).clone();
                let tensor = tensor.ok_or_else(|| Error::internal("streaming memory is empty"))?;
                let run = &tensor.as_bytes()[tensor.ty().dtype.bytes(mapping.from)..];
                // SAFETY: a slot holds only its remote's type, which the mapping was verified for.
                unsafe { self.chip.deliver(&program[*to], &receivers[0], Some(run)) }?;
            }
            StepKind::Store { to, transfer } => {
                let (ty, run) = (&program.remotes[to.remote].ty, receivers[0].bytes);
                let mut bytes = Buffer::zeroed(ty.bytes())?;
                if let Some(old) = self.slot(*to).as_ref().filter(|_| run < ty.bytes()) {
                    bytes.copy_from_slice(old.as_bytes());
                }
                let run = &mut bytes[ty.dtype.bytes(transfer.mapping.to)..][..run];
                // SAFETY: the receiver was made for this store.
                unsafe { self.chip.send(&receivers[0], run) };
                *self.slot(*to) = Some(Tensor::from_shared(ty.clone(), SharedBytes::new(bytes))?);
            }
            StepKind::HostCall(call) => self.call_host(call, shared.host)?,
            StepKind::Take(slot) | StepKind::Put(slot) => {
                let (sequence, item) = (&program[slot.sequence], &program[slot.item]);
                let position =
                    slot.place.position(self.replica, self.round(), sequence.ty.shape[0]);
                let bytes = item.bytes_per_tile();
                let mut ends = [sequence.address + position * bytes, item.address];
                if let StepKind::Put(_) = kind {
                    ends.reverse();
                }
                let [from, to] = ends;
                for tile in item.layout.tile_range() {
                    let tile = self.chip.memory.bytes(tile, &(0..from.max(to) + bytes));
                    tile.copy_within(from..from + bytes, to);
                }
            }
            StepKind::Check { condition, message } => {
                if self.is_true(*condition) {
                    return Err(Error::runtime(message));
                }
            }
            _ => unreachable!("`advance` takes the steps that have bodies or need other chips"),
        }
        Ok(())
    }

    fn finish(&self, Leaving { receiver, output, part }: Leaving, shared: &mut Shared) {
        // SAFETY: the receiver was made for this stream.
        unsafe { self.chip.send(receiver, &mut shared.outputs[output][part]) };
    }

    /// In `tiles` mode, the first of a chain of fused steps runs the whole chain, tile by tile.
    fn compute(&mut self, location: &Location, floats: &mut FloatState) -> Result<()> {
        let (steps, at) = (&self.resolved.steps, self.at);
        let (stage, chain) = (steps[..=at].iter().rev().enumerate())
            .find_map(|(back, step)| match step {
                Prepared::Compute(chain) => Some((back, chain)),
                _ => None,
            })
            .expect("the verifier has found a step to fuse into");
        let (stages, exchange) = match (self.mode, steps[..at].last()) {
            (Mode::Strict, _) => (stage..stage + 1, None),
            (Mode::Tiles, _) if stage > 0 => return Ok(()),
            (Mode::Tiles, Some(Prepared::Copies(all))) => (0..chain.len(), Some(&all[..])),
            (Mode::Tiles, _) => (0..chain.len(), None),
        };
        let Chip { memory, workers, .. } = &mut *self.chip;
        let control = floats.control;
        let job = |worker: &mut Worker, tiles| {
            worker.kernels.floats.control = control;
            // SAFETY: all three are of one program, and the threads get disjoint tiles.
            unsafe { chain.run(stages.clone(), memory, exchange, worker, tiles) }
        };
        let result = workers.for_tiles(chain.grid, chain.work(), job);
        // How far a failing step gets depends on the threads, so it counts nothing.
        let floats = if result.is_ok() { floats } else { &mut FloatState::default() };
        floats.absorb(workers.float_units(), location);
        result
    }

    fn is_true(&mut self, condition: VariableId) -> bool {
        let flag = &self.program[condition];
        self.chip.memory.bytes(flag.layout.first_tile, &flag.addresses()) != [0]
    }

    fn call_host(&mut self, call: &HostCall, host: &HostFunctions) -> Result<()> {
        let mut receivers = self.receivers().iter();
        let mut arguments = Vec::new();
        for (ty, transfer) in &call.arguments {
            arguments.push(match transfer.as_ref().and_then(|_| receivers.next()) {
                // SAFETY: the receivers were made for this call, in this order.
                Some(receiver) => unsafe { self.chip.collect(ty, receiver) },
                None => Tensor::from_bytes(ty.dtype, &ty.shape, &[]),
            }?);
        }
        let types: Vec<_> = call.results.iter().map(|(ty, _)| ty).collect();
        let results = host.call(&call.function, &arguments, &types)?;
        let wanted = call
            .results
            .iter()
            .zip(&results)
            .filter_map(|((_, to), tensor)| Some(((*to)?, tensor)));
        for ((to, tensor), receiver) in wanted.zip(receivers) {
            // SAFETY: as above, and `HostFunctions::call` has checked the tensor's type.
            unsafe { self.chip.deliver(&self.program[to], receiver, Some(tensor.as_bytes())) }?;
        }
        Ok(())
    }

    fn poison(&mut self, variables: &[VariableId]) {
        if self.mode == Mode::Strict {
            for variable in variables.iter().map(|&id| &self.program[id]) {
                let addresses = variable.addresses();
                variable
                    .layout
                    .tile_range()
                    .for_each(|tile| self.chip.memory.bytes(tile, &addresses).fill(POISON));
            }
        }
    }
}
