//! Running an executable.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::time::{Duration, Instant};

use poptile_graph::{
    DType, DeviceFault, HostFunctions, InputKind, Location, Monitor, Result, Tensor, TensorView,
    Weights, ensure, invalid, unsupported,
};
use poptile_ipu::Profile;
use poptile_ir::{Evaluator, FloatState, Overflow, evaluate_with_host};
use poptile_passes::Pieces;
use poptile_passes::training::{GRADIENTS, OPTIMIZER};
use poptile_sim::Machine;

use crate::boundary::{Ports, real_weights, restored};
use crate::executable::Compiled;
use crate::pieces::in_pieces;
use crate::settings::{Hosting, Settings};
use crate::trimming::trimmed;
use crate::{Executable, Mode, OpOverflows, Report, SessionOptions, Training};

/// How many calls the median run time is taken over.
const TIMED_CALLS: usize = 1024;

/// With a buffer's name after it, the attachment that has each replica's value of that buffer.
const REPLICAS: &str = "replicas.";

/// An executable with its weights loaded. Buffers that the model changes keep their values from
/// one call to the next. Sessions are independent of each other.
pub struct Session {
    executable: Executable,
    /// As they were last set. The engine has the current values of those that calls change.
    weights: Weights,
    engine: Engine,
    host: HostFunctions,
    floats: FloatState,
    hosting: Hosting,
    load_time: Duration,
    run_times: VecDeque<Duration>,
}

enum Engine {
    Chip(Machine, poptile_sim::Mode),
    Evaluator(Box<Evaluator>),
}

/// What one call gives. It dereferences to the outputs, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outputs {
    tensors: Vec<Tensor>,
    updated_inputs: Vec<(String, Tensor)>,
}

impl Outputs {
    /// The new value of an input that the model changes in place. The caller's data is only
    /// borrowed, and stays as it was.
    pub fn updated_input(&self, name: &str) -> Option<&Tensor> {
        self.updated_inputs.iter().find(|(input, _)| input == name).map(|(_, tensor)| tensor)
    }

    /// With the types of the model's ports, rather than the program's.
    fn restored(mut self, ports: &Ports) -> Result<Outputs> {
        let updated = self.updated_inputs.iter_mut().filter_map(|(name, tensor)| {
            Some((tensor, ports.inputs.iter().find(|port| port.name == *name)?))
        });
        for (tensor, port) in self.tensors.iter_mut().zip(&ports.with_counts).chain(updated) {
            *tensor = restored(tensor, port)?;
        }
        if ports.outputs.len() < ports.with_counts.len() {
            self.tensors = trimmed(self.tensors, &ports.with_counts)?;
        }
        Ok(self)
    }
}

impl Deref for Outputs {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        &self.tensors
    }
}

impl Executable {
    /// A simulated chip with the model's weights loaded, in [`Mode::Tiles`].
    pub fn session(&self) -> Result<Session> {
        self.session_with(Mode::Tiles)
    }

    /// A session with other [`SessionOptions`], or just another [`Mode`].
    pub fn session_with(&self, options: impl Into<SessionOptions>) -> Result<Session> {
        Session::new(self.clone(), options.into())
    }
}

