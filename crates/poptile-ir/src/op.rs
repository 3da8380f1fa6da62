//! The type rule of each [`Op`], and the verifier.

use std::borrow::Cow;
use std::collections::HashSet;

use poptile_graph::text::join;
use poptile_graph::{
    Argument, Attribute, DType, InputKind, Location, Operation, Result, TensorType, ensure, invalid,
};

use crate::chips::entry_of;
use crate::{ChipOp, Composite, CoreOp, Graph, Loop, Node, Op};

impl Operation for Op {
    fn name(&self) -> Cow<'_, str> {
        self.text_name().into()
    }

    fn arguments(&self, operands: usize) -> Vec<Argument> {
        let operands = (0..operands).map(|i| Argument::positional(Attribute::Operand(i)));
        operands.chain(self.attributes()).collect()
    }

    fn infer(&self, operands: &[&TensorType], regions: &[Graph]) -> Result<Vec<TensorType>> {
        match (self, operands, regions) {
            (Op::Constant(value), [], []) => Ok(vec![value.ty().clone()]),
            (Op::Core(op), _, []) => Ok(vec![op.infer(operands)?]),
            (Op::Composite(op), _, []) => op.infer(operands),
            (Op::Chip(op), _, []) => op.infer(operands),
            (Op::Repeat(rounds), _, [body]) => rounds.infer(operands, body),
            (Op::While, [condition, rest @ ..], [body]) => {
                ensure_flag(condition)?;
                let returned = call(body, rest)?;
                let (next, carried) = (returned.split_first())
                    .ok_or_else(|| invalid!("the body must return the next condition"))?;
                ensure_flag(next)?;
                ensure_carried(carried, rest).map(|()| carried.to_vec())
            }
            (Op::If, [condition, rest @ ..], [then, otherwise]) => {
                ensure_flag(condition)?;
                let results = call(then, rest)?;
                ensure!(results == call(otherwise, rest)?, "the branches return different types");
                Ok(results)
            }
            (Op::Call { .. }, _, [body]) => call(body, operands),
            (Op::CustomGradient { results }, _, [backward]) => {
                let saved = results.saturating_add(backward.outputs().len());
                ensure!(saved <= operands.len(), "needs an operand for each result and gradient");
                let gradients =
                    call(backward, &[&operands[..*results], &operands[saved..]].concat())?;
                let suits = gradients.iter().eq(operands[*results..saved].iter().copied());
                ensure!(suits, "the region must return the types of the inputs");
                Ok(operands[..*results].iter().copied().cloned().collect())
            }
            (Op::RandomKey, [], []) => Ok(vec![TensorType::new(DType::I64, [])]),
            (Op::Check { .. }, [fault], []) => ensure_flag(fault).map(|()| Vec::new()),
            (Op::Objective, [_], []) => Ok(Vec::new()),
            (Op::Accumulate { count: 1.. }, _, []) => {
                Ok(operands.iter().copied().cloned().collect())
            }
            (Op::HostCall { results, .. }, _, []) => Ok(results.clone()),
            (Op::VarUpdate, [target, value], []) => {
                ensure!(target == value, "cannot update a {target} with a {value}");
                Ok(Vec::new())
            }
            _ => Err(invalid!(
                "cannot take {} operands and {} regions",
                operands.len(),
                regions.len()
            )),
        }
    }

    fn parts(&self) -> Vec<&Location> {
        if let Op::Core(CoreOp::Map(map)) = self { map.locations().collect() } else { Vec::new() }
    }

    fn is_effect(&self) -> bool {
        matches!(
            self,
            Op::VarUpdate
                | Op::HostCall { .. }
                | Op::Check { .. }
                | Op::Objective
                | Op::Accumulate { .. }
        ) || matches!(self, Op::Chip(op) if op.is_mark())
    }
}

