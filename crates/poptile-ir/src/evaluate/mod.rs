//! The whole-tensor evaluator.
//!
//! It runs the simulator's kernels with no tiles. It serves constant folding, the prepare graph,
//! checks of passes and of the lowering, and users who only want numbers. Shapes are static, so
//! views are resolved and kernels planned once, and a call only goes through a list of steps.

mod memory;
mod run;
mod schedule;
mod slabs;
mod step;
mod value;

use std::collections::BTreeMap;

use poptile_graph::{
    HostFunctions, InputKind, Monitor, Result, Tensor, TensorType, Weights, ensure, invalid,
};

use self::memory::{Memory, Slot};
use self::run::Run;
use self::schedule::Scheduler;
use self::step::{Block, Packing};
use crate::{CoreOp, FloatControl, FloatState, Graph, Node, expand};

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
    Evaluator::new(graph, weights, floats.control)?.call(inputs, host, floats, monitor)
}

/// The result of one core op of `graph` on `operands`. Any floating-point exception is an error.
pub fn evaluate_core(
    graph: &Graph,
    node: &Node,
    op: &CoreOp,
    operands: &[&Tensor],
) -> Result<Tensor> {
    let floats = &mut FloatState::new(FloatControl { traps: true, ..FloatControl::default() });
    let mut scheduler = Scheduler::new(floats.control);
    let operands: Vec<_> = operands.iter().map(|tensor| scheduler.constant(tensor)).collect();
    let block =
        scheduler.block(|inner| Ok((Vec::new(), vec![inner.core(graph, node, op, &operands)?])))?;
    let (memory, host, monitor) = (&mut scheduler.memory, &Default::default(), &Default::default());
    Ok(Run { memory, host, floats, monitor, updates: Vec::new() }.block(&block, [])?.remove(0))
}

/// A graph with its weights, ready for many calls.
pub struct Evaluator {
    main: Block,
    inputs: Vec<(String, TensorType)>,
    weights: BTreeMap<String, (Slot, Tensor)>,
    /// What is done at each change of a weight, rather than in each call.
    packings: Vec<Packing>,
    memory: Memory,
    /// Whether any step is worth several threads.
    is_parallel: bool,
}

impl Evaluator {
    /// Plans `graph` for calls under `control`.
    pub fn new(graph: &Graph, weights: &Weights, control: FloatControl) -> Result<Evaluator> {
        let graph = &expand(graph)?;
        let (mut inputs, mut resident) = (Vec::new(), BTreeMap::new());
        let mut scheduler = Scheduler::new(control);
        let main = scheduler.block(|scheduler| {
            let (mut slots, mut arguments) = (Vec::new(), Vec::new());
            for input in graph.inputs() {
                let (name, ty) = (&input.name, graph.ty(input.value));
                arguments.push(if input.kind == InputKind::Data {
                    inputs.push((name.clone(), ty.clone()));
                    scheduler.parameter(ty, &mut slots)
                } else {
                    let given = weights.get(name);
                    let given = given.ok_or_else(|| invalid!("the weight `{name}` is missing"))?;
                    ensure_type(name, ty, given)?;
                    let value = scheduler.constant(given);
                    resident.insert(name.clone(), (value.slot, given.clone()));
                    value
                });
            }
            Ok((slots, scheduler.graph(graph, arguments)?))
        })?;
        let Scheduler { mut memory, packings, is_parallel, .. } = scheduler;
        packings.iter().try_for_each(|packing| packing.run(&mut memory))?;
        Ok(Evaluator { main, inputs, weights: resident, packings, memory, is_parallel })
    }

    /// The value of a weight, if the graph has it.
    pub fn weight(&self, name: &str) -> Option<&Tensor> {
        self.weights.get(name).map(|(_, tensor)| tensor)
    }

    /// Replaces those of `weights` that the graph has.
    pub fn set_weights(&mut self, weights: Weights) -> Result<()> {
        let mut changed = Vec::new();
        for (name, new) in weights {
            let Some((slot, old)) = self.weights.get_mut(&name) else { continue };
            ensure_type(&name, old.ty(), &new)?;
            self.memory.give(*slot, &new);
            changed.push(*slot);
            *old = new;
        }
        changed.sort_unstable();
        let is_stale = |packing: &&Packing| changed.binary_search(&packing.from.slot).is_ok();
        self.packings.iter().filter(is_stale).try_for_each(|packing| packing.run(&mut self.memory))
    }

    /// One call. It changes no weight: that is for the caller to do with the updates.
    pub fn call(
        &mut self,
        inputs: &[Tensor],
        host: &HostFunctions,
        floats: &mut FloatState,
        monitor: &Monitor,
    ) -> Result<Evaluation> {
        let (wanted, given) = (self.inputs.len(), inputs.len());
        ensure!(wanted == given, "the graph takes {wanted} inputs, but got {given}");
        for ((name, ty), given) in self.inputs.iter().zip(inputs) {
            ensure_type(name, ty, given)?;
        }
        let mut run = Run { memory: &mut self.memory, host, floats, monitor, updates: Vec::new() };
        let mut work = || run.block(&self.main, inputs.iter().cloned());
        // It moves to a thread of the pool once, rather than at every step.
        let outputs = if self.is_parallel { rayon::scope(|_| work()) } else { work() }?;
        Ok(Evaluation { outputs, updates: run.updates })
    }
}

fn ensure_type(name: &str, ty: &TensorType, given: &Tensor) -> Result<()> {
    ensure!(given.ty() == ty, "`{name}` must be {ty}, but is {}", given.ty());
    Ok(())
}
