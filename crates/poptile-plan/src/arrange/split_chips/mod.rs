//! Sorting a labelled graph into sections, each for one chip, with copies between them.
//!
//! A stage label is a hint: a node may run later, since it never runs before its operands. One
//! without a label runs where they are. So every graph can be split.
//!
//! What depends on weights alone is computed again wherever
//! it is read, and so is a view. Each chip that reads a weight holds it, and gets its updates. A
//! buffer that changes with each batch has one home instead, and travels as an activation does.

mod sections;

use std::collections::{BTreeSet, HashMap};

use poptile_graph::{Error, InputKind, Location, Result, ValueId, ViewOp};
use poptile_ir::chips::stage_of;
use poptile_ir::{ChipOp, CoreOp, Graph, Node, Op};

use self::sections::{Future, Item, Sections, Spot};
use crate::partition::Partition;

/// The buffers that any entry of a graph updates, each with its chip once one entry has used it. The
/// other entries must find it there.
pub type Homes = HashMap<ValueId, Option<usize>>;

/// `graph` in sections. A stash of at least `least_off_chip` elements is in streaming memory.
pub fn split(
    graph: &Graph,
    stages: &Partition,
    least_off_chip: Option<usize>,
    homes: &mut Homes,
) -> Result<Graph> {
    let mut sorter = Sorter::new(graph, stages, least_off_chip.unwrap_or(usize::MAX), homes);
    let mut updates = Vec::new();
    for (at, node) in graph.nodes().iter().enumerate() {
        match node.op {
            Op::Accumulate { .. } => sorter.accumulate(node),
            Op::VarUpdate if sorter.roots[node.operands[0].index()].is_none() => updates.push(node),
            Op::VarUpdate => sorter.update_at_home(node)?,
            _ if sorter.is_repeatable[at] => {}
            _ => sorter.place(node),
        }
    }
    let outputs: Vec<_> = graph.outputs().iter().map(|x| sorter.defined(x.value).0).collect();
    sorter.update_holders(&updates);
    homes.iter_mut().for_each(|(&buffer, ipu)| *ipu = sorter.home(buffer).map(|home| home.ipu));
    sorter.sections.finish(graph, &outputs, stages.overlaps())
}

/// For each node, whether it computes from a weight and another chip reads the result. Computing it
/// again there would put the weight on both.
fn exported(graph: &Graph, stages: &Partition) -> Vec<bool> {
    let chip = |node: &Node| stage_of(&node.location).map(|label| stages.chip_of(label));
    let mut readers = vec![BTreeSet::new(); graph.value_count()];
    for node in graph.nodes().iter().rev() {
        let passed_on = node.results.iter().flat_map(|result| readers[result.index()].clone());
        let home = chip(node).filter(|_| !node.op.is_view());
        let chips: Vec<_> = if home.is_some() { Vec::from_iter(home) } else { passed_on.collect() };
        node.operands.iter().for_each(|operand| readers[operand.index()].extend(&chips));
    }
    let has_weights = graph.descendants(|value| graph.as_input(value).is_some());
    let is_exported = |node: &Node| {
        let reads_weights = node.operands.iter().any(|operand| has_weights[operand.index()]);
        let mut chips = node.results.iter().flat_map(|result| &readers[result.index()]);
        reads_weights
            && !node.op.is_view()
            && chip(node).is_some_and(|home| chips.any(|&ipu| ipu != home))
    };
    graph.nodes().iter().map(is_exported).collect()
}

struct Sorter<'a> {
    graph: &'a Graph,
    stages: &'a Partition,
    least_off_chip: usize,
    /// The position of the `Accumulate`, or the end.
    boundary: usize,
    /// Whether the walk has passed that.
    is_update: bool,
    /// For each node, whether it is computed wherever it is read.
    is_repeatable: Vec<bool>,
    /// For each value, the one with a home that it is, or is a view of.
    roots: Vec<Option<ValueId>>,
    /// Where each root is at hand, starting with its home. An input has none until it is read.
    copies: HashMap<ValueId, Vec<(Spot, Future)>>,
    /// The repeatable values that have been computed, by their [`Sorter::scope`].
    repeated: HashMap<(ValueId, Spot), Future>,
    /// The chips that read each weight that has no home.
    holders: BTreeSet<(ValueId, usize)>,
    /// The latest phase of each row of chips. The chips that share a stage go on together, or they would
    /// come to take turns.
    latest: Vec<usize>,
    /// In a pipeline, the meetings so far of each stage.
    meetings: HashMap<usize, usize>,
    /// The user's phase that the walk is in.
    users_phase: Option<usize>,
    last_effect: Option<Spot>,
    sections: Sections<'a>,
}

