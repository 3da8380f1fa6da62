//! Walking a graph: its nodes, loops, branches and calls.
//!
//! A loop's carried values and a branch's results live in variables of their own, whose layouts
//! are fixed before the region. Other operands are used inside the region where they lie.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::rc::Rc;

use poptile_graph::{
    Error, Location, Monitor, Operation, Range, Result, TensorType, ValueId, ViewOp,
};
use poptile_ipu::{HostCall, StepKind, VariableId};
use poptile_ir::{Action, ChipOp, CoreOp, Graph, Node, Op};

use super::host_tensors::Origin;
use super::planner::ChipPlanner;
use super::value::{Storage, Value};
use super::weight_readers::WeightReaders;
use crate::plan::Work;

pub(crate) struct Walker<'a> {
    pub planner: ChipPlanner<'a>,
    pub monitor: &'a Monitor,
    pub weight_readers: &'a WeightReaders,
    pub updates: Vec<Update>,
}

/// A `VarUpdate`, which is carried out when its batch, stage or update ends.
pub(crate) struct Update {
    pub input: ValueId,
    pub target: Value,
    pub value: Value,
    pub location: Location,
}

/// A graph that is being planned.
#[derive(Clone)]
pub(crate) struct Frame<'g> {
    pub graph: &'g Graph,
    values: HashMap<ValueId, Value>,
    /// For each value, the positions of the nodes that read it. All chips share this.
    users: Rc<OnceCell<Vec<Vec<usize>>>>,
}

impl<'g> Frame<'g> {
    pub fn new(graph: &'g Graph, arguments: Vec<Value>) -> Self {
        let mut frame = Frame { graph, values: HashMap::new(), users: Rc::default() };
        frame.define(graph.inputs().iter().map(|input| &input.value), arguments);
        frame
    }

    pub fn define<'a>(&mut self, ids: impl IntoIterator<Item = &'a ValueId>, values: Vec<Value>) {
        self.values.extend(ids.into_iter().copied().zip(values));
    }

    pub fn value(&self, id: ValueId) -> Value {
        self.planned(id).expect("definitions come before uses").clone()
    }

    pub fn planned(&self, id: ValueId) -> Option<&Value> {
        self.values.get(&id)
    }

    /// The positions of the nodes that read a value.
    pub fn users(&self, id: ValueId) -> &[usize] {
        let all = self.users.get_or_init(|| {
            let mut all = vec![Vec::new(); self.graph.value_count()];
            for (at, node) in self.graph.nodes().iter().enumerate() {
                node.operands.iter().for_each(|operand| all[operand.index()].push(at));
            }
            all
        });
        &all[id.index()]
    }
}

