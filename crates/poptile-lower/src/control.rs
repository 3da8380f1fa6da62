//! Walking a graph: its nodes, loops and branches.
//!
//! A loop's carried values and a branch's results live in variables of their own, whose layouts
//! are fixed at the boundary. Other operands are used inside the region where they lie.

use poptile_graph::{Error, Location, Monitor, Operation, Result, TensorType, ValueId};
use poptile_ipu::{Action as Step, HostCall, VariableId};
use poptile_ir::{Action, Graph, Node, Op};

use crate::emit::Emitter;
use crate::host::Origin;
use crate::schedule::schedule;
use crate::value::Value;

pub(crate) struct Walker<'a> {
    pub emitter: Emitter<'a>,
    pub monitor: &'a Monitor,
    pub updates: Vec<Update>,
}

/// A `VarUpdate`, which is carried out when the call ends.
pub(crate) struct Update {
    pub input: ValueId,
    pub target: Value,
    pub value: Value,
    pub location: Location,
}

impl Walker<'_> {
    pub fn region(&mut self, graph: &Graph, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let mut values: Vec<Option<Value>> = vec![None; graph.value_count()];
        let get = |values: &[Option<Value>], id: ValueId| {
            values[id.index()].clone().expect("the schedule puts definitions before uses")
        };
        for (input, argument) in graph.inputs().iter().zip(arguments) {
            values[input.value.index()] = Some(argument);
        }
        let outer = self.emitter.location.clone();
        for (done, position) in schedule(graph).into_iter().enumerate() {
            self.monitor.report("lower", done, graph.nodes().len())?;
            let node = &graph.nodes()[position];
            let operands = node.operands.iter().map(|&id| get(&values, id)).collect();
            self.emitter.location = node.origin();
            let results = self
                .node(graph, node, operands)
                .map_err(|e| e.into_internal().or_at(&node.origin()))?;
            for (id, value) in node.results.iter().zip(results) {
                values[id.index()] = Some(value);
            }
        }
        self.emitter.location = outer;
        Ok(graph.outputs().iter().map(|output| get(&values, output.value)).collect())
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
            Op::Composite(_) => {
                Err(Error::internal(format!("{} was not expanded", node.op.name())))
            }
            Op::Repeat(rounds) => self.repeat(rounds, &node.regions[0], operands, &results),
            Op::If => {
                operands.iter().for_each(|operand| emitter.stream_now(operand));
                let flag = emitter.copy(&operands.remove(0))?;
                let condition = emitter.held(&flag)?.variable;
                let chosen = Boundary::new(emitter, &results);
                emitter.step(Step::If { condition });
                self.close(&node.regions[0], operands.clone(), &chosen, Step::Else)?;
                self.close(&node.regions[1], operands, &chosen, Step::End)?;
                Ok(chosen.values)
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
        let results = self.region(region, arguments)?;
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

    pub fn assign(&self, emitter: &mut Emitter, values: &[Value]) -> Result<()> {
        let pairs = self.variables.iter().zip(values);
        emitter.assign(
            &pairs.filter_map(|(to, value)| Some(((*to)?, value.clone()))).collect::<Vec<_>>(),
        )
    }
}
