//! Choosing the pieces of each value and each op.
//!
//! Pieces spread forwards from the products. They spread backwards too, to what only the split op
//! reads: its bias, a cache, the state of the optimizer, or a gradient.

use std::cmp::Reverse;
use std::rc::Rc;

use poptile_graph::{InputKind, ValueId};
use poptile_ir::chips::stage_of;
use poptile_ir::{CoreOp, Graph, Node, Op};
use poptile_passes::{Pieces, weight_roots};

use super::rules::{Part, Side, SplitOp, split};
use super::seeds::{Seeder, is_product};
use crate::partition::span_of;

/// The stage label of each piece, for an op that spans stages. Without it, the pieces are on the
/// chips of the op's own stage, in order.
pub(super) type Span = Option<Rc<[usize]>>;

#[derive(Clone, Debug)]
pub(super) struct Sharding {
    pub pieces: Pieces,
    pub span: Span,
}

pub(super) struct Choices {
    /// For each value, its pieces, unless it is whole.
    pub values: Vec<Option<Sharding>>,
    /// For each node, how it is split, unless it is not.
    pub nodes: Vec<Option<(SplitOp, Span)>>,
}

pub(super) fn choose(graph: &Graph, width: usize, is_fixed: &dyn Fn(&str) -> bool) -> Choices {
    let mut chooser = Chooser::new(graph, width, is_fixed);
    // A weight that gets its pieces late may be read by an earlier op.
    while std::mem::take(&mut chooser.has_changed) {
        (0..graph.nodes().len()).for_each(|at| chooser.visit(at));
    }
    chooser.choices
}

struct Chooser<'a> {
    graph: &'a Graph,
    width: usize,
    is_fixed: &'a dyn Fn(&str) -> bool,
    seeder: Seeder<'a>,
    uses: Vec<usize>,
    /// For each value, the weight that it is, or is a version of.
    weights: Vec<Option<ValueId>>,
    /// For each value, whether the chips have had to put it together, as they do a residual stream.
    is_joined: Vec<bool>,
    /// The position at which the update of the weights begins.
    update: usize,
    choices: Choices,
    has_changed: bool,
}

impl<'a> Chooser<'a> {
    fn new(graph: &'a Graph, width: usize, is_fixed: &'a dyn Fn(&str) -> bool) -> Self {
        let (count, nodes) = (graph.value_count(), graph.nodes());
        let (weights, mut is_joined) = (weight_roots(graph), vec![false; count]);
        for input in graph.inputs() {
            is_joined[input.value.index()] = input.kind == InputKind::Data;
        }
        let update = nodes.iter().position(|node| matches!(node.op, Op::Accumulate { .. }));
        Chooser {
            graph,
            width,
            is_fixed,
            seeder: Seeder::new(graph, &weights),
            uses: graph.use_counts(),
            weights,
            is_joined,
            update: update.unwrap_or(nodes.len()),
            choices: Choices { values: vec![None; count], nodes: vec![None; nodes.len()] },
            has_changed: true,
        }
    }

    fn sharding(&self, value: ValueId) -> Option<Sharding> {
        self.choices.values[value.index()].clone()
    }

    fn visit(&mut self, at: usize) {
        let (graph, node) = (self.graph, &self.graph.nodes()[at]);
        if self.choices.nodes[at].is_some() {
            return;
        }
        for &operand in &node.operands {
            if let Some(view) = self.weights[operand.index()].and(graph.producer_index(operand)) {
                self.visit(view);
            }
        }
        match node.op {
            Op::Accumulate { .. } => {
                for (&gradient, &sum) in node.operands.iter().zip(&node.results) {
                    self.sharding(gradient).inspect(|sharding| self.claim(sum, sharding));
                }
            }
            Op::VarUpdate => {
                for (from, to) in
                    [(0, 1), (1, 0)].map(|(a, b)| (node.operands[a], node.operands[b]))
                {
                    self.sharding(from).inspect(|sharding| self.claim(to, sharding));
                }
            }
            _ => match self.following(node).or_else(|| self.seeded(node)) {
                Some((split, span)) => self.adopt(at, split, span),
                None => {
                    let is_joined = self.reads_like_result(node, |value| {
                        self.is_joined[value.index()] || self.sharding(value).is_some()
                    });
                    node.results.iter().for_each(|it| self.is_joined[it.index()] = is_joined);
                }
            },
        }
    }

    /// The split that leaves the largest operand where it is, of those that are in pieces.
    fn following(&self, node: &Node) -> Option<(SplitOp, Span)> {
        let graph = self.graph;
        let mut operands = Vec::from_iter(node.operands.iter().copied().enumerate());
        operands.sort_by_key(|&(_, value)| {
            (self.weights[value.index()].is_none(), Reverse(graph.ty(value).bytes()))
        });
        operands.into_iter().find_map(|(position, value)| {
            let Sharding { pieces, span } = self.sharding(value)?;
            let split = split(graph, node, Side::Operand(position), &pieces)?;
            let is_weight = self.weights[value.index()].is_some();
            let span = self.span_for(node, span, is_weight)?;
            let suits = match self.new_weight(node) {
                // A weight that the next layer splits by its rows must be worth the sum.
                Some(weight) => {
                    let is_cheap = matches!(split.result, Part::Piece(_))
                        || (graph.ty(node.results[0]).elements() <= graph.ty(value).elements()
                            && self.seeder.products_reading(value) == 1);
                    let is_own = span.is_none() && span_of(&node.location).is_none();
                    split.operands[weight].is_some() && is_cheap && is_own
                }
                // What is added to a joined value is joined too, so that the next layer finds it whole.
                None if is_weight || stage_of(&node.location).is_none() => true,
                None => {
                    is_product(node)
                        || !self.reads_like_result(node, |it| self.is_joined[it.index()])
                }
            };
            suits.then_some((split, span))
        })
    }

