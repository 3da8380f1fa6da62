//! The order in which nodes run.
//!
//! Three orders are tried. In all of them effects keep their order, and a view or a node that needs
//! no data waits until it is read, so that a mask made at the top of a model takes no memory until
//! then. A gradient goes to its sum as soon as it can.

use fixedbitset::FixedBitSet;
use petgraph::visit::DfsPostOrder;
use poptile_graph::{InputKind, Producers, Result, Rewriter, ValueId};
use poptile_ir::{Graph, Node, Op};

use super::liveness::{Roots, is_sum, peak};

/// Program order is left for a peak that is lower by one part in this many.
const WORTHWHILE: usize = 20;

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Program,
    /// As soon as it can, a node runs that frees as much memory as it takes.
    Freeing,
    /// Every node waits until it is read.
    OnDemand,
}

/// The graph in the order that has the lowest peak of live bytes.
pub(crate) fn schedule(graph: &Graph) -> Result<Graph> {
    in_best_order(graph, &[Order::Program, Order::Freeing, Order::OnDemand])
}

/// The same for a graph whose ops have been split over chips. The pieces of each op stay side by side,
/// so that their chips work at the same time.
pub(super) fn schedule_pieces(graph: &Graph) -> Result<Graph> {
    in_best_order(graph, &[Order::Program])
}

fn in_best_order(graph: &Graph, kinds: &[Order]) -> Result<Graph> {
    let rated = |kind: Order| {
        let order = Scheduler::new(graph, kind).run();
        let bytes = peak(graph, &order, &|value| graph.ty(value).bytes());
        (if kind == Order::Program { bytes - bytes / WORTHWHILE } else { bytes }, order)
    };
    let (_, best) =
        kinds.iter().copied().map(rated).min_by_key(|(bytes, _)| *bytes).unwrap_or_default();
    let mut rewriter = Rewriter::new(graph)?;
    best.into_iter().try_for_each(|at| rewriter.copy(&graph.nodes()[at], schedule))?;
    rewriter.finish()
}

struct Scheduler<'a> {
    graph: &'a Graph,
    kind: Order,
    roots: Roots,
    waits: Vec<bool>,
    /// For each node, whether its result is added to a sum over batches, and so takes no memory.
    is_summed: Vec<bool>,
    /// The nodes that it has finished have run.
    search: DfsPostOrder<usize, FixedBitSet>,
    /// For each root, the nodes that read it, and how many reads are still to come.
    readers: Vec<Vec<usize>>,
    reads_left: Vec<usize>,
    order: Vec<usize>,
}

impl<'a> Scheduler<'a> {
    fn new(graph: &'a Graph, kind: Order) -> Self {
        let is_data = |x| graph.as_input(x).is_some_and(|input| input.kind == InputKind::Data);
        let is_source = |x| is_data(x) || graph.producer(x).is_some_and(Node::has_effect);
        let (roots, needs_data) = (Roots::new(graph), graph.descendants(is_source));
        let (mut waits, mut readers) = (Vec::new(), vec![Vec::new(); graph.value_count()]);
        for (at, node) in graph.nodes().iter().enumerate() {
            let has_data = node.operands.iter().any(|value| needs_data[value.index()]);
            waits.push(
                !node.has_effect() && (kind == Order::OnDemand || !has_data || node.op.is_view()),
            );
            if !node.op.is_view() {
                roots.read_by(node).into_iter().for_each(|root| readers[root.index()].push(at));
            }
        }
        let mut reads_left: Vec<_> = readers.iter().map(Vec::len).collect();
        roots.pinned(graph).for_each(|root| reads_left[root.index()] += 1);
        let none = FixedBitSet::with_capacity(waits.len());
        let search = DfsPostOrder { stack: Vec::new(), discovered: none.clone(), finished: none };
        let mut is_summed = vec![false; waits.len()];
        let summed = graph.nodes().iter().filter(|x| is_sum(x)).flat_map(|x| roots.read_by(x));
        summed.filter_map(|root| graph.producer_index(root)).for_each(|at| is_summed[at] = true);
        Scheduler {
            graph,
            kind,
            roots,
            waits,
            is_summed,
            search,
            readers,
            reads_left,
            order: Vec::new(),
        }
    }

    fn run(mut self) -> Vec<usize> {
        let nodes = self.graph.nodes();
        // No node moves before a check, since that may guard it, or before any other true effect.
        let is_fence = |&at: &usize| nodes[at].has_effect() && nodes[at].op != Op::VarUpdate;
        let mut fence = 0;
        for (at, node) in nodes.iter().enumerate() {
            if fence <= at {
                fence = (at + 1..nodes.len()).find(is_fence).unwrap_or(nodes.len());
            }
            if let Op::Accumulate { .. } = node.op {
                // What comes before it runs for each batch, so none of that may wait until after.
                (0..at).for_each(|earlier| self.emit(earlier));
            }
            if !self.waits[at] {
                let done = self.order.len();
                self.emit(at);
                if self.kind != Order::OnDemand {
                    self.free_after(done, fence);
                }
            }
        }
        let outputs = self.graph.outputs().iter();
        let producers: Vec<_> =
            outputs.filter_map(|o| self.graph.producer_index(o.value)).collect();
        producers.into_iter().for_each(|at| self.emit(at));
        self.order
    }

    /// Runs a node, after those of its ancestors that have not run.
    fn emit(&mut self, node: usize) {
        let producers = Producers { graph: self.graph, given: |_| false };
        self.search.move_to(node);
        while let Some(at) = self.search.next(&producers) {
            let node = &self.graph.nodes()[at];
            self.order.push(at);
            if !node.op.is_view() {
                self.roots.read_by(node).iter().for_each(|root| self.reads_left[root.index()] -= 1);
            }
        }
    }

    /// Runs the nodes before `fence` that those of the order from `done` on have made free.
    fn free_after(&mut self, mut done: usize, fence: usize) {
        while let Some(node) = self.order.get(done).map(|&at| &self.graph.nodes()[at]) {
            done += 1;
            let mut changed = self.roots.read_by(node);
            changed.retain(|root| self.reads_left[root.index()] == 1 && !node.op.is_view());
            for root in changed.into_iter().chain(node.results.iter().copied()) {
                for at in self.readers[root.index()].clone() {
                    if at < fence && !self.search.finished[at] && self.is_free(at) {
                        self.emit(at);
                    }
                }
            }
        }
    }

    fn is_free(&self, at: usize) -> bool {
        let node = &self.graph.nodes()[at];
        let read = self.roots.read_by(node);
        let mut producers = read.iter().filter_map(|&root| self.graph.producer_index(root));
        let bytes = |value: &ValueId| self.graph.ty(*value).bytes() as u128;
        let freed = read.iter().filter(|root| self.reads_left[root.index()] == 1).map(bytes);
        let frees = || {
            self.kind == Order::Freeing
                && freed.sum::<u128>() >= node.results.iter().map(bytes).sum()
        };
        !node.has_effect()
            && ((self.is_summed[at] && !node.location.is_gradient()) || frees())
            && producers.all(|producer| self.search.finished[producer] || self.waits[producer])
    }
}
