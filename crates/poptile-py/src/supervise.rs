//! Long work without the GIL, with progress and Ctrl-C.
//!
//! Python handles signals on its main thread alone. So the work goes to another thread, and the
//! caller's wakes a few times a second to look for signals and to report progress.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use poptile::{Error, Progress};
use pyo3::prelude::*;

use crate::errors::{exception, unwound};
use crate::fork::with_own_threads;

const PERIOD: Duration = Duration::from_millis(100);

/// As much as Python's main thread has, since host functions may run on this one.
const STACK_BYTES: usize = 8 << 20;

/// Calls `function` on another thread, and waits without looking for signals. So a signal handler,
/// Ctrl-C's included, runs before all of it or after all of it.
#[pyfunction]
pub fn uninterrupted(py: Python, function: Py<PyAny>) -> PyResult<Py<PyAny>> {
    py.detach(|| {
        thread::scope(|scope| {
            let call = || Python::attach(|py| function.call0(py));
            let thread = worker().spawn_scoped(scope, call).map_err(no_thread)?;
            thread.join().map_err(|_| Error::internal("a thread was lost"))
        })
    })
    .map_err(exception)?
}

fn worker() -> thread::Builder {
    thread::Builder::new().name("poptile".into()).stack_size(STACK_BYTES)
}

fn no_thread(error: std::io::Error) -> Error {
    Error::limit(format!("cannot start a thread: {error}"))
}

/// What the working thread and the caller's share.
#[derive(Default)]
pub struct Watch {
    is_cancelled: AtomicBool,
    latest: Mutex<Option<Progress>>,
}

impl Watch {
    /// For `on_progress`.
    pub fn watcher(self: &Arc<Self>) -> impl Fn(Progress) -> ControlFlow<()> + Send + Sync + use<> {
        let watch = self.clone();
        move |progress| {
            if let Ok(mut latest) = watch.latest.try_lock() {
                *latest = Some(progress);
            }
            if watch.is_cancelled.load(Ordering::Relaxed) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        }
    }

    /// Does `work`, which must report to this watch. An exception from a signal handler or from
    /// `progress` cancels it, and is raised once it has stopped.
    pub fn supervise<T: Send>(
        &self,
        py: Python,
        progress: Option<&Py<PyAny>>,
        work: impl FnOnce() -> poptile::Result<T> + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(|| {
            thread::scope(|scope| {
                let (sender, receiver) = channel();
                let job = move || drop(sender.send(unwound(|| with_own_threads(work))));
                worker().spawn_scoped(scope, job).map_err(no_thread)?;
                loop {
                    match receiver.recv_timeout(PERIOD) {
                        Ok(result) => return result,
                        Err(RecvTimeoutError::Timeout) => {
                            self.poll(progress).inspect_err(|_| self.cancel())?
                        }
                        Err(RecvTimeoutError::Disconnected) => {
                            return Err(Error::internal("a thread was lost"));
                        }
                    }
                }
            })
        });
        self.is_cancelled.store(false, Ordering::Relaxed);
        outcome.map_err(exception)
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    fn poll(&self, progress: Option<&Py<PyAny>>) -> poptile::Result<()> {
        let latest = self.latest.lock().ok().and_then(|latest| *latest);
        let report = |py: Python| {
            py.check_signals()?;
            if let (Some(callback), Some(Progress { phase, done, total, .. })) = (progress, latest)
            {
                callback.call1(py, (phase, done, total))?;
            }
            PyResult::Ok(())
        };
        Python::attach(report).map_err(|raised| Error::Host(Box::new(raised)))
    }
}
