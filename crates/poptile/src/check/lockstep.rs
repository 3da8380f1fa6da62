//! Running the tiles and the `f64` evaluator side by side.
//!
//! The tiles hand each probed value to the evaluator's thread, and wait until it is taken. So the
//! host holds only the values that are live at one op.

use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use poptile_graph::{Error, Location, Result, Tensor, Weights};
use poptile_ir::{FloatState, Graph, evaluate_with_host};
use poptile_passes::{Probe, Probed};

use super::measure::Measure;
use crate::boundary::real_weights;
use crate::model::Source;
use crate::{Executable, Model, Options, SessionOptions, ThreadPoolBuilder};

/// One call of a model, to be repeated with probes.
pub(super) struct Call<'a> {
    pub executable: &'a Executable,
    pub ir: &'a Graph,
    pub session: &'a SessionOptions,
    pub inputs: &'a [Tensor],
    /// Complex ones as pairs.
    pub weights: Weights,
}

/// What the probes showed.
pub(super) struct Observed {
    pub probes: Vec<Probe>,
    /// For each probe, unless the model does not fit with it.
    pub measures: Vec<Option<Measure>>,
    /// The model's, in `f64`.
    pub outputs: Vec<Tensor>,
    /// What each op loses in 8 bits.
    pub losses: Vec<(Location, f64)>,
    /// In training, each parameter's name, and its gradient on the tiles and in the reference.
    pub gradients: Vec<(String, [Tensor; 2])>,
}

struct Comparer {
    values: Receiver<(usize, Tensor)>,
    measures: Vec<Option<Measure>>,
}

