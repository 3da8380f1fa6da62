//! Reverse-mode differentiation.
//!
//! A [`Tape`] copies a graph's nodes and notes those that depend on a value to be trained: the
//! active ones. An active composite without a gradient rule is copied as its expansion. The tape
//! is then read backwards. A gradient that is zero stays `None`, and is never computed.

mod control;
mod presence;
mod while_loop;

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use poptile_graph::{
    Error, Location, Monitor, Operation, Result, ValueId, broadcast_shapes, unsupported,
};
use poptile_ir::composite::{Activation, Annotation};
use poptile_ir::{
    Backward, Builder, ChipOp, Collective, Composite, Graph, Node, Op, ReduceOp, core_gradients,
};

pub(crate) use self::presence::{Gradient, any_flag};

/// The active nodes of a graph under construction, in order.
#[derive(Default)]
pub(crate) struct Tape {
    active: HashSet<ValueId>,
    entries: Vec<Entry>,
    /// Whether the nodes have run before, so that their effects must not happen again.
    is_recomputing: bool,
    /// Whether the nodes are the expansion of a composite.
    is_expanding: bool,
    /// The values that no gradient may reach, each with the reason and its place.
    forbidden: Vec<(ValueId, String, Location)>,
}

struct Entry {
    node: Node,
    /// For a `Repeat`, the carried values that each round started with. For a `While`, the number of
    /// its rounds.
    history: Vec<ValueId>,
    /// Whether it is a part of a composite, which gives a gradient to all its operands or to none.
    is_expanded: bool,
}

impl Tape {
    /// A tape for the gradients with respect to `sources`.
    pub fn new(sources: impl IntoIterator<Item = ValueId>) -> Tape {
        Tape { active: sources.into_iter().collect(), ..Tape::default() }
    }

    /// Makes `value` one more source, for the nodes that are yet to come.
    pub fn watch(&mut self, value: ValueId) {
        self.active.insert(value);
    }

    /// Whether a gradient could flow from `value` to a source.
    pub fn is_active(&self, value: ValueId) -> bool {
        self.active.contains(&value)
    }

    /// Adds `node`, on these operands, and gives its results.
    pub fn record(
        &mut self,
        b: &mut Builder,
        node: &Node,
        operands: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let b = &mut b.at(node.location.clone());
        if let Op::Composite(Composite::Annotation(Annotation::ForbidGradient { message })) =
            &node.op
        {
            self.forbidden.push((operands[0], message.clone(), node.location.clone()));
        }
        let differentiable = match &node.op {
            Op::Composite(Composite::Activation(Activation::StopGradient)) => &[],
            Op::Composite(Composite::Annotation(Annotation::ReplaceValue)) => &operands[..1],
            Op::CustomGradient { results } => {
                &operands[*results..][..node.regions[0].outputs().len()]
            }
            _ => operands,
        };
        let is_active = differentiable.iter().any(|&operand| self.is_active(operand));
        let mut history = Vec::new();
        let results = match &node.op {
            Op::Call { .. } => return self.replay(b, &node.regions[0], operands),
            Op::HostCall { .. } if self.is_recomputing && node.results.is_empty() => Vec::new(),
            Op::HostCall { .. } if self.is_recomputing => {
                let why = "a loop or branch that calls the host cannot be differentiated";
                return Err(Error::unsupported(why).at(&node.origin()));
            }
            Op::Composite(op) if is_active && !op.owns_gradient() => {
                let expansion = b.at(node.origin()).region(operands, |b, x| op.expand(b, x))?;
                let was_expanding = std::mem::replace(&mut self.is_expanding, true);
                let results = self.replay(b, &expansion, operands);
                self.is_expanding = was_expanding;
                return results;
            }
            Op::Repeat(rounds) if is_active => {
                let body = self.body(node)?;
                let results;
                (results, history) = control::repeat_with_history(b, rounds, &body, operands)?;
                results
            }
            Op::While if is_active => {
                let mut results = while_loop::counted(b, &*self.body(node)?, operands)?;
                history.extend(results.pop());
                results
            }
            _ if self.is_recomputing && node.has_effect() => {
                let regions = (0..node.regions.len()).map(|i| control::silenced(node, i));
                b.node(node.op.clone(), operands, regions.collect::<Result<_>>()?)?.to_vec()
            }
            _ => b.node(node.op.clone(), operands, node.regions.clone())?.to_vec(),
        };
        let varying = results.iter().filter(|&&x| b.dtype(x).part().is_float());
        let varying: Vec<_> = varying.copied().collect();
        if is_active && !varying.is_empty() {
            self.active.extend(varying);
            let node =
                Node { operands: operands.into(), results: results[..].into(), ..node.clone() };
            self.entries.push(Entry { node, history, is_expanded: self.is_expanding });
        }
        Ok(results)
    }

