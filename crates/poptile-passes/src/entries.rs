//! Several programs in one graph, so that they share their chips and their weights.
//!
//! Each program is an *entry*, and a call runs one of them. In the joined graph an entry's ports are
//! called `ENTRY:NAME`, and its ops have its name as an attribute. No value passes from one entry
//! to another, except through a weight that one updates. Work on frozen weights alone belongs to no
//! entry, so it is done once for all.

use std::collections::{HashMap, HashSet};

use poptile_graph::{InputKind, Location, Output, Result, Rewriter, ValueId, ensure};
use poptile_ir::chips::{ENTRY, entry_of};
use poptile_ir::{ChipOp, Graph, Node, Op};

use crate::frozen::weights_behind;

/// The graphs of `entries` as one. Weights of one name are the same weight.
///
/// The ops that read a weight come side by side, so that cutting the graph into stages cuts all
/// entries at the same layer.
pub fn join(entries: &[(&str, &Graph)]) -> Result<Graph> {
    let (mut joined, mut weights) = (Graph::default(), HashMap::new());
    let updated: HashSet<_> = entries.iter().flat_map(|(_, graph)| updated_names(graph)).collect();
    let mut cursors = Vec::new();
    for &(name, graph) in entries {
        ensure!(!graph.outputs().is_empty(), "the entry `{name}` returns nothing");
        let mut values = HashMap::new();
        for input in graph.inputs() {
            let ty = graph.ty(input.value);
            let value = match weights.get(&input.name) {
                _ if input.kind == InputKind::Data => {
                    joined.add_input(&format!("{name}:{}", input.name), input.kind, ty.clone())?
                }
                Some(&weight) => weight,
                None => {
                    let weight = joined.add_input(&input.name, input.kind, ty.clone())?;
                    *weights.entry(&input.name).or_insert(weight)
                }
            };
            let other = joined.ty(value);
            ensure!(other == ty, "`{}` is a {ty} in `{name}`, but a {other} before", input.name);
            values.insert(input.value, value);
        }
        cursors.push(Cursor::new(name, graph, values, &updated));
    }
    while let Some(lead) = cursors.iter().position(|cursor| !cursor.is_done()) {
        let (lead, followers) = cursors[lead..].split_first_mut().expect("it has been found");
        // The others run ahead, up to a weight that the lead has yet to read.
        for follower in followers.iter_mut() {
            while !follower.is_done() && !follower.reads().iter().any(|it| lead.will_read(it)) {
                follower.advance(&mut joined)?;
            }
        }
        let read = lead.reads().to_vec();
        lead.advance(&mut joined)?;
        for follower in followers.iter_mut().filter(|follower| !follower.is_done()) {
            if follower.reads().iter().any(|weight| read.contains(weight)) {
                follower.advance(&mut joined)?;
            }
        }
    }
    for Cursor { name, graph, values, .. } in cursors {
        for (position, output) in graph.outputs().iter().enumerate() {
            joined.add_output(Some(format!("{name}:{position}")), values[&output.value]);
        }
    }
    Ok(joined)
}

/// The names of the entries of a joined graph, in order. Any other graph has none.
pub fn names(graph: &Graph) -> Vec<&str> {
    let is_joined = |node: &Node| {
        entry_of(&node.location).is_some() || matches!(node.op, Op::Chip(ChipOp::Entry { .. }))
    };
    let outputs = if graph.nodes().iter().any(is_joined) { graph.outputs() } else { &[] };
    let mut names = Vec::from_iter(outputs.iter().filter_map(owner));
    names.dedup();
    names
}

/// The entry that gives an output of a joined graph.
pub fn owner(output: &Output) -> Option<&str> {
    Some(output.name.as_deref()?.split_once(':')?.0)
}

