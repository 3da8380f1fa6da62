//! The options for several chips, and for streaming memory.

use std::num::NonZeroUsize;

use poptile_plan::{Execution, TensorKind};

use crate::options::Options;

impl Options {
    /// Cuts the model over this many chips, into stages that fit and take about equal cycles. The
    /// report gives the cuts. A model with too few ops gets fewer chips.
    pub fn ipus(mut self, count: NonZeroUsize) -> Options {
        self.compile.ipus = Some(count).filter(|count| count.get() > 1);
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
