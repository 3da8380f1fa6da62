//! Finding the products and lookups that read each weight, before any of them is planned.

use std::collections::HashMap;

use poptile_graph::{InputKind, Result, TensorType, View};
use poptile_ir::{Action, Feed, Graph, Node, Op, Task};
use poptile_kernels::Kernel;

use crate::search::{Home, Problem, Readers, Source};

/// A product or a lookup that reads all of a weight.
#[derive(Clone, PartialEq)]
pub(crate) struct WeightReader {
    pub(super) problem: Problem,
    pub(super) position: usize,
    /// That input, as a view of the weight.
    pub(super) view: View,
}

/// The distinct readers of each weight, by its name, and how often each runs.
pub(crate) type WeightReaders = HashMap<String, Vec<(WeightReader, u64)>>;

/// A value that is a rearrangement of a weight, by its name.
type WeightView<'a> = Option<(&'a str, View)>;

pub(crate) fn weight_readers(graph: &Graph) -> Result<WeightReaders> {
    let weight = |input: &poptile_graph::Input| {
        let ty = graph.ty(input.value);
        (input.kind != InputKind::Data && ty.elements() > 0).then(|| View::contiguous(&ty.shape))
    };
    let weights = graph.inputs().iter().map(|input| Some((&*input.name, weight(input)?)));
    let mut all = WeightReaders::new();
    add_weight_readers(&mut all, graph, weights.collect(), 1).map(|()| all)
}

fn add_weight_readers(
    all: &mut WeightReaders,
    graph: &Graph,
    arguments: Vec<WeightView>,
    runs: u64,
) -> Result<()> {
    let inputs = graph.inputs().iter().zip(arguments);
    let mut views: HashMap<_, _> = inputs.filter_map(|(x, it)| Some((x.value, it?))).collect();
    for node in graph.nodes() {
        if !node.operands.iter().any(|value| views.contains_key(value)) {
            continue;
        }
        let mut operands: Vec<_> = node.operands.iter().map(|it| views.get(it).cloned()).collect();
        match (&node.op, action(graph, node)?) {
            (Op::Call { .. }, _) => add_weight_readers(all, &node.regions[0], operands, runs)?,
            (Op::Repeat(rounds), _) => {
                let fixed = node.results.len() - rounds.stacked..operands.len() - rounds.scanned;
                let others = operands.iter_mut().enumerate().filter(|(at, _)| !fixed.contains(at));
                others.for_each(|(_, operand)| *operand = None);
                let runs = runs.saturating_mul(rounds.count as u64);
                add_weight_readers(all, &node.regions[0], operands, runs)?;
            }
            // Its rounds are not known, so one counts.
            (Op::While, _) => {
                operands[..=node.results.len()].fill(None);
                add_weight_readers(all, &node.regions[0], operands.split_off(1), runs)?;
            }
            (_, Some(Action::View(op))) => {
                let viewed = operands.remove(0).and_then(|(name, it)| Some((name, it.apply(&op)?)));
                views.extend(viewed.map(|viewed| (node.results[0], viewed)));
            }
            (_, Some(Action::Compute(task))) if is_searched(&task) => {
                let are_weights: Vec<_> = operands.iter().map(Option::is_some).collect();
                for (position, operand) in operands.into_iter().enumerate() {
                    let Some((name, view)) = operand else { continue };
                    let Some(view) = fed(&view, task.feeds.get(position)) else { continue };
                    let is_new = |at: usize| are_weights[at] && at != position;
                    let problem = problem_of(graph, node, &task, is_new)?;
                    let reader = WeightReader { problem, position, view };
                    let readers = all.entry(name.to_owned()).or_default();
                    match readers.iter_mut().find(|(other, _)| *other == reader) {
                        Some((_, total)) => *total = total.saturating_add(runs),
                        None => readers.push((reader, runs)),
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn action(graph: &Graph, node: &Node) -> Result<Option<Action>> {
    let Op::Core(op) = &node.op else { return Ok(None) };
    op.action(&graph.types(&node.operands), graph.ty(node.results[0]), &node.location).map(Some)
}

pub(super) fn is_searched(task: &Task) -> bool {
    matches!(task.kernel, Kernel::Contract(..) | Kernel::Gather(_))
}

/// An operand's `view` as its kernel reads it, unless that pads it.
pub(super) fn fed(view: &View, feed: Option<&Feed>) -> Option<View> {
    let Feed { views, padding: None } = feed? else { return None };
    views.iter().try_fold(view.clone(), |view, op| view.apply(op))
}

/// The problem of a node that has yet to be planned, so that nothing is known of its layouts.
pub(super) fn problem_of(
    graph: &Graph,
    node: &Node,
    Task { kernel, extents, feeds, .. }: &Task,
    is_new_weight: impl Fn(usize) -> bool,
) -> Result<Problem> {
    let source = |(position, Feed { views, padding }): (usize, &Feed)| {
        let TensorType { dtype, shape, .. } = graph.ty(node.operands[position]);
        let shape = views.iter().try_fold(shape.clone(), |shape, op| op.infer(&shape))?;
        let shape = padding.as_ref().map_or(shape.clone(), |(pads, _)| pads.around(&shape).0);
        let home = if is_new_weight(position) { Home::NewWeight } else { Home::Unknown };
        Ok(Source { ty: TensorType::new(*dtype, shape), home })
    };
    Ok(Problem {
        kernel: kernel.clone(),
        extents: extents.clone(),
        inputs: feeds.iter().enumerate().map(source).collect::<Result<_>>()?,
        is_crowded: false,
        readers: Readers::default(),
    })
}
