//! How to compile, and how to run.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::Arc;

use poptile_graph::text::Style;
use poptile_graph::{DType, Error, HostFunctions, Monitor, Progress, Tensor, TensorType};
use poptile_ipu::Target;
use poptile_ir::training::Training;
use poptile_ir::{FloatControl, Overflow, Partials, Purpose};
use poptile_lower::OutputMode;
use rayon::ThreadPool;

use crate::Mode;
use crate::chips::Chips;
use crate::extend::CustomOp;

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
    pub(crate) memory_proportion: Option<f64>,
    pub(crate) chips: Chips,
    pub(crate) custom_ops: Vec<CustomOp>,
    pub(crate) purpose: Purpose,
    pub(crate) floats: FloatControl,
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

    /// Runs the model this many times in each call, as a loop on the chip. Each input is then that
    /// many of the model's, joined on axis 0.
    pub fn device_iterations(mut self, iterations: NonZeroUsize) -> Options {
        self.lowering.iterations = iterations;
        self
    }

    /// Which device iterations give outputs; all of them by default.
    pub fn output_mode(mut self, mode: OutputMode) -> Options {
        self.lowering.output_mode = mode;
        self
    }

    /// Compiles the backward pass and the update too, so that each call trains the model.
    pub fn training(mut self, training: Training) -> Options {
        self.purpose.training = Some(training);
        self
    }

    /// Adds an output after the model's: the tensor with one of
    /// [`Executable::tensor_names`](crate::Executable::tensor_names). Without a mode of its own, it
    /// has that of the others.
    pub fn anchor(mut self, name: impl Into<String>, mode: Option<OutputMode>) -> Options {
        self.purpose.anchors.push(name.into());
        self.lowering.last_output_modes.push(mode);
        self
    }

    /// What random ops start from in each session; 0 by default. Their draws do not depend on the
    /// target or on how ops are cut.
    pub fn random_seed(mut self, seed: u64) -> Options {
        self.purpose.seed = seed;
        self
    }

    /// With [`DType::F16`], runs the model's `f32` ops in `f16`. Inputs, outputs and weights keep
    /// their types.
    pub fn precision(mut self, precision: DType) -> Options {
        self.purpose.precision = Some(precision);
        self
    }

    /// Exempts ops from [`Options::precision`], by their name in the `ir` stage or by the path of a
    /// module that holds them. A name that matches nothing is an error.
    pub fn keep_f32(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Options {
        self.purpose.keep_f32.extend(names.into_iter().map(Into::into));
        self
    }

    /// What an `f16` result becomes when it is too large; ±65504 by default. A session's report
    /// counts such results, whichever is chosen.
    pub fn overflow(mut self, overflow: Overflow) -> Options {
        self.floats.overflow = overflow;
        self
    }

    /// Makes an invalid operation, a division by zero or an overflow end the call with an
    /// [`Error::Runtime`] that gives the op, the tile and the operands.
    pub fn floating_point_exceptions(mut self, enabled: bool) -> Options {
        self.floats.traps = enabled;
        self
    }

    /// Rounds `f16` results up or down at random, without bias, drawing from
    /// [`Options::random_seed`].
    pub fn stochastic_rounding(mut self, enabled: bool) -> Options {
        self.purpose.stochastic_rounding = enabled;
        self
    }

    /// The type of the running sums of `f16` matrix products and convolutions; `f32` by default.
    pub fn partials(mut self, partials: Partials) -> Options {
        self.purpose.partials = partials;
        self
    }

    /// The share of each tile, from 0 to 1, that one op's temporary variables should stay within.
    /// Ops and chains of ops that need more run in slices. Without it, the compiler starts from
    /// 0.6, and searches for a [`Fit`](crate::Fit) if the model needs one.
    pub fn available_memory_proportion(mut self, proportion: f64) -> Options {
        self.memory_proportion = Some(proportion);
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

    /// Calls `watcher` between passes, ops and steps, on any thread, while compiling and in every
    /// session. If it
    /// breaks, the work ends with [`Error::Cancelled`].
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

/// How a session runs. Setters chain, and a [`Mode`] alone converts to this.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SessionOptions {
    pub(crate) mode: Mode,
    pub(crate) weights: Vec<(String, Tensor)>,
    pub(crate) host: HostFunctions,
    pub(crate) monitor: Option<Monitor>,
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

    /// As [`Options::on_progress`], and in its place, for this session alone.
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
