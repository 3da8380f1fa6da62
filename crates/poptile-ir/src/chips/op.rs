//! The ops that say where values are. Only the compiler makes them.

use poptile_graph::{Result, TensorType, invalid};
use poptile_kernels::Collective;

/// An op that moves a value, or marks where the nodes after it run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum ChipOp {
    /// An effect: the nodes up to the next mark run on this chip, after all phases of a lower
    /// index.
    Phase { index: usize, ipu: usize },
    /// An effect: the same, but all stages run at once, each `index` batches behind the first.
    PipelineStage { index: usize, ipu: usize },
    /// Its operand, on this chip from the next phase or stage on.
    IpuCopy { ipu: usize },
    /// Keeps its operand for a `Restore` this many stages later. With 0, the last batch's is kept
    /// for when the pipeline has drained.
    Stash { stages: usize, off_chip: bool },
    /// What a `Stash` has kept of this batch.
    Restore,
    /// Its operand, in streaming memory.
    Offload,
    /// An op of this many replicas together.
    Collective { op: Collective, replicas: usize },
}

impl ChipOp {
    /// Whether it starts a section.
    pub fn is_mark(self) -> bool {
        matches!(self, ChipOp::Phase { .. } | ChipOp::PipelineStage { .. })
    }

    pub(crate) fn infer(self, operands: &[&TensorType]) -> Result<Vec<TensorType>> {
        match (self, operands) {
            (_, []) if self.is_mark() => Ok(Vec::new()),
            (ChipOp::Collective { op, replicas }, [x]) => Ok(vec![op.infer(x, replicas)?]),
            (_, [x]) if !self.is_mark() => Ok(vec![(*x).clone()]),
            _ => Err(invalid!("cannot take {} operands", operands.len())),
        }
    }
}