    /// The body to record for a loop.
    fn body<'a>(&self, node: &'a Node) -> Result<Cow<'a, Graph>> {
        match self.is_recomputing {
            true => control::silenced(node, 0).map(Cow::Owned),
            false => Ok(Cow::Borrowed(&node.regions[0])),
        }
    }

    /// Records the nodes of a region, on these arguments, and gives its outputs.
    fn replay(
        &mut self,
        b: &mut Builder,
        region: &Graph,
        arguments: &[ValueId],
    ) -> Result<Vec<ValueId>> {
        let inputs = region.inputs().iter().map(|input| input.value);
        let mut mapped: HashMap<_, _> = inputs.zip(arguments.iter().copied()).collect();
        for node in region.nodes() {
            let operands: Vec<_> = node.operands.iter().map(|value| mapped[value]).collect();
            mapped.extend(node.results.iter().copied().zip(self.record(b, node, &operands)?));
        }
        Ok(region.outputs().iter().map(|output| mapped[&output.value]).collect())
    }

    /// Given the gradients of some values, adds and gives those of all that they depend on.
    pub fn backward(
        &self,
        b: &mut Builder,
        seeds: impl IntoIterator<Item = (ValueId, Gradient)>,
        monitor: &Monitor,
    ) -> Result<HashMap<ValueId, Gradient>> {
        let mut totals = HashMap::new();
        for (value, gradient) in seeds.into_iter().filter(|&(value, _)| self.is_active(value)) {
            accumulate(b, &mut totals, value, gradient)?;
        }
        let mut refusals = Vec::new();
        for (done, entry @ Entry { node, .. }) in self.entries.iter().rev().enumerate() {
            monitor.report("differentiate", done, self.entries.len())?;
            let incoming: Vec<_> = node.results.iter().map(|x| totals.get(x).copied()).collect();
            if incoming.iter().all(Option::is_none) {
                continue;
            }
            let wanted: Vec<_> = node.operands.iter().map(|&x| self.is_active(x)).collect();
            let b = &mut b.at(node.origin().of_gradient());
            let gradients = match rule(b, entry, &incoming, &wanted)
                .map_err(|error| error.or_at(&node.origin()))
            {
                // Go on with zeros, so that one error lists all the ops that have no gradient.
                Err(Error::Unsupported(found)) => {
                    refusals.extend(found);
                    let zeros = |&x: &ValueId| b.zeros_like(x).map(Gradient::certain).map(Some);
                    node.operands.iter().map(zeros).collect::<Result<_>>()?
                }
                other => other?,
            };
            for ((&operand, gradient), wanted) in node.operands.iter().zip(gradients).zip(wanted) {
                if let Some(gradient) = gradient.filter(|_| wanted) {
                    accumulate(b, &mut totals, operand, gradient)?;
                }
            }
        }
        if let Some((_, why, location)) = self.forbidden.iter().find(|x| totals.contains_key(&x.0))
        {
            return Err(Error::unsupported(why).at(location));
        }
        refusals.reverse();
        refusals.dedup_by_key(|refusal| refusal.to_string());
        if refusals.is_empty() { Ok(totals) } else { Err(Error::Unsupported(refusals)) }
    }
}

