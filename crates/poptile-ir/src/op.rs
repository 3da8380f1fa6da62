//! The IR's op type, and the type rules of control flow and effects.

use std::borrow::Cow;
use std::collections::HashSet;

use poptile_graph::text::join;
use poptile_graph::{
    Argument, DType, InputKind, Location, Operation, Result, Tensor, TensorType, ensure, invalid,
};

use crate::{ChipOp, Composite, CoreOp, Graph, Loop, Node};

/// An op of the `ir` and `optimized` stages. Only those of the second are ever saved.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A small tensor known at compile time. Weights are inputs, never constants.
    Constant(Tensor),
    /// An op with a kernel, or a view.
    Core(CoreOp),
    /// An op that expands to core ops.
    Composite(Composite),
    /// Moves a value between chips, replicas or memories.
    Chip(ChipOp),
    /// Runs its region several times.
    Repeat(Loop),
    /// Runs its first region if the first operand, one `bool`, is true, or else its second. Each
    /// takes the other operands.
    If,
    /// Runs its region once, on its operands. Outlining names the function of calls that are alike.
    #[allow(missing_docs)]
    Call { function: String },
    /// Gives its first `results` operands, with a gradient of the user's own.
    ///
    /// The next operands are the inputs that those were computed from, and the rest are saved for
    /// the region. That takes each result's gradient and the saved values, and returns each
    /// input's.
    #[allow(missing_docs)]
    CustomGradient { results: usize },
    /// An `i64` that differs from that of every other node, round of a loop and step. It is the
    /// only source of chance: a draw is a pure function of such a key and of each element's
    /// position.
    RandomKey,
    /// An effect: the call fails with this message if its operand, one `bool`, is true.
    #[allow(missing_docs)]
    Check { message: String },
    /// An effect: marks its operand as a loss, for training to minimise.
    Objective,
    /// An effect: the graph up to here runs `count` times, each on inputs of its own, and the rest
    /// runs once after. The results are the sums of the operands.
    #[allow(missing_docs)]
    Accumulate { count: usize },
    /// An effect: when the call ends, the graph input that is its first operand takes the value of
    /// its second. Within the call, the input keeps the value that it had.
    VarUpdate,
    /// An effect: the operands go to the host, whose function of this name gives the results.
    #[allow(missing_docs)]
    HostCall { function: String, results: Vec<TensorType> },
}

impl Operation for Op {
    fn name(&self) -> Cow<'_, str> {
        match self {
            Op::Constant(_) => "Constant",
            Op::Core(op) => op.name(),
            Op::Composite(op) => op.name(),
            Op::Chip(op) => op.name(),
            Op::Repeat(_) => "Repeat",
            Op::If => "If",
            Op::Call { .. } => "Call",
            Op::CustomGradient { .. } => "CustomGradient",
            Op::RandomKey => "RandomKey",
            Op::Check { .. } => "Check",
            Op::Objective => "Objective",
            Op::Accumulate { .. } => "Accumulate",
            Op::VarUpdate => "VarUpdate",
            Op::HostCall { .. } => "HostCall",
        }
        .into()
    }

    fn arguments(&self, operands: usize) -> Vec<Argument> {
        crate::syntax::arguments(self, operands)
    }

    fn infer(&self, operands: &[&TensorType], regions: &[Graph]) -> Result<Vec<TensorType>> {
        match (self, operands, regions) {
            (Op::Constant(value), [], []) => Ok(vec![value.ty().clone()]),
            (Op::Core(op), _, []) => Ok(vec![op.infer(operands)?]),
            (Op::Composite(op), _, []) => op.infer(operands),
            (Op::Chip(op), _, []) => op.infer(operands),
            (Op::Repeat(rounds), _, [body]) => rounds.infer(operands, body),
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

fn ensure_flag(condition: &TensorType) -> Result<()> {
    let is_flag = condition.dtype == DType::Bool && condition.elements() == 1;
    ensure!(is_flag, "the condition is {condition}, but must be one bool");
    Ok(())
}

/// The types that `region` returns, if it takes `arguments`.
pub(crate) fn call(region: &Graph, arguments: &[&TensorType]) -> Result<Vec<TensorType>> {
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

/// Checks the container's invariants, and that no chip updates an input twice.
pub fn verify(graph: &Graph) -> Result<()> {
    graph.verify()?;
    let (mut updated, mut chip) = (HashSet::new(), 0);
    for node in graph.nodes() {
        if let Op::Chip(ChipOp::Phase { ipu, .. } | ChipOp::PipelineStage { ipu, .. }) = node.op {
            chip = ipu;
        }
        let Some(&target) = node.operands.first().filter(|_| node.op == Op::VarUpdate) else {
            continue;
        };
        let is_input =
            graph.as_input(target).is_some_and(|input| input.kind != InputKind::Prepared);
        if !is_input || !updated.insert((target, chip)) {
            let error = invalid!("the target must be an input or weight, and be updated only once");
            return Err(error.at(&node.origin()));
        }
    }
    Ok(())
}
