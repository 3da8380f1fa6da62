//! Reverse-mode differentiation.
//!
//! A [`Tape`] copies a graph's nodes and notes those that depend on a value to be trained: the
//! active ones. An active composite without a gradient rule is copied as its expansion. The notes
//! are then gone through backwards. A gradient that is zero stays `None`, and is never computed.

mod control;
mod core;
mod scalar;

use std::collections::{HashMap, HashSet};

use poptile_graph::{Error, Monitor, Operation, Result, ValueId, broadcast_shapes, unsupported};

use crate::composite::{Activation, Annotation};
use crate::{Builder, Composite, Graph, Node, Op, ReduceOp};

/// What a gradient rule is given.
///
/// It may return a gradient of another float dtype, or of a shape that the operand broadcasts to.
/// That is then summed and rounded to the operand's type.
pub(crate) struct Backward {
    pub operands: Vec<ValueId>,
    pub results: Vec<ValueId>,
    /// Of each result. At least one is there.
    pub gradients: Vec<Option<ValueId>>,
    /// For each operand, whether its gradient is needed. Another's is dead code, and may be `None`.
    pub wanted: Vec<bool>,
}

impl Backward {
    /// The gradient of an op's only float result, which is its first.
    pub fn gradient(&self) -> ValueId {
        self.gradients[0].expect("a rule is called only if a result has a gradient")
    }

    /// The gradient of a result, or zeros.
    pub fn gradient_or_zeros(&self, b: &mut Builder, result: usize) -> Result<ValueId> {
        self.gradients[result].map_or_else(|| b.zeros_like(self.results[result]), Ok)
    }

    /// The same with every 16-bit float in `f32`.
    pub fn widened(&self, b: &mut Builder) -> Result<Backward> {
        let mut all =
            |values: &[ValueId]| values.iter().map(|&x| b.widen(x)).collect::<Result<_>>();
        let (operands, results) = (all(&self.operands)?, all(&self.results)?);
        let gradients = self.gradients.iter().map(|g| g.map(|g| b.widen(g)).transpose());
        let gradients = gradients.collect::<Result<_>>()?;
        Ok(Backward { operands, results, gradients, wanted: self.wanted.clone() })
    }
}

/// The active nodes of a graph under construction, in order.
pub(crate) struct Tape {
    active: HashSet<ValueId>,
    entries: Vec<Entry>,
    /// Whether the nodes have run before, so that their effects must not happen again.
    is_recomputing: bool,
}

struct Entry {
    node: Node,
    /// For a loop, the carried values that each round started with.
    history: Vec<ValueId>,
}