impl<'a> Sorter<'a> {
    fn new(graph: &'a Graph, stages: &'a Partition, least_off_chip: usize, homes: &Homes) -> Self {
        let nodes = graph.nodes();
        let is_boundary = |node: &Node| matches!(node.op, Op::Accumulate { .. });
        let boundary = nodes.iter().position(is_boundary).unwrap_or(nodes.len());
        let mut roots = vec![None; graph.value_count()];
        let updates = nodes[..boundary].iter().filter(|node| node.op == Op::VarUpdate);
        for value in
            updates.map(|node| node.operands[0]).chain(graph.data_inputs().map(|x| x.value))
        {
            roots[value.index()] = Some(value);
        }
        // A buffer that another entry updates has a home in this one too.
        homes.keys().for_each(|&buffer| roots[buffer.index()] = Some(buffer));
        let mut is_repeatable = Vec::new();
        for (node, is_exported) in nodes.iter().zip(exported(graph, stages)) {
            let elements = |values: &[ValueId]| graph.ty(values[0]).elements();
            let viewed = (node.op.is_view() && elements(&node.results) >= elements(&node.operands))
                .then(|| roots[node.operands[0].index()]);
            let is_free = !node.has_effect()
                && !is_exported
                && node.operands.iter().all(|x| roots[x.index()].is_none());
            for &result in &node.results {
                roots[result.index()] = viewed.unwrap_or((!is_free).then_some(result));
            }
            is_repeatable.push(is_free || viewed.is_some());
        }
        let mut sorter = Sorter {
            graph,
            stages,
            least_off_chip,
            boundary,
            is_update: false,
            is_repeatable,
            roots,
            copies: HashMap::new(),
            repeated: HashMap::new(),
            holders: BTreeSet::new(),
            latest: vec![0; stages.chips() / stages.width],
            meetings: HashMap::new(),
            users_phase: None,
            last_effect: None,
            sections: Sections::new(graph),
        };
        sorter.settle_inputs();
        for (buffer, ipu) in homes.iter().filter_map(|(&buffer, &ipu)| Some((buffer, ipu?))) {
            let home = Spot { ipu, ..Spot::default() };
            sorter.copies.insert(buffer, vec![(home, sorter.input(buffer))]);
        }
        sorter
    }

    /// In a pipeline, an input's home is the first stage that reads it.
    fn settle_inputs(&mut self) {
        let mut first = HashMap::new();
        let nodes = self.graph.nodes()[..self.boundary].iter().zip(&self.is_repeatable);
        for (node, _) in
            nodes.filter(|(_, is_repeatable)| self.stages.overlaps() && !**is_repeatable)
        {
            let read = &node.operands[usize::from(node.op == Op::VarUpdate)..];
            let hint = (self.labelled_stage(node).unwrap_or(0), self.rank(node).unwrap_or(0));
            for root in read.iter().filter_map(|value| self.roots[value.index()]) {
                first.entry(root).and_modify(|stage| *stage = hint.min(*stage)).or_insert(hint);
            }
        }
        for (future, input) in self.graph.inputs().iter().enumerate() {
            if let Some(&(stage, rank)) = first.get(&input.value) {
                self.copies.insert(input.value, vec![(self.in_pipeline(stage, rank), future)]);
            }
        }
    }

    fn is_pipelining(&self) -> bool {
        self.stages.overlaps() && !self.is_update
    }

    /// The backward pass goes through the stages the other way.
    fn mirrored(&self, stage: usize) -> usize {
        2 * (self.stages.ipus.len() - 1) - stage
    }

