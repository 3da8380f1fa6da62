//! Looking at a compile from Python.

use std::path::PathBuf;
use std::sync::Arc;

use poptile::{Result, SnapshotMode, SnapshotOptions, Target};
use poptile_graph::invalid;
use pyo3::prelude::*;

use crate::errors::{exception, guarded, unwound};
use crate::executable::{Executable, Graph, json};
use crate::supervise::Watch;

#[pyclass(frozen, module = "poptile._native")]
pub struct Review(pub poptile::Review);

#[pymethods]
impl Review {
    /// Compiles a graph, which need not fit.
    #[new]
    #[pyo3(signature = (graph, settings, name, *, skip_remedies=false, progress=None))]
    fn new(
        py: Python,
        graph: &Graph,
        settings: &str,
        name: &str,
        skip_remedies: bool,
        progress: Option<Py<PyAny>>,
    ) -> PyResult<Review> {
        let watch = Arc::<Watch>::default();
        let review = || {
            let options = poptile::Options::from_json(settings)?.skip_remedies(skip_remedies);
            graph.0.review(&options.on_progress(watch.watcher()))
        };
        watch.supervise(py, progress.as_ref(), review).map(|review| Review(review.named(name)))
    }

    #[staticmethod]
    fn of(executable: &Executable, name: &str) -> Review {
        Review(executable.0.review().named(name))
    }

    fn report(&self) -> PyResult<String> {
        guarded(|| json(self.0.report()))
    }

    fn stage(&self, name: &str) -> PyResult<String> {
        guarded(|| Ok(self.0.stage(name.parse()?)))
    }

    fn dot(&self, name: &str) -> PyResult<String> {
        guarded(|| self.0.dot(name.parse()?))
    }

    fn html(&self, py: Python, against: Option<&Review>) -> PyResult<String> {
        let page =
            || Ok(against.map_or_else(|| self.0.html(), |other| self.0.html_against(&other.0)));
        py.detach(|| unwound(page)).map_err(exception)
    }

    fn trace(&self) -> PyResult<String> {
        guarded(|| Ok(self.0.trace()))
    }

    fn snapshot(
        &self,
        folder: PathBuf,
        mode: &str,
        stages: Vec<String>,
        max_cycles: u64,
        max_tile_bytes: usize,
    ) -> PyResult<(bool, String)> {
        guarded(|| {
            let mode = match mode {
                "compare" => SnapshotMode::Compare,
                "accept" => SnapshotMode::Accept,
                "check" => SnapshotMode::Check,
                _ => return Err(invalid!("unknown mode `{mode}`; it is compare, accept or check")),
            };
            let stages = stages.iter().map(|name| name.parse()).collect::<Result<Vec<_>>>()?;
            let options = SnapshotOptions::new().mode(mode).stages(stages);
            let outcome = self
                .0
                .snapshot(folder, &options.max_cycles(max_cycles).max_tile_bytes(max_tile_bytes))?;
            Ok((outcome.passed(), outcome.to_string()))
        })
    }
}

/// The text after a pass, and the diff.
#[pyfunction]
pub fn after_pass(
    py: Python,
    graph: &Graph,
    settings: &str,
    name: &str,
) -> PyResult<(String, String)> {
    let watch = Arc::<Watch>::default();
    watch.supervise(py, None, || {
        let pass = graph.0.after_pass(
            name,
            &poptile::Options::from_json(settings)?.on_progress(watch.watcher()),
        )?;
        Ok((pass.after(), pass.diff()))
    })
}

/// A chip's TOML with every key.
#[pyfunction]
pub fn whole_target(toml: &str) -> PyResult<String> {
    guarded(|| Ok(Target::from_toml(toml)?.to_toml()))
}

/// The same for a file.
#[pyfunction]
pub fn read_target(path: PathBuf) -> PyResult<String> {
    guarded(|| Ok(Target::load(path)?.to_toml()))
}
