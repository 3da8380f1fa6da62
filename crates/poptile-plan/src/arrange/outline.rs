//! Turning repeated layers into calls of one function, so that they share their code.
//!
//! A layer is a run of nodes within one module. The largest that repeat are taken. Layers are the
//! same if their ops, types, wiring and attributes are, so the user's attributes can keep them
//! apart.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use poptile_graph::text::Namer;
use poptile_graph::{InputKind, Location, Result, Rewriter, TensorType, ValueId};
use poptile_ir::{CoreOp, Graph, Node, Op};

use super::liveness::is_view;

/// The fewest ops worth a call, not counting views.
const MIN_OPS: usize = 2;

/// The graph with a `Call` for each repeated layer. Each has its own copy of the region, which
/// keeps the layer's own locations.
pub(super) fn outline(graph: &Graph) -> Result<Graph> {
    let (mut layers, mut rewriter) = (repeated_layers(graph), Rewriter::new(graph)?);
    let mut is_member = vec![false; graph.nodes().len()];
    layers.values().flat_map(|(layer, _)| &layer.members).for_each(|&at| is_member[at] = true);
    for (at, node) in graph.nodes().iter().enumerate() {
        if let Some((layer, function)) = layers.remove(&at) {
            layer.call(&mut rewriter, function)?;
        } else if !is_member[at] {
            rewriter.copy(node, |region| Ok(region.clone()))?;
        }
    }
    rewriter.finish()
}

/// The layers that repeat, each with its function, by the position of its last node.
fn repeated_layers(graph: &Graph) -> BTreeMap<usize, (Layer<'_>, String)> {
    let uses = graph.use_counts();
    let (mut found, mut namer) = (BTreeMap::new(), Namer::default());
    let mut open = Vec::from([Range { start: 0, end: graph.nodes().len() }]);
    for depth in 1.. {
        let runs =
            std::mem::take(&mut open).into_iter().flat_map(|range| runs(graph, range, depth));
        let layers: Vec<_> =
            runs.filter_map(|(scope, range)| Layer::new(graph, &uses, scope, range)).collect();
        let forms: Vec<_> = layers.iter().map(|layer| layer.form(graph)).collect();
        let mut functions: HashMap<_, (usize, Option<String>)> = HashMap::new();
        forms.iter().for_each(|form| functions.entry(form).or_default().0 += 1);
        for (layer, form) in layers.into_iter().zip(&forms) {
            match functions.get_mut(form) {
                Some((2.., name)) => {
                    let name = name.get_or_insert_with(|| namer.fresh(layer.scope)).clone();
                    found.insert(layer.members[layer.members.len() - 1], (layer, name));
                }
                _ => open.push(layer.range),
            }
        }
        if open.is_empty() {
            break;
        }
    }
    found
}

/// The longest runs in `range` whose module paths agree in their first `depth` parts. A view or a
/// constant belongs with the node after it.
fn runs(graph: &Graph, range: Range<usize>, depth: usize) -> Vec<(&str, Range<usize>)> {
    let (mut runs, mut start) = (Vec::<(&str, Range<usize>)>::new(), range.start);
    for (at, node) in range.clone().zip(&graph.nodes()[range]).filter(|(_, node)| !is_free(node)) {
        let scope = node.location.scope();
        let mut ends = scope.match_indices('.').map(|(end, _)| end).chain([scope.len()]);
        let module = ends.nth(depth - 1).map(|end| &scope[..end]);
        if let Some(module) = module.filter(|m| !m.is_empty() && matches!(node.op, Op::Core(_))) {
            let earlier = runs.pop_if(|(other, run)| *other == module && run.end == start);
            runs.push((module, earlier.map_or(start, |(_, run)| run.start)..at + 1));
        }
        start = at + 1;
    }
    runs
}

fn is_free(node: &Node) -> bool {
    is_view(node) || matches!(node.op, Op::Constant(_))
}