    /// The split of a product whose weight has no pieces yet.
    fn seeded(&self, node: &Node) -> Option<(SplitOp, Span)> {
        let (position, span) = (self.new_weight(node)?, span_of(&node.location));
        let shares = match &span {
            Some(span) => span.iter().map(|&(_, share)| share).collect(),
            None if self.width > 1 => vec![1; self.width],
            None => return None,
        };
        let split = self.seeder.seed(node, position, &shares)?;
        Some((split, span.map(|span| span.iter().map(|&(label, _)| label).collect())))
    }

    /// The position of a product's operand that is a weight, if that can still get any pieces.
    fn new_weight(&self, node: &Node) -> Option<usize> {
        let is_new = |&position: &usize| {
            let weight = self.weights[node.operands[position].index()];
            weight.is_some_and(|weight| self.sharding(weight).is_none() && self.can_cut(weight))
        };
        match node.op {
            Op::Core(CoreOp::Dot) => [1, 0].into_iter().find(is_new),
            Op::Core(CoreOp::Convolve { .. }) => Some(1).filter(is_new),
            Op::Core(CoreOp::Lookup) => Some(0).filter(is_new),
            _ => None,
        }
    }

    fn can_cut(&self, input: ValueId) -> bool {
        let input = self.graph.as_input(input);
        input.is_some_and(|input| input.kind != InputKind::Data && !(self.is_fixed)(&input.name))
    }

    /// Where the pieces of `node` run if it follows a value with this `span`. An op of another stage
    /// follows only a weight.
    fn span_for(&self, node: &Node, span: Span, is_weight: bool) -> Option<Span> {
        let Some(span) = span else { return Some(None) };
        if let Some(own) = span_of(&node.location).filter(|own| own.len() == span.len()) {
            return Some(Some(own.iter().map(|&(label, _)| label).collect()));
        }
        let is_within = stage_of(&node.location).is_none_or(|label| span.contains(&label));
        (is_weight || is_within).then_some(Some(span))
    }

    /// Whether `picks` holds for an operand that has as many elements as the result.
    fn reads_like_result(&self, node: &Node, picks: impl Fn(ValueId) -> bool) -> bool {
        let elements = |&value: &ValueId| self.graph.ty(value).elements();
        let result = node.results.first().map(elements);
        node.operands.iter().any(|operand| Some(elements(operand)) == result && picks(*operand))
    }

    fn adopt(&mut self, at: usize, split: SplitOp, span: Span) {
        let mut claims = Vec::new();
        self.record(at, split, span, &mut claims);
        claims.into_iter().for_each(|(value, sharding)| self.claim(value, &sharding));
    }

    /// Notes a node's split, and adds the pieces that it wants of its operands to `claims`.
    fn record(
        &mut self,
        at: usize,
        op: SplitOp,
        span: Span,
        claims: &mut Vec<(ValueId, Sharding)>,
    ) {
        let node = &self.graph.nodes()[at];
        let sharding = |pieces: &Pieces| Sharding { pieces: pieces.clone(), span: span.clone() };
        let result = node.results[0].index();
        self.is_joined[result] = matches!(op.result, Part::Partial(_));
        if let Part::Piece(pieces) = &op.result {
            self.choices.values[result] = Some(sharding(pieces));
        }
        let operands = node.operands.iter().zip(&op.operands);
        claims.extend(operands.filter_map(|(&value, it)| Some((value, sharding(it.as_ref()?)))));
        (self.choices.nodes[at], self.has_changed) = (Some((op, span)), true);
    }

    /// Has `value` computed in these pieces, unless it has others or is needed whole.
    fn claim(&mut self, value: ValueId, sharding: &Sharding) {
        let (graph, mut claims) = (self.graph, vec![(value, sharding.clone())]);
        while let Some((value, sharding)) = claims.pop() {
            let producer = graph.producer_index(value);
            if self.sharding(value).is_some() || (producer.is_none() && !self.can_cut(value)) {
                continue;
            }
            let Some(at) = producer.filter(|&at| at != self.update) else {
                if let Some(sums) = graph.producer(value) {
                    let gradients = sums.results.iter().zip(&sums.operands);
                    let own = gradients.filter(|(sum, _)| **sum == value);
                    claims.extend(own.map(|(_, &gradient)| (gradient, sharding.clone())));
                }
                (self.choices.values[value.index()], self.has_changed) = (Some(sharding), true);
                continue;
            };
            let (node, is_weight) = (&graph.nodes()[at], self.weights[value.index()].is_some());
            let is_free = is_weight || self.uses[value.index()] == 1 || at > self.update;
            // A product that is whole has no business with the chips that another one spans.
            let has_own_place = self.new_weight(node).is_some();
            if is_free
                && !has_own_place
                && self.choices.nodes[at].is_none()
                && let Some(op) = split(graph, node, Side::Result, &sharding.pieces)
                && let Some(span) = self.span_for(node, sharding.span, is_weight)
            {
                self.record(at, op, span, &mut claims);
            }
        }
    }
}
