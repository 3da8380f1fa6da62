//! Errors and panics become the package's own exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use poptile::{Diagnostic, Error, FaultKind, Location};
use pyo3::prelude::*;

/// Does `work`, and raises what goes wrong in it.
pub fn guarded<T>(work: impl FnOnce() -> poptile::Result<T>) -> PyResult<T> {
    unwound(work).map_err(exception)
}

/// Does `work`, with a panic turned into an internal error.
pub fn unwound<T>(work: impl FnOnce() -> poptile::Result<T>) -> poptile::Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let text = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(payload.downcast_ref::<&str>().copied());
        Err(Error::internal(text.unwrap_or("a panic")))
    })
}

pub fn exception(error: Error) -> PyErr {
    let error = match error {
        Error::Host(inner) => match inner.downcast::<PyErr>() {
            Ok(raised) => return *raised,
            Err(other) => Error::Host(other),
        },
        other => other,
    };
    let (kind, diagnostic, action) = match &error {
        Error::Invalid(one) => ("invalid", Some(one), None),
        // Several ops are listed in the message, each with its own place.
        Error::Unsupported(all) => ("unsupported", all.first().filter(|_| all.len() == 1), None),
        Error::Limit(one) => ("limit", Some(one), None),
        Error::Runtime(one) => ("runtime", Some(one), None),
        Error::DoesNotFit(_) => ("does_not_fit", None, None),
        Error::Io { .. } => ("io", None, None),
        Error::Device(fault) => ("device", None, recovery_action(fault.kind)),
        Error::Torn(_) => ("device", None, Some("IPU_RESET")),
        _ => ("internal", None, None),
    };
    let (message, contexts) = match diagnostic {
        Some(Diagnostic { message, location, .. }) => (message.clone(), contexts(location)),
        None => (error.to_string(), Vec::new()),
    };
    Python::attach(|py| {
        let errors = py.import("poptile._errors");
        let made = errors.and_then(|errors| {
            errors.call_method1("from_native", (kind, message, contexts, action))
        });
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

fn recovery_action(kind: FaultKind) -> Option<&'static str> {
    match kind {
        FaultKind::MemoryParity => Some("IPU_RESET"),
        FaultKind::Link => Some("LINK_RESET"),
        _ => None,
    }
}

/// Innermost first.
fn contexts(location: &Location) -> Vec<String> {
    let parts = [location.op(), Some(location.scope()), location.source()];
    parts.into_iter().flatten().filter(|part| !part.is_empty()).map(str::to_owned).collect()
}
