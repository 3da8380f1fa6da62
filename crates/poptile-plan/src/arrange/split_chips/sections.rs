//! The sections of a split graph, while nodes can still be added to any of them.

use std::collections::{BTreeMap, HashMap};

use poptile_graph::{Location, Result, ValueId};

use poptile_ir::chips::{labelled, with_label};
use poptile_ir::{ChipOp, Graph, Op};

/// When and where a node runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Spot {
    /// Whether it is after the `Accumulate`.
    pub is_update: bool,
    /// That of its phase or pipeline stage.
    pub index: usize,
    /// In a pipeline, how often the chips that share the stage have met before it.
    pub meetings: usize,
    pub ipu: usize,
}

/// A value of the graph to be. Its inputs come first.
pub(super) type Future = usize;

pub(super) struct Item<'a> {
    pub op: Op,
    pub operands: Vec<Future>,
    pub regions: &'a [Graph],
    pub location: Location,
    pub results: std::ops::Range<Future>,
}

pub(super) struct Sections<'a> {
    items: BTreeMap<Spot, Vec<Item<'a>>>,
    pub accumulate: Option<Item<'a>>,
    values: usize,
}

impl<'a> Sections<'a> {
    pub fn new(graph: &Graph) -> Self {
        Sections { items: BTreeMap::new(), accumulate: None, values: graph.inputs().len() }
    }

    pub fn reserve(&mut self, results: usize) -> std::ops::Range<Future> {
        self.values += results;
        self.values - results..self.values
    }

    pub fn push(&mut self, spot: Spot, item: Item<'a>) {
        self.items.entry(spot).or_default().push(item);
    }

    /// Adds an op with one operand and one result.
    pub fn apply(&mut self, spot: Spot, op: Op, operand: Future, location: Location) -> Future {
        let results = self.reserve(1);
        let result = results.start;
        self.push(spot, Item { op, operands: vec![operand], regions: &[], location, results });
        result
    }

    /// The graph, with the inputs and the names of outputs that `old` has.
    pub fn finish(mut self, old: &Graph, outputs: &[Future], is_pipelined: bool) -> Result<Graph> {
        let (mut graph, mut values) = (Graph::default(), HashMap::<Future, ValueId>::new());
        for (future, input) in old.inputs().iter().enumerate() {
            values.insert(
                future,
                graph.add_input(&input.name, input.kind, old.ty(input.value).clone())?,
            );
        }
        let (mut ordered, mut before) = (Vec::new(), Spot::default());
        let mark = |op| {
            let (op, location) = (Op::Chip(op), Location::default());
            Item { op, operands: Vec::new(), regions: &[], location, results: 0..0 }
        };
        for (spot @ Spot { is_update, index, meetings, ipu }, items) in self.items {
            ordered.extend(self.accumulate.take_if(|_| is_update));
            let before = std::mem::replace(&mut before, spot);
            if index == before.index && meetings > before.meetings && !ordered.is_empty() {
                ordered.push(mark(ChipOp::Meet));
            }
            ordered.push(mark(match is_pipelined && !is_update {
                true => ChipOp::PipelineStage { index, ipu },
                false => ChipOp::Phase { index, ipu },
            }));
            ordered.extend(with_early_stashes(items));
        }
        for Item { op, operands, regions, location, results } in
            ordered.into_iter().chain(self.accumulate)
        {
            let operands: Vec<_> = operands.iter().map(|future| values[future]).collect();
            let regions = regions.iter().map(|region| labelled(region, &|_| None));
            let (regions, location) =
                (regions.collect::<Result<_>>()?, with_label(&location, None));
            values.extend(
                results.zip(graph.add_node(op, &operands, regions, location)?.iter().copied()),
            );
        }
        for (output, future) in old.outputs().iter().zip(outputs) {
            graph.add_output(output.name.clone(), values[future]);
        }
        Ok(graph)
    }
}

/// Each stash comes right after the last other use of its operand, whose memory is then free.
fn with_early_stashes(items: Vec<Item>) -> impl Iterator<Item = Item> {
    let is_stash = |item: &Item| matches!(item.op, Op::Chip(ChipOp::Stash { .. }));
    let mut last_use = HashMap::new();
    for (at, item) in items.iter().enumerate().filter(|(_, item)| !is_stash(item)) {
        last_use.extend(item.operands.iter().copied().chain(item.results.clone()).map(|x| (x, at)));
    }
    let mut placed: Vec<_> = items.into_iter().enumerate().collect();
    placed.sort_by_cached_key(|(at, item)| match is_stash(item) {
        true => last_use.get(&item.operands[0]).map_or(0, |at| 2 * at + 2),
        false => 2 * at + 1,
    });
    placed.into_iter().map(|(_, item)| item)
}