    fn labelled_stage(&self, node: &Node) -> Option<usize> {
        let stage = stage_of(&node.location)? / self.stages.width;
        Some(if node.location.is_gradient() { self.mirrored(stage) } else { stage })
    }

    /// Which of its stage's chips a node is labelled with.
    fn rank(&self, node: &Node) -> Option<usize> {
        Some(stage_of(&node.location)? % self.stages.width)
    }

    fn in_pipeline(&self, index: usize, rank: usize) -> Spot {
        let label = index.min(self.mirrored(index)) * self.stages.width + rank;
        Spot { index, ipu: self.stages.chip_of(label), ..Spot::default() }
    }

    /// The first section of a stage on one of its chips that comes after the stage's latest, and
    /// after all of `earlier`.
    fn section_of(&mut self, stage: Spot, earlier: impl IntoIterator<Item = Spot>) -> Spot {
        let within = earlier.into_iter().filter(|spot| spot.index == stage.index);
        let after = within.map(|spot| spot.meetings + usize::from(spot.ipu != stage.ipu));
        let latest = self.meetings.entry(stage.index).or_default();
        *latest = after.fold(*latest, usize::max);
        Spot { meetings: *latest, ..stage }
    }

    fn home(&self, value: ValueId) -> Option<Spot> {
        Some(self.copies.get(&self.roots[value.index()]?)?[0].0)
    }

    /// The first phase on `ipu` that comes after its latest, and after all of `earlier`.
    fn phase_on(&mut self, ipu: usize, earlier: impl IntoIterator<Item = Spot>) -> Spot {
        let is_update = self.is_update;
        // What the batches have left is sent in the first phase of the update.
        let after = |spot: Spot| {
            usize::from(spot.ipu != ipu) + if spot.is_update == is_update { spot.index } else { 0 }
        };
        let latest = &mut self.latest[ipu / self.stages.width];
        *latest = earlier.into_iter().map(after).fold(*latest, usize::max);
        Spot { is_update, index: *latest, meetings: 0, ipu }
    }

    /// Where one of the user's phases begins, all chips meet. So its stages start together, and none
    /// waits for an operand until another has ended.
    fn enter_users_phase(&mut self, node: &Node) {
        let stage = stage_of(&node.location).map(|label| label / self.stages.width);
        let phase = stage.and_then(|stage| self.stages.phases.get(stage));
        if phase.is_some_and(|&phase| self.users_phase.replace(phase) != Some(phase)) {
            let next = self.latest.iter().max().map_or(0, |latest| latest + 1);
            self.latest.fill(next);
        }
    }

    fn place(&mut self, node: &'a Node) {
        self.enter_users_phase(node);
        let homes = node.operands.iter().filter_map(|&value| Some((value, self.home(value)?)));
        let homes: Vec<_> = homes.collect();
        let earlier = homes.iter().map(|&(_, home)| home);
        let stored = |value: ValueId| self.roots[value.index()].map(|x| self.graph.ty(x).bytes());
        let largest = homes.iter().rev().max_by_key(|&&(value, _)| stored(value));
        let largest = largest.map(|(_, home)| home.ipu);
        let spot = if self.is_pipelining() {
            let index =
                earlier.clone().map(|home| home.index).chain(self.labelled_stage(node)).max();
            let rank = self.rank(node).or(largest.map(|ipu| ipu % self.stages.width));
            self.section_of(self.in_pipeline(index.unwrap_or(0), rank.unwrap_or(0)), earlier)
        } else {
            let hint = stage_of(&node.location).map(|label| self.stages.chip_of(label));
            let ipu = hint.or(largest).unwrap_or(0);
            // The model's effects keep their order. The update's only talk to other processes.
            let is_ordered = node.has_effect() && !self.is_update;
            let spot = self.phase_on(ipu, earlier.chain(self.last_effect.filter(|_| is_ordered)));
            self.last_effect = is_ordered.then_some(spot).or(self.last_effect);
            spot
        };
        let operands = node.operands.iter().map(|&value| self.fetch(value, spot)).collect();
        for (&result, future) in node.results.iter().zip(self.add(node, operands, spot)) {
            self.copies.insert(result, vec![(spot, future)]);
        }
    }

