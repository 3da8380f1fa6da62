//! Writing files from Python.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::errors::{exception, unwound};

/// The file appears whole or not at all.
#[pyfunction]
pub fn write_file(py: Python, path: PathBuf, data: &[u8]) -> PyResult<()> {
    py.detach(|| unwound(|| poptile::write_whole(&path, &[data]))).map_err(exception)
}
