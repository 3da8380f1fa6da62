//! One run of libtorch's tracer, which leaves the thread and the variables as they were.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use poptile_graph::{Error, Result, SharedBytes, ensure, invalid};
use tch::{CModule, Tensor};

use crate::convert::{libtorch, without_backtrace};

/// The TorchScript archive of `forward` on `inputs`, while `variables` hold `values`. Its method
/// takes the inputs and then the variables. `forward` may change the inputs and the values.
pub(crate) fn record(
    forward: &dyn Fn(&[Tensor]) -> Vec<Tensor>,
    inputs: &[Tensor],
    variables: &[Tensor],
    values: &[Tensor],
) -> Result<SharedBytes> {
    let _substitution = Substitution::new(variables, values)?;
    let module = run_tracer(forward, inputs, variables)?;
    // `tch` saves only to a path.
    let folder = tempfile::tempdir().map_err(|error| Error::io(std::env::temp_dir(), error))?;
    let path = folder.path().join("traced.pt");
    module.save(&path).map_err(libtorch)?;
    std::fs::read(&path).map(SharedBytes::new).map_err(|error| Error::io(path, error))
}

/// The module of that archive. Run by libtorch, it gives the first output alone.
pub(crate) fn run_tracer(
    forward: &dyn Fn(&[Tensor]) -> Vec<Tensor>,
    inputs: &[Tensor],
    variables: &[Tensor],
) -> Result<CModule> {
    let arguments: Vec<_> = inputs.iter().chain(variables).map(Tensor::shallow_clone).collect();
    let mut failure = None;
    // Unwinding through the tracer would leave it running.
    let mut guarded = |_: &[Tensor]| {
        let outputs = catch_unwind(AssertUnwindSafe(|| forward(inputs)));
        let bundled = outputs.map_err(|payload| panicked(&*payload)).and_then(|all| bundle(&all));
        bundled.map_err(|error| failure = Some(error)).into_iter().collect()
    };
    let module = CModule::create_by_tracing("Traced", "forward", &arguments, &mut guarded);
    if module.is_err() {
        stop_tracer();
    }
    failure.map_or_else(|| module.map_err(libtorch), Err)
}

/// A saved method has one result, and `tch` cannot make a tuple. So the trace ends in an op that
/// takes any list of tensors, and its reader takes that list for the outputs.
fn bundle(outputs: &[Tensor]) -> Result<Tensor> {
    ensure!(!outputs.is_empty(), "the traced closure returns no tensor");
    Ok(Tensor::f_atleast_1d_sequence(outputs).map_err(libtorch)?.remove(0))
}

/// A trace that fails to end stays open on its thread. `tch` has no call to abandon it, but does
/// so when a second one fails to start.
fn stop_tracer() {
    let _ = CModule::create_by_tracing("Traced", "forward", &[], &mut |_| Vec::new());
}

fn panicked(payload: &(dyn Any + Send)) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    invalid!("the traced closure panicked: {}", without_backtrace(text))
}

/// Variables that point at other memory until this is dropped, each with its own.
pub(crate) struct Substitution(Vec<(Tensor, Tensor)>);

impl Substitution {
    pub fn new(variables: &[Tensor], values: &[Tensor]) -> Result<Substitution> {
        let mut substitution = Substitution(Vec::new());
        variables.iter().zip(values).try_for_each(|(old, new)| substitution.add(old, new))?;
        Ok(substitution)
    }

    fn add(&mut self, variable: &Tensor, value: &Tensor) -> Result<()> {
        let (mut variable, old) = (variable.shallow_clone(), variable.f_data().map_err(libtorch)?);
        variable.f_set_data(value).map_err(libtorch)?;
        self.0.push((variable, old));
        Ok(())
    }
}

impl Drop for Substitution {
    fn drop(&mut self) {
        // In reverse, since one tensor may be there under two names.
        for (variable, old) in self.0.iter_mut().rev() {
            // It fails only for another dtype or layout than the variable's, and this was its own.
            let _ = variable.f_set_data(old);
        }
    }
}
