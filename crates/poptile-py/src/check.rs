//! Checking a model's accuracy from Python.

use std::collections::BTreeMap;
use std::sync::Arc;

use poptile::{CheckOptions, Error, Tensor};
use pyo3::prelude::*;

use crate::executable::{Executable, session_options};
use crate::supervise::Watch;
use crate::tensors::{Data, borrow};

/// The findings as JSON, and as a table.
#[pyfunction]
#[pyo3(signature = (executable, weights, host_functions, inputs, *, expected, tolerance, strict))]
pub fn check(
    executable: &Bound<Executable>,
    weights: BTreeMap<String, Data>,
    host_functions: BTreeMap<String, Py<PyAny>>,
    inputs: Vec<Data>,
    expected: Vec<Data>,
    tolerance: Option<f64>,
    strict: bool,
) -> PyResult<(String, String)> {
    let (py, executable, watch) = (executable.py(), &executable.get().0, Arc::<Watch>::default());
    let borrowed = |all: Vec<Data>| all.into_iter().map(borrow).collect::<PyResult<Vec<_>>>();
    let session = session_options(weights, host_functions, strict, &watch)?;
    let mut options = CheckOptions::new().session(session).expect(borrowed(expected)?);
    if let Some(tolerance) = tolerance {
        options = options.tolerance(tolerance);
    }
    let inputs = borrowed(inputs)?;
    watch.supervise(py, None, || {
        let views: Vec<_> = inputs.iter().map(Tensor::view).collect();
        let check = executable.check(&views, &options)?;
        let json = serde_json::to_string(&check).map_err(|e| Error::internal(e.to_string()))?;
        Ok((json, check.to_string()))
    })
}
