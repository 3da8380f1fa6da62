//! The options that decide what a compile gives.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::str::FromStr;

use poptile_graph::{Error, Result, ensure, invalid};
use poptile_ipu::Target;
use poptile_ir::{FloatControl, Group};
use poptile_passes::Purpose;
use serde::{Deserialize, Deserializer};

/// Each field is documented at its setter in the crate `poptile`. Python sends them as JSON.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Options {
    #[serde(deserialize_with = "from_toml")]
    pub target: Target,
    /// Those of the passes, which do not depend on the chip.
    pub purpose: Purpose,
    pub floats: FloatControl,
    pub device_iterations: Option<NonZeroUsize>,
    pub output_mode: OutputMode,
    /// For each of the anchors, the mode that it has instead, if any.
    pub anchor_modes: Vec<Option<OutputMode>>,
    pub finest_split: bool,
    /// Without one, it is searched for.
    pub memory_proportion: Option<f64>,
    /// The chips that have another.
    pub memory_proportions: BTreeMap<usize, f64>,
    /// How many chips the compiler should cut the model over, if more than one.
    pub ipus: Option<NonZeroUsize>,
    /// Whether it should instead find the fewest on which the model fits.
    pub finds_ipus: bool,
    /// How many chips share each layer, if more than one.
    pub tensor_parallel: Option<NonZeroUsize>,
    pub execution: Option<Execution>,
    /// The fewest elements of a tensor of each kind that lives in streaming memory.
    pub off_chip: BTreeMap<TensorKind, usize>,
    pub io_tiles: usize,
    /// The positions of the inputs, and of the outputs, whose streams use them. Without it, all do.
    pub overlapped: Option<[BTreeSet<usize>; 2]>,
    pub input_group: Group,
    pub synthetic_data: bool,
}

impl Options {
    /// Refuses a target that is not valid, or that lacks the precision.
    pub fn check(&self) -> poptile_graph::Result<()> {
        self.target.check()?;
        match self.purpose.float8().filter(|_| self.target.f8_macs_per_cycle == 0) {
            Some(format) => Err(poptile_graph::unsupported!(
                "the target `{}` cannot multiply {format}; the target c600 can",
                self.target.name
            )),
            None => Ok(()),
        }
    }

    /// How often one call runs the graph.
    pub fn iterations(&self) -> NonZeroUsize {
        self.device_iterations.unwrap_or(NonZeroUsize::MIN)
    }

    /// The chips of each stage.
    pub fn width(&self) -> usize {
        self.tensor_parallel.map_or(1, usize::from)
    }

    /// The options as the planner takes them: the target has only the tiles that compute. The IO
    /// tiles come after those.
    pub fn for_planning(&self) -> Result<Options> {
        let (count, Target { name, tiles, .. }) = (self.io_tiles, &self.target);
        // A chip that is too small for the hardware's limits may have fewer.
        let allowed = if *tiles > 192 { 32..=192 } else { 2..=tiles.saturating_sub(1) };
        ensure!(
            count == 0 || (count.is_multiple_of(2) && allowed.contains(&count)),
            "`{name}` cannot have {count} IO tiles; give 0, or an even number from {} to {}",
            allowed.start(),
            allowed.end()
        );
        let mut groups = self.purpose.weight_groups.values().chain([&self.input_group]);
        groups.try_for_each(|group| group.check(self.purpose.replication.replicas))?;
        let mut options = self.clone();
        options.target.tiles -= count;
        Ok(options)
    }

    /// How much the replicas send round their ring at once. A bucket is held about twice, so it
    /// takes a sixteenth of the chip. That is at a time when no activations are live.
    pub fn bucket_bytes(&self) -> usize {
        self.target.tiles.saturating_mul(self.target.bytes_per_tile / 32)
    }
}

fn from_toml<'de, D: Deserializer<'de>>(text: D) -> Result<Target, D::Error> {
    Target::from_toml(&String::deserialize(text)?).map_err(serde::de::Error::custom)
}

/// How the stages of a model take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Execution {
    /// All stages run at once, each on another batch. With `S` stages, inference needs at least `S`
    /// device iterations, and training `2S - 1` steps of gradient accumulation.
    Pipelined,
    /// One batch goes through all the chips before the next starts.
    Sharded,
    /// The same, but each number of a stage is a phase: its blocks on all chips start together.
    Phased,
}

impl FromStr for Execution {
    type Err = Error;

    fn from_str(name: &str) -> Result<Execution> {
        match name {
            "pipelined" => Ok(Execution::Pipelined),
            "sharded" => Ok(Execution::Sharded),
            _ => Err(invalid!("unknown execution `{name}`; it is pipelined or sharded")),
        }
    }
}

/// What can live in streaming memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize)]
#[non_exhaustive]
pub enum TensorKind {
    /// Parameters and buffers.
    Weights,
    /// What the forward pass keeps for the backward pass, or one stage of a pipeline for a later
    /// one.
    Activations,
    /// The optimizer's moments.
    OptimizerState,
    /// The sums of gradients over batches.
    Accumulators,
}

impl FromStr for TensorKind {
    type Err = Error;

    fn from_str(name: &str) -> Result<TensorKind> {
        match name {
            "weights" => Ok(TensorKind::Weights),
            "activations" => Ok(TensorKind::Activations),
            "optimizer" => Ok(TensorKind::OptimizerState),
            "accumulators" => Ok(TensorKind::Accumulators),
            _ => Err(invalid!(
                "unknown kind of tensor `{name}`; the kinds are weights, activations, optimizer and \
                 accumulators"
            )),
        }
    }
}

/// Which device iterations give outputs. Those of several are joined on axis 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub enum OutputMode {
    /// Every one.
    #[default]
    All,
    /// The last.
    Final,
    /// Their sum, in the output's dtype.
    Sum,
    /// The last of each period of this many, which must divide the iterations.
    Every(usize),
}