impl Session {
    fn new(executable: Executable, options: SessionOptions) -> Result<Session> {
        let (compiled, start) = (&*executable.0, Instant::now());
        let _span = tracing::debug_span!("upload").entered();
        let SessionOptions { mode, weights: given, host, monitor, pool } = options;
        if mode == Mode::Evaluate && compiled.has_batches() {
            return Err(unsupported!(
                "device iterations and replicas run on the tiles, not in `evaluate` mode"
            ));
        }
        if mode == Mode::Evaluate && compiled.system.has_synthetic_data {
            return Err(unsupported!(
                "synthetic data is made on the tiles, not in `evaluate` mode"
            ));
        }
        if mode == Mode::Evaluate && compiled.system.entries().next().is_some() {
            return Err(unsupported!("entries run on the tiles, not in `evaluate` mode"));
        }
        let inherited = compiled.parts.hosting.clone();
        let hosting = Hosting {
            monitor: monitor.unwrap_or(inherited.monitor),
            pool: pool.or(inherited.pool),
            ..inherited
        };
        let mut weights = compiled.parts.weights.values.clone();
        weights.extend(compiled.parts.weights.checked(given)?);
        compiled.parts.weights.ensure_given(&weights, compiled.parts.stages.optimized())?;
        let mut floats = FloatState::new(compiled.parts.settings.floats);
        let engine = hosting.in_pool(|| -> Result<_> {
            let (prepare, monitor) = (&compiled.parts.stages.optimized().prepare, &hosting.monitor);
            let mut loaded = real_weights(&weights)?;
            loaded.extend(prepared(
                &compiled.parts.settings,
                prepare,
                &weights,
                &mut floats,
                monitor,
            )?);
            let loaded = in_pieces(&compiled.parts.stages.choices.pieces, loaded)?;
            let machine = || Machine::new(compiled.simulator(monitor)?, &loaded, monitor);
            Ok(match mode {
                Mode::Tiles => Engine::Chip(machine()?, poptile_sim::Mode::Tiles),
                Mode::Strict => Engine::Chip(machine()?, poptile_sim::Mode::Strict),
                Mode::Evaluate => {
                    let main = &compiled.parts.stages.optimized().main;
                    Engine::Evaluator(Box::new(Evaluator::new(main, &loaded, floats.control)?))
                }
            })
        })?;
        let load_time = start.elapsed();
        tracing::info!(target: "session", "loaded {} weights in {load_time:.1?}", weights.len());
        let attachments = compiled.parts.saved.attachments.clone();
        let mut session = Session {
            executable,
            weights,
            engine,
            host,
            floats,
            hosting,
            load_time,
            run_times: VecDeque::new(),
        };
        session.restore_replica_buffers(&attachments)?;
        Ok(session)
    }

    /// The executable that this runs.
    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// Calls the model on one tensor for each of [`Executable::inputs`]. If that fails or is
    /// cancelled, the weights are as the last whole update left them, unless the error is
    /// [`Error::Torn`](crate::Error::Torn).
    pub fn run(&mut self, inputs: &[TensorView]) -> Result<Outputs> {
        let compiled = self.executable.0.clone();
        self.call(None, &compiled.ports.real_inputs(inputs, &compiled.system)?)?
            .restored(&compiled.ports)
    }

    /// The same for one entry of a model that has several, with only that one's inputs and outputs.
    /// None of those is complex. If it fails, it may have changed some weights.
    #[doc(hidden)]
    pub fn run_entry(&mut self, name: &str, inputs: &[TensorView]) -> Result<Outputs> {
        self.call(Some(name), inputs)
    }

    fn call(&mut self, entry: Option<&str>, inputs: &[TensorView]) -> Result<Outputs> {
        let (compiled, start) = (&*self.executable.0, Instant::now());
        let outputs = warning_of_overflow(&compiled.parts.settings, &mut self.floats, |floats| {
            let monitor = &self.hosting.monitor;
            self.hosting
                .in_pool(|| self.engine.run(compiled, (entry, inputs), &self.host, floats, monitor))
        })?;
        tracing::debug!(target: "session", "ran in {:.1?}", start.elapsed());
        if self.run_times.len() == TIMED_CALLS {
            self.run_times.pop_front();
        }
        self.run_times.push_back(start.elapsed());
        Ok(outputs)
    }

