//! Turning repeated layers into calls of one function, so that they share their code.
//!
//! A layer is a run of nodes within one module, and the largest that repeat are taken. Where ops
//! repeat with no regard to modules, as those of an unrolled cell do, each period is a layer. Layers
//! are the same if their ops, types, wiring and attributes are, so the user's attributes can keep
//! them apart. A call may hold loops, and a loop calls, but no call holds another.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use poptile_graph::text::Namer;
use poptile_graph::{InputKind, Location, Result, Rewriter, TensorType, ValueId};
use poptile_ir::{CoreOp, Graph, Node, Op};

use super::repeats::{Periodic, periodic_parts};

/// The fewest ops worth a call, not counting views.
const MIN_OPS: usize = 2;

/// The same for a layer that is no module. Its ends may part ops that could have shared a vertex.
const MIN_PERIOD: usize = 8;

/// The fewest ops of all such layers in a row.
const MIN_PERIODIC: usize = 64;

/// The graph with a `Call` for each repeated layer. Each has its own copy of the region, which
/// keeps the layer's own locations.
pub(super) fn outline(graph: &Graph) -> Result<Graph> {
    outline_with(graph, &mut Namer::default())
}

fn outline_with(graph: &Graph, namer: &mut Namer) -> Result<Graph> {
    let mut finder = Finder::new(graph, namer);
    finder.find_modules();
    finder.find_periods();
    let (mut layers, mut rewriter) = (finder.found, Rewriter::new(graph)?);
    let mut is_taken = vec![false; graph.nodes().len()];
    let taken = layers.values().flat_map(|(layer, _)| layer.members.iter().chain(&layer.updates));
    taken.for_each(|&at| is_taken[at] = true);
    for (at, node) in graph.nodes().iter().enumerate() {
        if let Some((layer, function)) = layers.remove(&at) {
            layer.call(&mut rewriter, function)?;
        } else if matches!(node.op, Op::Call { .. }) {
            rewriter.copy(node, |region| Ok(region.clone()))?;
        } else if !is_taken[at] {
            rewriter.copy(node, |region| outline_with(region, namer))?;
        }
    }
    rewriter.finish()
}

struct Finder<'a, 'n> {
    graph: &'a Graph,
    uses: Vec<usize>,
    /// For each node that a call can hold, the number of its [`Kind`].
    kinds: Vec<Option<usize>>,
    namer: &'n mut Namer,
    /// The layers that repeat, each with its function, by the position of its last node.
    found: BTreeMap<usize, (Layer<'a>, String)>,
}

impl<'a, 'n> Finder<'a, 'n> {
    fn new(graph: &'a Graph, namer: &'n mut Namer) -> Self {
        let kinds = kinds(graph, &mut HashMap::new());
        Finder { graph, uses: graph.use_counts(), kinds, namer, found: BTreeMap::new() }
    }

    fn find_modules(&mut self) {
        let mut open = Vec::from([Range { start: 0, end: self.graph.nodes().len() }]);
        for depth in 1.. {
            let runs: Vec<_> = open.into_iter().flat_map(|range| self.runs(range, depth)).collect();
            open = self.keep_repeated(runs);
            if open.is_empty() {
                break;
            }
        }
    }

    /// Takes periods in place of modules, where those would leave many ops out.
    fn find_periods(&mut self) {
        let nodes = self.graph.nodes();
        let ops: Vec<_> = (0..nodes.len()).filter(|&at| !is_free(&nodes[at])).collect();
        let mut is_member = vec![false; nodes.len()];
        let members = self.found.values().flat_map(|(layer, _)| &layer.members);
        members.for_each(|&at| is_member[at] = true);
        let (kinds, mut runs) = (Vec::from_iter(ops.iter().map(|&at| self.kinds[at])), Vec::new());
        for Periodic { range, period } in periodic_parts(&kinds, MIN_PERIODIC) {
            let all = &ops[range];
            if all.iter().filter(|&&at| !is_member[at]).count() * 10 < all.len() {
                continue;
            }
            // A map may run in the vertices of the op before it, so no layer should start with one.
            let is_map = |&at: &usize| matches!(nodes[at].op, Op::Core(CoreOp::Map(_)));
            let skipped = all[..period].iter().position(|at| !is_map(at)).unwrap_or(0);
            for layer in all[skipped..].chunks_exact(MIN_PERIOD.next_multiple_of(period)) {
                let range = layer[0]..layer[layer.len() - 1] + 1;
                let scopes = layer.iter().map(|&at| nodes[at].location.scope());
                runs.push((scopes.reduce(common_module).unwrap_or_default(), range));
            }
        }
        self.keep_repeated(runs);
    }

