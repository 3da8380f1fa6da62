//! From graphs to blocks of steps.

mod kernels;

use std::collections::{HashMap, HashSet};

use poptile_graph::{Location, Operation, Result, Tensor, TensorType, View, invalid, unsupported};

use super::memory::{Memory, Slot};
use super::step::{Block, Packing, Step, Work};
use super::value::Value;
use crate::{Action, ChipOp, CoreOp, FloatControl, Graph, Node, Op};

#[derive(Default)]
pub(super) struct Scheduler {
    pub memory: Memory,
    pub control: FloatControl,
    pub packings: Vec<Packing>,
    /// The slot of each view of a resident slot that has been packed.
    pub packed: HashMap<(Slot, View), Slot>,
    pub is_parallel: bool,
    /// The slots that outlast a call: weights, constants and what is packed of them.
    pub resident: HashSet<Slot>,
    /// Those of the innermost block so far.
    steps: Vec<Step>,
    location: Location,
}

impl Scheduler {
    pub fn new(control: FloatControl) -> Scheduler {
        Scheduler { control, ..Scheduler::default() }
    }

    pub fn push(&mut self, work: Work) {
        self.steps.push(Step { work, location: self.location.clone(), frees: Vec::new() });
    }

    pub fn constant(&mut self, tensor: &Tensor) -> Value {
        let slot = self.memory.add_slot();
        self.memory.give(slot, tensor);
        self.resident.insert(slot);
        Value::contiguous(tensor.ty(), slot)
    }

    /// A value that a block is given, whose slot is added to `slots`.
    pub fn parameter(&mut self, ty: &TensorType, slots: &mut Vec<Slot>) -> Value {
        let slot = self.memory.add_slot();
        slots.push(slot);
        Value::contiguous(ty, slot)
    }

    /// The steps that `build` adds. It gives the block's parameters and results.
    pub fn block(
        &mut self,
        build: impl FnOnce(&mut Scheduler) -> Result<(Vec<Slot>, Vec<Value>)>,
    ) -> Result<Block> {
        let (first, outer) = (self.memory.next_slot(), std::mem::take(&mut self.steps));
        let (parameters, results) = build(self)?;
        let results: Vec<_> = results.iter().map(|value| self.whole(value)).collect();
        let mut steps = std::mem::replace(&mut self.steps, outer);

        let (mut later, mut captures) = (HashSet::new(), Vec::new());
        let mut last_read = |mut slots: Vec<Slot>| {
            slots.retain(|slot| !self.resident.contains(slot) && later.insert(*slot));
            captures.extend(slots.extract_if(.., |slot| *slot < first));
            slots
        };
        let frees = last_read(results.iter().map(|whole| whole.place.slot).collect());
        steps.iter_mut().rev().for_each(|step| step.frees = last_read(step.work.reads()));
        Ok(Block { parameters, steps, results, captures, frees })
    }

    /// Adds the steps of `graph`, and gives its outputs.
    pub fn graph(&mut self, graph: &Graph, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let mut values = vec![None; graph.value_count()];
        for (input, argument) in graph.inputs().iter().zip(arguments) {
            values[input.value.index()] = Some(argument);
        }
        let read = |values: &[Option<Value>], index: usize| {
            values[index].clone().expect("a value is defined before its uses")
        };
        for node in graph.nodes() {
            let operands = node.operands.iter().map(|v| read(&values, v.index())).collect();
            let outer = std::mem::replace(&mut self.location, node.origin());
            for (result, value) in node.results.iter().zip(self.node(graph, node, operands)?) {
                values[result.index()] = Some(value);
            }
            self.location = outer;
        }
        Ok(graph.outputs().iter().map(|output| read(&values, output.value.index())).collect())
    }

