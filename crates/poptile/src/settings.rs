//! What an executable keeps of its options.

use std::num::NonZeroUsize;
use std::sync::Arc;

use poptile_graph::text::Style;
use poptile_graph::{DType, FrontEnd, Monitor};
use poptile_ir::{FloatControl, Partials};
use rayon::ThreadPool;

use crate::Training;

/// The options that running or checking an executable needs.
#[derive(Clone)]
pub(crate) struct Settings {
    pub floats: FloatControl,
    /// Its form alone. Its numbers are weights.
    pub training: Option<Training>,
    pub iterations: NonZeroUsize,
    pub precision: Option<DType>,
    pub keep_f32: Vec<String>,
    pub keep_f16: Vec<String>,
    pub partials: Partials,
    pub stochastic_rounding: bool,
    pub seed: u64,
    pub automatic_ipus: Option<NonZeroUsize>,
}

/// The options that change no result.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hosting {
    pub style: Style,
    #[cfg_attr(not(feature = "compiler"), expect(dead_code))]
    pub front_end: FrontEnd,
    /// Whether a model that does not fit goes without remedies, each of which takes a compile.
    #[cfg(feature = "compiler")]
    pub skips_remedies: bool,
    pub monitor: Monitor,
    pub pool: Option<Arc<ThreadPool>>,
}

impl Hosting {
    /// Does `work` in the caller's pool, if there is one.
    pub fn in_pool<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match &self.pool {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }
}