    fn add(
        &mut self,
        node: &'a Node,
        operands: Vec<Future>,
        spot: Spot,
    ) -> std::ops::Range<Future> {
        let (op, location) = (node.op.clone(), node.location.clone());
        let results = self.sections.reserve(node.results.len());
        let item =
            Item { op, operands, regions: &node.regions, location, results: results.clone() };
        self.sections.push(spot, item);
        results
    }

    /// `value` as the result of a node, with that node's spot.
    fn defined(&mut self, value: ValueId) -> (Future, Spot) {
        let is_update = self.graph.producer_index(value).is_some_and(|at| at > self.boundary);
        let anywhere = match (is_update, self.stages.overlaps()) {
            (false, true) => self.in_pipeline(0, 0),
            _ => Spot { is_update, ..Spot::default() },
        };
        let spot = self.home(value).unwrap_or(anywhere);
        // The walk may have left that phase, so nothing of a later one is used again.
        self.repeated.clear();
        let future = self.fetch(value, spot);
        if self.graph.producer(value).is_some_and(|node| !matches!(node.op, Op::Accumulate { .. }))
        {
            return (future, spot);
        }
        let same = Op::Core(CoreOp::View(ViewOp::Reshape(self.graph.ty(value).shape.clone())));
        (self.sections.apply(spot, same, future, Location::default()), spot)
    }

    fn accumulate(&mut self, node: &'a Node) {
        let (operands, spots): (_, Vec<_>) = node.operands.iter().map(|&x| self.defined(x)).unzip();
        let results = self.sections.reserve(node.results.len());
        for ((&sum, future), Spot { ipu, .. }) in
            node.results.iter().zip(results.clone()).zip(spots)
        {
            self.copies
                .insert(sum, vec![(Spot { is_update: true, ipu, ..Spot::default() }, future)]);
        }
        let (op, location) = (node.op.clone(), node.location.clone());
        self.sections.accumulate = Some(Item { op, operands, regions: &[], location, results });
        self.is_update = true;
        self.latest.fill(0);
    }

    /// The update of an input, or of a buffer that changes with each batch.
    fn update_at_home(&mut self, node: &'a Node) -> Result<()> {
        let (target, value) = (node.operands[0], node.operands[1]);
        let (ready, input) =
            (self.home(value), self.graph.as_input(target).expect("it is verified"));
        let is_data = input.kind == InputKind::Data;
        let home = if is_data { ready.or(self.home(target)) } else { self.home(target).or(ready) };
        let spot = match (self.is_pipelining(), home) {
            (true, _) => self.section_of(home.unwrap_or(self.in_pipeline(0, 0)), ready),
            (false, _) => self.phase_on(home.map_or(0, |home| home.ipu), ready),
        };
        if let Some(late) = ready.filter(|ready| ready.index > spot.index) {
            let why = format!(
                "`{}` is read in stage {} of the pipeline and changed in stage {}, by when the next \
                 batch has read it. Keep both in one stage, or shard the model",
                input.name, spot.index, late.index
            );
            return Err(Error::unsupported(why).at(&node.origin()));
        }
        if !is_data {
            let future = self.input(target);
            self.copies.entry(target).or_insert_with(|| vec![(spot, future)]);
        }
        let operands = vec![self.input(target), self.fetch(value, spot)];
        self.add(node, operands, spot);
        Ok(())
    }

