//! One run of a program: the loop over its steps.

#![allow(unsafe_code, reason = "it upholds what the exchanges and vertices ask of tile memory")]

use poptile_graph::{
    Buffer, DeviceFault, Error, HostFunctions, Monitor, Result, SharedBytes, Tensor, TensorView,
};
use poptile_ipu::{Action, HostCall, Port, VariableId};
use poptile_kernels::FloatState;

use crate::chip::Chip;
use crate::route::Receiver;
use crate::simulator::Prepared;
use crate::workers::Worker;
use crate::{Mode, Simulator};

/// What dead memory holds in strict mode: NaN as any float, and -1 as any signed integer.
const POISON: u8 = 0xff;

pub(crate) struct Call<'a> {
    pub simulator: &'a Simulator,
    pub chip: &'a mut Chip,
    pub host: &'a HostFunctions,
    pub floats: &'a mut FloatState,
    pub mode: Mode,
    pub fault: Option<DeviceFault>,
}

/// How far a call has come.
struct State<'a> {
    /// What is left of each input.
    inputs: Vec<&'a [u8]>,
    /// Each output, and how many of its bytes have been filled.
    outputs: Vec<(Buffer, usize)>,
    /// The rounds left of each loop that we are in.
    rounds: Vec<usize>,
}

impl Call<'_> {
    /// `inputs` must have the types of the program's ports.
    pub fn run(&mut self, inputs: &[TensorView], monitor: &Monitor) -> Result<Vec<Tensor>> {
        let simulator = self.simulator;
        let (steps, ports) = (&simulator.program.steps, &simulator.program.outputs);
        let outputs = ports.iter().map(|port| Ok((Buffer::zeroed(port.ty.bytes())?, 0)));
        let (inputs, outputs) =
            (inputs.iter().map(TensorView::as_bytes).collect(), outputs.collect::<Result<_>>()?);
        let mut state = State { inputs, outputs, rounds: Vec::new() };
        let mut at = 0;
        while at < steps.len() {
            monitor.report("run", at, steps.len())?;
            if let Some(fault) = self.fault.filter(|fault| fault.step == at) {
                return Err(Error::Device(fault));
            }
            self.poison(&simulator.births[at]);
            let next =
                self.step(at, &mut state).map_err(|error| error.or_at(&steps[at].location))?;
            // What a loop needs in every round dies only when the loop is left.
            if next > at {
                self.poison(&simulator.deaths[at]);
            }
            at = next;
        }
        let tensor = |((buffer, _), port): ((Buffer, _), &Port)| {
            Tensor::from_shared(port.ty.clone(), SharedBytes::new(buffer))
        };
        state.outputs.into_iter().zip(ports).map(tensor).collect()
    }

    /// Runs one step, and gives the position of the next.
    fn step(&mut self, at: usize, state: &mut State) -> Result<usize> {
        let Simulator { program, steps, partners, .. } = self.simulator;
        let is_fast = self.mode == Mode::Tiles;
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
            (Action::Compute(_), _) => self.compute(at)?,
            (Action::StreamIn { input, to, .. }, Prepared::Copies(receivers)) => {
                let part;
                (part, state.inputs[*input]) =
                    state.inputs[*input].split_at(program[*to].ty.bytes());
                // SAFETY: the receiver was made for this stream, and the part has the variable's size.
                unsafe { self.chip.deliver(&program[*to], &receivers[0], Some(part)) }?;
            }
            (Action::StreamOut { output, .. }, Prepared::Copies(receivers)) => {
                let (buffer, filled) = &mut state.outputs[*output];
                // SAFETY: the receiver was made for this stream.
                unsafe {
                    self.chip.send(&receivers[0], &mut buffer[*filled..][..receivers[0].bytes])
                };
                *filled += receivers[0].bytes;
            }
            (Action::HostCall(call), Prepared::Copies(receivers)) => {
                self.call_host(call, receivers)?
            }
            (action @ (Action::Take(slot) | Action::Put(slot)), _) => {
                let (sequence, item) = (&program[slot.sequence], &program[slot.item]);
                let left = *state.rounds.last().expect("the verifier has found it in a loop");
                let position = if slot.reverse { left - 1 } else { sequence.ty.shape[0] - left };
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
            (Action::Repeat { count }, _) => state.rounds.push(*count),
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
                if matches!(program.steps[partners[at]].action, Action::Repeat { .. })
                    && let Some(left @ 2..) = state.rounds.pop()
                {
                    state.rounds.push(left - 1);
                    return Ok(partners[at] + 1);
                }
            }
            _ => unreachable!("each step is prepared as its own kind"),
        }
        Ok(at + 1)
    }

    /// In `tiles` mode, the first step of a chain does all of them for each tile.
    fn compute(&mut self, at: usize) -> Result<()> {
        let Simulator { program, steps, .. } = self.simulator;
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
        let Chip { memory, workers } = &mut *self.chip;
        let control = self.floats.control;
        let job = |worker: &mut Worker, tiles| {
            worker.kernels.floats.control = control;
            // SAFETY: all three are of one program, and the threads get disjoint tiles.
            unsafe { chain.run(stages.clone(), memory, exchange, worker, tiles) }
        };
        let result = workers.for_tiles(chain.tiles, chain.work(), job);
        // How far a failing step gets depends on the threads, so it counts nothing.
        let floats = if result.is_ok() { &mut *self.floats } else { &mut FloatState::default() };
        floats.absorb(workers.float_units(), &program.steps[at].location);
        result
    }

    fn is_true(&mut self, condition: VariableId) -> bool {
        let flag = &self.simulator.program[condition];
        self.chip.memory.bytes(flag.layout.first_tile, &flag.addresses()) != [0]
    }

    fn call_host(&mut self, call: &HostCall, receivers: &[Receiver]) -> Result<()> {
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
        let results = self.host.call(&call.function, &arguments, &types)?;
        let wanted = call
            .results
            .iter()
            .zip(&results)
            .filter_map(|((_, to), tensor)| Some(((*to)?, tensor)));
        for ((to, tensor), receiver) in wanted.zip(receivers) {
            // SAFETY: as above, and `HostFunctions::call` has checked the tensor's type.
            unsafe {
                self.chip.deliver(&self.simulator.program[to], receiver, Some(tensor.as_bytes()))
            }?;
        }
        Ok(())
    }

    fn poison(&mut self, variables: &[VariableId]) {
        if self.mode == Mode::Strict {
            for variable in variables.iter().map(|&id| &self.simulator.program[id]) {
                let addresses = variable.addresses();
                variable
                    .layout
                    .tile_range()
                    .for_each(|tile| self.chip.memory.bytes(tile, &addresses).fill(POISON));
            }
        }
    }
}