    /// The current value of a parameter or buffer, as the first replica has it.
    pub fn weight(&mut self, name: &str) -> Result<Tensor> {
        let port = self.executable.0.parts.weights.port(name)?;
        let mut read = |name: &str| match &mut self.engine {
            Engine::Chip(machine, _) => machine.download(name, 0),
            Engine::Evaluator(evaluator) => Ok(evaluator.weight(name).cloned()),
        };
        let current = match self.executable.0.parts.stages.choices.pieces.get(name) {
            None => read(name)?,
            Some(pieces) => {
                let all = (0..pieces.count()).map(|piece| read(&Pieces::name(name, piece)));
                let all = all.collect::<Result<Option<Vec<_>>>>()?;
                all.map(|all| pieces.join(&port.ty.as_real(), &all)).transpose()?
            }
        };
        let value = current.or_else(|| self.weights.get(name).cloned());
        restored(&value.ok_or_else(|| invalid!("the weight `{name}` has no value"))?, port)
    }

    /// Copies weights that calls change into the caller's memory, each to the bytes beside its name.
    #[doc(hidden)]
    pub fn read_weights(&mut self, targets: &mut [(&str, &mut [u8])]) -> Result<()> {
        let mut whole = Vec::new();
        for (name, bytes) in targets {
            if !self.executable.0.parts.stages.choices.pieces.contains_key(*name) {
                whole.push((*name, &mut **bytes));
                continue;
            }
            let joined = self.weight(name)?;
            ensure!(
                joined.ty().bytes() == bytes.len(),
                "`{name}` does not fill {} bytes",
                bytes.len()
            );
            bytes.copy_from_slice(joined.as_bytes());
        }
        match &mut self.engine {
            Engine::Chip(machine, _) => self.hosting.in_pool(|| machine.download_into(&mut whole)),
            Engine::Evaluator(_) => Err(invalid!("there is no chip to read in `evaluate` mode")),
        }
    }

    /// The buffers in which replicas differ, as a saved file's attachments. Each has the values of
    /// all replicas along a new first axis.
    #[doc(hidden)]
    pub fn replica_buffers(&mut self) -> Result<Weights> {
        let (replicas, mut buffers) = (self.replicas(), Weights::default());
        let Engine::Chip(machine, _) = &mut self.engine else { return Ok(buffers) };
        let inputs = self.executable.0.parts.stages.optimized().main.inputs().iter();
        let names = inputs.filter(|input| input.kind == InputKind::Buffer).map(|it| &*it.name);
        // The compiler's own state is the same on all replicas.
        for name in names.filter(|name| replicas > 1 && !name.starts_with("poptile.")) {
            let values = (0..replicas).filter_map(|at| machine.download(name, at).transpose());
            let values = values.collect::<Result<Vec<_>>>()?;
            if values.iter().any(|value| value.as_bytes() != values[0].as_bytes()) {
                let bytes = values.iter().map(Tensor::as_bytes).collect::<Vec<_>>().concat();
                let shape = [&[replicas], values[0].shape()].concat();
                let stacked = Tensor::from_bytes(values[0].dtype(), &shape, &bytes)?;
                buffers.insert(format!("{REPLICAS}{name}"), stacked);
            }
        }
        Ok(buffers)
    }

    /// Gives each replica its own part of what [`Session::replica_buffers`] gave. A buffer that is
    /// no longer as the first replica had it has been set since, for all, and stays.
    #[doc(hidden)]
    pub fn restore_replica_buffers(&mut self, attachments: &Weights) -> Result<()> {
        let replicas = self.replicas();
        let Engine::Chip(machine, _) = &mut self.engine else { return Ok(()) };
        for (name, stacked) in attachments {
            let Some(name) = name.strip_prefix(REPLICAS) else { continue };
            let Some(first) = machine.download(name, 0)? else { continue };
            let (all, size) = (stacked.as_bytes(), first.ty().bytes());
            if all.len() == replicas * size && all.starts_with(first.as_bytes()) {
                for at in 1..replicas {
                    let bytes = &all[at * size..][..size];
                    let value = Tensor::from_bytes(first.dtype(), first.shape(), bytes)?;
                    machine.upload(&Weights::from_iter([(name.to_owned(), value)]), at..at + 1)?;
                }
            }
        }
        Ok(())
    }

