//! How to compile.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use poptile_aten::CustomOp;
use poptile_graph::{DType, FrontEnd, Monitor, Progress, Result, TensorType, invalid};
use poptile_ipu::{System, Target};
use poptile_ir::{Overflow, Partials};
use poptile_passes::Purpose;
use poptile_passes::training::Training;
use poptile_plan::{OutputMode, TensorKind};
use rayon::ThreadPool;

use crate::settings::{Hosting, Settings};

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
    pub(crate) compile: poptile_plan::Options,
    pub(crate) input_types: Option<Vec<TensorType>>,
    pub(crate) custom_ops: Vec<CustomOp>,
    pub(crate) cache: Option<PathBuf>,
    pub(crate) hosting: Hosting,
}

impl Options {
    /// One `mk2`, the input types that the model was captured with, and rayon's global pool.
    pub fn new() -> Options {
        Options::default()
    }

    /// Those that Python sends. What is left out has its default.
    #[doc(hidden)]
    pub fn from_json(json: &str) -> Result<Options> {
        let compile = serde_json::from_str(json).map_err(|e| invalid!("wrong options: {e}"))?;
        Ok(Options { compile, ..Options::default() }.front_end(FrontEnd::Python))
    }

    /// Whose options an error's advice names.
    #[doc(hidden)]
    pub fn front_end(mut self, front_end: FrontEnd) -> Options {
        self.hosting.front_end = front_end;
        self
    }

    /// Whether to leave out the search for what would make a model fit, if it does not.
    #[doc(hidden)]
    pub fn skip_remedies(mut self, enabled: bool) -> Options {
        self.hosting.skips_remedies = enabled;
        self
    }

    /// The chip to compile for.
    pub fn target(mut self, target: Target) -> Options {
        self.compile.target = target;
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
        self.compile.device_iterations = Some(iterations);
        self
    }

    /// Which device iterations give outputs; all of them by default.
    pub fn output_mode(mut self, mode: OutputMode) -> Options {
        self.compile.output_mode = mode;
        self
    }

    /// Compiles the backward pass and the update too, so that each call trains the model.
    pub fn training(mut self, training: Training) -> Options {
        self.compile.purpose.training = Some(training);
        self
    }

    /// Adds an output after the model's: the tensor with one of
    /// [`Executable::tensor_names`](crate::Executable::tensor_names). Without a mode of its own, it
    /// has that of the others.
    pub fn anchor(mut self, name: impl Into<String>, mode: Option<OutputMode>) -> Options {
        self.compile.purpose.anchors.push(name.into());
        self.compile.anchor_modes.push(mode);
        self
    }

    /// What random ops start from in each session; 0 by default. Their draws do not depend on the
    /// target or on how ops are cut.
    pub fn random_seed(mut self, seed: u64) -> Options {
        self.compile.purpose.seed = seed;
        self
    }

    /// With [`DType::F16`], runs the model's `f32` ops in `f16`. Inputs, outputs and weights keep
    /// their types. With [`DType::F8E4M3FNUZ`] or [`DType::F8E5M2FNUZ`], products also take their
    /// operands in that format, which needs a target that has it.
    pub fn precision(mut self, precision: DType) -> Options {
        self.compile.purpose.precision = Some(precision);
        self
    }

