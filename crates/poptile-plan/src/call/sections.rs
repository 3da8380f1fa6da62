//! A graph as the runs of nodes between its marks.

use std::ops::Range;

use poptile_graph::ValueId;
use poptile_ir::{ChipOp, Graph, Node, Op};

/// Nodes that run on one chip, in one phase or pipeline stage.
pub(super) struct Section {
    /// Whether it is after the `Accumulate`.
    pub is_update: bool,
    pub index: usize,
    /// In a pipeline, how often the chips that share the stage have met before it.
    pub meetings: usize,
    pub ipu: usize,
    pub nodes: Range<usize>,
}

pub(super) struct Sections<'a> {
    graph: &'a Graph,
    /// What runs for each batch. There is at least one.
    pub batch: Vec<Section>,
    pub accumulate: Option<&'a Node>,
    pub update: Vec<Section>,
    pub is_pipelined: bool,
    pub chips: usize,
}

impl<'a> Sections<'a> {
    /// Those of each entry, or else of the whole graph. There are at least `chips` chips, even if the
    /// last have nothing to do.
    pub fn of_entries(graph: &'a Graph, chips: usize) -> Vec<Self> {
        let is_start = |&at: &usize| matches!(graph.nodes()[at].op, Op::Chip(ChipOp::Entry { .. }));
        let (end, mut all) = (graph.nodes().len(), Vec::new());
        let mut marks = (0..end).filter(is_start).peekable();
        while let Some(mark) = marks.next() {
            all.push(Sections::of(graph, mark + 1..marks.peek().copied().unwrap_or(end), chips));
        }
        if all.is_empty() { vec![Sections::of(graph, 0..end, chips)] } else { all }
    }

    fn of(graph: &'a Graph, nodes: Range<usize>, mut chips: usize) -> Self {
        let (mut accumulate, mut is_pipelined, mut meetings) = (None, false, 0);
        let first = nodes.start..nodes.start;
        let mut all = vec![Section { is_update: false, index: 0, meetings, ipu: 0, nodes: first }];
        for (at, node) in nodes.clone().zip(&graph.nodes()[nodes]) {
            let (index, ipu) = match node.op {
                Op::Chip(ChipOp::Phase { index, ipu } | ChipOp::PipelineStage { index, ipu }) => {
                    is_pipelined |= matches!(node.op, Op::Chip(ChipOp::PipelineStage { .. }));
                    all.pop_if(|last| last.nodes.is_empty());
                    (index, ipu)
                }
                Op::Chip(ChipOp::Meet) => {
                    meetings += 1;
                    continue;
                }
                Op::Accumulate { .. } => {
                    accumulate = Some(node);
                    (0, 0)
                }
                _ => {
                    if let Op::Chip(ChipOp::IpuCopy { ipu }) = node.op {
                        chips = chips.max(ipu + 1);
                    }
                    all.last_mut().expect("there is a first").nodes.end = at + 1;
                    continue;
                }
            };
            chips = chips.max(ipu + 1);
            if all.last().is_some_and(|last| last.index != index) {
                meetings = 0;
            }
            all.push(Section {
                is_update: accumulate.is_some(),
                index,
                meetings,
                ipu,
                nodes: at + 1..at + 1,
            });
        }
        let update = all.split_off(all.partition_point(|section| !section.is_update));
        Sections { graph, batch: all, accumulate, update, is_pipelined, chips }
    }

    /// The batches of one update.
    pub fn accumulation(&self) -> usize {
        match self.accumulate.map(|node| &node.op) {
            Some(&Op::Accumulate { count }) => count,
            _ => 1,
        }
    }

    /// All of them, in order.
    pub fn all(&self) -> impl Iterator<Item = &Section> {
        self.batch.iter().chain(&self.update)
    }

    /// The section that has `value` when it ends.
    pub fn holding(&self, value: ValueId) -> &Section {
        let at = self.graph.producer_index(value).unwrap_or(0);
        self.all().find(|section| at < section.nodes.end).unwrap_or(&self.batch[0])
    }
}
