//! Simulated chips with their programs loaded: their weights, their calls and their faults.

use std::ops::Range;
use std::sync::Arc;

use poptile_graph::{
    Buffer, DeviceFault, Error, HostFunctions, Monitor, Result, SharedBytes, Tensor, TensorView,
    Weights, ensure,
};
use poptile_ipu::{Decisions, Port};
use poptile_kernels::FloatState;

use crate::chip::Chip;
use crate::interpreter::{Interpreter, Mode, Shared};
use crate::weights::{self, Downloads};
use crate::{Simulator, call, synthetic};

/// Chips with their programs loaded. Work goes to the rayon pool that each call is made in.
pub struct Machine {
    simulator: Arc<Simulator>,
    /// Each chip's replicas in a row.
    chips: Vec<Chip>,
    downloads: Downloads,
    health: Health,
    decisions: Vec<Decisions>,
}

#[derive(Clone, Copy)]
enum Health {
    /// It works, until the fault strikes if there is one.
    Sound(Option<DeviceFault>),
    Failed(DeviceFault),
    /// A call failed between two stores of one update.
    Torn,
}

impl Machine {
    /// Maps tile memory, and uploads the programs' constants and their weights from `weights`.
    pub fn new(simulator: Arc<Simulator>, weights: &Weights, monitor: &Monitor) -> Result<Machine> {
        let mut chips = Vec::new();
        for (program, resolved) in simulator.system.chips.iter().zip(&simulator.chips) {
            for _ in 0..simulator.system.replicas {
                chips.push(Chip::new(program, resolved.geometry)?);
            }
        }
        let all = 0..simulator.system.replicas;
        in_pool(&simulator, || {
            weights::upload(&simulator, &mut chips, all, weights, true, monitor)
        })?;
        Ok(Machine {
            simulator,
            chips,
            downloads: Downloads::default(),
            health: Health::Sound(None),
            decisions: Vec::new(),
        })
    }

    /// Uploads to these replicas those of `weights` that the programs have. It stops at one of the
    /// wrong type.
    pub fn upload(&mut self, weights: &Weights, replicas: Range<usize>) -> Result<()> {
        self.coming_fault()?;
        let monitor = Monitor::default();
        let (simulator, chips) = (&*self.simulator, &mut self.chips);
        in_pool(simulator, || weights::upload(simulator, chips, replicas, weights, false, &monitor))
    }

    /// Reads a replica's weight back, if a chip has it. A sharded one comes whole.
    pub fn download(&mut self, name: &str, replica: usize) -> Result<Option<Tensor>> {
        self.coming_fault()?;
        let source = self.downloads.resolve(&self.simulator, name)?;
        source.map(|source| source.tensor(&self.chips, replica)).transpose()
    }

    /// Reads weights of the first replica back, each into the bytes beside its name.
    pub fn download_into(&mut self, targets: &mut [(&str, &mut [u8])]) -> Result<()> {
        self.coming_fault()?;
        self.downloads.fill(&self.simulator, &self.chips, targets)
    }

    /// Bytes of one tile of the first chip, to read or change between calls.
    pub fn tile_memory(&mut self, tile: usize, addresses: Range<usize>) -> Result<&mut [u8]> {
        let memory = &mut self.chips[0].memory;
        ensure!(
            memory.contains(tile, &addresses),
            "the program does not use {addresses:?} of tile {tile}"
        );
        Ok(memory.bytes(tile, &addresses))
    }