    /// Exempts ops from [`Options::precision`], by their name in the `ir` stage or by the path of a
    /// module that holds them. A name that matches nothing is an error.
    pub fn keep_f32(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Options {
        self.compile.purpose.keep_f32.extend(names.into_iter().map(Into::into));
        self
    }

    /// Likewise keeps products in `f16`, where the precision is an 8-bit float.
    pub fn keep_f16(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Options {
        self.compile.purpose.keep_f16.extend(names.into_iter().map(Into::into));
        self
    }

    /// What an `f16` result becomes when it is too large; ±65504 by default. A session's report
    /// counts such results, whichever is chosen.
    pub fn overflow(mut self, overflow: Overflow) -> Options {
        self.compile.floats.overflow = overflow;
        self
    }

    /// Makes an invalid operation, a division by zero or an overflow end the call with an
    /// [`Error::Runtime`](crate::Error::Runtime) that gives the op, the tile and the operands.
    pub fn floating_point_exceptions(mut self, enabled: bool) -> Options {
        self.compile.floats.traps = enabled;
        self
    }

    /// Rounds `f16` results up or down at random, without bias, drawing from
    /// [`Options::random_seed`].
    pub fn stochastic_rounding(mut self, enabled: bool) -> Options {
        self.compile.purpose.stochastic_rounding = enabled;
        self
    }

    /// The type of the running sums of `f16` matrix products and convolutions; `f32` by default.
    pub fn partials(mut self, partials: Partials) -> Options {
        self.compile.purpose.partials = partials;
        self
    }

    /// The share of each tile, from 0 to 1, that one op's temporary variables should stay within.
    /// Ops and chains of ops that need more run in slices. Without it, the compiler starts from
    /// 0.6, and searches for a [`Fit`](crate::Fit) if the model needs one.
    pub fn available_memory_proportion(mut self, proportion: f64) -> Options {
        self.compile.memory_proportion = Some(proportion);
        self
    }

    /// Cuts every op over as many tiles as it can use, whatever that costs. This is for tests:
    /// small tensors otherwise stay on one tile.
    pub fn finest_split(mut self, enabled: bool) -> Options {
        self.compile.finest_split = enabled;
        self
    }

    /// Adds each op's file and line to the text of the stages. That is off by default, so that
    /// snapshots do not change when lines move.
    pub fn source_lines(mut self, enabled: bool) -> Options {
        self.hosting.style.sources = enabled;
        self
    }

    /// Keeps what is compiled in this folder, which processes may share, and takes it from there
    /// when the graph, the options and the compiler are the same. No weights are kept. A compile
    /// with passes of your own is not cached.
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Options {
        self.cache = Some(folder.into());
        self
    }

    /// The threads that compile and simulate. Results do not depend on how many there are.
    pub fn thread_pool(mut self, pool: Arc<ThreadPool>) -> Options {
        self.hosting.pool = Some(pool);
        self
    }

    /// Calls `watcher` between passes, ops and steps, on any thread, while compiling and in every
    /// session. If it breaks, the work ends with [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn on_progress(
        mut self,
        watcher: impl Fn(Progress) -> ControlFlow<()> + Send + Sync + 'static,
    ) -> Options {
        self.hosting.monitor = Monitor::new(watcher);
        self
    }

    /// Does `work` in the caller's pool, if there is one.
    pub(crate) fn in_pool<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.hosting.in_pool(work)
    }

    /// What an executable keeps of them.
    pub(crate) fn settings(&self) -> Settings {
        let Purpose {
            training,
            precision,
            keep_f32,
            keep_f16,
            partials,
            stochastic_rounding,
            seed,
            ..
        } = self.compile.purpose.clone();
        Settings {
            floats: self.compile.floats,
            training: training.as_ref().map(Training::form),
            iterations: self.compile.iterations(),
            precision,
            keep_f32,
            keep_f16,
            partials,
            stochastic_rounding,
            seed,
            automatic_ipus: self.compile.ipus,
        }
    }

    /// Those under which a saved executable's `ir` rounds as the executable does, and has its room.
    pub(crate) fn like(settings: &Settings, system: &System) -> Options {
        let Settings {
            floats,
            precision,
            keep_f32,
            keep_f16,
            partials,
            stochastic_rounding,
            seed,
            ..
        } = settings.clone();
        let purpose = Purpose {
            precision,
            keep_f32,
            keep_f16,
            partials,
            stochastic_rounding,
            seed,
            ..Purpose::default()
        };
        let mut options = Options::new();
        (options.compile.floats, options.compile.purpose) = (floats, purpose);
        options.compile.ipus = settings.automatic_ipus;
        if system.chips.iter().flat_map(|chip| &chip.remotes).any(|remote| remote.is_weight) {
            options = options.off_chip(TensorKind::Weights, 2);
        }
        options.target(system.target().clone())
    }
}
