//! How to run.

use std::ops::ControlFlow;
use std::str::FromStr;
use std::sync::Arc;

use poptile_graph::{Error, HostFunctions, Monitor, Progress, Result, Tensor, invalid};
use rayon::ThreadPool;

/// How a session computes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// The tile program, in the memories of simulated tiles.
    #[default]
    Tiles,
    /// The same bits, more slowly: every exchange ends before any tile computes, and dead memory
    /// is poisoned.
    Strict,
    /// The optimized graph on whole tensors, with no tiles. Sums are taken in another order, so
    /// the last bits may differ.
    Evaluate,
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Mode> {
        match name {
            "tiles" => Ok(Mode::Tiles),
            "strict" => Ok(Mode::Strict),
            "evaluate" => Ok(Mode::Evaluate),
            _ => Err(invalid!("unknown mode `{name}`; the modes are tiles, strict and evaluate")),
        }
    }
}

/// How a session runs. Setters chain, and a [`Mode`] alone converts to this.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SessionOptions {
    pub(crate) mode: Mode,
    pub(crate) weights: Vec<(String, Tensor)>,
    pub(crate) host: HostFunctions,
    pub(crate) monitor: Option<Monitor>,
    pub(crate) pool: Option<Arc<ThreadPool>>,
}

impl SessionOptions {
    /// [`Mode::Tiles`], with the model's weights.
    pub fn new() -> SessionOptions {
        SessionOptions::default()
    }

    /// How to compute.
    pub fn mode(mut self, mode: Mode) -> SessionOptions {
        self.mode = mode;
        self
    }

    /// Weights to load in place of the model's.
    pub fn weights(
        mut self,
        weights: impl IntoIterator<Item = (impl Into<String>, Tensor)>,
    ) -> SessionOptions {
        self.weights.extend(weights.into_iter().map(|(name, tensor)| (name.into(), tensor)));
        self
    }

    /// The function that the graph's `HostCall`s of this name run. It may be called on any thread,
    /// and its error ends the call as an [`Error::Host`].
    pub fn host_function(
        mut self,
        name: impl Into<String>,
        function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>, Box<dyn std::error::Error + Send + Sync>>
        + Send
        + Sync
        + 'static,
    ) -> SessionOptions {
        self.host.insert(name.into(), move |arguments| function(arguments).map_err(Error::Host));
        self
    }

    /// The threads of this session, in place of those that the executable was compiled with.
    pub fn thread_pool(mut self, pool: Arc<ThreadPool>) -> SessionOptions {
        self.pool = Some(pool);
        self
    }

    /// As `Options::on_progress`, and in its place, for this session alone.
    pub fn on_progress(
        mut self,
        watcher: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> SessionOptions {
        self.monitor = Some(Monitor::new(watcher));
        self
    }
}

impl From<Mode> for SessionOptions {
    fn from(mode: Mode) -> SessionOptions {
        SessionOptions::new().mode(mode)
    }
}