    /// Runs the programs once, and gives a tensor for each output port. If they have entries, it
    /// runs the one that is named, and only that one's ports count.
    pub fn run(
        &mut self,
        (entry, given): (Option<&str>, &[TensorView]),
        mode: Mode,
        host: &HostFunctions,
        floats: &mut FloatState,
        monitor: &Monitor,
    ) -> Result<Vec<Tensor>> {
        let (simulator, fault) = (&*self.simulator, self.coming_fault()?);
        let system = &**simulator.system;
        let entries = Vec::from_iter(system.entries());
        ensure!(
            entry.map_or(entries.is_empty(), |name| entries.contains(&name)),
            "a call must name one of the program's entries, which are {entries:?}"
        );
        let is_used = |port: &Port| entry.is_none_or(|name| port.is_of(name));
        let ports = Vec::from_iter(system.inputs.iter().enumerate().filter(|it| is_used(it.1)));
        let (wanted, count) = (ports.len(), given.len());
        ensure!(wanted == count, "the program takes {wanted} inputs, but got {count}");
        let mut inputs = vec![&[][..]; system.inputs.len()];
        for (&(at, Port { name, ty, .. }), given) in ports.iter().zip(given) {
            ensure!(given.ty() == ty, "the input `{name}` must be {ty}, but is {}", given.ty());
            inputs[at] = given.as_bytes();
        }
        let made_up = ports.iter().filter(|_| system.has_synthetic_data);
        let made_up = made_up.map(|&(at, port)| Ok((at, synthetic::input(at, &port.ty)?)));
        let made_up = made_up.collect::<Result<Vec<_>>>()?;
        made_up.iter().for_each(|(at, buffer)| inputs[*at] = &buffer[..]);
        let buffer = |port: &Port| Buffer::zeroed(if is_used(port) { port.ty.bytes() } else { 0 });
        let outputs = system.outputs.iter().map(buffer).collect::<Result<_>>()?;
        let mut shared =
            Shared { system, entry, inputs, outputs, host, floats, monitor, is_storing: false };
        let interpreter = |(position, chip)| Interpreter::new(simulator, position, chip, mode);
        let mut interpreters: Vec<_> = self.chips.iter_mut().enumerate().map(interpreter).collect();
        interpreters[0].fault = fault;
        match in_pool(simulator, || call::run(&mut interpreters, &mut shared)) {
            Err(Error::Device(fault)) => {
                tracing::error!(target: "device", "{fault}");
                self.health = Health::Failed(fault);
                return Err(Error::Device(fault));
            }
            Err(error) if shared.is_storing => {
                self.health = Health::Torn;
                return Err(Error::Torn(Box::new(error)));
            }
            result => result?,
        }
        self.decisions.resize(interpreters.len(), Decisions::new());
        for (kept, interpreter) in self.decisions.iter_mut().zip(interpreters) {
            kept.extend(interpreter.decisions);
        }
        let tensor = |(buffer, port): (Buffer, &Port)| {
            Tensor::from_shared(port.ty.clone(), SharedBytes::new(buffer))
        };
        let outputs = shared.outputs.into_iter().zip(&system.outputs);
        let mut outputs =
            outputs.filter(|it| is_used(it.1)).map(tensor).collect::<Result<Vec<_>>>()?;
        // What the model writes to made-up inputs does not reach the caller's.
        let updated = outputs.iter_mut().rev().zip(system.updated_inputs.iter().rev());
        for (output, &input) in updated.filter(|_| system.has_synthetic_data) {
            *output = given[input].to_tensor()?;
        }
        Ok(outputs)
    }

    /// What each chip's replicas decided at each step, in the latest whole call that reached it. It
    /// is empty before the first call.
    pub fn decisions(&self) -> &[Decisions] {
        &self.decisions
    }

    /// Makes the first call that reaches the fault's step on the first chip fail there, and all use
    /// of the machine after.
    pub fn inject_fault(&mut self, fault: DeviceFault) -> Result<()> {
        self.coming_fault()?;
        let program = &self.simulator.system.chips[0];
        let (steps, tiles) = (program.step_count(), program.target.tiles);
        ensure!(fault.step < steps, "there is no step {}; the program has {steps}", fault.step);
        ensure!(fault.tile < tiles, "there is no tile {}; the chip has {tiles}", fault.tile);
        self.health = Health::Sound(Some(fault));
        Ok(())
    }

    /// The fault that has yet to strike, or the error of the one that has.
    fn coming_fault(&self) -> Result<Option<DeviceFault>> {
        match self.health {
            Health::Sound(coming) => Ok(coming),
            Health::Failed(fault) => Err(Error::Device(fault)),
            Health::Torn => Err(Error::Torn(Box::new(Error::runtime("an earlier call failed")))),
        }
    }
}

/// Moves to a thread of the pool once, rather than at every step.
fn in_pool<T: Send>(simulator: &Simulator, work: impl FnOnce() -> T + Send) -> T {
    if simulator.is_parallel { rayon::scope(|_| work()) } else { work() }
}