/// One entry of a joined graph. It keeps all the inputs.
pub fn extract(joined: &Graph, name: &str) -> Result<Graph> {
    let outputs = joined.outputs().iter().filter(|output| owner(output) == Some(name));
    let mut is_needed = vec![false; joined.value_count()];
    outputs.clone().for_each(|output| is_needed[output.value.index()] = true);
    let mut nodes = Vec::new();
    for node in joined.nodes().iter().rev() {
        let acts = node.has_effect() && entry_of(&node.location).is_none_or(|it| it == name);
        if acts || node.results.iter().any(|result| is_needed[result.index()]) {
            node.operands.iter().for_each(|operand| is_needed[operand.index()] = true);
            nodes.push(node);
        }
    }
    let mut rewriter = Rewriter::new(joined)?;
    for node in nodes.into_iter().rev() {
        let node = Node { location: labelled(&node.location, None), ..node.clone() };
        rewriter.copy(&node, |region| Ok(region.clone()))?;
    }
    for output in outputs {
        let value = rewriter.get(output.value)?;
        rewriter.new.add_output(output.name.clone(), value);
    }
    Ok(rewriter.new)
}

/// Graphs that [`extract`] has given, one after the other, each behind a mark.
pub fn concatenate(entries: &[Graph]) -> Result<Graph> {
    let mut all = Rewriter::<Op>::new(&entries[0])?.new;
    let inputs = Vec::from_iter(all.inputs().iter().map(|input| input.value));
    for (index, entry) in entries.iter().enumerate() {
        all.add_node(Op::Chip(ChipOp::Entry { index }), &[], Vec::new(), Location::default())?;
        for (output, value) in entry.outputs().iter().zip(all.inline(entry, &inputs)?) {
            all.add_output(output.name.clone(), value);
        }
    }
    Ok(all)
}

fn updated_names(graph: &Graph) -> impl Iterator<Item = &str> {
    let updates = graph.nodes().iter().filter(|node| node.op == Op::VarUpdate);
    updates.filter_map(|node| Some(&*graph.as_input(node.operands[0])?.name))
}

fn labelled(location: &Location, entry: Option<&str>) -> Location {
    let others = location.attributes().iter().filter(|(key, _)| key != ENTRY).cloned();
    let label = entry.map(|name| (ENTRY.to_owned(), name.to_owned()));
    location.clone().with_attributes(others.chain(label))
}

/// An entry whose nodes are being copied to the joined graph.
struct Cursor<'a> {
    name: &'a str,
    graph: &'a Graph,
    /// What each value so far has become.
    values: HashMap<ValueId, ValueId>,
    /// The position of the next node.
    next: usize,
    /// For each value, whether it can differ from call to call.
    varies: Vec<bool>,
    /// For each node, the names of the weights that it computes with.
    weights: Vec<Vec<&'a str>>,
    last_reads: HashMap<&'a str, usize>,
}

impl<'a> Cursor<'a> {
    fn new(
        name: &'a str,
        graph: &'a Graph,
        values: HashMap<ValueId, ValueId>,
        updated: &HashSet<&str>,
    ) -> Self {
        let varies = graph.descendants(|value| match graph.as_input(value) {
            Some(input) => input.kind == InputKind::Data || updated.contains(&*input.name),
            None => {
                graph.producer(value).is_some_and(|it| it.op == Op::RandomKey || it.has_effect())
            }
        });
        let named = |weights: Vec<ValueId>| -> Vec<&'a str> {
            weights.into_iter().filter_map(|it| Some(&*graph.as_input(it)?.name)).collect()
        };
        let weights = Vec::from_iter(weights_behind(graph).into_iter().map(named));
        let reads = weights.iter().enumerate();
        let last_reads = reads.flat_map(|(at, all)| all.iter().map(move |&it| (it, at))).collect();
        Cursor { name, graph, values, next: 0, varies, weights, last_reads }
    }

    fn is_done(&self) -> bool {
        self.next == self.graph.nodes().len()
    }

    fn reads(&self) -> &[&'a str] {
        &self.weights[self.next]
    }

    fn will_read(&self, weight: &str) -> bool {
        self.last_reads.get(weight).is_some_and(|&at| at >= self.next)
    }

    fn advance(&mut self, joined: &mut Graph) -> Result<()> {
        let node = &self.graph.nodes()[self.next];
        self.next += 1;
        let is_own = node.has_effect() || node.results.iter().any(|it| self.varies[it.index()]);
        let location = labelled(&node.location, is_own.then_some(self.name));
        let operands = Vec::from_iter(node.operands.iter().map(|operand| self.values[operand]));
        let results =
            joined.add_node(node.op.clone(), &operands, node.regions.clone(), location)?;
        self.values.extend(node.results.iter().copied().zip(results.iter().copied()));
        Ok(())
    }
}