impl Call<'_> {
    /// Measures the probes at the positions `watched`. A probe stores a value that fusion or folding
    /// might have spared, so if the model does not fit with all, each half gets a call of its own.
    pub fn observe(&self, watched: Range<usize>) -> Result<Observed> {
        let mut options = self.options();
        let probed = Probed::new(self.ir, &options.compile.purpose, watched.clone())?;
        for (anchor, _) in &probed.gradients {
            options = options.anchor(anchor, None);
        }
        let Range { start, end } = watched.start..watched.end.min(probed.probes.len());
        match self.compare(probed, &options, start..end) {
            Err(Error::DoesNotFit(_)) if end - start == 1 => self.observe(start..start),
            Err(Error::DoesNotFit(_)) if end > start => {
                let middle = start.midpoint(end);
                let first = self.observe(start..middle)?;
                let mut both = self.observe(middle..end)?;
                both.measures[start..middle].clone_from_slice(&first.measures[start..middle]);
                both.probes[start..middle].clone_from_slice(&first.probes[start..middle]);
                Ok(both)
            }
            result => result,
        }
    }

    /// The outputs if these layers are kept in `f16` too.
    pub fn with_f16(&self, names: &[String]) -> Result<Vec<Tensor>> {
        let executable = self.compiled(self.ir.clone(), &self.options().keep_f16(names))?;
        let views = Vec::from_iter(self.inputs.iter().map(Tensor::view));
        Ok(executable.session_with(self.session.clone())?.run(&views)?.to_vec())
    }

    /// Those of the executable, without anchors.
    fn options(&self) -> Options {
        let compiled = &*self.executable.0;
        let like_saved = || Options::like(&compiled.parts.settings, &compiled.system);
        let mut options = compiled.parts.options.clone().unwrap_or_else(like_saved);
        options.compile.purpose.anchors.clear();
        options.compile.anchor_modes.clear();
        let training = &mut options.compile.purpose.training;
        *training = training.take().or_else(|| compiled.parts.settings.training.clone());
        (options.input_types, options.cache) = (None, None);
        options
    }

    fn compiled(&self, graph: Graph, options: &Options) -> Result<Executable> {
        let (source, weights) =
            (Arc::new(Source::Ir(graph)), self.executable.0.parts.weights.clone());
        Model { source, weights, load_time: Duration::ZERO }.compile(options)
    }

    fn compare(
        &self,
        probed: Probed,
        options: &Options,
        watched: Range<usize>,
    ) -> Result<Observed> {
        let Probed { device, reference, probes, losses, gradients, state } = probed;
        let mut given = real_weights(&state)?;
        given.extend(self.weights.clone());
        let executable = self.compiled(device, options)?;

        let (sender, values) = sync_channel(0);
        let measure = |(position, probe): (usize, &Probe)| {
            (watched.contains(&position) && !probe.is_draw).then(|| Measure::new(probe.rounded_to))
        };
        let measures = probes.iter().enumerate().map(measure).collect();
        let comparer = Arc::new(Mutex::new(Comparer { values, measures }));
        let (mut session, mut host) = (self.session.clone(), self.session.host.clone());
        for position in 0..probes.len() {
            let (sender, comparer) = (sender.clone(), comparer.clone());
            session.host.insert(Probed::function(position), move |found| {
                // If the evaluator has failed, its error is the one to give.
                let _ = sender.send((position, found[0].clone()));
                Ok(Vec::new())
            });
            host.insert(Probed::function(position), move |exact| {
                comparer.lock().expect("one thread takes it").take(position, exact.first())
            });
        }
        drop(sender);

        // The tiles wait on a thread of the caller's pool, which may have no other.
        let pool = ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build();
        let pool = pool.map_err(|error| Error::runtime(error.to_string()))?;
        let inputs: Vec<_> = self.inputs.iter().map(Tensor::as_real).collect::<Result<_>>()?;
        let monitor = self.session.monitor.as_ref().unwrap_or(&options.hosting.monitor);
        // Each side drops its end of the channel when it ends, which releases the other.
        let evaluate = || {
            let floats = &mut FloatState::default();
            let evaluation = pool.install(|| {
                evaluate_with_host(&reference, &inputs, &given, &host, floats, monitor)
            });
            let (_, comparer) = (host, comparer);
            let measures = std::mem::take(&mut comparer.lock().expect("it is free").measures);
            evaluation.map(|evaluation| (evaluation.outputs, measures))
        };
        let views: Vec<_> = self.inputs.iter().map(Tensor::view).collect();
        let (on_tiles, evaluated) = std::thread::scope(|scope| {
            let evaluator = scope.spawn(evaluate);
            let on_tiles = executable.session_with(session).and_then(|mut s| s.run(&views));
            (on_tiles, evaluator.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let on_tiles = on_tiles?;
        let (mut outputs, measures) = evaluated.map_err(|it| it.context("the f64 reference"))?;
        let exact = outputs.split_off(outputs.len() - gradients.len());
        let found = on_tiles[on_tiles.len() - gradients.len()..].iter().cloned();
        let pairs = found.zip(exact).map(Into::into);
        let gradients = gradients.into_iter().map(|(_, name)| name).zip(pairs).collect();
        let measured = outputs.split_off(outputs.len() - losses.len());
        let losses = losses.into_iter().zip(measured.iter().map(|it| it.to_f64_vec()[0])).collect();
        Ok(Observed { probes, measures, outputs, losses, gradients })
    }
}

impl Comparer {
    /// Measures the tiles' next value against `exact`. Without that it is a draw, and is returned.
    fn take(&mut self, position: usize, exact: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let next = self.values.recv().ok().filter(|(other, _)| *other == position);
        let (_, found) = next.ok_or_else(|| Error::internal("the tiles are at another probe"))?;
        match (exact, &mut self.measures[position]) {
            (Some(exact), Some(measure)) => measure.add(&found, exact),
            _ if found.dtype().is_float() => {
                return Ok(vec![Tensor::new(found.shape(), &found.to_f64_vec())?]);
            }
            _ => return Ok(vec![found]),
        }
        Ok(Vec::new())
    }
}
