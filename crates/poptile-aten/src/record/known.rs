//! Working out a small tensor that depends only on constants and sizes.
//!
//! The tracer turns arithmetic on sizes into ops on tensors, and reads the result back as a number.

use std::collections::{BTreeSet, HashSet};

use poptile_graph::{Monitor, Scalar, ValueId, Weights};
use poptile_ir::{Op, evaluate};

use super::Recorder;
use super::aliases::passes_memory;
use crate::canonicalize;

/// The most nodes that are run for one number, and the most elements of each result.
const MAX_NODES: usize = 256;
const MAX_ELEMENTS: usize = 1 << 12;

impl Recorder<'_> {
    /// The first element of `tensor`, if it is the same in every call.
    pub(super) fn known(&self, tensor: ValueId) -> Option<Scalar> {
        let (tensor, mut nodes) = (self.current(tensor), BTreeSet::new());
        let (mut pending, floor) = (vec![tensor], self.start_of_block(false));
        while !pending.is_empty() {
            while let Some(value) = pending.pop() {
                // What comes from before a loop may have another value in its next round.
                let index = self.graph.producer_index(value).filter(|&at| Some(at) >= floor)?;
                let node = &self.graph.nodes()[index];
                let is_small = self.graph.ty(value).elements() <= MAX_ELEMENTS;
                if !is_small
                    || self.placeholders.contains(&value)
                    || !node.regions.is_empty()
                    || nodes.len() == MAX_NODES
                {
                    return None;
                }
                if nodes.insert(index) {
                    pending.extend(&node.operands[..]);
                }
            }
            pending = self.other_writes(&nodes);
        }
        let nodes: Vec<_> = nodes.into_iter().collect();
        let graph = canonicalize(&self.outline(&nodes, &[], &[], &[tensor]).ok()?.graph).ok()?;
        if graph.nodes().iter().any(|node| node.op == Op::RandomKey) {
            return None;
        }
        let outputs = evaluate(&graph, &[], &Weights::new(), &Monitor::default()).ok()?.outputs;
        outputs[0].scalars().next()
    }

    /// The results of the other nodes that may write to what `nodes` have made.
    fn other_writes(&self, nodes: &BTreeSet<usize>) -> Vec<ValueId> {
        let (mut aliases, mut writes) = (HashSet::new(), Vec::new());
        for index in self.nodes_since(nodes.first().copied().unwrap_or_default()) {
            let node = &self.graph.nodes()[index];
            let is_alias = passes_memory(node).iter().any(|operand| aliases.contains(operand));
            if is_alias && node.op.is_in_place && !nodes.contains(&index) {
                writes.push(node.results[0]);
            }
            if is_alias || nodes.contains(&index) {
                aliases.extend(node.results.iter().copied());
            }
        }
        writes
    }
}