    fn replicas(&self) -> usize {
        self.executable.0.system.replicas
    }

    /// Saves the executable with the weights as they are now. They include the optimizer's state,
    /// the generator's and each replica's buffers, so a session of the loaded file goes on where
    /// this one is.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let executable = self.executable.clone();
        let mut weights = self.weights.clone();
        for name in executable.updated_weights() {
            weights.insert(name.to_owned(), self.weight(name)?);
        }
        let mut attachments = executable.0.parts.saved.attachments.clone();
        attachments.retain(|name, _| !name.starts_with(REPLICAS));
        attachments.extend(self.replica_buffers()?);
        executable.with_weights(weights)?.with_attachments(attachments).save(path)
    }

    /// Replaces some weights, without recompiling. What was computed from weights, such as a folded
    /// batch norm, is computed again. If this fails, nothing changes.
    pub fn set_weights(
        &mut self,
        weights: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> Result<()> {
        let compiled = &self.executable.0.parts;
        let given = compiled.weights.checked(weights)?;
        let mut changed = real_weights(&given)?;
        let (mut all, replicas) = (self.weights.clone(), self.replicas());
        all.extend(given);
        self.hosting.in_pool(|| {
            let optimized = compiled.stages.optimized();
            let stale = optimized.prepare_after(|name| changed.contains_key(name))?;
            changed.extend(prepared(
                &compiled.settings,
                &stale,
                &all,
                &mut self.floats,
                &self.hosting.monitor,
            )?);
            let changed = in_pieces(&compiled.stages.choices.pieces, changed)?;
            match &mut self.engine {
                Engine::Chip(machine, _) => machine.upload(&changed, 0..replicas)?,
                Engine::Evaluator(evaluator) => evaluator.set_weights(changed)?,
            }
            self.weights = all;
            Ok(())
        })
    }

    /// Changes rates, decays and the other numbers, as a scheduler does, without recompiling. All
    /// else must be as it was compiled, and a momentum of 0 must stay so. The state is kept.
    pub fn set_training(&mut self, training: &Training) -> Result<()> {
        let compiled = self.executable.0.parts.settings.training.as_ref();
        let compiled = compiled.ok_or_else(|| invalid!("the model was compiled for inference"))?;
        let settings = training.settings()?;
        ensure!(
            compiled.has_form_of(training),
            "the training differs in more than numbers from the one that was compiled; compile again"
        );
        self.set_weights(settings)
    }

    /// Makes the first call that reaches the fault's step fail there with [`Error::Device`](crate::Error::Device), and
    /// all use of this session after. A new session is a chip that has been reset.
    pub fn inject_fault(&mut self, fault: DeviceFault) -> Result<()> {
        match &mut self.engine {
            Engine::Chip(machine, _) => machine.inject_fault(fault),
            Engine::Evaluator(_) => Err(invalid!("there is no chip to fail in `evaluate` mode")),
        }
    }

    /// The executable's report, with this session's times and overflows. After a call on the tiles,
    /// its cycles count the rounds that each loop took in the latest.
    pub fn report(&self) -> Report {
        self.report_with(self.latest_profile().as_ref())
    }

    /// The profile of the latest call, if the rounds of its loops make it differ from the compile's.
    pub(crate) fn latest_profile(&self) -> Option<Profile> {
        let Engine::Chip(machine, _) = &self.engine else { return None };
        let (system, profile) = self.executable.0.parts.stages.lowered();
        let has_loops = profile.chips.iter().any(|chip| !chip.loops.is_empty());
        has_loops.then(|| Profile::of_call(system, machine.decisions()))
    }

    pub(crate) fn report_with(&self, profile: Option<&Profile>) -> Report {
        let mut times = Vec::from(self.run_times.clone());
        times.sort_unstable();
        let mut report = self.executable.report();
        if let Some(profile) = profile {
            let counted =
                Report::with_profile(&self.executable.0.parts.stages, profile, Duration::ZERO);
            report = Report { compile_seconds: report.compile_seconds, ..counted };
        }
        report.compile_seconds += self.load_time.as_secs_f64();
        report.run_seconds = times.get(times.len() / 2).map(Duration::as_secs_f64);
        let overflows = self.floats.overflows.iter();
        report.overflows = overflows.map(|(at, count)| OpOverflows::new(at, *count)).collect();
        report
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("executable", &self.executable).finish_non_exhaustive()
    }
}

