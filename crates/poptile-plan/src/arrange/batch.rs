//! Finding the layers that should run over slices of the batch.
//!
//! The batch is axis 0 of the first input, and is followed forwards from there. The model's layers
//! are the ops that depend on both data and weights. They fall into stretches, between ops that need
//! the whole batch. Where a stretch has too many bytes live, a loop takes the layers around that
//! place. In training, that loop holds the backward pass too, and adds up the gradients.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use poptile_graph::{InputKind, ValueId};
use poptile_ir::{Graph, Node, Op};

use super::axes::{Part, Sliced, Slicing, forward};
use super::liveness::{LiveBytes, live_bytes, peak};
use super::loops::{Chain, read_by, slice_length, with_sources};
use crate::partition::Partition;

/// What enters or leaves a loop stays whole, so it should take at most one part in this many of the
/// room.
const NARROW: usize = 8;

/// However much stays whole, the slices get one part in this many of the room. Shorter ones would
/// cost many cycles and save little.
const LEAST_SHARE: usize = 4;

/// How many nodes away the ops on both sides of a place are looked for.
const NEIGHBOURS: usize = 64;

pub(super) struct BatchFinder<'a> {
    graph: &'a Graph,
    batch: usize,
    /// The bytes that live values may take.
    room: usize,
    /// For each node of a layer that can run in slices, how it does.
    sliced: Vec<Option<Sliced>>,
    /// For each value, whether it depends on both data and weights.
    is_activation: Vec<bool>,
    /// Where each stretch starts, and then where the last ends.
    edges: Vec<usize>,
    /// For each node, the bytes of all live values, and of those that grow with the batch.
    live: Vec<LiveBytes>,
    growing: Vec<LiveBytes>,
}

impl<'a> BatchFinder<'a> {
    /// There is none for a graph without a batch.
    pub fn new(graph: &'a Graph, stages: &Partition, room: usize) -> Option<Self> {
        let first = graph.data_inputs().next()?.value;
        let batch = *graph.ty(first).shape.first().filter(|&&batch| batch > 1)?;
        let from = |is_data: bool| {
            let is_source = |x: &poptile_graph::Input| (x.kind == InputKind::Data) == is_data;
            graph.descendants(|value| graph.as_input(value).is_some_and(is_source))
        };
        let (has_data, has_weights) = (from(true), from(false));
        let is_activation: Vec<_> =
            has_data.iter().zip(has_weights).map(|(&a, b)| a && b).collect();
        // Any cut gives the right values, so a result that only looks like a batch does no harm.
        let guess = |value: ValueId| {
            let is_batch = has_data[value.index()] && graph.ty(value).shape.first() == Some(&batch);
            is_batch.then_some(Slicing { axis: 0, run: 1 })
        };
        let mut cuts = vec![None; graph.value_count()];
        graph.data_inputs().for_each(|input| cuts[input.value.index()] = guess(input.value));

        let (mut all, mut stretches) = (Vec::new(), Stretches::new(stages));
        for (at, node) in graph.nodes().iter().enumerate() {
            let sliced = follow(graph, node, &cuts, &is_activation, batch);
            let reads_batch = node.operands.iter().any(|value| cuts[value.index()].is_some());
            for &result in &node.results {
                cuts[result.index()] = match sliced.as_ref().map(|sliced| sliced.result) {
                    Some(Part::Slice(cut)) => Some(cut),
                    Some(Part::Partial(_)) => None,
                    None => guess(result).filter(|_| reads_batch),
                };
            }
            let sliced = sliced.filter(|_| is_activation[node.results[0].index()]);
            stretches.add(at, node, sliced.as_ref().map(|sliced| sliced.result));
            all.push(sliced);
        }
        let order = Vec::from_iter(0..graph.nodes().len());
        let bytes = |value: ValueId| graph.ty(value).bytes();
        let live = live_bytes(graph, &order, &bytes);
        let growing = live_bytes(graph, &order, &|x| cuts[x.index()].map_or(0, |_| bytes(x)));
        let edges = [stretches.starts, vec![order.len()]].concat();
        Some(BatchFinder { graph, batch, room, sliced: all, is_activation, edges, live, growing })
    }

    /// The loops that save memory where too much is live, in order.
    pub fn chains(&self) -> Vec<Chain> {
        let windows = self.edges.windows(2).filter_map(|edges| self.window(edges[0]..edges[1]));
        windows.filter_map(|window| self.chain(window)).collect()
    }

    /// The crowded part of a stretch, widened to places where few bytes cross.
    fn window(&self, stretch: Range<usize>) -> Option<Range<usize>> {
        let is_crowded =
            |&at: &usize| self.sliced[at].is_some() && self.live[at].during > self.room;
        let (first, last) = (stretch.clone().find(is_crowded)?, stretch.clone().rfind(is_crowded)?);
        // What a forward pass keeps is freed only by its own backward pass, so both are taken whole.
        if self.graph.nodes()[last].location.is_gradient() {
            return Some(stretch.start..stretch.rev().find(|&at| self.sliced[at].is_some())? + 1);
        }
        // Of equally good places, the first is taken. One between whole layers keeps them alike.
        let rating = |&at: &usize| {
            let crossing = at.checked_sub(1).map_or(0, |before| self.growing[before].after);
            (crossing.max(self.room / NARROW), !self.is_between_layers(at, &stretch))
        };
        let start = (stretch.start..=first).rev().min_by_key(rating)?;
        Some(start..(last + 1..=stretch.end).min_by_key(rating)?)
    }