impl Walker<'_> {
    /// Does `plan` within a loop's body or one side of a branch.
    pub(super) fn nested<T>(&mut self, plan: impl FnOnce(&mut Self) -> T) -> T {
        self.planner.host_tensors.depth += 1;
        let results = plan(self);
        self.planner.host_tensors.depth -= 1;
        results
    }

    fn region(&mut self, graph: &Graph, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let mut frame = Frame::new(graph, arguments);
        (0..graph.nodes().len()).try_for_each(|at| self.walk(&mut frame, at))?;
        Ok(graph.outputs().iter().map(|output| frame.value(output.value)).collect())
    }

    /// Plans the node at this position.
    pub fn walk(&mut self, frame: &mut Frame, at: usize) -> Result<()> {
        let (graph, node) = (frame.graph, &frame.graph.nodes()[at]);
        self.monitor.report("lower", at, graph.nodes().len())?;
        let outer = std::mem::replace(&mut self.planner.location, node.origin());
        self.planner.host_tensors.forget_loads();
        let operands = node.operands.iter().map(|&id| frame.value(id)).collect();
        let results = self.node(frame, node, operands);
        frame.define(&node.results, results.map_err(|e| e.into_internal().or_at(&node.origin()))?);
        self.planner.host_tensors.forget_loads();
        self.planner.location = outer;
        Ok(())
    }

    fn node(&mut self, frame: &Frame, node: &Node, mut operands: Vec<Value>) -> Result<Vec<Value>> {
        let (graph, planner) = (frame.graph, &mut self.planner);
        let results = graph.types(&node.results);
        match &node.op {
            Op::Constant(tensor) => Ok(vec![planner.host_tensors.add(
                "constant",
                tensor.ty(),
                Origin::Constant(tensor.clone()),
            )]),
            Op::Core(op) => {
                let action =
                    op.action(&graph.types(&node.operands), results[0], &planner.location)?;
                Ok(vec![match action {
                    Action::Fill(number) => planner.host_tensors.splat(results[0], number)?,
                    Action::View(op) => {
                        let run = match &op {
                            ViewOp::Slice(ranges) => planner.run_of(&operands[0], ranges),
                            _ => None,
                        };
                        run.map_or_else(|| planner.viewed(&operands[0], &[op]), Ok)?
                    }
                    Action::Assemble { fill, pieces } => {
                        let pieces: Vec<_> =
                            pieces.into_iter().map(|(i, ranges)| (&operands[i], ranges)).collect();
                        match self.updates_in_runs(frame, node, &pieces) {
                            Some(updates) => {
                                self.updates.extend(updates);
                                Value::empty(results[0])
                            }
                            None => self.planner.assemble(results[0], fill, &pieces)?,
                        }
                    }
                    Action::Compute(task) => {
                        let readers = self.readers(frame, node, &task, &operands)?;
                        self.planner.compute(&task, &operands, readers)?
                    }
                }])
            }
            Op::Chip(ChipOp::Offload) => Ok(vec![planner.offload(&operands[0])?]),
            Op::Chip(ChipOp::Restore) => Ok(vec![planner.restore(&operands[0])?]),
            &Op::Chip(ChipOp::Stash { stages, off_chip }) => {
                Ok(vec![planner.stash(&operands[0], stages, off_chip)?])
            }
            &Op::Chip(ChipOp::Collective { op, replicas }) => {
                planner.collective(op, replicas, &operands, &results)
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
            Op::While => self.repeat_while(&node.regions[0], operands),
            Op::Call { function } => {
                let open = planner.open();
                planner.host_tensors.enter(function);
                let results = self.region(&node.regions[0], operands)?;
                self.planner.host_tensors.leave();
                self.planner.close(open, |body| Work::Call { function: function.clone(), body });
                Ok(results)
            }
            Op::If => {
                operands.iter().for_each(|operand| planner.stream_now(operand));
                let condition = planner.copy_to_variable(&operands.remove(0))?;
                let chosen = RegionResults::new(planner, &results);
                let open = planner.open();
                let results = self.nested(|it| it.region(&node.regions[0], operands.clone()))?;
                chosen.assign(&mut self.planner, &results)?;
                let then = std::mem::take(&mut self.planner.chip.ops);
                let results = self.nested(|it| it.region(&node.regions[1], operands))?;
                chosen.assign(&mut self.planner, &results)?;
                self.planner.close(open, |otherwise| Work::If { condition, then, otherwise });
                Ok(chosen.values)
            }
            Op::Check { message } => {
                let condition = planner.copy_to_variable(&operands[0])?;
                planner.step(StepKind::Check { condition, message: message.clone() });
                Ok(Vec::new())
            }
            Op::HostCall { function, .. } => {
                let argument = |value: &Value| Ok((value.ty.clone(), planner.for_host(value)?));
                let arguments = operands.iter().map(argument).collect::<Result<_>>()?;
                let received = RegionResults::new(planner, &results);
                let results = results.into_iter().cloned().zip(received.variables).collect();
                planner.step(StepKind::HostCall(HostCall {
                    function: function.clone(),
                    arguments,
                    results,
                }));
                Ok(received.values)
            }
            // Its runs have updates of their own.
            Op::VarUpdate
                if matches!(operands[1].storage, Storage::Nowhere)
                    && operands[1].ty.elements() > 0 =>
            {
                Ok(Vec::new())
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

    /// If `node` joins `pieces` only for them to update a weight of streaming memory, the update of a
    /// run of that weight by each.
    fn updates_in_runs(
        &mut self,
        frame: &Frame,
        node: &Node,
        pieces: &[(&Value, Vec<Range>)],
    ) -> Option<Vec<Update>> {
        let (Op::Core(CoreOp::Concat { .. }), &[user]) = (&node.op, frame.users(node.results[0]))
        else {
            return None;
        };
        let user = Some(&frame.graph.nodes()[user]).filter(|user| user.op == Op::VarUpdate)?;
        if frame.graph.outputs().iter().any(|output| output.value == node.results[0]) {
            return None;
        }
        let (input, weight) = (user.operands[0], frame.value(user.operands[0]));
        let update = |(value, ranges): &(&Value, Vec<Range>)| {
            let target = self.planner.run_of(&weight, ranges)?;
            Some(Update { input, target, value: (*value).clone(), location: user.origin() })
        };
        pieces.iter().map(update).collect()
    }
}

/// The variables that a region's results go to. An empty result has none.
pub(super) struct RegionResults {
    pub variables: Vec<Option<VariableId>>,
    pub values: Vec<Value>,
}

impl RegionResults {
    pub fn new(planner: &mut ChipPlanner, types: &[&TensorType]) -> RegionResults {
        let slot = |&ty: &&TensorType| {
            let variable = planner.spread(ty);
            (variable, planner.whole_or_empty(variable, ty))
        };
        let (variables, values) = types.iter().map(slot).unzip();
        RegionResults { variables, values }
    }

    pub fn assign(&self, planner: &mut ChipPlanner, values: &[Value]) -> Result<()> {
        let pairs = self.variables.iter().zip(values);
        planner.assign(
            &pairs.filter_map(|(to, value)| Some(((*to)?, value.clone()))).collect::<Vec<_>>(),
        )
    }
}
