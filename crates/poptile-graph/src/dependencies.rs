//! Which nodes depend on which, in the forms that petgraph searches.

use std::collections::{BTreeSet, HashSet};

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, GraphBase, IntoNeighbors, Reversed};
use smallvec::SmallVec;

use crate::{Graph, Operation, ValueId};

/// A view in which each node's position leads to those of the nodes that make its operands. Nothing
/// is copied, so a search costs only what it visits. A depth-first one takes the operands in order.
pub struct Producers<'a, O, F> {
    /// The graph.
    pub graph: &'a Graph<O>,
    /// The values at which a search stops.
    pub given: F,
}

impl<O: Operation, F: Fn(ValueId) -> bool> Producers<'_, O, F> {
    fn of(&self, values: &[ValueId]) -> SmallVec<[usize; 4]> {
        let producer = |&x: &ValueId| self.graph.producer_index(x).filter(|_| !(self.given)(x));
        values.iter().rev().filter_map(producer).collect()
    }
}

impl<O, F> GraphBase for Producers<'_, O, F> {
    type NodeId = usize;
    type EdgeId = ();
}

impl<O: Operation, F: Fn(ValueId) -> bool> IntoNeighbors for &Producers<'_, O, F> {
    type Neighbors = smallvec::IntoIter<[usize; 4]>;

    fn neighbors(self, node: usize) -> Self::Neighbors {
        self.of(&self.graph.nodes()[node].operands).into_iter()
    }
}

impl<O: Operation> Graph<O> {
    /// The nodes, by position, with an edge from each to those that must come after it: its
    /// users, and the next effect. One more vertex, the last, stands for the end of the graph.
    fn dependencies(&self) -> DiGraph<(), ()> {
        let mut edges = DiGraph::with_capacity(self.nodes().len() + 1, 2 * self.nodes().len());
        let mut last_effect = None;
        let outputs: Vec<_> = self.outputs().iter().map(|output| output.value).collect();
        let nodes = self.nodes().iter().map(|node| (&node.operands[..], node.has_effect()));
        for (operands, is_ordered) in nodes.chain([(&outputs[..], true)]) {
            let this = edges.add_node(());
            for producer in operands.iter().filter_map(|&value| self.producer_index(value)) {
                edges.add_edge(NodeIndex::new(producer), this, ());
            }
            if is_ordered && let Some(previous) = last_effect.replace(this) {
                edges.add_edge(previous, this, ());
            }
        }
        edges
    }

    /// For each node, whether an output or an effect depends on it.
    pub fn live_nodes(&self) -> Vec<bool> {
        let dependencies = self.dependencies();
        let backwards = Reversed(&dependencies);
        let mut live = vec![false; self.nodes().len() + 1];
        let mut search = Dfs::new(backwards, NodeIndex::new(self.nodes().len()));
        while let Some(node) = search.next(backwards) {
            live[node.index()] = true;
        }
        live.pop();
        live
    }

    /// The positions of the nodes that compute `values`. The search stops at `given` values.
    pub fn ancestors(
        &self,
        values: &[ValueId],
        given: impl Fn(ValueId) -> bool,
    ) -> BTreeSet<usize> {
        let producers = Producers { graph: self, given };
        let mut search = Dfs::from_parts(producers.of(values).to_vec(), HashSet::<usize>::new());
        std::iter::from_fn(|| search.next(&producers)).collect()
    }

    /// For each value, whether it is a source or is computed from one.
    pub fn descendants(&self, is_source: impl Fn(ValueId) -> bool) -> Vec<bool> {
        let mut found = vec![false; self.value_count()];
        self.inputs().iter().for_each(|input| found[input.value.index()] = is_source(input.value));
        for node in self.nodes() {
            let is_reached = node.operands.iter().any(|operand| found[operand.index()]);
            node.results.iter().for_each(|&x| found[x.index()] = is_reached || is_source(x));
        }
        found
    }
}