    fn node(&mut self, graph: &Graph, node: &Node, operands: Vec<Value>) -> Result<Vec<Value>> {
        let types = graph.types(&node.results);
        let mut slots = Vec::new();
        let mut given = |inner: &mut Scheduler| -> Vec<_> {
            types.iter().map(|ty| inner.parameter(ty, &mut slots)).collect()
        };
        let typed = |values: &[Value]| values.iter().map(|x| (x.slot, x.ty.clone())).collect();
        let (work, results) = match &node.op {
            Op::Constant(tensor) => return Ok(vec![self.constant(tensor)]),
            Op::Core(op) => return Ok(vec![self.core(graph, node, op, &operands)?]),
            Op::Composite(_) | Op::Call { .. } | Op::CustomGradient { .. } | Op::Objective => {
                unreachable!("{} has been expanded", node.op.name())
            }
            Op::RandomKey => return Err(invalid!("a graph that draws must be specialized first")),
            Op::Chip(ChipOp::Collective { .. }) => {
                return Err(unsupported!("replicas run on the tiles, not in `evaluate` mode"));
            }
            Op::Chip(_) | Op::Accumulate { count: 1 } => return Ok(operands),
            Op::Accumulate { .. } => {
                return Err(unsupported!(
                    "gradients accumulate on the tiles, not in `evaluate` mode"
                ));
            }
            Op::Check { message } => {
                let (condition, message) = (self.whole(&operands[0]), message.to_string());
                (Work::Check { condition, message }, Vec::new())
            }
            Op::VarUpdate => {
                let target = graph.as_input(node.operands[0]);
                let target = target.ok_or_else(|| invalid!("VarUpdate's target is no input"))?;
                (
                    Work::Update { name: target.name.clone(), value: self.whole(&operands[1]) },
                    Vec::new(),
                )
            }
            Op::HostCall { function, .. } => {
                let arguments = operands.iter().map(|value| self.whole(value)).collect();
                let (function, results) = (function.to_string(), given(self));
                (Work::HostCall { function, arguments, results: typed(&results) }, results)
            }
            Op::If => {
                let mut branch = |region: &Graph| {
                    self.block(|inner| {
                        Ok((Vec::new(), inner.graph(region, operands[1..].to_vec())?))
                    })
                };
                let branches = Box::new([branch(&node.regions[0])?, branch(&node.regions[1])?]);
                let (condition, results) = (self.whole(&operands[0]), given(self));
                (Work::If { condition, branches, results: slots }, results)
            }
            Op::Repeat(rounds) => {
                let carried = types.len() - rounds.stacked;
                let fixed = carried..operands.len() - rounds.scanned;
                let body = self.body(&node.regions[0], &operands, &fixed)?;
                let changing = operands[..fixed.start].iter().chain(&operands[fixed.end..]);
                let operands = changing.map(|value| self.whole(value)).collect();
                let (rounds, results) = (*rounds, given(self));
                (Work::Repeat { rounds, operands, body, results: typed(&results) }, results)
            }
            Op::While => {
                let (changing, inputs) = (&operands[..=types.len()], &operands[1..]);
                let body = self.body(&node.regions[0], inputs, &(types.len()..inputs.len()))?;
                let operands = changing.iter().map(|value| self.whole(value)).collect();
                let results = given(self);
                (Work::While { operands, body, results: slots }, results)
            }
        };
        self.push(work);
        Ok(results)
    }

    /// A loop's body, which reads the `fixed` ones of its operands where they lie.
    fn body(
        &mut self,
        region: &Graph,
        operands: &[Value],
        fixed: &std::ops::Range<usize>,
    ) -> Result<Box<Block>> {
        let block = self.block(|inner| {
            let (mut slots, mut arguments) = (Vec::new(), Vec::new());
            for (position, input) in region.inputs().iter().enumerate() {
                arguments.push(match fixed.contains(&position) {
                    true => operands[position].clone(),
                    false => inner.parameter(region.ty(input.value), &mut slots),
                });
            }
            Ok((slots, inner.graph(region, arguments)?))
        });
        block.map(Box::new)
    }

    pub fn core(
        &mut self,
        graph: &Graph,
        node: &Node,
        op: &CoreOp,
        operands: &[Value],
    ) -> Result<Value> {
        let ty = graph.ty(node.results[0]);
        match op.action(&graph.types(&node.operands), ty, &node.origin())? {
            Action::Fill(value) => self.splat(ty, value),
            Action::View(op) => self.viewed(&operands[0], &[op]),
            Action::Assemble { fill, pieces } => {
                let order = pieces.first().and_then(|(first, _)| operands[*first].order());
                let pieces = pieces.iter().map(|(i, ranges)| (&operands[*i], &ranges[..]));
                Ok(self.assemble(ty, order, fill, pieces))
            }
            Action::Compute(task) => self.compute(&task, operands),
        }
    }
}