    /// Updates each weight on all the chips that hold it. Computing a new value may add to those.
    fn update_holders(&mut self, updates: &[&'a Node]) {
        let mut done = BTreeSet::new();
        loop {
            let before = done.len();
            for &node in updates {
                let (target, value) = (node.operands[0], node.operands[1]);
                let holders = self.holders.range((target, 0)..=(target, usize::MAX));
                let mut chips: Vec<_> = holders.map(|&(_, ipu)| ipu).collect();
                chips.extend(chips.is_empty().then(|| self.home(value).map_or(0, |home| home.ipu)));
                for ipu in chips.into_iter().filter(|&ipu| done.insert((target, ipu))) {
                    let spot = self.phase_on(ipu, self.home(value));
                    let operands = vec![self.fetch(target, spot), self.fetch(value, spot)];
                    self.add(node, operands, spot);
                }
            }
            if done.len() == before {
                return;
            }
        }
    }

    fn input(&self, value: ValueId) -> Future {
        self.graph.inputs().partition_point(|input| input.value < value)
    }

    /// The spots that can read what `spot` has computed have the same scope.
    fn scope(&self, spot: Spot) -> Spot {
        let index = if self.stages.overlaps() && !spot.is_update { spot.index } else { 0 };
        Spot { index, meetings: 0, ..spot }
    }

    /// `value`, at hand at `spot`.
    fn fetch(&mut self, value: ValueId, spot: Spot) -> Future {
        let (graph, scope) = (self.graph, self.scope(spot));
        let is_repeatable = |x| graph.producer_index(x).is_some_and(|at| self.is_repeatable[at]);
        let at_hand = |x| !is_repeatable(x) || self.repeated.contains_key(&(x, scope));
        for node in graph.ancestors(&[value], at_hand).into_iter().map(|at| &graph.nodes()[at]) {
            let operands = node.operands.iter().map(|&operand| self.fetch(operand, spot)).collect();
            let futures = self.add(node, operands, spot);
            self.repeated.extend(node.results.iter().map(|&result| (result, scope)).zip(futures));
        }
        match (self.repeated.get(&(value, scope)), self.roots[value.index()]) {
            (Some(&future), _) => future,
            (None, Some(_)) => self.bring(value, spot),
            (None, None) => {
                self.holders.insert((value, spot.ipu));
                self.input(value)
            }
        }
    }

    /// A root, moved from the nearest place where it is.
    fn bring(&mut self, root: ValueId, spot: Spot) -> Future {
        // An input arrives before the user's phase that first reads it, since all its stages may.
        let index = spot.index.saturating_sub(usize::from(self.users_phase.is_some()));
        let first = vec![(Spot { index, ..spot }, self.input(root))];
        let copies = self.copies.entry(root).or_insert(first);
        let time = |spot: Spot| (spot.is_update, spot.index, spot.meetings);
        let is_earlier = |from: Spot| time(from) < time(spot);
        let sources = copies.iter().filter(|(from, _)| *from == spot || is_earlier(*from));
        let nearest = sources.max_by_key(|(from, _)| (from.ipu == spot.ipu, *from)).copied();
        let (mut from, mut future) = nearest.expect("a node runs no earlier than its operands");
        let location = self.graph.producer(root).map(Node::origin).unwrap_or_default();
        let is_weight = self.graph.inputs().get(future).is_some_and(|x| x.kind != InputKind::Data);
        while self.scope(from) != self.scope(spot) {
            let leaves_batches = spot.is_update && !from.is_update;
            let mut apply = |at: Spot, op: ChipOp| {
                future = self.sections.apply(at, Op::Chip(op), future, location.clone());
            };
            let shares_stage = self.stages.overlaps()
                && !from.is_update
                && from.ipu / self.stages.width == spot.ipu / self.stages.width;
            let to = match (leaves_batches, from.ipu == spot.ipu) {
                (true, _) => Spot { is_update: true, index: 0, meetings: 0, ..from },
                (false, true) => spot,
                _ if shares_stage => Spot { meetings: from.meetings + 1, ipu: spot.ipu, ..from },
                _ => Spot { index: from.index + 1, meetings: 0, ipu: spot.ipu, ..from },
            };
            if to.ipu != from.ipu {
                apply(from, ChipOp::IpuCopy { ipu: to.ipu });
            } else if self.stages.overlaps() && !(leaves_batches && is_weight) {
                let stages = if leaves_batches { 0 } else { to.index - from.index };
                let off_chip = stages > 0 && self.graph.ty(root).elements() >= self.least_off_chip;
                apply(from, ChipOp::Stash { stages, off_chip });
                apply(to, ChipOp::Restore);
            }
            from = to;
            self.copies.entry(root).or_default().push((from, future));
        }
        future
    }
}