    fn is_between_layers(&self, at: usize, stretch: &Range<usize>) -> bool {
        let nodes = self.graph.nodes();
        let layer = |at: usize| {
            let is_work = self.sliced[at].is_some() && !nodes[at].op.is_view();
            is_work.then(|| numbered_module(nodes[at].location.scope()))
        };
        let before = (stretch.start..at).rev().take(NEIGHBOURS).find_map(layer);
        let after = (at..stretch.end).take(NEIGHBOURS).find_map(layer);
        before.flatten().is_none() || before != after
    }

    /// The loop over the layers in `window`, if it saves memory.
    fn chain(&self, window: Range<usize>) -> Option<Chain> {
        let (graph, nodes) = (self.graph, self.graph.nodes());
        let bytes = |value: ValueId| graph.ty(value).bytes();
        let before = window.start.checked_sub(1).map_or(0, |at| self.live[at].after);
        let was = self.live[window.clone()].iter().map(|live| live.during).max()?;
        let saves = |bytes: usize| bytes < was - was / NARROW;
        if !saves(before.max(self.live[window.end - 1].after)) {
            return None;
        }
        // A view that no op of the loop reads can as well be taken of the loop's result.
        let (mut inside, mut read_inside) = (BTreeMap::new(), HashSet::<ValueId>::new());
        for (at, node) in window.clone().zip(&nodes[window.clone()]).rev() {
            if let Some(sliced) = &self.sliced[at]
                && (!node.op.is_view() || read_inside.contains(&node.results[0]))
            {
                read_inside.extend(&node.operands);
                inside.insert(at, sliced.clone());
            }
        }
        let others = (window.start..nodes.len()).filter(|at| !inside.contains_key(at));
        let needed = others.flat_map(|at| nodes[at].operands.iter().copied());
        let needed = needed.chain(graph.outputs().iter().map(|output| output.value));
        let part = |value| Some((value, inside.get(&graph.producer_index(value)?)?.result));
        let results: BTreeMap<_, _> = needed.filter_map(part).collect();
        // Masks, random bits and what is done to the inputs are computed for each slice too.
        let is_source = |at: usize| !self.is_activation[nodes[at].results[0].index()];
        let body = with_sources(graph, &inside, self.batch, is_source);

        // What the loop reads in slices is first copied, to lie in the order of its rounds.
        let copied = read_by(graph, &body).into_iter().filter_map(|(x, cut)| cut.map(|_| x));
        let whole = copied.chain(results.keys().copied());
        let whole = whole.map(bytes).fold(before, usize::saturating_add);
        let mut sample_bytes = vec![0; graph.value_count()];
        for &(at, _) in body.keys().filter(|(_, cut)| cut.is_some()) {
            sample_bytes[nodes[at].results[0].index()] = bytes(nodes[at].results[0]) / self.batch;
        }
        let mut order: Vec<_> = body.keys().map(|&(at, _)| at).collect();
        order.dedup();
        let sample = peak(graph, &order, &|value| sample_bytes[value.index()]).max(1);

        let room = self.room.saturating_sub(whole).max(self.room / LEAST_SHARE);
        let length = slice_length(self.batch, (room / sample).min(self.batch - 1));
        let replaced = inside.into_keys().collect();
        (saves(sample.saturating_mul(length).saturating_add(whole)) && !results.is_empty())
            .then_some(Chain { parts: self.batch, length, body, replaced, results })
    }
}

/// The node for one sample, if that suits the cuts of all the activations that it reads.
fn follow(
    graph: &Graph,
    node: &Node,
    cuts: &[Option<Slicing>],
    is_activation: &[bool],
    batch: usize,
) -> Option<Sliced> {
    let given = node.operands.iter().enumerate().filter_map(|(position, value)| {
        Some((is_activation[value.index()], position, cuts[value.index()]?))
    });
    let (_, position, cut) = given.clone().max()?;
    let sliced = forward(graph, node, position, cut, batch)?;
    let mut bound = given.filter(|&(is_activation, ..)| is_activation);
    bound.all(|(_, position, cut)| sliced.operands[position] == Some(cut)).then_some(sliced)
}

/// The stretches of the nodes so far.
struct Stretches<'a> {
    stages: &'a Partition,
    starts: Vec<usize>,
    /// The last op of the open stretch that would run in its loop.
    last: Option<&'a Node>,
    /// The values that such a loop would have in slices, and those that would wait for its end.
    inside: HashSet<ValueId>,
    after: HashSet<ValueId>,
}

impl<'a> Stretches<'a> {
    fn new(stages: &'a Partition) -> Self {
        let (inside, after) = Default::default();
        Stretches { stages, starts: vec![0], last: None, inside, after }
    }

    /// Adds the next node. It has a `part` if it would run in a loop.
    fn add(&mut self, at: usize, node: &'a Node, part: Option<Part>) {
        let reads = |values: &HashSet<ValueId>| node.operands.iter().any(|x| values.contains(x));
        let is_work = part.is_some() && !node.op.is_view();
        let ends = (part.is_some() && reads(&self.after))
            || (is_work && self.last.is_some_and(|last| self.stages.separates(last, node)))
            || (node.has_effect() && node.op != Op::VarUpdate);
        let waits = !ends && (reads(&self.inside) || reads(&self.after));
        if ends {
            self.starts.push(at);
            (self.last, self.inside, self.after) = Default::default();
        }
        self.last = is_work.then_some(node).or(self.last);
        match part {
            Some(Part::Slice(_)) => self.inside.extend(&node.results),
            _ if part.is_some() || waits => self.after.extend(&node.results),
            _ => {}
        }
    }
}

/// A module path up to its first number, such as `encoder.layer.3`, if it has one.
fn numbered_module(scope: &str) -> Option<&str> {
    let mut end = 0;
    scope.split('.').find_map(|name| {
        end += name.len() + 1;
        name.parse::<usize>().is_ok().then(|| &scope[..end - 1])
    })
}
