//! Turning each op of a plan into steps.

use std::collections::HashSet;

use poptile_graph::text::Namer;
use poptile_graph::{Location, Result};
use poptile_ipu::{
    Compute, Contents, Program, Step, StepKind, System, Target, Variable, VariableId,
};
use poptile_plan::{ChipPlan, KernelCall, Plan, PlannedOp, Work, name_stem};

use crate::fuse::fuse;
use crate::in_place::write_in_place;
use crate::prefetch::prefetch_loads;
use crate::updates::insert_stores;

/// The plan's tile programs, without addresses.
pub(crate) fn emit(plan: Plan) -> Result<System> {
    let _span = tracing::debug_span!("pass", name = "lower").entered();
    let Plan { inputs, input_group, has_synthetic_data, outputs, updated_inputs, .. } = plan;
    let program = |ChipPlan { target, io_tiles, variables, remotes, ops }| {
        let mut namer = Namer::default();
        variables.iter().for_each(|variable: &Variable| drop(namer.fresh(&variable.name)));
        let mut emitter = Emitter { target: &target, variables, namer, waiting: HashSet::new() };
        let (mut steps, variables) = (emitter.steps(ops)?, emitter.variables);
        write_in_place(&mut steps, &variables, &emitter.waiting);
        let mut program = Program { target, io_tiles, variables, remotes, steps };
        prefetch_loads(&mut program);
        Ok(program)
    };
    Ok(System {
        inputs,
        input_group,
        has_synthetic_data,
        outputs,
        updated_inputs,
        replicas: plan.replicas,
        sharded: plan.sharded,
        weight_groups: plan.weight_groups,
        chips: plan.chips.into_iter().map(program).collect::<Result<_>>()?,
    })
}

struct Emitter<'a> {
    target: &'a Target,
    /// Those of the plan, and then the copies of operands.
    variables: Vec<Variable>,
    namer: Namer,
    /// The weights whose stores may not move.
    waiting: HashSet<VariableId>,
}

impl Emitter<'_> {
    fn steps(&mut self, ops: Vec<PlannedOp>) -> Result<Vec<Step>> {
        // For each op so far, the position of its first step.
        let (mut steps, mut starts) = (Vec::new(), Vec::new());
        for PlannedOp { work, location } in ops {
            starts.push(steps.len());
            let kind = match work {
                Work::Kernel(call) => self.kernel(call, &location, &mut steps)?,
                Work::Step(kind) => kind,
                Work::Update { stores, earliest } => {
                    let waiting = stores.iter().filter(|_| earliest.is_none());
                    self.waiting.extend(waiting.flat_map(|store| store.kind.writes()));
                    let earliest = earliest.map_or(steps.len(), |op| starts[op]);
                    insert_stores(&mut steps, stores, earliest, &self.variables, self.target);
                    continue;
                }
                Work::Repeat { count, body } => StepKind::Repeat { count, body: self.steps(body)? },
                Work::While { condition, body } => {
                    StepKind::While { condition, body: self.steps(body)? }
                }
                Work::When { rounds, body } => StepKind::When { rounds, body: self.steps(body)? },
                Work::Entry { name, body } => StepKind::Entry { name, body: self.steps(body)? },
                Work::Call { function, body } => {
                    StepKind::Call { function, body: self.steps(body)? }
                }
                Work::If { condition, then, otherwise } => StepKind::If {
                    condition,
                    then: self.steps(then)?,
                    otherwise: self.steps(otherwise)?,
                },
            };
            steps.push(Step { kind, location });
        }
        Ok(steps)
    }

    /// The compute step. If operands are not where its split needs them, `steps` gets an exchange.
    fn kernel(
        &mut self,
        call: KernelCall,
        location: &Location,
        steps: &mut Vec<Step>,
    ) -> Result<StepKind> {
        let needs = call.needs(&self.variables)?;
        let KernelCall { kernel, split, operands, output, accumulates, .. } = call;
        let (mut inputs, mut deliveries) = (Vec::new(), Vec::new());
        for (position, (operand, (ty, layout))) in operands.into_iter().zip(needs).enumerate() {
            if operand.is_in_place(&self.variables, &ty, &layout) {
                inputs.push(operand.variable);
                continue;
            }
            let to = VariableId(self.variables.len());
            deliveries.push(operand.delivery(to, &ty));
            let name = self.namer.fresh(&format!("{}.in{position}", name_stem(location)));
            let (contents, location) = (Contents::Temporary, location.clone());
            self.variables.push(Variable { name, ty, layout, address: 0, contents, location });
            inputs.push(to);
        }
        inputs.extend(accumulates.then_some(output));
        let mut compute = Compute { kernel, split, inputs, output, is_fused: false };
        compute.is_fused = fuse(steps, &compute, &mut deliveries, location);
        if !deliveries.is_empty() {
            steps.push(Step { kind: StepKind::Exchange(deliveries), location: location.clone() });
        }
        Ok(StepKind::Compute(compute))
    }
}
