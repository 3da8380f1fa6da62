//! The ops that say where values are. Only the compiler makes them, apart from `AllReduce`.

use poptile_graph::{Result, TensorType, ensure, invalid};
use poptile_kernels::{Collective, Group};

/// An op that moves a value, or marks where the nodes after it run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum ChipOp {
    /// An effect: the nodes up to the next mark run on this chip, after all phases of a lower
    /// index.
    Phase { index: usize, ipu: usize },
    /// An effect: the same, but all stages run at once, each `index` batches behind the first.
    PipelineStage { index: usize, ipu: usize },
    /// An effect: the chips that share a stage of a pipeline trade values before its next sections.
    Meet,
    /// An effect: the nodes up to the next such mark are a program of their own. A call runs one.
    Entry { index: usize },
    /// Its operand, on this chip from the next phase, stage or meeting on.
    IpuCopy { ipu: usize },
    /// Keeps its operand for a `Restore` this many stages later. With 0, the last batch's is kept
    /// for when the pipeline has drained.
    Stash { stages: usize, off_chip: bool },
    /// What a `Stash` has kept of this batch.
    Restore,
    /// Its operand, in streaming memory.
    Offload,
    /// An op of each group of replicas, on each of its operands. Those have one dtype, and travel
    /// together.
    Collective { op: Collective, replicas: Group },
}

impl ChipOp {
    /// Whether it ends a section.
    pub fn is_mark(self) -> bool {
        use ChipOp::{Entry, Meet, Phase, PipelineStage};
        matches!(self, Phase { .. } | PipelineStage { .. } | Meet | Entry { .. })
    }

    pub(crate) fn infer(self, operands: &[&TensorType]) -> Result<Vec<TensorType>> {
        match (self, operands) {
            (_, []) if self.is_mark() => Ok(Vec::new()),
            (ChipOp::Collective { op, replicas }, [first, ..]) => {
                ensure!(replicas.size.min(replicas.stride) > 0, "there are no {replicas}");
                ensure!(operands.iter().all(|x| x.dtype == first.dtype), "the dtypes differ");
                operands.iter().map(|x| op.infer(x, replicas.size)).collect()
            }
            (_, [x]) if !self.is_mark() => Ok(vec![(*x).clone()]),
            _ => Err(invalid!("cannot take {} operands", operands.len())),
        }
    }
}