impl Op {
    /// Whether the op's result is its operand's memory, read another way.
    pub fn is_view(&self) -> bool {
        matches!(self, Op::Core(CoreOp::View(_) | CoreOp::Checkpoint))
    }

    /// Whether the data decides if its regions run, and how often.
    pub fn is_conditional(&self) -> bool {
        matches!(self, Op::If | Op::While)
    }
}

impl Loop {
    fn infer(&self, operands: &[&TensorType], body: &Graph) -> Result<Vec<TensorType>> {
        let suits = self.scanned <= operands.len() && self.stacked <= body.outputs().len();
        ensure!(suits, "there are more sequences than operands or results");
        let (whole, sequences) = operands.split_at(operands.len() - self.scanned);
        let items = sequences.iter().map(|ty| self.item(ty)).collect::<Result<Vec<_>>>()?;
        let mut results = call(body, &whole.iter().copied().chain(&items).collect::<Vec<_>>())?;
        let (carried, stacked) = results.split_at_mut(body.outputs().len() - self.stacked);
        ensure_carried(carried, whole)?;
        stacked.iter_mut().for_each(|ty| ty.shape.insert(0, self.count));
        Ok(results)
    }
}

/// Checks that what a loop's body returns can take the place of its first `inputs`.
fn ensure_carried(returned: &[TensorType], inputs: &[&TensorType]) -> Result<()> {
    let is_carried = returned.iter().eq(inputs.iter().copied().take(returned.len()));
    ensure!(is_carried, "the body must return the types of its first inputs");
    Ok(())
}

fn ensure_flag(condition: &TensorType) -> Result<()> {
    let is_flag = condition.dtype == DType::Bool && condition.elements() == 1;
    ensure!(is_flag, "the condition is {condition}, but must be one bool");
    Ok(())
}

/// The types that `region` returns, if it takes `arguments`.
fn call(region: &Graph, arguments: &[&TensorType]) -> Result<Vec<TensorType>> {
    let parameters: Vec<_> = region.inputs().iter().map(|input| region.ty(input.value)).collect();
    let (taken, given) = (join(&parameters, ", "), join(arguments, ", "));
    ensure!(parameters == arguments, "a region takes ({taken}), but is given ({given})");
    let updates = region.nodes().iter().any(|node| node.op == Op::VarUpdate);
    ensure!(!updates, "a region cannot hold a VarUpdate; return the value and update outside");
    let is_outermost = |node: &Node| matches!(node.op, Op::Objective | Op::Accumulate { .. });
    ensure!(
        !region.nodes().iter().any(is_outermost),
        "a loss cannot be marked within a loop or a branch; return it and mark it outside"
    );
    Ok(region.outputs().iter().map(|output| region.ty(output.value).clone()).collect())
}

impl From<CoreOp> for Op {
    fn from(op: CoreOp) -> Op {
        Op::Core(op)
    }
}

impl From<Composite> for Op {
    fn from(op: Composite) -> Op {
        Op::Composite(op)
    }
}

/// Checks the container's invariants, and that no chip updates an input twice in one call.
pub fn verify(graph: &Graph) -> Result<()> {
    graph.verify()?;
    let (mut updated, mut chip) = (HashSet::new(), 0);
    for node in graph.nodes() {
        match node.op {
            Op::Chip(ChipOp::Phase { ipu, .. } | ChipOp::PipelineStage { ipu, .. }) => chip = ipu,
            Op::Chip(ChipOp::Entry { .. }) => updated.clear(),
            _ => {}
        }
        let Some(&target) = node.operands.first().filter(|_| node.op == Op::VarUpdate) else {
            continue;
        };
        let is_input =
            graph.as_input(target).is_some_and(|input| input.kind != InputKind::Prepared);
        if !is_input || !updated.insert((target, chip, entry_of(&node.location))) {
            let error = invalid!("the target must be an input or weight, and be updated only once");
            return Err(error.at(&node.origin()));
        }
    }
    Ok(())
}
