//! One simulated chip: tile memory, and the loop that runs a program's steps on it.

#![allow(unsafe_code, reason = "it upholds what the exchanges and vertices ask of tile memory")]

use std::ops::Range;
use std::sync::Arc;

use poptile_graph::{
    Buffer, Mapping, Monitor, Result, SharedBytes, Tensor, TensorType, TensorView, Weights, ensure,
    invalid,
};
use poptile_ipu::{Action, Contents, Port, Variable, VariableId};

use crate::Simulator;
use crate::memory::TileMemory;
use crate::route::Receiver;
use crate::simulator::Prepared;
use crate::workers::Workers;

/// What dead memory holds in strict mode: NaN as any float, and -1 as any signed integer.
const POISON: u8 = 0xff;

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
}

struct Chip {
    memory: TileMemory,
    workers: Workers,
}

impl Machine {
    /// Maps tile memory, and uploads the program's constants and its weights from `weights`.
    pub fn new(simulator: Arc<Simulator>, weights: &Weights, monitor: &Monitor) -> Result<Machine> {
        let chip =
            Chip { memory: TileMemory::new(simulator.geometry)?, workers: Workers::default() };
        let mut machine = Machine { simulator, chip };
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
        let simulator = &*self.simulator;
        let outputs = vec![None; simulator.program.outputs.len()];
        let mut call =
            Call { simulator, chip: &mut self.chip, inputs, outputs, mode, rounds: Vec::new() };
        in_pool(simulator, || call.run(monitor))?;
        let finished = |(tensor, port): (Option<Tensor>, &Port)| {
            tensor.map_or_else(|| Tensor::from_bytes(port.ty.dtype, &port.ty.shape, &[]), Ok)
        };
        call.outputs.into_iter().zip(&simulator.program.outputs).map(finished).collect()
    }
}

/// Moves to a thread of the pool once, rather than at every step.
fn in_pool<T: Send>(simulator: &Simulator, work: impl FnOnce() -> T + Send) -> T {
    if simulator.is_parallel() { rayon::scope(|_| work()) } else { work() }
}

impl Chip {
    /// Writes every block of `variable`, from `host` or else from the tiles.
    ///
    /// # Safety
    /// The receiver must be one for that source and this variable, in this chip's program.
    unsafe fn deliver(
        &mut self,
        variable: &Variable,
        receiver: &Receiver,
        host: Option<&[u8]>,
    ) -> Result<()> {
        let (memory, layout, addresses) = (&self.memory, &variable.layout, variable.addresses());
        let work = layout.tiles.saturating_mul(50 + receiver.bytes / 8);
        self.workers.for_tiles(layout.tiles, work, |_, tiles| {
            let source = host.map_or(memory.base().cast_const(), <[u8]>::as_ptr);
            for tile in tiles {
                // SAFETY: each thread writes the blocks of its own tiles, and the verifier has
                // found the variable apart from everything that its exchange reads.
                unsafe {
                    receiver.receive(
                        tile,
                        source,
                        memory.block_mut(layout.first_tile + tile, &addresses),
                    )
                };
            }
            Ok(())
        })
    }

    /// # Safety
    /// The receiver must be one from a variable of this chip's program to the host.
    unsafe fn collect(&mut self, ty: &TensorType, receiver: &Receiver) -> Result<Tensor> {
        let mut buffer = Buffer::zeroed(ty.bytes())?;
        // SAFETY: nothing else runs while `self` is borrowed.
        unsafe { receiver.receive(0, self.memory.base(), &mut buffer) };
        Tensor::from_shared(ty.clone(), SharedBytes::new(buffer))
    }
}

/// One run of the program.
struct Call<'a> {
    simulator: &'a Simulator,
    chip: &'a mut Chip,
    /// Of the types of the program's input ports.
    inputs: &'a [TensorView<'a>],
    outputs: Vec<Option<Tensor>>,
    mode: Mode,
    /// The rounds left of each loop that we are in.
    rounds: Vec<usize>,
}

impl Call<'_> {
    fn run(&mut self, monitor: &Monitor) -> Result<()> {
        let simulator = self.simulator;
        let steps = &simulator.program.steps;
        let mut at = 0;
        while at < steps.len() {
            monitor.report("run", at, steps.len())?;
            self.poison(&simulator.births[at]);
            let next = self.step(at).map_err(|error| error.or_at(&steps[at].location))?;
            // What a loop needs in every round dies only when the loop is left.
            if next > at {
                self.poison(&simulator.deaths[at]);
            }
            at = next;
        }
        Ok(())
    }

    /// Runs one step, and gives the position of the next.
    fn step(&mut self, at: usize) -> Result<usize> {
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
            (Action::Compute(_), Prepared::Compute(vertices)) => {
                let exchange = match steps[..at].last() {
                    Some(Prepared::Copies(receivers)) if is_fast => Some(&receivers[..]),
                    _ => None,
                };
                let Chip { memory, workers } = &mut *self.chip;
                // SAFETY: all three are of one program, and the threads get disjoint tiles.
                let job = |worker: &mut _, tiles| unsafe {
                    vertices.run(memory, exchange, worker, tiles)
                };
                workers.for_tiles(vertices.tiles, vertices.work, job)?;
            }
            (Action::StreamIn { input, to, .. }, Prepared::Copies(receivers)) => {
                // SAFETY: the receiver was made for this stream, and the input has its port's type.
                unsafe {
                    self.chip.deliver(
                        &program[*to],
                        &receivers[0],
                        Some(self.inputs[*input].as_bytes()),
                    )
                }?;
            }
            (Action::StreamOut { output, .. }, Prepared::Copies(receivers)) => {
                // SAFETY: the receiver was made for this stream.
                let tensor =
                    unsafe { self.chip.collect(&program.outputs[*output].ty, &receivers[0]) }?;
                self.outputs[*output] = Some(tensor);
            }
            (Action::Repeat { count }, _) => self.rounds.push(*count),
            (Action::If { condition }, _) => {
                let flag = &program[*condition];
                if self.chip.memory.bytes(flag.layout.first_tile, &flag.addresses()) == [0] {
                    return Ok(partners[at] + 1);
                }
            }
            (Action::Else, _) => return Ok(partners[at]),
            (Action::End, _) => {
                if matches!(program.steps[partners[at]].action, Action::Repeat { .. })
                    && let Some(left @ 2..) = self.rounds.pop()
                {
                    self.rounds.push(left - 1);
                    return Ok(partners[at] + 1);
                }
            }
            _ => unreachable!("each step is prepared as its own kind"),
        }
        Ok(at + 1)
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
