//! One simulated chip with a program loaded: its weights, its calls and its faults.

#![allow(unsafe_code, reason = "it upholds what receivers ask of tile memory")]

use std::ops::Range;
use std::sync::Arc;

use poptile_graph::{
    DeviceFault, Error, HostFunctions, Mapping, Monitor, Result, Tensor, TensorView, Weights,
    ensure, invalid,
};
use poptile_ipu::{Contents, Port};
use poptile_kernels::FloatState;

use crate::Simulator;
use crate::call::Call;
use crate::chip::Chip;
use crate::memory::TileMemory;
use crate::route::Receiver;
use crate::workers::Workers;

/// How closely a run follows the chip. Both modes give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Tile by tile: what a tile receives only to use up in the next step goes to a buffer of the
    /// host thread, where it stays in cache. All else is at its true address.
    Tiles,
    /// Phase by phase, with everything at its true address, and dead memory poisoned.
    Strict,
}

/// A chip with a program loaded. Work goes to the rayon pool that each call is made in.
pub struct Machine {
    simulator: Arc<Simulator>,
    chip: Chip,
    health: Health,
}

#[derive(Clone, Copy)]
enum Health {
    /// It works, until the fault strikes if there is one.
    Sound(Option<DeviceFault>),
    Failed(DeviceFault),
}

impl Machine {
    /// Maps tile memory, and uploads the program's constants and its weights from `weights`.
    pub fn new(simulator: Arc<Simulator>, weights: &Weights, monitor: &Monitor) -> Result<Machine> {
        let chip =
            Chip { memory: TileMemory::new(simulator.geometry)?, workers: Workers::default() };
        let mut machine = Machine { simulator, chip, health: Health::Sound(None) };
        let given = |port: &Port| {
            weights.get(&port.name).ok_or_else(|| invalid!("the weight `{}` is missing", port.name))
        };
        machine.upload_each(monitor, |contents| match contents {
            Contents::Temporary => Ok(None),
            Contents::Weight(port, _) => given(port).map(|tensor| Some(tensor.clone())),
            Contents::Constant(tensor, _) => Ok(Some(tensor.clone())),
        })?;
        Ok(machine)
    }

    /// Uploads those of `weights` that the program has. It stops at one of the wrong type.
    pub fn upload(&mut self, weights: &Weights) -> Result<()> {
        self.upload_each(&Monitor::default(), |contents| match contents {
            Contents::Weight(port, _) => Ok(weights.get(&port.name).cloned()),
            Contents::Temporary | Contents::Constant(..) => Ok(None),
        })
    }

    fn upload_each(
        &mut self,
        monitor: &Monitor,
        pick: impl Fn(&Contents) -> Result<Option<Tensor>> + Sync,
    ) -> Result<()> {
        self.coming_fault()?;
        let (simulator, chip) = (&*self.simulator, &mut self.chip);
        let variables = &simulator.program.variables;
        in_pool(simulator, || {
            for (done, variable) in variables.iter().enumerate() {
                let Some(tensor) = pick(&variable.contents)? else { continue };
                monitor.report("upload", done, variables.len())?;
                let (ty, mapping) = match &variable.contents {
                    Contents::Weight(port, mapping) => (&port.ty, mapping),
                    Contents::Constant(constant, mapping) => (constant.ty(), mapping),
                    Contents::Temporary => continue,
                };
                ensure!(
                    tensor.ty() == ty,
                    "`{}` must be {ty}, but is {}",
                    variable.name,
                    tensor.ty()
                );
                let receiver = Receiver::stream(variable, mapping, false, simulator.geometry.pitch);
                // SAFETY: the tensor has the type that the mapping was verified for.
                unsafe { chip.deliver(variable, &receiver, Some(tensor.as_bytes())) }?;
            }
            Ok(())
        })
    }

    /// Reads a weight back from the tiles, if the program has it.
    pub fn download(&mut self, name: &str) -> Result<Option<Tensor>> {
        self.coming_fault()?;
        for variable in &self.simulator.program.variables {
            if let Contents::Weight(port, mapping) = &variable.contents
                && port.name == name
            {
                let back: Mapping = mapping.inverse().expect("the verifier has inverted it");
                let receiver =
                    Receiver::stream(variable, &back, true, self.simulator.geometry.pitch);
                // SAFETY: the receiver is of this program, and reads from the tiles.
                return unsafe { self.chip.collect(&port.ty, &receiver) }.map(Some);
            }
        }
        Ok(None)
    }

    /// Bytes of one tile, to read or change between calls.
    pub fn tile_memory(&mut self, tile: usize, addresses: Range<usize>) -> Result<&mut [u8]> {
        ensure!(
            self.chip.memory.contains(tile, &addresses),
            "the program does not use {addresses:?} of tile {tile}"
        );
        Ok(self.chip.memory.bytes(tile, &addresses))
    }

    /// Runs the program once, and gives a tensor for each of its output ports.
    pub fn run(
        &mut self,
        inputs: &[TensorView],
        mode: Mode,
        host: &HostFunctions,
        floats: &mut FloatState,
        monitor: &Monitor,
    ) -> Result<Vec<Tensor>> {
        let ports = &self.simulator.program.inputs;
        ensure!(
            inputs.len() == ports.len(),
            "the program takes {} inputs, but got {}",
            ports.len(),
            inputs.len()
        );
        for (Port { name, ty, .. }, given) in ports.iter().zip(inputs) {
            ensure!(given.ty() == ty, "the input `{name}` must be {ty}, but is {}", given.ty());
        }
        let (simulator, fault) = (&*self.simulator, self.coming_fault()?);
        let mut call = Call { simulator, chip: &mut self.chip, host, floats, mode, fault };
        let result = in_pool(simulator, || call.run(inputs, monitor));
        if let Err(Error::Device(fault)) = result {
            tracing::error!(target: "device", "{fault}");
            self.health = Health::Failed(fault);
        }
        result
    }

    /// Makes the first call that reaches the fault's step fail there, and all use of the chip after.
    pub fn inject_fault(&mut self, fault: DeviceFault) -> Result<()> {
        self.coming_fault()?;
        let (steps, tiles) =
            (self.simulator.program.steps.len(), self.simulator.program.target.tiles);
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
        }
    }
}

/// Moves to a thread of the pool once, rather than at every step.
fn in_pool<T: Send>(simulator: &Simulator, work: impl FnOnce() -> T + Send) -> T {
    if simulator.is_parallel() { rayon::scope(|_| work()) } else { work() }
}