    /// Adds those of `runs` that repeat to the layers found, in place of any that they overlap. It
    /// gives the others that have enough ops.
    fn keep_repeated(&mut self, runs: Vec<(&'a str, Range<usize>)>) -> Vec<Range<usize>> {
        let graph = self.graph;
        let layers =
            runs.into_iter().filter_map(|(s, range)| Layer::new(graph, &self.uses, s, range));
        let layers: Vec<_> = layers.collect();
        let form = |x: &Layer| Form::of(graph, &self.kinds, &x.arguments, &x.members, &x.results);
        let forms: Vec<_> = layers.iter().map(form).collect();
        let mut functions: HashMap<_, (usize, Option<String>)> = HashMap::new();
        forms.iter().for_each(|form| functions.entry(form).or_default().0 += 1);
        let mut others = Vec::new();
        for (layer, form) in layers.into_iter().zip(&forms) {
            let Some((2.., name)) = functions.get_mut(form) else {
                others.push(layer.range);
                continue;
            };
            let name = name.get_or_insert_with(|| self.namer.fresh(layer.stem())).clone();
            while let Some((&last, _)) = (self.found.range(layer.range.start..).next())
                .filter(|(_, (other, _))| other.range.start < layer.range.end)
            {
                self.found.remove(&last);
            }
            self.found.insert(layer.range.end - 1, (layer, name));
        }
        others
    }

    /// The longest runs in `range` whose module paths agree in their first `depth` parts. A view or
    /// a constant belongs with the node after it.
    fn runs(&self, range: Range<usize>, depth: usize) -> Vec<(&'a str, Range<usize>)> {
        let (mut runs, mut start) = (Vec::<(&str, Range<usize>)>::new(), range.start);
        let nodes = range.clone().zip(&self.graph.nodes()[range]);
        for (at, node) in nodes.filter(|(_, node)| !is_free(node)) {
            let scope = node.location.scope();
            let mut ends = scope.match_indices('.').map(|(end, _)| end).chain([scope.len()]);
            let module = ends.nth(depth - 1).map(|end| &scope[..end]);
            if let Some(module) = module.filter(|m| !m.is_empty() && self.kinds[at].is_some()) {
                let earlier = runs.pop_if(|(other, run)| *other == module && run.end == start);
                runs.push((module, earlier.map_or(start, |(_, run)| run.start)..at + 1));
            }
            start = at + 1;
        }
        runs
    }
}

/// Whether a node has no code where it stands.
fn is_free(node: &Node) -> bool {
    node.op.is_view() || matches!(node.op, Op::Constant(_) | Op::VarUpdate)
}

/// The innermost module that holds both.
fn common_module<'a>(a: &'a str, b: &'a str) -> &'a str {
    let shared = a.split('.').zip(b.split('.')).take_while(|(a, b)| a == b);
    &a[..shared.map(|(name, _)| name.len() + 1).sum::<usize>().saturating_sub(1)]
}

/// All that two nodes must have in common, apart from their operands.
#[derive(PartialEq, Eq, Hash)]
struct Kind<'a> {
    /// A map holds locations, so its text stands for it.
    op: std::result::Result<&'a Op, String>,
    results: Vec<&'a TensorType>,
    regions: Vec<Form<'a>>,
    attributes: &'a [(String, String)],
}

/// For each node that a call can hold, the number of its kind among those `known`.
fn kinds<'a>(graph: &'a Graph, known: &mut HashMap<Kind<'a>, usize>) -> Vec<Option<usize>> {
    let mut kind = |node: &'a Node| {
        let op = match &node.op {
            Op::Core(CoreOp::Map(program)) => Err(program.to_string()),
            op @ (Op::Core(_) | Op::Constant(_) | Op::Repeat(_) | Op::While | Op::If) => Ok(op),
            _ => return None,
        };
        let mut regions = Vec::new();
        for region in &node.regions {
            let kinds = Some(kinds(region, known)).filter(|all| all.iter().all(Option::is_some))?;
            let inputs: Vec<_> = region.inputs().iter().map(|input| input.value).collect();
            let outputs: Vec<_> = region.outputs().iter().map(|output| output.value).collect();
            let all = Vec::from_iter(0..kinds.len());
            regions.push(Form::of(region, &kinds, &inputs, &all, &outputs));
        }
        let (results, attributes) = (graph.types(&node.results), node.location.attributes());
        let next = known.len();
        Some(*known.entry(Kind { op, results, regions, attributes }).or_insert(next))
    };
    graph.nodes().iter().map(&mut kind).collect()
}

