//! One chip's run of its program: the loop over its steps.

#![allow(unsafe_code, reason = "it upholds what the exchanges and vertices ask of tile memory")]

use poptile_graph::{
    Buffer, DeviceFault, Error, HostFunctions, Monitor, Result, Tensor, TensorType,
};
use poptile_ipu::{Action, HostCall, Program, RemoteSlot, System, VariableId};
use poptile_kernels::FloatState;

use crate::Mode;
use crate::chip::Chip;
use crate::route::Receiver;
use crate::simulator::{Prepared, Resolved};
use crate::workers::Worker;

/// What dead memory holds in strict mode: NaN as any float, and -1 as any signed integer.
const POISON: u8 = 0xff;

/// What all chips share during a call.
pub(crate) struct Shared<'a> {
    pub system: &'a System,
    /// With the types of the ports.
    pub inputs: Vec<&'a [u8]>,
    pub outputs: Vec<Buffer>,
    pub host: &'a HostFunctions,
    pub floats: &'a mut FloatState,
    pub monitor: &'a Monitor,
    /// Whether some weights have their new values, and others may not. It cannot be cancelled then.
    pub is_storing: bool,
}

/// One chip of one replica, and how far it has come.
pub(crate) struct Member<'a> {
    program: &'a Program,
    resolved: &'a Resolved,
    chip: &'a mut Chip,
    replica: usize,
    mode: Mode,
    pub fault: Option<DeviceFault>,
    at: usize,
    /// The current round of each loop that it is in.
    rounds: Vec<usize>,
    /// How often it has streamed each input, and then each output.
    streams: Vec<usize>,
}

impl<'a> Member<'a> {
    pub fn new(
        (program, resolved): (&'a Program, &'a Resolved),
        chip: &'a mut Chip,
        replica: usize,
        mode: Mode,
        system: &System,
    ) -> Self {
        let streams = vec![0; system.inputs.len() + system.outputs.len()];
        Member {
            program,
            resolved,
            chip,
            replica,
            mode,
            fault: None,
            at: 0,
            rounds: Vec::new(),
            streams,
        }
    }

    /// Runs up to the next step that needs other chips, and gives it; or up to the end.
    pub fn advance(&mut self, shared: &mut Shared) -> Result<Option<&'a Action>> {
        let (steps, resolved) = (&self.program.steps, self.resolved);
        while let Some(step) = steps.get(self.at) {
            if !shared.is_storing {
                shared.monitor.report("run", self.at, steps.len())?;
            }
            if let Some(fault) = self.fault.filter(|fault| fault.step == self.at) {
                return Err(Error::Device(fault));
            }
            self.poison(&resolved.births[self.at]);
            match step.action {
                Action::Link(_) | Action::Collective(_) => return Ok(Some(&step.action)),
                Action::End => {
                    shared.is_storing &= !(resolved.stores[self.at] && shared.system.is_alone())
                }
                _ => shared.is_storing |= resolved.stores[self.at],
            }
            let next = self.step(self.at, shared).map_err(|error| error.or_at(&step.location))?;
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
        let (variables, receivers) =
            (self.program.steps[self.at].action.writes(), self.receivers());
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
        self.go_to(self.at + 1);
        Ok(())
    }

