//! Compiling and running from Python.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use poptile::{
    DeviceFault, Error, FaultKind, Mode, Model, Options, Report, SessionOptions, Tensor,
};
use poptile_graph::invalid;
use pyo3::prelude::*;

use crate::errors::{exception, guarded, unwound};
use crate::fork::with_own_threads;
use crate::supervise::Watch;
use crate::tensors::{Array, Data, Writable, borrow};

/// A call this short is over before Ctrl-C could matter, and a thread for it would be felt.
const BRIEF: Duration = Duration::from_millis(5);

#[pyclass(frozen, module = "poptile._native")]
pub struct Graph(pub Model);

#[pymethods]
impl Graph {
    /// The graphs as the entries of one, with their names.
    #[staticmethod]
    fn of_entries(
        py: Python,
        entries: Vec<(String, Py<Graph>)>,
        settings: &str,
    ) -> PyResult<Graph> {
        let watch = Arc::<Watch>::default();
        watch.supervise(py, None, || {
            let models = Vec::from_iter(entries.iter().map(|(name, it)| (&**name, &it.get().0)));
            let options = Options::from_json(settings)?.on_progress(watch.watcher());
            Model::from_entries(&models, &options).map(Graph)
        })
    }

    #[getter]
    fn weights(&self) -> Vec<&str> {
        self.0.weights().iter().map(|port| &*port.name).collect()
    }

    #[pyo3(signature = (settings, progress=None, cache=None))]
    fn compile(
        &self,
        py: Python,
        settings: &str,
        progress: Option<Py<PyAny>>,
        cache: Option<PathBuf>,
    ) -> PyResult<Executable> {
        let watch = Arc::<Watch>::default();
        watch.supervise(py, progress.as_ref(), || {
            let options = cache.into_iter().fold(Options::from_json(settings)?, Options::cache_dir);
            self.0.compile(&options.on_progress(watch.watcher())).map(Executable)
        })
    }

    /// The text of its first stage.
    fn text(&self) -> PyResult<String> {
        guarded(|| self.0.stage(self.0.first_stage(), &Options::new()))
    }
}

/// Whether a program that was compiled for the first training can take the second's numbers.
#[pyfunction]
pub fn has_same_form(compiled: &str, other: &str) -> PyResult<bool> {
    guarded(|| Ok(parse_training(compiled)?.has_form_of(&parse_training(other)?)))
}

#[pyclass(frozen, module = "poptile._native")]
pub struct Executable(pub poptile::Executable);

#[pymethods]
impl Executable {
    #[getter]
    fn weights(&self) -> Vec<&str> {
        self.0.weights().iter().map(|port| &*port.name).collect()
    }

    #[getter]
    fn weight_types(&self) -> BTreeMap<&str, (String, Vec<usize>)> {
        let ports = self.0.weights().iter();
        ports.map(|p| (&*p.name, (p.ty.dtype.to_string(), p.ty.shape.to_vec()))).collect()
    }

    #[getter]
    fn input_types(&self) -> Vec<(&str, String, Vec<usize>)> {
        let ports = self.0.inputs().iter();
        ports.map(|p| (&*p.name, p.ty.dtype.to_string(), p.ty.shape.to_vec())).collect()
    }

    #[getter]
    fn output_names(&self) -> Vec<&str> {
        self.0.outputs().iter().map(|port| &*port.name).collect()
    }

    #[getter]
    fn updated_weights(&self) -> Vec<&str> {
        self.0.updated_weights()
    }

    #[getter]
    fn updated_inputs(&self) -> Vec<usize> {
        self.0.updated_inputs().to_vec()
    }

    #[getter]
    fn tensor_names(&self) -> Vec<String> {
        self.0.tensor_names()
    }

    #[getter]
    fn steps(&self) -> usize {
        self.0.steps()
    }

    fn stage(&self, name: &str) -> PyResult<String> {
        guarded(|| Ok(self.0.stage(name.parse()?)))
    }

