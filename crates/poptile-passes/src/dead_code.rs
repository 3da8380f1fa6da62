//! Dead code removal.
//!
//! It reaches through loops and branches. So when the gradient of a loop does not read a carried
//! value, the forward loop does not keep that value for each round.

use std::borrow::Cow;

use poptile_graph::{InputKind, Result, Rewriter, ValueId};
use poptile_ir::{Graph, Loop, Node, Op};

/// Drops the nodes that no output or effect depends on, and the weights that only they read.
pub fn remove_dead_code(graph: &Graph) -> Result<Graph> {
    let live = Live::of(graph, vec![true; graph.outputs().len()])?;
    let is_kept =
        |(input, is_read): (&poptile_graph::Input, bool)| is_read || input.kind == InputKind::Data;
    let inputs: Vec<_> = graph.inputs().iter().zip(live.read_inputs()).map(is_kept).collect();
    live.finish(&inputs)
}

/// The same, but all inputs stay, with their positions.
pub fn remove_dead_nodes(graph: &Graph) -> Result<Graph> {
    Live::of(graph, vec![true; graph.outputs().len()])?.finish(&vec![true; graph.inputs().len()])
}

/// What some outputs of a graph depend on.
struct Live<'a> {
    graph: &'a Graph,
    /// For each output, whether it is one of those.
    outputs: Vec<bool>,
    /// For each value, whether it is needed.
    values: Vec<bool>,
    /// The nodes that stay, last first. Their operands and results are still values of `graph`.
    nodes: Vec<Cow<'a, Node>>,
}

impl<'a> Live<'a> {
    fn of(graph: &'a Graph, outputs: Vec<bool>) -> Result<Self> {
        let (mut values, mut nodes) = (vec![false; graph.value_count()], Vec::new());
        picked(graph.outputs(), &outputs).for_each(|output| values[output.value.index()] = true);
        for node in graph.nodes().iter().rev() {
            let is_needed = |value: &ValueId| values[value.index()];
            if !node.results.iter().any(is_needed) && !node.has_effect() {
                continue;
            }
            let node = match node.regions.is_empty() {
                true => Cow::Borrowed(node),
                false => Cow::Owned(pruned(node, node.results.iter().map(is_needed).collect())?),
            };
            node.operands.iter().for_each(|value| values[value.index()] = true);
            nodes.push(node);
        }
        Ok(Live { graph, outputs, values, nodes })
    }

    fn read_inputs(&self) -> Vec<bool> {
        self.graph.inputs().iter().map(|input| self.values[input.value.index()]).collect()
    }

    /// The graph of the live nodes, with the inputs whose flag is set.
    fn finish(mut self, inputs: &[bool]) -> Result<Graph> {
        let graph = self.graph;
        picked(graph.inputs(), inputs).for_each(|input| self.values[input.value.index()] = true);
        let mut rewriter = Rewriter::keeping_inputs(graph, |x| self.values[x.value.index()])?;
        for node in self.nodes.iter().rev() {
            rewriter.copy(node, |region| Ok(region.clone()))?;
        }
        for output in picked(graph.outputs(), &self.outputs) {
            let value = rewriter.get(output.value)?;
            rewriter.new.add_output(output.name.clone(), value);
        }
        Ok(rewriter.new)
    }
}

/// A node with regions, without the results that are not needed and the operands that only those
/// depend on. A loop keeps all its carried values.
fn pruned(node: &Node, mut results: Vec<bool>) -> Result<Node> {
    let (op, operands, regions) = match (&node.op, &node.regions[..]) {
        (Op::Repeat(rounds), [body]) => {
            let carried = results.len() - rounds.stacked;
            results[..carried].fill(true);
            let (body, read) = pruned_body(body, results.clone(), carried)?;
            let count = |flags: &[bool]| flags.iter().filter(|&&flag| flag).count();
            let (scanned, stacked) =
                (count(&read[read.len() - rounds.scanned..]), count(&results[carried..]));
            (Op::Repeat(Loop { scanned, stacked, ..*rounds }), read, vec![body])
        }
        (Op::While, [body]) => {
            results.fill(true);
            let (body, read) = pruned_body(body, vec![true; results.len() + 1], results.len())?;
            (Op::While, [&[true], &read[..]].concat(), vec![body])
        }
        (Op::If, [then, otherwise]) => {
            let (then, otherwise) =
                (Live::of(then, results.clone())?, Live::of(otherwise, results.clone())?);
            let both = then.read_inputs().into_iter().zip(otherwise.read_inputs());
            let read: Vec<_> = both.map(|(a, b)| a || b).collect();
            let regions = vec![then.finish(&read)?, otherwise.finish(&read)?];
            (Op::If, [&[true], &read[..]].concat(), regions)
        }
        (op, regions) => {
            results.fill(true);
            let regions = regions.iter().map(remove_dead_code).collect::<Result<_>>()?;
            (op.clone(), vec![true; node.operands.len()], regions)
        }
    };
    Ok(Node {
        op,
        operands: picked(&node.operands, &operands).copied().collect(),
        results: picked(&node.results, &results).copied().collect(),
        regions,
        location: node.location.clone(),
    })
}

/// A loop's body with only these outputs, and which of its inputs stay. The first `carried` do.
fn pruned_body(body: &Graph, outputs: Vec<bool>, carried: usize) -> Result<(Graph, Vec<bool>)> {
    let body = Live::of(body, outputs)?;
    let mut read = body.read_inputs();
    read[..carried].fill(true);
    Ok((body.finish(&read)?, read))
}

fn picked<'a, T>(items: &'a [T], flags: &'a [bool]) -> impl Iterator<Item = &'a T> {
    items.iter().zip(flags).filter_map(|(item, &flag)| flag.then_some(item))
}