    /// Whether its next step ends a round.
    pub fn is_at_end_of_round(&self) -> bool {
        self.program.steps.get(self.at).is_some_and(|step| matches!(step.action, Action::End))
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

    /// The bytes of this replica's next part of a port.
    fn next_part(&mut self, port: usize, bytes: usize, replicas: usize) -> std::ops::Range<usize> {
        let start = (self.streams[port] * replicas + self.replica) * bytes;
        self.streams[port] += 1;
        start..start + bytes
    }

    fn round(&self) -> usize {
        self.rounds.last().copied().unwrap_or(0)
    }

    fn slot(&mut self, RemoteSlot { remote, delay }: RemoteSlot) -> &mut Option<Tensor> {
        let (batch, slots) = (self.round().saturating_sub(delay), &mut self.chip.remotes[remote]);
        let position = batch % slots.len();
        &mut slots[position]
    }

    /// Runs one step, and gives the position of the next.
    fn step(&mut self, at: usize, shared: &mut Shared) -> Result<usize> {
        let (program, Resolved { steps, partners, .. }) = (self.program, self.resolved);
        let (is_fast, replicas) = (self.mode == Mode::Tiles, shared.system.replicas);
        match (&program.steps[at].action, &steps[at]) {
            (Action::Exchange(deliveries), Prepared::Copies(receivers)) => {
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
            (Action::Compute(_), _) => self.compute(at, shared.floats)?,
            (Action::StreamIn { input, to, .. }, Prepared::Copies(receivers)) => {
                let part = self.next_part(*input, program[*to].ty.bytes(), replicas);
                let part = &shared.inputs[*input][part];
                // SAFETY: the receiver was made for this stream, and the part has the variable's
                // size.
                unsafe { self.chip.deliver(&program[*to], &receivers[0], Some(part)) }?;
            }
            (Action::StreamOut { output, .. }, Prepared::Copies(receivers)) => {
                let part =
                    self.next_part(shared.inputs.len() + output, receivers[0].bytes, replicas);
                // SAFETY: the receiver was made for this stream.
                unsafe { self.chip.send(&receivers[0], &mut shared.outputs[*output][part]) };
            }
            (Action::Load { from, to, .. }, Prepared::Copies(receivers)) => {
                let tensor = self.slot(*from).clone();
                let tensor = tensor.ok_or_else(|| Error::internal("streaming memory is empty"))?;
                // SAFETY: a slot holds only its remote's type, which the mapping was verified for.
                unsafe {
                    self.chip.deliver(&program[*to], &receivers[0], Some(tensor.as_bytes()))
                }?;
            }
            (Action::Store { to, .. }, Prepared::Copies(receivers)) => {
                // SAFETY: the receiver was made for this store.
                let tensor =
                    unsafe { self.chip.collect(&program.remotes[to.remote].ty, &receivers[0]) }?;
                *self.slot(*to) = Some(tensor);
            }
            (Action::HostCall(call), Prepared::Copies(receivers)) => {
                self.call_host(call, receivers, shared.host)?
            }
            (action @ (Action::Take(slot) | Action::Put(slot)), _) => {
                let (sequence, item) = (&program[slot.sequence], &program[slot.item]);
                let position = slot.place.position(self.round(), sequence.ty.shape[0]);
                let bytes = item.bytes_per_tile();
                let mut ends = [sequence.address + position * bytes, item.address];
                if let Action::Put(_) = action {
                    ends.reverse();
                }
                let [from, to] = ends;
                for tile in item.layout.tile_range() {
                    let tile = self.chip.memory.bytes(tile, &(0..from.max(to) + bytes));
                    tile.copy_within(from..from + bytes, to);
                }
            }
            (Action::Call { .. }, _) => {}
            (Action::Repeat { .. }, _) => self.rounds.push(0),
            (Action::When(rounds), _) => {
                if !rounds.contains(self.round()) {
                    return Ok(partners[at] + 1);
                }
            }
            (Action::Check { condition, message }, _) => {
                if self.is_true(*condition) {
                    return Err(Error::runtime(message));
                }
            }
            (Action::If { condition }, _) => {
                if !self.is_true(*condition) {
                    return Ok(partners[at] + 1);
                }
            }
            (Action::Else, _) => return Ok(partners[at]),
            (Action::End, _) => {
                if let Action::Repeat { count } = program.steps[partners[at]].action
                    && let Some(next) =
                        self.rounds.pop().map(|round| round + 1).filter(|&next| next < count)
                {
                    self.rounds.push(next);
                    return Ok(partners[at] + 1);
                }
            }
            _ => unreachable!("each step is prepared as its own kind"),
        }
        Ok(at + 1)
    }

    /// In `tiles` mode, the first step of a chain does all of them for each tile.
    fn compute(&mut self, at: usize, floats: &mut FloatState) -> Result<()> {
        let (program, steps) = (self.program, &self.resolved.steps);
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
        floats.absorb(workers.float_units(), &program.steps[at].location);
        result
    }

    fn is_true(&mut self, condition: VariableId) -> bool {
        let flag = &self.program[condition];
        self.chip.memory.bytes(flag.layout.first_tile, &flag.addresses()) != [0]
    }

    fn call_host(
        &mut self,
        call: &HostCall,
        receivers: &[Receiver],
        host: &HostFunctions,
    ) -> Result<()> {
        let mut receivers = receivers.iter();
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