/// All that two layers must have in common. Values are numbered: arguments first, and then results.
#[derive(PartialEq, Eq, Hash)]
struct Form<'a> {
    arguments: Vec<&'a TensorType>,
    /// The kind and the operands of each.
    nodes: Vec<(Option<usize>, Vec<usize>)>,
    results: Vec<usize>,
}

impl<'a> Form<'a> {
    fn of(
        graph: &'a Graph,
        kinds: &[Option<usize>],
        arguments: &[ValueId],
        members: &[usize],
        results: &[ValueId],
    ) -> Self {
        let made = members.iter().flat_map(|&at| &graph.nodes()[at].results);
        let numbers: HashMap<_, _> = arguments.iter().chain(made).zip(0..).collect();
        let numbered = |values: &[ValueId]| values.iter().map(|value| numbers[value]).collect();
        let nodes = members.iter().map(|&at| (kinds[at], numbered(&graph.nodes()[at].operands)));
        Form {
            arguments: graph.types(arguments),
            nodes: nodes.collect(),
            results: numbered(results),
        }
    }
}

struct Layer<'a> {
    scope: &'a str,
    range: Range<usize>,
    /// The positions in the range, but for updates, constants and views of what comes from outside.
    members: Vec<usize>,
    /// Those of the `VarUpdate`s, which move behind the call.
    updates: Vec<usize>,
    arguments: Vec<ValueId>,
    results: Vec<ValueId>,
}

impl<'a> Layer<'a> {
    fn new(graph: &Graph, uses: &[usize], scope: &'a str, range: Range<usize>) -> Option<Self> {
        let (mut members, mut updates, mut arguments, mut ops) =
            (Vec::new(), Vec::new(), Vec::new(), 0);
        // How often the members read each of their results.
        let (mut reads, mut outer) = (HashMap::new(), HashSet::new());
        for (at, node) in range.clone().zip(&graph.nodes()[range.clone()]) {
            if node.op == Op::VarUpdate {
                updates.push(at);
                continue;
            }
            if is_free(node) && !node.operands.iter().any(|value| reads.contains_key(value)) {
                continue;
            }
            for &value in &node.operands {
                match reads.get_mut(&value) {
                    Some(count) => *count += 1,
                    None => arguments.extend(outer.insert(value).then_some(value)),
                }
            }
            reads.extend(node.results.iter().map(|&result| (result, 0)));
            members.push(at);
            ops += node.regions.iter().map(|region| region.nodes().len()).sum::<usize>();
            ops += usize::from(!is_free(node));
        }
        let results = members.iter().flat_map(|&at| graph.nodes()[at].results.iter().copied());
        let results = results.filter(|value| reads[value] < uses[value.index()]).collect();
        (ops >= MIN_OPS).then_some(Layer { scope, range, members, updates, arguments, results })
    }

    /// What its function and that function's inputs are named after.
    fn stem(&self) -> &str {
        if self.scope.is_empty() { "step" } else { self.scope }
    }

    fn call(&self, rewriter: &mut Rewriter<Op>, function: String) -> Result<()> {
        let (graph, mut region, mut inner) = (rewriter.old, Graph::default(), HashMap::new());
        for (position, &value) in self.arguments.iter().enumerate() {
            let name = format!("{}.in{position}", self.stem());
            inner.insert(value, region.add_input(&name, InputKind::Data, graph.ty(value).clone())?);
        }
        for node in self.members.iter().map(|&at| graph.nodes()[at].clone()) {
            let operands: Vec<_> = node.operands.iter().map(|value| inner[value]).collect();
            let results = region.add_node(node.op, &operands, node.regions, node.location)?;
            inner.extend(node.results.into_iter().zip(results.iter().copied()));
        }
        self.results.iter().for_each(|value| region.add_output(None, inner[value]));
        let arguments: Vec<_> =
            self.arguments.iter().map(|&value| rewriter.get(value)).collect::<Result<_>>()?;
        let (op, location) = (Op::Call { function }, Location::new(self.scope, ""));
        let results = rewriter.new.add_node(op, &arguments, vec![region], location)?.to_vec();
        rewriter.replace(&self.results, &results)?;
        let mut updates = self.updates.iter().map(|&at| &graph.nodes()[at]);
        updates.try_for_each(|node| rewriter.copy(node, |region| Ok(region.clone())))
    }
}