impl Tape {
    /// A tape for the gradients with respect to `sources`.
    pub fn new(sources: impl IntoIterator<Item = ValueId>) -> Tape {
        Tape { active: sources.into_iter().collect(), entries: Vec::new(), is_recomputing: false }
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
                return self.replay(b, &expansion, operands);
            }
            Op::Repeat(rounds) if is_active => {
                let body = if self.is_recomputing {
                    &control::silenced(node, 0)?
                } else {
                    &node.regions[0]
                };
                let results;
                (results, history) = control::repeat_with_history(b, rounds, body, operands)?;
                results
            }
            _ if self.is_recomputing && node.has_effect() => {
                let regions = (0..node.regions.len()).map(|i| control::silenced(node, i));
                b.node(node.op.clone(), operands, regions.collect::<Result<_>>()?)?.to_vec()
            }
            _ => b.node(node.op.clone(), operands, node.regions.clone())?.to_vec(),
        };
        let varying = results.iter().filter(|&&x| b.dtype(x).is_float() || b.dtype(x).is_complex());
        let varying: Vec<_> = varying.copied().collect();
        if is_active && !varying.is_empty() {
            self.active.extend(varying);
            let node =
                Node { operands: operands.into(), results: results[..].into(), ..node.clone() };
            self.entries.push(Entry { node, history });
        }
        Ok(results)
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
        seeds: impl IntoIterator<Item = (ValueId, ValueId)>,
        monitor: &Monitor,
    ) -> Result<HashMap<ValueId, ValueId>> {
        let mut totals = HashMap::new();
        for (value, gradient) in seeds.into_iter().filter(|&(value, _)| self.is_active(value)) {
            accumulate(b, &mut totals, value, gradient)?;
        }
        let mut refusals = Vec::new();
        for (done, entry @ Entry { node, .. }) in self.entries.iter().rev().enumerate() {
            monitor.report("differentiate", done, self.entries.len())?;
            let backward = Backward {
                operands: node.operands.to_vec(),
                results: node.results.to_vec(),
                gradients: node.results.iter().map(|result| totals.get(result).copied()).collect(),
                wanted: node.operands.iter().map(|&operand| self.is_active(operand)).collect(),
            };
            if backward.gradients.iter().all(Option::is_none) {
                continue;
            }
            let b = &mut b.at(node.origin().of_gradient());
            let gradients =
                match rule(b, entry, &backward).map_err(|error| error.or_at(&node.origin())) {
                    // Zeros stand in, so that one error can list every such op.
                    Err(Error::Unsupported(found)) => {
                        refusals.extend(found);
                        node.operands
                            .iter()
                            .map(|&x| b.zeros_like(x).map(Some))
                            .collect::<Result<_>>()?
                    }
                    other => other?,
                };
            for ((&operand, gradient), wanted) in
                node.operands.iter().zip(gradients).zip(backward.wanted)
            {
                if let Some(gradient) = gradient.filter(|_| wanted) {
                    accumulate(b, &mut totals, operand, gradient)?;
                }
            }
        }
        refusals.reverse();
        refusals.dedup_by_key(|refusal| refusal.to_string());
        if refusals.is_empty() { Ok(totals) } else { Err(Error::Unsupported(refusals)) }
    }
}

/// The gradients of a node's operands.
fn rule(b: &mut Builder, entry: &Entry, backward: &Backward) -> Result<Vec<Option<ValueId>>> {
    let Entry { node, history } = entry;
    if node.operands.iter().chain(&node.results).any(|&x| b.dtype(x).is_complex()) {
        return Err(unsupported!("gradients through complex numbers are not supported"));
    }
    let gradients = match &node.op {
        Op::Core(op) => core::gradients(b, op, backward)?,
        Op::Composite(op) => op.gradient(b, backward)?,
        Op::Repeat(rounds) => control::repeat(b, rounds, &node.regions[0], history, backward)?,
        Op::If => control::branch(b, &node.regions, backward)?,
        Op::CustomGradient { .. } => control::custom(b, &node.regions[0], backward)?,
        Op::HostCall { .. } => {
            return Err(unsupported!(
                "a function on the host has no gradient; detach what goes into it or comes out"
            ));
        }
        Op::Constant(_)
        | Op::Chip(_)
        | Op::Call { .. }
        | Op::Check { .. }
        | Op::RandomKey
        | Op::Objective
        | Op::Accumulate { .. }
        | Op::VarUpdate => {
            return Err(Error::internal(format!("{} is on the tape", node.op.name())));
        }
    };
    match backward.wanted.iter().skip(gradients.len()).position(|&wanted| wanted) {
        Some(position) => Err(unsupported!(
            "there is no gradient for operand {}; detach it",
            gradients.len() + position
        )),
        None => Ok(gradients),
    }
}

/// Adds `gradient` to the total of `value`.
fn accumulate(
    b: &mut Builder,
    totals: &mut HashMap<ValueId, ValueId>,
    value: ValueId,
    gradient: ValueId,
) -> Result<()> {
    let summed = sum_to(b, gradient, &b.shape(value))?;
    let rounded = b.cast(summed, b.dtype(value))?;
    let total = totals.get(&value).map_or(Ok(rounded), |&earlier| b.add(earlier, rounded))?;
    totals.insert(value, total);
    Ok(())
}

/// The gradient of broadcasting a tensor of `shape`.
pub(crate) fn sum_to(b: &mut Builder, gradient: ValueId, shape: &[usize]) -> Result<ValueId> {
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
