//! The options for several chips, for streaming memory, and for the host's streams.

use std::fmt;
use std::num::NonZeroUsize;
use std::str::FromStr;

use poptile_graph::{Error, Result, invalid};
use poptile_ir::Group;
use poptile_plan::{Execution, TensorKind};
use serde::Serialize;

use crate::options::Options;

/// How many chips to cut a model over. It parses from a number or `auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ipus {
    /// As [`Options::ipus_auto`].
    Auto,
    /// As [`Options::ipus`].
    #[serde(untagged)]
    Count(NonZeroUsize),
}

impl FromStr for Ipus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Ipus> {
        match text {
            "auto" => Ok(Ipus::Auto),
            _ => text
                .parse()
                .map(Ipus::Count)
                .map_err(|_| invalid!("give a number from 1, or `auto`")),
        }
    }
}

impl fmt::Display for Ipus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ipus::Auto => f.pad("auto"),
            Ipus::Count(count) => count.fmt(f),
        }
    }
}

impl Options {
    /// Cuts the model over this many chips, into stages that fit and take about equal cycles. The
    /// report gives the cuts. A model with too few ops gets fewer chips.
    pub fn ipus(mut self, count: NonZeroUsize) -> Options {
        self.compile.ipus = Some(count).filter(|count| count.get() > 1);
        self.compile.finds_ipus = false;
        self
    }

    /// Cuts the model over the fewest chips on which it fits.
    pub fn ipus_auto(mut self) -> Options {
        (self.compile.ipus, self.compile.finds_ipus) = (None, true);
        self
    }

    /// Either of those two.
    #[doc(hidden)]
    pub fn with_ipus(self, ipus: Ipus) -> Options {
        match ipus {
            Ipus::Auto => self.ipus_auto(),
            Ipus::Count(count) => self.ipus(count),
        }
    }

    /// Splits each layer over this many chips, which work on it together. They are all the chips,
    /// unless [`Options::ipus`] gives a multiple of them, or the model has blocks of its own.
    pub fn tensor_parallel(mut self, count: NonZeroUsize) -> Options {
        self.compile.tensor_parallel = Some(count).filter(|count| count.get() > 1);
        self
    }

    /// How stages take turns. By default they are pipelined if a call has enough batches for that.
    pub fn execution(mut self, execution: Execution) -> Options {
        self.compile.execution = Some(execution);
        self
    }

    /// Runs this many copies of the chips. Each input is then that many times as long on axis 0,
    /// and the replicas take its batches in turn. In training, they combine their gradients as
    /// accumulated ones are combined.
    pub fn replicas(mut self, count: NonZeroUsize) -> Options {
        self.compile.purpose.replication.replicas = count.get();
        self
    }

    /// Gives the same batches to each group of `size` replicas, which are `stride` apart. Inputs
    /// are then that many times shorter. Every replica still has outputs of its own.
    pub fn input_replica_grouping(mut self, size: NonZeroUsize, stride: NonZeroUsize) -> Options {
        self.compile.input_group = Group { size: size.get(), stride: stride.get() };
        self
    }

    /// Sets this many tiles of each chip aside for streams and loads, which then run while the
    /// others compute. It is 0, or an even number from 32 to 192.
    pub fn io_tiles(mut self, count: usize) -> Options {
        self.compile.io_tiles = count;
        self
    }

    /// Only the inputs and the outputs at these positions go through the IO tiles, rather than all.
    pub fn overlap_only(
        mut self,
        inputs: impl IntoIterator<Item = usize>,
        outputs: impl IntoIterator<Item = usize>,
    ) -> Options {
        self.compile.overlapped =
            Some([inputs.into_iter().collect(), outputs.into_iter().collect()]);
        self
    }

    /// Takes the host's streams out of the cycles. A call then ignores the values of its inputs:
    /// floats are standard normal, and all else is zero.
    pub fn synthetic_data(mut self, enabled: bool) -> Options {
        self.compile.synthetic_data = enabled;
        self
    }

    /// Whether every replica takes the first one's buffers after each batch, as it does by default.
    /// Otherwise each has its own, and a session reads the first one's.
    pub fn broadcast_buffers(mut self, enabled: bool) -> Options {
        self.compile.purpose.replication.broadcast_buffers = enabled;
        self
    }

    /// For parameters of at least this many elements, each replica holds and updates only a share
    /// of the optimizer's state.
    pub fn shard_optimizer_state(mut self, least_elements: usize) -> Options {
        self.compile.purpose.replication.least_sharded = Some(least_elements);
        self
    }

    /// Keeps tensors of this kind in streaming memory, if they have at least this many elements.
    /// They are loaded for each op that reads them.
    ///
    /// Without this, the search for a fit may send the optimizer's state there. A least size of
    /// `usize::MAX` keeps it on the chip.
    pub fn off_chip(mut self, kind: TensorKind, least_elements: usize) -> Options {
        self.compile.off_chip.insert(kind, least_elements.max(1));
        self
    }

    /// [`Options::available_memory_proportion`] for one chip.
    pub fn available_memory_proportion_on(mut self, ipu: usize, proportion: f64) -> Options {
        self.compile.memory_proportions.insert(ipu, proportion);
        self
    }
}
