//! Which of the tensors recorded so far may share memory.

use std::collections::BTreeSet;

use poptile_graph::{Node, ValueId};

use super::Recorder;
use super::blocks::Outlined;
use crate::AtenOp;
use crate::functionalize::layout_of_output;
use crate::ops::Aliasing;
use crate::strides::Geometry;

/// The operands whose memory the node's results may lie in.
pub(super) fn passes_memory(node: &Node<AtenOp>) -> &[ValueId] {
    match (node.op.subject(), node.op.aliasing()) {
        (_, aliasing) if !aliasing.may_alias() && !node.op.is_in_place => &[],
        (None, _) | (_, Aliasing::AnyOf) => &node.operands,
        (Some(subject), _) => &node.operands[subject..=subject],
    }
}

impl Recorder<'_> {
    /// The tensor that `value` is: itself, unless it is the result of a write.
    pub fn written(&self, mut value: ValueId) -> ValueId {
        while let Some(write) = self.graph.producer(value).filter(|node| node.op.is_in_place)
            && let Some(subject) = write.op.subject()
        {
            value = write.operands[subject];
        }
        value
    }

    /// The same for all values that stand for one tensor.
    pub fn identity(&self, tensor: ValueId) -> ValueId {
        self.current(self.written(self.current(tensor)))
    }

    /// The strides that PyTorch gives `tensor`, if they are certain.
    pub fn layout(&self, tensor: ValueId) -> Option<Geometry> {
        let start = self.open_blocks.last().copied().unwrap_or_default();
        let nodes: Vec<_> = self.nodes_since(start).collect();
        let Outlined { graph, captured } =
            self.outline(&nodes, &[], &[], &[self.current(tensor)]).ok()?;
        let is_plain = |&outer: &ValueId| {
            self.graph.as_input(outer).is_some_and(|input| !self.weights.is_strided(&input.name))
        };
        let plain = graph.inputs().iter().zip(&captured).filter(|(_, outer)| is_plain(outer));
        let plain: BTreeSet<_> = plain.map(|(input, _)| input.name.as_str()).collect();
        layout_of_output(&graph, &|name| !plain.contains(name))
    }

    /// The tensors whose memory `tensor` may lie in. The search ends at those which the node at
    /// `start` already had.
    pub fn owners(&self, tensor: ValueId, start: usize) -> BTreeSet<ValueId> {
        let (mut owners, mut seen) = (BTreeSet::new(), BTreeSet::new());
        let mut pending = vec![self.current(tensor)];
        while let Some(value) = pending.pop() {
            let index = self.graph.producer_index(value).filter(|&index| index >= start);
            match index.map_or(&[][..], |index| passes_memory(&self.graph.nodes()[index])) {
                [] => drop(owners.insert(value)),
                operands => pending.extend(operands.iter().filter(|&&x| seen.insert(x))),
            }
        }
        owners
    }
}
