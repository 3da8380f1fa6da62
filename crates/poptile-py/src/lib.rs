//! `poptile._native`: the compiler and the simulator for Python.
//!
//! It knows nothing of PyTorch, so one wheel works with any version of that. Its interface is
//! private to the package, and is described in `python/poptile/_native.pyi`.

mod check;
mod digest;
mod errors;
mod executable;
mod files;
mod fork;
mod logging;
mod onnx;
mod recorder;
mod review;
mod saved;
mod supervise;
mod sweep;
mod tensors;

use std::ffi::OsString;

use pyo3::prelude::*;

/// The `poptile` command.
#[pyfunction]
#[pyo3(name = "main")]
fn command(py: Python, arguments: Vec<OsString>) -> PyResult<u8> {
    errors::guarded(|| Ok(py.detach(|| poptile_cli::main(arguments))))
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("BUILD", poptile::BUILD)?;
    module.add_class::<tensors::Array>()?;
    module.add_class::<recorder::DType>()?;
    module.add_class::<recorder::Value>()?;
    module.add_class::<recorder::Computed>()?;
    module.add_class::<recorder::Region>()?;
    module.add_class::<recorder::Recorder>()?;
    module.add_class::<executable::Graph>()?;
    module.add_class::<executable::Executable>()?;
    module.add_class::<executable::Session>()?;
    module.add_class::<onnx::OnnxModel>()?;
    module.add_class::<review::Review>()?;
    module.add_class::<sweep::Sweep>()?;
    module.add_class::<sweep::SweepRow>()?;
    module.add_function(wrap_pyfunction!(review::after_pass, module)?)?;
    module.add_function(wrap_pyfunction!(review::whole_target, module)?)?;
    module.add_function(wrap_pyfunction!(review::read_target, module)?)?;
    module.add_function(wrap_pyfunction!(files::write_file, module)?)?;
    module.add_function(wrap_pyfunction!(saved::save, module)?)?;
    module.add_function(wrap_pyfunction!(saved::load, module)?)?;
    module.add_function(wrap_pyfunction!(check::check, module)?)?;
    module.add_function(wrap_pyfunction!(executable::has_same_form, module)?)?;
    module.add_function(wrap_pyfunction!(digest::digests, module)?)?;
    module.add_function(wrap_pyfunction!(supervise::uninterrupted, module)?)?;
    module.add_function(wrap_pyfunction!(logging::set_log_sink, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)
}
