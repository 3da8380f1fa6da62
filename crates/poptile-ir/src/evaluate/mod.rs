//! The whole-tensor evaluator.
//!
//! It runs the simulator's kernels with no tiles. It serves constant folding, the prepare graph,
//! checks of passes and of the lowering, and users who only want numbers.

mod compute;
mod value;

use poptile_graph::{
    Error, HostFunctions, InputKind, Monitor, Operation, Range, Result, Scalar, Tensor, ViewOp,
    Weights, ensure, invalid, unsupported,
};

use self::value::Value;
use crate::{Action, ChipOp, CoreOp, FloatControl, FloatState, Graph, Loop, Node, Op, passes};

/// What one call of a graph gives.
#[derive(Clone, Debug)]
pub struct Evaluation {
    /// In order.
    pub outputs: Vec<Tensor>,
    /// The new values of the inputs and weights that the graph updates, by name.
    pub updates: Vec<(String, Tensor)>,
}

/// Calls `graph` on `inputs`, one for each data input in order, with its weights from `weights`.
pub fn evaluate(
    graph: &Graph,
    inputs: &[Tensor],
    weights: &Weights,
    monitor: &Monitor,
) -> Result<Evaluation> {
    let (host, mut floats) = Default::default();
    evaluate_with_host(graph, inputs, weights, &host, &mut floats, monitor)
}

/// [`evaluate`], with host functions to call, and floating-point control bits to obey.
pub fn evaluate_with_host(
    graph: &Graph,
    inputs: &[Tensor],
    weights: &Weights,
    host: &HostFunctions,
    floats: &mut FloatState,
    monitor: &Monitor,
) -> Result<Evaluation> {
    let count = graph.data_inputs().count();
    ensure!(inputs.len() == count, "the graph takes {count} inputs, but got {}", inputs.len());
    let mut data = inputs.iter();
    let mut arguments = Vec::new();
    for input in graph.inputs() {
        let (name, ty) = (&input.name, graph.ty(input.value));
        let given = if input.kind == InputKind::Data { data.next() } else { weights.get(name) };
        let given = given.ok_or_else(|| invalid!("the weight `{name}` is missing"))?;
        ensure!(given.ty() == ty, "`{name}` must be {ty}, but is {}", given.ty());
        arguments.push(Value::from(given));
    }
    let mut evaluator = Evaluator { host, floats, monitor, updates: Vec::new() };
    let outputs = evaluator.call(&passes::expand(graph)?, arguments)?;
    let outputs = outputs.iter().map(Value::to_tensor).collect::<Result<_>>()?;
    Ok(Evaluation { outputs, updates: evaluator.updates })
}

/// The result of one core op of `graph` on `operands`. Any floating-point exception is an error.
pub(crate) fn evaluate_core(
    graph: &Graph,
    node: &Node,
    op: &CoreOp,
    operands: &[&Tensor],
) -> Result<Tensor> {
    let floats = &mut FloatState::new(FloatControl { traps: true, ..FloatControl::default() });
    core(graph, node, op, operands.iter().map(|&tensor| tensor.into()).collect(), floats)?
        .to_tensor()
}

struct Evaluator<'a> {
    host: &'a HostFunctions,
    floats: &'a mut FloatState,
    monitor: &'a Monitor,
    updates: Vec<(String, Tensor)>,
}

