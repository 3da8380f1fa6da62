//! Walking a graph: its nodes, loops, branches and calls.
//!
//! A loop's carried values and a branch's results live in variables of their own, whose layouts
//! are fixed at the boundary. Other operands are used inside the region where they lie.

use poptile_graph::{Error, Location, Monitor, Operation, Result, Scalar, TensorType, ValueId};
use poptile_ipu::{Action as Step, HostCall, VariableId};
use poptile_ir::{Action, BinaryOp, ChipOp, Graph, Node, Op};

use crate::emit::Emitter;
use crate::host::Origin;
use crate::value::Value;

pub(crate) struct Walker<'a> {
    pub emitter: Emitter<'a>,
    pub monitor: &'a Monitor,
    pub updates: Vec<Update>,
}

/// A `VarUpdate`, which is carried out when its batch, stage or update ends.
pub(crate) struct Update {
    pub input: ValueId,
    pub target: Value,
    pub value: Value,
    pub location: Location,
}

/// A graph that is being lowered.
pub(crate) struct Frame<'g> {
    graph: &'g Graph,
    values: Vec<Option<Value>>,
}

impl<'g> Frame<'g> {
    pub fn new(graph: &'g Graph, arguments: Vec<Value>) -> Self {
        let values = vec![None; graph.value_count()];
        let mut frame = Frame { graph, values };
        frame.define(graph.inputs().iter().map(|input| &input.value), arguments);
        frame
    }

    pub fn define<'a>(&mut self, ids: impl IntoIterator<Item = &'a ValueId>, values: Vec<Value>) {
        ids.into_iter().zip(values).for_each(|(id, value)| self.values[id.index()] = Some(value));
    }

    pub fn value(&self, id: ValueId) -> Value {
        self.values[id.index()].clone().expect("definitions come before uses")
    }

    pub fn operands(&self, node: &Node) -> Vec<Value> {
        node.operands.iter().map(|&id| self.value(id)).collect()
    }
}