    fn export_onnx(&self, weights: BTreeMap<String, Data>) -> PyResult<Vec<u8>> {
        let weights = borrow_all(weights)?.into_iter().collect();
        guarded(|| self.0.export_onnx(&weights))
    }

    fn report(&self) -> PyResult<String> {
        guarded(|| json(&self.0.report()))
    }

    /// Those of the inputs, and those of the outputs.
    fn stream_times(&self) -> PyResult<[Vec<Vec<[f64; 2]>>; 2]> {
        guarded(|| {
            let times = self.0.stream_times();
            Ok([times.inputs, times.outputs])
        })
    }

    #[pyo3(signature = (weights, host_functions, *, strict=false, progress=None))]
    fn session(
        &self,
        py: Python,
        weights: BTreeMap<String, Data>,
        host_functions: BTreeMap<String, Py<PyAny>>,
        strict: bool,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<Session> {
        let watch = Arc::<Watch>::default();
        let calls_host = !host_functions.is_empty();
        let options = session_options(weights, host_functions, strict, &watch)?;
        let session = watch.supervise(py, progress.as_ref(), || self.0.session_with(options))?;
        Ok(Session {
            state: Mutex::new(State { session, last_call: Duration::MAX }),
            watch,
            calls_host,
        })
    }
}

pub fn session_options(
    weights: BTreeMap<String, Data>,
    host_functions: BTreeMap<String, Py<PyAny>>,
    strict: bool,
    watch: &Arc<Watch>,
) -> PyResult<SessionOptions> {
    let mode = if strict { Mode::Strict } else { Mode::Tiles };
    let mut options =
        SessionOptions::from(mode).weights(borrow_all(weights)?).on_progress(watch.watcher());
    for (name, function) in host_functions {
        options =
            options.host_function(name, move |arguments| Ok(call_host(&function, arguments)?));
    }
    Ok(options)
}

pub fn json(report: &Report) -> poptile::Result<String> {
    serde_json::to_string(report).map_err(|error| Error::internal(error.to_string()))
}

pub fn borrow_all(weights: BTreeMap<String, Data>) -> PyResult<Vec<(String, Tensor)>> {
    weights.into_iter().map(|(name, data)| Ok((name, borrow(data)?))).collect()
}

fn call_host(function: &Py<PyAny>, arguments: &[Tensor]) -> PyResult<Vec<Tensor>> {
    Python::attach(|py| {
        let results = function
            .bind(py)
            .call1((arguments.iter().map(Array::of_fresh).collect::<Vec<_>>(),))?;
        results.extract::<Vec<Data>>()?.into_iter().map(borrow).collect()
    })
}

#[pyclass(frozen, module = "poptile._native")]
pub struct Session {
    state: Mutex<State>,
    watch: Arc<Watch>,
    calls_host: bool,
}

struct State {
    session: poptile::Session,
    last_call: Duration,
}

impl Session {
    /// Waits for this thread's turn, without the GIL and open to Ctrl-C.
    fn turn(&self, py: Python) -> PyResult<MutexGuard<'_, State>> {
        loop {
            match self.state.try_lock() {
                Ok(state) => return Ok(state),
                Err(TryLockError::Poisoned(_)) => {
                    return Err(exception(Error::internal("an earlier call broke this session")));
                }
                Err(TryLockError::WouldBlock) => {
                    py.detach(|| std::thread::sleep(Duration::from_micros(200)))
                }
            }
            py.check_signals()?;
        }
    }
}

/// The outputs, and the position and new value of each input that is changed in place.
type Results = (Vec<Array>, Vec<(usize, Array)>);

