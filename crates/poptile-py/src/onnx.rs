//! ONNX models from Python.

use std::path::PathBuf;
use std::sync::Arc;

use poptile::Model;
use pyo3::prelude::*;

use crate::executable::Graph;
use crate::supervise::Watch;
use crate::tensors::{Data, borrow};

#[derive(FromPyObject)]
enum File<'py> {
    Bytes(Bound<'py, pyo3::types::PyBytes>),
    Path(PathBuf),
}

#[pyclass(frozen, module = "poptile._native")]
pub struct OnnxModel(Model);

#[pymethods]
impl OnnxModel {
    #[new]
    fn new(py: Python, file: File) -> PyResult<Self> {
        let watch = Arc::<Watch>::default();
        match file {
            File::Bytes(bytes) => {
                let bytes = bytes.as_bytes();
                watch.supervise(py, None, || Model::from_bytes(bytes))
            }
            File::Path(path) => watch.supervise(py, None, || Model::load(path)),
        }
        .map(OnnxModel)
    }

    #[getter]
    fn input_names(&self) -> Vec<String> {
        self.0.input_names()
    }

    #[getter]
    fn optional_input_names(&self) -> Vec<String> {
        self.0.optional_input_names()
    }

    fn with_optional_inputs(&self, py: Python, names: Vec<String>) -> PyResult<Self> {
        let model = || self.0.with_optional_inputs(&names);
        Arc::<Watch>::default().supervise(py, None, model).map(OnnxModel)
    }

    fn specialize(&self, py: Python, inputs: Vec<Data>) -> PyResult<(Graph, Vec<usize>)> {
        let inputs: Vec<_> = inputs.into_iter().map(borrow).collect::<PyResult<_>>()?;
        let (model, fixed) =
            Arc::<Watch>::default().supervise(py, None, || self.0.specialize(&inputs))?;
        Ok((Graph(model), fixed))
    }
}