impl Walker<'_> {
    /// Lowers the body of a loop or a branch.
    pub fn nested(&mut self, graph: &Graph, arguments: Vec<Value>) -> Result<Vec<Value>> {
        self.emitter.hosts.depth += 1;
        let results = self.region(graph, arguments);
        self.emitter.hosts.depth -= 1;
        results
    }

    fn region(&mut self, graph: &Graph, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let mut frame = Frame::new(graph, arguments);
        (0..graph.nodes().len()).try_for_each(|at| self.walk(&mut frame, at))?;
        Ok(graph.outputs().iter().map(|output| frame.value(output.value)).collect())
    }

    /// Lowers the node at this position.
    pub fn walk(&mut self, frame: &mut Frame, at: usize) -> Result<()> {
        let (graph, node) = (frame.graph, &frame.graph.nodes()[at]);
        self.monitor.report("lower", at, graph.nodes().len())?;
        let outer = std::mem::replace(&mut self.emitter.location, node.origin());
        self.emitter.hosts.forget_loads();
        let results = self.node(graph, node, frame.operands(node));
        frame.define(&node.results, results.map_err(|e| e.into_internal().or_at(&node.origin()))?);
        self.emitter.hosts.forget_loads();
        self.emitter.location = outer;
        Ok(())
    }

    fn node(&mut self, graph: &Graph, node: &Node, mut operands: Vec<Value>) -> Result<Vec<Value>> {
        let emitter = &mut self.emitter;
        let results = graph.types(&node.results);
        match &node.op {
            Op::Constant(tensor) => Ok(vec![emitter.hosts.add(
                "constant",
                tensor.ty(),
                Origin::Constant(tensor.clone()),
            )]),
            Op::Core(op) => {
                let action =
                    op.action(&graph.types(&node.operands), results[0], &emitter.location)?;
                Ok(vec![match action {
                    Action::Fill(number) => emitter.hosts.splat(results[0], number)?,
                    Action::View(op) => emitter.viewed(&operands[0], &[op])?,
                    Action::Assemble { fill, pieces } => {
                        let pieces: Vec<_> =
                            pieces.into_iter().map(|(i, ranges)| (&operands[i], ranges)).collect();
                        emitter.assemble(results[0], fill, &pieces)?
                    }
                    Action::Compute(task) => emitter.compute(&task, &operands)?,
                }])
            }
            Op::Chip(ChipOp::Offload) => Ok(vec![emitter.offload(&operands[0])?]),
            Op::Chip(ChipOp::Restore) => Ok(vec![emitter.restore(&operands[0])?]),
            &Op::Chip(ChipOp::Stash { stages, off_chip }) => {
                Ok(vec![emitter.stash(&operands[0], stages, off_chip)?])
            }
            &Op::Chip(ChipOp::Collective { op, .. }) => {
                Ok(vec![emitter.collective(op, &operands[0], results[0])?])
            }
            Op::Composite(_)
            | Op::Chip(_)
            | Op::CustomGradient { .. }
            | Op::RandomKey
            | Op::Objective
            | Op::Accumulate { .. } => {
                Err(Error::internal(format!("no pass has replaced {}", node.op.name())))
            }
            Op::Repeat(rounds) => self.repeat(rounds, &node.regions[0], operands, &results),
            Op::Call { function } => {
                emitter.step(Step::Call { function: function.clone() });
                emitter.hosts.enter(function);
                let results = self.region(&node.regions[0], operands)?;
                self.emitter.hosts.leave();
                self.emitter.step(Step::End);
                Ok(results)
            }
            Op::If => {
                operands.iter().for_each(|operand| emitter.stream_now(operand));
                let condition = emitter.flag(&operands.remove(0))?;
                let chosen = Boundary::new(emitter, &results);
                emitter.step(Step::If { condition });
                self.close(&node.regions[0], operands.clone(), &chosen, Step::Else)?;
                self.close(&node.regions[1], operands, &chosen, Step::End)?;
                Ok(chosen.values)
            }
            Op::Check { message } => {
                let condition = emitter.flag(&operands[0])?;
                emitter.step(Step::Check { condition, message: message.clone() });
                Ok(Vec::new())
            }
            Op::HostCall { function, .. } => {
                let argument = |value: &Value| Ok((value.ty.clone(), emitter.for_host(value)?));
                let arguments = operands.iter().map(argument).collect::<Result<_>>()?;
                let received = Boundary::new(emitter, &results);
                let results = results.into_iter().cloned().zip(received.variables).collect();
                emitter.step(Step::HostCall(HostCall {
                    function: function.clone(),
                    arguments,
                    results,
                }));
                Ok(received.values)
            }
            Op::VarUpdate => {
                let (target, value) = (operands[0].clone(), operands[1].clone());
                self.updates.push(Update {
                    input: node.operands[0],
                    target,
                    value,
                    location: node.origin(),
                });
                Ok(Vec::new())
            }
        }
    }

    /// Lowers a region, hands its results to the boundary, and ends it with `closing`.
    fn close(
        &mut self,
        region: &Graph,
        arguments: Vec<Value>,
        boundary: &Boundary,
        closing: Step,
    ) -> Result<()> {
        let results = self.nested(region, arguments)?;
        boundary.assign(&mut self.emitter, &results)?;
        self.emitter.step(closing);
        Ok(())
    }
}

/// The variables that a region's results go to. An empty result has none.
pub(crate) struct Boundary {
    variables: Vec<Option<VariableId>>,
    pub values: Vec<Value>,
}

impl Boundary {
    pub fn new(emitter: &mut Emitter, types: &[&TensorType]) -> Boundary {
        let slot = |&ty: &&TensorType| {
            let variable =
                (ty.elements() > 0).then(|| emitter.spread(ty, (0..ty.rank()).collect()));
            (
                variable,
                variable.map_or_else(|| Value::empty(ty), |variable| emitter.whole(variable)),
            )
        };
        let (variables, values) = types.iter().map(slot).unzip();
        Boundary { variables, values }
    }

    /// A boundary whose variables start as zeros.
    pub fn zeroed(emitter: &mut Emitter, types: &[&TensorType]) -> Result<Boundary> {
        let boundary = Boundary::new(emitter, types);
        let zeros = types.iter().map(|ty| emitter.hosts.splat(ty, Scalar::Int(0)));
        let zeros = zeros.collect::<Result<Vec<_>>>()?;
        boundary.assign(emitter, &zeros).map(|()| boundary)
    }

    /// Adds each of `values` to its variable, one at a time so that one sum is held at a time.
    pub fn add(&self, emitter: &mut Emitter, values: &[Value]) -> Result<()> {
        for ((variable, total), value) in self.variables.iter().zip(&self.values).zip(values) {
            if let Some(variable) = *variable {
                let sum = emitter.elementwise(BinaryOp::Add, total, value)?;
                emitter.assign(&[(variable, sum)])?;
            }
        }
        Ok(())
    }

    pub fn assign(&self, emitter: &mut Emitter, values: &[Value]) -> Result<()> {
        let pairs = self.variables.iter().zip(values);
        emitter.assign(
            &pairs.filter_map(|(to, value)| Some(((*to)?, value.clone()))).collect::<Vec<_>>(),
        )
    }
}
