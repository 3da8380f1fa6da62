//! The options for several chips, and for streaming memory.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::str::FromStr;

use poptile_graph::{Error, Result, invalid};

use crate::Options;

/// How the stages of a model take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Execution {
    /// All stages run at once, each on another batch. With `S` stages, inference needs at least `S`
    /// device iterations, and training `2S - 1` steps of gradient accumulation.
    Pipelined,
    /// One batch goes through all the chips before the next starts.
    Sharded,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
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

#[derive(Clone, Debug, Default)]
pub(crate) struct Chips {
    /// How many the compiler should cut the model over.
    pub automatic: Option<NonZeroUsize>,
    pub execution: Option<Execution>,
    /// The fewest elements of a tensor of each kind that lives in streaming memory.
    pub off_chip: BTreeMap<TensorKind, usize>,
}

impl Options {
    /// Cuts the model over this many chips, into stages that fit and take about equal cycles. The
    /// report gives the cuts. A model with too few ops gets fewer chips.
    pub fn ipus(mut self, count: NonZeroUsize) -> Options {
        self.chips.automatic = Some(count).filter(|count| count.get() > 1);
        self
    }

    /// How stages take turns. By default they are pipelined if a call has enough batches for that.
    pub fn execution(mut self, execution: Execution) -> Options {
        self.chips.execution = Some(execution);
        self
    }

    /// Runs this many copies of the chips. Each input is then that many times as long on axis 0,
    /// and the replicas take its batches in turn. In training, they combine their gradients as
    /// accumulated ones are combined.
    pub fn replicas(mut self, count: NonZeroUsize) -> Options {
        (self.lowering.replicas, self.purpose.replication.replicas) = (count, count.get());
        self
    }

    /// Whether every replica takes the first one's buffers after each batch, as it does by default.
    /// Otherwise each has its own, and a session reads the first one's.
    pub fn broadcast_buffers(mut self, enabled: bool) -> Options {
        self.purpose.replication.broadcast_buffers = enabled;
        self
    }

    /// For parameters of at least this many elements, each replica holds and updates only a share
    /// of the optimizer's state.
    pub fn shard_optimizer_state(mut self, least_elements: usize) -> Options {
        self.purpose.replication.least_sharded = Some(least_elements);
        self
    }

    /// Keeps tensors of this kind in streaming memory, if they have at least this many elements.
    /// They are loaded for each op that reads them.
    pub fn off_chip(mut self, kind: TensorKind, least_elements: usize) -> Options {
        self.chips.off_chip.insert(kind, least_elements.max(1));
        self
    }

    /// [`Options::available_memory_proportion`] for one chip.
    pub fn available_memory_proportion_on(mut self, ipu: usize, proportion: f64) -> Options {
        self.lowering.memory_proportions.insert(ipu, proportion);
        self
    }

    /// Makes this one of several processes that train together. A session then needs the host
    /// functions `poptile.all_reduce` and `poptile.from_first`.
    #[doc(hidden)]
    pub fn process(mut self, id: usize, count: NonZeroUsize) -> Options {
        (self.purpose.replication.process, self.purpose.replication.processes) = (id, count.get());
        self
    }
}