#[pymethods]
impl Session {
    #[pyo3(signature = (inputs, entry=None))]
    fn run(&self, py: Python, inputs: Vec<Data>, entry: Option<&str>) -> PyResult<Results> {
        let inputs: Vec<_> = inputs.into_iter().map(borrow).collect::<PyResult<_>>()?;
        let State { session, last_call } = &mut *self.turn(py)?;
        let inputs = Vec::from_iter(inputs.iter().map(Tensor::view));
        let work = || match entry {
            Some(name) => session.run_entry(name, &inputs),
            None => session.run(&inputs),
        };
        let start = Instant::now();
        let outputs = match *last_call < BRIEF && !self.calls_host {
            true => py.detach(|| unwound(|| with_own_threads(work))).map_err(exception),
            false => self.watch.supervise(py, None, work),
        }?;
        *last_call = start.elapsed();
        let ports = session.executable().inputs().iter().enumerate();
        let updated = ports.filter_map(|(at, port)| {
            Some((at, Array::of_fresh(outputs.updated_input(&port.name)?)))
        });
        Ok((outputs.iter().map(Array::of_fresh).collect(), updated.collect()))
    }

    fn weight(&self, py: Python, name: &str) -> PyResult<Array> {
        let session = &mut self.turn(py)?.session;
        // A weight that is not on the tiles is still the caller's own memory.
        let copy = py.detach(|| unwound(|| session.weight(name)?.view().to_tensor()));
        copy.map(|tensor| Array::of_fresh(&tensor)).map_err(exception)
    }

    /// Writes each weight into the buffer beside its name.
    fn read_into(&self, py: Python, targets: Vec<(String, Bound<PyAny>)>) -> PyResult<()> {
        let (names, objects): (Vec<_>, Vec<_>) = targets.into_iter().unzip();
        let (mut buffers, session) = (Writable::new(&objects)?, &mut self.turn(py)?.session);
        let mut targets: Vec<_> = names.iter().map(String::as_str).zip(buffers.slices()).collect();
        py.detach(|| unwound(|| with_own_threads(|| session.read_weights(&mut targets))))
            .map_err(exception)
    }

    fn replica_buffers(&self, py: Python) -> PyResult<BTreeMap<String, Array>> {
        let session = &mut self.turn(py)?.session;
        let buffers = py.detach(|| unwound(|| session.replica_buffers())).map_err(exception)?;
        Ok(buffers.into_iter().map(|(name, tensor)| (name, Array::of_fresh(&tensor))).collect())
    }

    fn restore_replica_buffers(&self, py: Python, buffers: BTreeMap<String, Data>) -> PyResult<()> {
        let buffers = borrow_all(buffers)?.into_iter().collect();
        let session = &mut self.turn(py)?.session;
        py.detach(|| unwound(|| with_own_threads(|| session.restore_replica_buffers(&buffers))))
            .map_err(exception)
    }

    fn set_weights(&self, py: Python, weights: BTreeMap<String, Data>) -> PyResult<()> {
        let (weights, session) = (borrow_all(weights)?, &mut self.turn(py)?.session);
        self.watch.supervise(py, None, || session.set_weights(weights))
    }

    fn set_training(&self, py: Python, json: &str) -> PyResult<()> {
        let session = &mut self.turn(py)?.session;
        py.detach(|| unwound(|| with_own_threads(|| session.set_training(&parse_training(json)?))))
            .map_err(exception)
    }

    fn report(&self, py: Python) -> PyResult<String> {
        let state = self.turn(py)?;
        guarded(|| json(&state.session.report()))
    }

    fn inject_fault(&self, py: Python, kind: &str, step: usize, tile: usize) -> PyResult<()> {
        let mut state = self.turn(py)?;
        guarded(|| {
            let kind = match kind {
                "parity" => FaultKind::MemoryParity,
                "link" => FaultKind::Link,
                "dead_tile" => FaultKind::DeadTile,
                _ => {
                    return Err(invalid!(
                        "unknown fault `{kind}`; the faults are parity, link and dead_tile"
                    ));
                }
            };
            state.session.inject_fault(DeviceFault::new(kind, step, tile))
        })
    }
}

pub fn parse_training(json: &str) -> poptile::Result<poptile::Training> {
    serde_json::from_str(json)
        .map_err(|error| poptile_graph::invalid!("the training settings are wrong: {error}"))
}
