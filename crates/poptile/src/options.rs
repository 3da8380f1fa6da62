//! How to compile.

use std::ops::ControlFlow;
use std::sync::Arc;

use poptile_graph::text::Style;
use poptile_graph::{Monitor, Progress, TensorType};
use poptile_ipu::Target;
use rayon::ThreadPool;

/// How to compile a model, and where its sessions run. Setters chain.
///
/// ```
/// use poptile::{Options, Target};
///
/// let options = Options::new().target(Target::named("mk1")?).source_lines(true);
/// # Ok::<(), poptile::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) lowering: poptile_lower::Options,
    pub(crate) input_types: Option<Vec<TensorType>>,
    pub(crate) style: Style,
    pub(crate) monitor: Monitor,
    pool: Option<Arc<ThreadPool>>,
}

impl Options {
    /// One `mk2`, the input types that the model was captured with, and rayon's global pool.
    pub fn new() -> Options {
        Options::default()
    }

    /// The chip to compile for.
    pub fn target(mut self, target: Target) -> Options {
        self.lowering.target = target;
        self
    }

    /// The types of the inputs, in order. They are needed when the file records none, or has
    /// dynamic sizes that should differ from its samples'.
    pub fn input_types(mut self, types: impl IntoIterator<Item = TensorType>) -> Options {
        self.input_types = Some(types.into_iter().collect());
        self
    }

    /// Cuts every op over as many tiles as it can use, whatever that costs. This is for tests:
    /// small tensors otherwise stay on one tile.
    pub fn finest_split(mut self, enabled: bool) -> Options {
        self.lowering.finest_split = enabled;
        self
    }

    /// Adds each op's file and line to the text of the stages. That is off by default, so that
    /// snapshots do not change when lines move.
    pub fn source_lines(mut self, enabled: bool) -> Options {
        self.style.sources = enabled;
        self
    }

    /// The threads that compile and simulate. Results do not depend on how many there are.
    pub fn thread_pool(mut self, pool: Arc<ThreadPool>) -> Options {
        self.pool = Some(pool);
        self
    }

    /// Calls `watcher` between passes, ops and steps, while compiling and in every session. If it
    /// breaks, the work ends with [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn on_progress(
        mut self,
        watcher: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Options {
        self.monitor = Monitor::new(watcher);
        self
    }

    /// Does `work` in the caller's pool, if there is one.
    pub(crate) fn in_pool<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.pool {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }
}