/// The gradients of a node's operands, given those of its results.
fn rule(
    b: &mut Builder,
    entry: &Entry,
    incoming: &[Option<Gradient>],
    wanted: &[bool],
) -> Result<Vec<Option<Gradient>>> {
    let Entry { node, history, is_expanded } = entry;
    let flags = || incoming.iter().map(|gradient| gradient.map(|gradient| gradient.flag));
    match &node.op {
        Op::If => return control::branch(b, node, incoming, wanted),
        Op::While => return control::repeat_while(b, node, history[0], incoming, wanted),
        Op::Repeat(rounds) if !is_expanded => {
            return control::repeat(b, rounds, node, history, incoming, wanted);
        }
        Op::Composite(Composite::Annotation(Annotation::AllOrNoGradients { message }))
            if flags().zip(flags().skip(1)).any(|(one, next)| one != next) =>
        {
            return Err(Error::unsupported(message));
        }
        _ => {}
    }
    // Any other op passes gradients on in each run in which one of its results has one.
    let flag = any_flag(b, &Vec::from_iter(incoming.iter().flatten().copied()))?;
    let gradients = incoming.iter().map(|g| g.map(|g| g.under(b, flag)).transpose());
    let backward = &Backward {
        operands: node.operands.to_vec(),
        results: node.results.to_vec(),
        gradients: gradients.collect::<Result<_>>()?,
        wanted: wanted.to_vec(),
    };
    let gradients = match &node.op {
        Op::Core(op) => core_gradients(b, op, backward)?,
        Op::Composite(op) => op.gradient(b, backward)?,
        Op::Repeat(rounds) => control::repeat_within_op(b, rounds, node, history, backward)?,
        Op::CustomGradient { .. } => control::custom(b, &node.regions[0], backward)?,
        // Each replica's operand goes into every replica's result.
        Op::Chip(ChipOp::Collective { op: Collective::AllReduce, .. }) => {
            let sum =
                |gradient: &Option<_>| gradient.map(|x| b.op(node.op.clone(), &[x])).transpose();
            backward.gradients.iter().map(sum).collect::<Result<_>>()?
        }
        Op::HostCall { .. } => {
            return Err(unsupported!(
                "a function on the host has no gradient; detach what goes into it or comes out"
            ));
        }
        Op::Constant(_)
        | Op::Chip(_)
        | Op::If
        | Op::While
        | Op::Call { .. }
        | Op::Check { .. }
        | Op::RandomKey
        | Op::Objective
        | Op::Accumulate { .. }
        | Op::VarUpdate => {
            return Err(Error::internal(format!("{} is on the tape", node.op.name())));
        }
    };
    match wanted.iter().skip(gradients.len()).position(|&wanted| wanted) {
        Some(position) => Err(unsupported!(
            "there is no gradient for operand {}; detach it",
            gradients.len() + position
        )),
        None => {
            Ok(gradients.into_iter().map(|g| g.map(|value| Gradient { value, flag })).collect())
        }
    }
}

/// Adds `gradient` to the total of `value`.
fn accumulate(
    b: &mut Builder,
    totals: &mut HashMap<ValueId, Gradient>,
    value: ValueId,
    gradient: Gradient,
) -> Result<()> {
    let summed = sum_to(b, gradient.value, &b.shape(value))?;
    let rounded = Gradient { value: b.cast(summed, b.dtype(value))?, ..gradient };
    let total = totals.get(&value).map_or(Ok(rounded), |earlier| earlier.plus(b, rounded))?;
    totals.insert(value, total);
    Ok(())
}

/// The gradient of broadcasting a tensor of `shape`.
fn sum_to(b: &mut Builder, gradient: ValueId, shape: &[usize]) -> Result<ValueId> {
    let full = broadcast_shapes(&b.shape(gradient), shape)?;
    let gradient = b.broadcast(gradient, &full)?;
    let added = full.len() - shape.len();
    let is_repeated = |&axis: &usize| full[axis] != axis.checked_sub(added).map_or(1, |i| shape[i]);
    let axes: Vec<_> = (0..full.len()).filter(is_repeated).collect();
    if axes.is_empty() {
        return b.reshape(gradient, shape);
    }
    let widened = b.widen(gradient)?;
    let sums = b.reduce(ReduceOp::Sum, widened, &axes)?;
    b.reshape(sums, shape)
}