impl Evaluator<'_> {
    fn call(&mut self, graph: &Graph, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let mut uses = graph.use_counts();
        let mut values = vec![None; graph.value_count()];
        for (input, argument) in graph.inputs().iter().zip(arguments) {
            values[input.value.index()] = Some(argument);
        }
        // The last use takes the value, so that its memory is freed.
        let mut read = |values: &mut [Option<Value>], index: usize| {
            uses[index] -= 1;
            let value = if uses[index] == 0 { values[index].take() } else { values[index].clone() };
            value.expect("a value is defined before its uses, which were counted")
        };
        for (done, node) in graph.nodes().iter().enumerate() {
            self.monitor.report("evaluate", done, graph.nodes().len())?;
            let operands = node.operands.iter().map(|v| read(&mut values, v.index())).collect();
            for (result, value) in node.results.iter().zip(self.node(graph, node, operands)?) {
                values[result.index()] = Some(value);
            }
        }
        Ok(graph.outputs().iter().map(|output| read(&mut values, output.value.index())).collect())
    }

    fn node(&mut self, graph: &Graph, node: &Node, mut operands: Vec<Value>) -> Result<Vec<Value>> {
        match &node.op {
            Op::Constant(tensor) => Ok(vec![tensor.into()]),
            Op::Core(op) => Ok(vec![core(graph, node, op, operands, self.floats)?]),
            Op::Composite(_) | Op::Call { .. } | Op::CustomGradient { .. } | Op::Objective => {
                unreachable!("{} has been expanded", node.op.name())
            }
            Op::Check { message } => match operands[0].to_tensor()?.as_bytes() {
                [0] => Ok(Vec::new()),
                _ => Err(Error::runtime(message).at(&node.origin())),
            },
            Op::RandomKey => Err(invalid!("a graph that draws must be specialized first")),
            Op::Chip(ChipOp::Collective { .. }) => {
                Err(unsupported!("replicas run on the tiles, not in `evaluate` mode"))
            }
            Op::Chip(_) | Op::Accumulate { count: 1 } => Ok(operands),
            Op::Accumulate { .. } => {
                Err(unsupported!("gradients accumulate on the tiles, not in `evaluate` mode"))
            }
            Op::Repeat(rounds) => self.repeat(graph, node, rounds, operands),
            Op::If => {
                let is_true = operands.remove(0).to_tensor()?.as_bytes() != [0];
                self.call(&node.regions[usize::from(!is_true)], operands)
            }
            Op::HostCall { function, .. } => {
                let arguments: Vec<_> =
                    operands.iter().map(Value::to_tensor).collect::<Result<_>>()?;
                let results = self.host.call(function, &arguments, &graph.types(&node.results));
                Ok(results
                    .map_err(|error| error.or_at(&node.origin()))?
                    .iter()
                    .map(Value::from)
                    .collect())
            }
            Op::VarUpdate => {
                let target = graph.as_input(node.operands[0]);
                let target = target.ok_or_else(|| invalid!("VarUpdate's target is no input"))?;
                self.updates.push((target.name.clone(), operands[1].to_tensor()?));
                Ok(Vec::new())
            }
        }
    }

    fn repeat(
        &mut self,
        graph: &Graph,
        node: &Node,
        rounds: &Loop,
        mut operands: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let sequences = operands.split_off(operands.len() - rounds.scanned);
        let (carried, stacked) = node.results.split_at(node.results.len() - rounds.stacked);
        let mut pieces = vec![Vec::new(); stacked.len()];
        for position in (0..rounds.count).map(|round| rounds.position(round)) {
            let ranges =
                |item: &[usize]| [vec![Range::dense(position, 1)], Range::covering(item)].concat();
            let mut arguments = operands.clone();
            for sequence in &sequences {
                let shape = sequence.ty.shape[1..].to_vec();
                arguments.push(
                    sequence.viewed(&[ViewOp::Slice(ranges(&shape)), ViewOp::Reshape(shape)])?,
                );
            }
            let mut results = self.call(&node.regions[0], arguments)?;
            for (item, pieces) in results.split_off(carried.len()).iter().zip(&mut pieces) {
                let shape = &item.ty.shape;
                let piece = item.viewed(&[ViewOp::Reshape([&[1], &shape[..]].concat())])?;
                pieces.push((piece, ranges(shape)));
            }
            operands.splice(..carried.len(), results);
        }
        operands.truncate(carried.len());
        for (ty, pieces) in graph.types(stacked).into_iter().zip(&pieces) {
            operands.push(match ty.elements() {
                0 => Value::splat(ty, Scalar::Int(0)),
                _ => Value::assemble(ty, None, pieces.iter().map(|(piece, at)| (piece, &at[..]))),
            }?);
        }
        Ok(operands)
    }
}

fn core(
    graph: &Graph,
    node: &Node,
    op: &CoreOp,
    operands: Vec<Value>,
    floats: &mut FloatState,
) -> Result<Value> {
    let (ty, location) = (graph.ty(node.results[0]), node.origin());
    match op.action(&graph.types(&node.operands), ty, &location)? {
        Action::Fill(value) => Value::splat(ty, value),
        Action::View(op) => operands[0].viewed(&[op]),
        Action::Assemble { fill, pieces } => {
            Value::assemble(ty, fill, pieces.iter().map(|(i, ranges)| (&operands[*i], &ranges[..])))
        }
        Action::Compute(task) => compute::run(&task, &operands, &location, floats),
    }
}