/// The outputs of a prepare graph, by name.
fn prepared(
    settings: &Settings,
    graph: &poptile_ir::Graph,
    weights: &Weights,
    floats: &mut FloatState,
    monitor: &Monitor,
) -> Result<Weights> {
    let (weights, host) = (real_weights(weights)?, HostFunctions::default());
    let run = |floats: &mut _| evaluate_with_host(graph, &[], &weights, &host, floats, monitor);
    let values = warning_of_overflow(settings, floats, run)?.outputs;
    Ok(graph.outputs().iter().filter_map(|output| output.name.clone()).zip(values).collect())
}

/// Does `work`, and logs a warning if it has the session's first overflow.
fn warning_of_overflow<T>(
    settings: &Settings,
    floats: &mut FloatState,
    work: impl FnOnce(&mut FloatState) -> T,
) -> T {
    let had_none = floats.overflows.is_empty();
    let result = work(floats);
    if let Some((location, _)) = floats.overflows.first().filter(|_| had_none) {
        let outcome = match floats.control.overflow {
            Overflow::Saturate => "saturated at 65504",
            Overflow::Nan => "became NaN",
            _ => "became infinite",
        };
        let way_out = way_out_of_overflow(location, settings.precision);
        tracing::warn!(
            target: "session",
            "{location}: an f16 result overflowed and {outcome}; {way_out}. The report counts all \
             overflows"
        );
    }
    result
}

fn way_out_of_overflow(location: &Location, precision: Option<DType>) -> String {
    let op = location.op().unwrap_or_default();
    // Training adds these after the precision is set, so `keep_f32` does not know them.
    if [OPTIMIZER, GRADIENTS].contains(&op) {
        return "lower the loss scaling, or keep the gradients and the optimizer's state in f32"
            .into();
    }
    if precision.is_none_or(|dtype| dtype == DType::F32) {
        return "cast its operands to f32 in the model".into();
    }
    let name = if location.scope().is_empty() { op } else { location.scope() };
    format!("to compute it in f32, add `{name}` to --keep-f32, or to keep_float32 in Python")
}

impl Engine {
    fn run(
        &mut self,
        compiled: &Compiled,
        (entry, inputs): (Option<&str>, &[TensorView]),
        host: &HostFunctions,
        floats: &mut FloatState,
        monitor: &Monitor,
    ) -> Result<Outputs> {
        let program = &compiled.system;
        match self {
            Engine::Chip(machine, mode) => {
                let mut tensors = machine.run((entry, inputs), *mode, host, floats, monitor)?;
                let updated = tensors.split_off(tensors.len() - program.updated_inputs.len());
                let names =
                    program.updated_inputs.iter().map(|&input| program.inputs[input].name.clone());
                Ok(Outputs { tensors, updated_inputs: names.zip(updated).collect() })
            }
            Engine::Evaluator(evaluator) => {
                let inputs: Vec<_> =
                    inputs.iter().map(TensorView::to_tensor).collect::<Result<_>>()?;
                let result = evaluator.call(&inputs, host, floats, monitor)?;
                let is_input = |(name, _): &(String, Tensor)| {
                    program.inputs.iter().any(|port| port.name == *name)
                };
                let (updated_inputs, weights): (Vec<_>, Vec<_>) =
                    result.updates.into_iter().partition(is_input);
                evaluator.set_weights(weights.into_iter().collect())?;
                Ok(Outputs { tensors: result.outputs, updated_inputs })
            }
        }
    }
}
