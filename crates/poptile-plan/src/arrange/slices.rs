//! The pass that puts loops over slices in place of what would take too much memory whole.

use std::collections::HashSet;

use poptile_graph::{Location, Monitor, Result, Rewriter};
use poptile_ir::Graph;
use poptile_passes::remove_dead_nodes;

use super::batch::BatchFinder;
use super::chain::Finder;
use super::loops::{Chain, with_loops};
use crate::partition::Partition;

/// How often a graph is searched for chains. Each time rewrites it, and later ones find few.
const SWEEPS: usize = 4;

pub(super) struct Slicer<'a> {
    /// These two are as in an `Arrangement`.
    pub largest_layers: usize,
    pub largest_values: &'a [usize],
    pub stages: &'a Partition,
    pub monitor: &'a Monitor,
    /// The first op of each loop so far, and its number of slices.
    pub sliced: Vec<(Location, usize)>,
    /// Whether any of them is over the batch.
    pub slices_batch: bool,
}

impl Slicer<'_> {
    /// Slices the batch where layers are too large, and then the chains around large values.
    pub fn slice(&mut self, graph: &Graph) -> Result<Graph> {
        let mut graph = graph.clone();
        if self.largest_layers < usize::MAX {
            let finder = BatchFinder::new(&graph, self.stages, self.largest_layers);
            let chains = finder.map(|finder| finder.chains()).unwrap_or_default();
            self.slices_batch = !chains.is_empty();
            if self.slices_batch {
                (graph, _) = self.with_loops(&graph, &chains, 0)?;
            }
        }
        if self.largest_values.is_empty() { Ok(graph) } else { self.slice_chains(graph) }
    }

    fn slice_chains(&mut self, mut graph: Graph) -> Result<Graph> {
        let mut next = Some(0);
        for _ in 0..SWEEPS {
            let Some(from) = next else { break };
            let (chains, left) = self.sweep(&graph, from)?;
            if chains.is_empty() {
                break;
            }
            let moved;
            (graph, moved) = self.with_loops(&graph, &chains, left.unwrap_or(0))?;
            next = left.map(|_| moved);
        }
        if graph.nodes().iter().all(|node| node.regions.is_empty()) {
            return Ok(graph);
        }
        // A slice that is still too large may be cut on another axis.
        let mut rewriter = Rewriter::new(&graph)?;
        for node in graph.nodes() {
            rewriter.copy(node, |region| self.slice_chains(region.clone()))?;
        }
        rewriter.finish()
    }

    /// The chains from the position `from` on that can become loops together, since none touches
    /// what another spares. It also gives the position from which there may then be more.
    fn sweep(&self, graph: &Graph, from: usize) -> Result<(Vec<Chain>, Option<usize>)> {
        let (nodes, finder) = (graph.nodes(), Finder::new(graph, self.stages, self.largest_values));
        let (mut chains, mut left) = (Vec::<Chain>::new(), None::<usize>);
        let mut leave = |at: usize| left = Some(left.map_or(at, |left| left.min(at)));
        // The nodes of those chains, and the values that will then exist only within their loops.
        let (mut taken, mut spared) = (HashSet::new(), HashSet::new());
        for at in from..nodes.len() {
            // What reads such a value will compute it again, which may start a chain.
            if !taken.contains(&at) && nodes[at].operands.iter().any(|x| spared.contains(x)) {
                leave(at);
            }
            if taken.contains(&at) || !finder.makes_large_value(at) {
                continue;
            }
            self.monitor.report("slice", at, nodes.len())?;
            if let Some(last) = chains.last().filter(|last| last.span().contains(&at)) {
                leave(last.span().start);
                continue;
            }
            let Some(chain) = finder.best(at) else { continue };
            let mut reached = chain.body.keys().map(|&(at, _)| at).chain(chain.span());
            let touches = |at: usize| {
                taken.contains(&at) || nodes[at].operands.iter().any(|x| spared.contains(x))
            };
            if reached.any(touches) {
                leave(at);
                continue;
            }
            let made = chain.replaced.iter().map(|&at| nodes[at].results[0]);
            spared.extend(made.filter(|value| !chain.results.contains_key(value)));
            taken.extend(chain.replaced.iter().copied());
            chains.push(chain);
        }
        // Within a span, what is left may move behind the loop.
        let start = |at: usize| chains.iter().map(Chain::span).find(|span| span.contains(&at));
        let left = left.map(|at| start(at).map_or(at, |span| span.start));
        Ok((chains, left))
    }

    /// `graph` with loops for `chains`, and what the position `at` has then become.
    fn with_loops(&mut self, graph: &Graph, chains: &[Chain], at: usize) -> Result<(Graph, usize)> {
        self.sliced.extend(chains.iter().map(|chain| (chain.location(graph), chain.slices())));
        let (looped, moved) = with_loops(graph, chains)?;
        let at = looped.live_nodes()[..moved[at]].iter().filter(|&&is_live| is_live).count();
        Ok((remove_dead_nodes(&looped)?, at))
    }
}