struct Layer<'a> {
    scope: &'a str,
    range: Range<usize>,
    /// The positions in the range, but for constants and views of what comes from outside.
    members: Vec<usize>,
    arguments: Vec<ValueId>,
    results: Vec<ValueId>,
}

/// All that two layers must have in common. Values are numbered: arguments first, and then results.
#[derive(PartialEq, Eq, Hash)]
struct Form<'a> {
    arguments: Vec<&'a TensorType>,
    nodes: Vec<NodeForm<'a>>,
    results: Vec<usize>,
}

#[derive(PartialEq, Eq, Hash)]
struct NodeForm<'a> {
    /// A map holds locations, so its text stands for it.
    op: std::result::Result<&'a Op, String>,
    operands: Vec<usize>,
    attributes: &'a [(String, String)],
}

impl<'a> Layer<'a> {
    fn new(graph: &Graph, uses: &[usize], scope: &'a str, range: Range<usize>) -> Option<Self> {
        let (mut members, mut arguments, mut ops) = (Vec::new(), Vec::new(), 0);
        // How often the members read each of their results.
        let (mut reads, mut outer) = (HashMap::new(), HashSet::new());
        for (at, node) in range.clone().zip(&graph.nodes()[range.clone()]) {
            if is_free(node) && !node.operands.iter().any(|value| reads.contains_key(value)) {
                continue;
            }
            for &value in &node.operands {
                match reads.get_mut(&value) {
                    Some(count) => *count += 1,
                    None => arguments.extend(outer.insert(value).then_some(value)),
                }
            }
            reads.insert(node.results[0], 0);
            members.push(at);
            ops += usize::from(!is_free(node));
        }
        let results = members.iter().map(|&at| graph.nodes()[at].results[0]);
        let results = results.filter(|value| reads[value] < uses[value.index()]).collect();
        (ops >= MIN_OPS).then_some(Layer { scope, range, members, arguments, results })
    }

    fn form<'g>(&self, graph: &'g Graph) -> Form<'g> {
        let nodes = || self.members.iter().map(|&at| &graph.nodes()[at]);
        let values = self.arguments.iter().copied().chain(nodes().map(|node| node.results[0]));
        let numbers: HashMap<_, _> = values.zip(0..).collect();
        let numbered = |values: &[ValueId]| values.iter().map(|value| numbers[value]).collect();
        let form = |node: &'g Node| NodeForm {
            op: match &node.op {
                Op::Core(CoreOp::Map(program)) => Err(program.to_string()),
                op => Ok(op),
            },
            operands: numbered(&node.operands),
            attributes: node.location.attributes(),
        };
        let (arguments, results) = (graph.types(&self.arguments), numbered(&self.results));
        Form { arguments, nodes: nodes().map(form).collect(), results }
    }

    fn call(&self, rewriter: &mut Rewriter<Op>, function: String) -> Result<()> {
        let (graph, mut region, mut inner) = (rewriter.old, Graph::default(), HashMap::new());
        for (position, &value) in self.arguments.iter().enumerate() {
            let name = format!("{}.in{position}", self.scope);
            inner.insert(value, region.add_input(&name, InputKind::Data, graph.ty(value).clone())?);
        }
        for node in self.members.iter().map(|&at| &graph.nodes()[at]) {
            let operands: Vec<_> = node.operands.iter().map(|value| inner[value]).collect();
            let results =
                region.add_node(node.op.clone(), &operands, Vec::new(), node.location.clone())?;
            inner.insert(node.results[0], results[0]);
        }
        self.results.iter().for_each(|value| region.add_output(None, inner[value]));
        let arguments: Vec<_> =
            self.arguments.iter().map(|&value| rewriter.get(value)).collect::<Result<_>>()?;
        let (op, location) = (Op::Call { function }, Location::new(self.scope, ""));
        let results = rewriter.new.add_node(op, &arguments, vec![region], location)?.to_vec();
        rewriter.replace(&self.results, &results)
    }
}
