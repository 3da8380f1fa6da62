//! Progress and cancellation.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::{Error, Result};

/// How far a compile or a run has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The work under way, such as `optimize`, `lower`, `upload` or `run`.
    pub phase: &'static str,
    /// The units of this phase that are finished.
    pub done: usize,
    /// The units that it has.
    pub total: usize,
}

type Watcher = dyn Fn(Progress) -> ControlFlow<()> + Send + Sync;

/// The caller's callback, which long loops report to and which may stop them.
#[derive(Clone, Default)]
pub struct Monitor(Option<Arc<Watcher>>);

impl Monitor {
    /// A monitor that calls `watcher`.
    pub fn new(watcher: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static) -> Self {
        Monitor(Some(Arc::new(watcher)))
    }

    /// Reports progress. It gives [`Error::Cancelled`] if the caller wants to stop.
    pub fn report(&self, phase: &'static str, done: usize, total: usize) -> Result<()> {
        match &self.0 {
            Some(watch) if watch(Progress { phase, done, total }).is_break() => {
                Err(Error::Cancelled)
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Monitor(watched)" } else { "Monitor(unwatched)" })
    }
}
