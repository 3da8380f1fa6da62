//! The inputs and outputs of a call, and when they are streamed.

use std::collections::BTreeSet;

use poptile_graph::{Error, InputKind, Location, Result, Scalar, TensorType, ValueId, ensure};
use poptile_ipu::{Link, Port, Rounds, VariableId};
use poptile_ir::counted::CountOutput;
use poptile_ir::{BinaryOp, Graph};
use poptile_passes::entries;

use super::sections::{Section, Sections};
use crate::chip::control::{Frame, Update, Walker};
use crate::chip::host_tensors::Origin;
use crate::chip::planner::ChipPlanner;
use crate::chip::value::Value;
use crate::options::{Options, OutputMode};
use crate::plan::{ChipPlan, Plan, Work};

/// One chip's plan so far.
pub(super) struct Chip<'a> {
    pub walker: Walker<'a>,
    pub frame: Frame<'a>,
    /// Its part in the next meeting.
    pub link: Link,
}

/// The batches of the inner loop, and those of the call.
#[derive(Clone, Copy)]
pub(super) struct Periods {
    pub inner: usize,
    pub batches: usize,
}

pub(super) struct Ports<'a> {
    graph: &'a Graph,
    options: &'a Options,
    periods: Periods,
    /// It has no chips yet.
    plan: Plan,
    outputs: Vec<Output>,
}

/// An output on its way to the host.
struct Output {
    id: ValueId,
    /// The first node of the section that computes it, and its chip.
    section: usize,
    ipu: usize,
    /// The batches from one stream to the next.
    period: usize,
    /// Its sum so far, if that is what the host gets and it is not empty.
    total: Option<VariableId>,
    /// What the inner loop has left of it.
    kept: Option<Value>,
}

impl<'a> Ports<'a> {
    pub fn new(
        graph: &'a Graph,
        options: &'a Options,
        periods: Periods,
        mut sharded: Vec<Port>,
    ) -> Result<Self> {
        let replicas = options.purpose.replication.replicas;
        let input_group = options.input_group;
        let parts = periods.batches * replicas.div_ceil(input_group.size);
        let port = |input: &poptile_graph::Input| {
            Ok(Port::new(&input.name, joined(graph.ty(input.value), parts)?))
        };
        let groups = &options.purpose.weight_groups;
        for input in graph.inputs() {
            if let Some(group) = groups.get(&input.name) {
                sharded.push(Port::new(
                    &input.name,
                    stacked(graph.ty(input.value), replicas / group.size),
                ));
            }
        }
        // The optimizer's state, which is called `poptile.KEY.PARAMETER`, goes with its parameter.
        let group = |Port { name, .. }: &Port| {
            let of_state = name.strip_prefix("poptile.").and_then(|rest| rest.split_once('.'));
            Some((name.clone(), *groups.get(of_state.map_or(&**name, |(_, owner)| owner))?))
        };
        let plan = Plan {
            weight_groups: sharded.iter().filter_map(group).collect(),
            inputs: graph.data_inputs().map(port).collect::<Result<_>>()?,
            input_group,
            has_synthetic_data: options.synthetic_data,
            replicas,
            sharded,
            ..Plan::default()
        };
        Ok(Ports { graph, options, periods, plan, outputs: Vec::new() })
    }

    /// Gives a chip these inputs of the graph. It holds only those that it comes to read.
    pub fn define(&self, chip: &mut Chip, inputs: BTreeSet<ValueId>, off_chip: &BTreeSet<String>) {
        let data = Vec::from_iter(self.graph.data_inputs().map(|input| input.value));
        for input in inputs.into_iter().filter_map(|value| self.graph.as_input(value)) {
            let origin = match input.kind {
                InputKind::Data => Origin::Input(data.partition_point(|&it| it < input.value)),
                _ if off_chip.contains(&input.name) => Origin::Remote(None),
                _ => Origin::Weight,
            };
            let tensors = &mut chip.walker.planner.host_tensors;
            let value = tensors.add(&input.name, self.graph.ty(input.value), origin);
            chip.frame.define([&input.value], vec![value]);
        }
    }

    /// Adds the ports of these `sections`, which are those of the `entry` if there is one.
    pub fn add_outputs(
        &mut self,
        sections: &Sections,
        entry: Option<&str>,
        chips: &mut [Chip],
    ) -> Result<()> {
        let (Periods { inner, batches }, options) = (self.periods, self.options);
        let outputs = self.graph.outputs().iter().enumerate();
        for (position, output) in
            outputs.filter(|(_, it)| entries::owner(it) == entry || entry.is_none())
        {
            let anchor =
                (position + options.anchor_modes.len()).checked_sub(self.graph.outputs().len());
            let mode = anchor.and_then(|i| options.anchor_modes[i]).unwrap_or(options.output_mode);
            let is_count = output.name.as_deref().and_then(CountOutput::named).is_some();
            ensure!(
                !is_count || mode != OutputMode::Sum,
                "an output whose shape depends on data cannot be summed over the batches of a call"
            );
            let wanted = match mode {
                OutputMode::All => 1,
                OutputMode::Final | OutputMode::Sum => batches,
                OutputMode::Every(period) => period,
            };
            ensure!(
                batches.is_multiple_of(wanted),
                "the output period {wanted} does not divide {batches} device iterations"
            );
            let [short, long] = [wanted.min(inner), wanted.max(inner)];
            ensure!(
                long.is_multiple_of(short),
                "of the output period and the gradient accumulation, one must divide the other, \
                 but {short} does not divide {long}"
            );
            let (id, ty, section) =
                (output.value, self.graph.ty(output.value), sections.holding(output.value));
            let computed = if section.is_update { inner } else { 1 };
            let period = wanted.max(computed);
            self.add_port(output.name.clone().unwrap_or_else(|| position.to_string()), ty, period)?;
            let planner = &mut chips[section.ipu].walker.planner;
            planner.location = outside();
            let is_summed = mode == OutputMode::Sum && period > computed;
            let total = if is_summed { planner.spread(ty) } else { None };
            if let Some(total) = total {
                let zeros = planner.host_tensors.splat(ty, Scalar::Int(0))?;
                planner.assign(&[(total, zeros)])?;
            }
            let (section, ipu) = (section.nodes.start, section.ipu);
            self.outputs.push(Output { id, section, ipu, period, total, kept: None });
        }
        Ok(())
    }

    /// Streams the outputs of a section that has just ended, or keeps them until its loop does.
    pub fn take(&mut self, section: &Section, chip: &mut Chip) -> Result<()> {
        let (Periods { inner, batches }, planner) = (self.periods, &mut chip.walker.planner);
        let outputs = self.outputs.iter_mut().enumerate();
        for (position, output) in
            outputs.filter(|(_, output)| output.section == section.nodes.start)
        {
            planner.location = outside();
            let mut value = chip.frame.value(output.id);
            if let Some(total) = output.total {
                let sum = planner.elementwise(BinaryOp::Add, &planner.whole(total), &value)?;
                planner.assign(&[(total, sum)])?;
                value = planner.whole(total);
            }
            if section.is_update || inner == 1 {
                stream_out(planner, position, &value, output.period / inner, batches / inner)?;
            } else if output.period < inner {
                stream_out(planner, position, &value, output.period, inner)?;
            } else if output.total.is_some() || value.ty.elements() == 0 {
                output.kept = Some(value);
            } else if planner.stage.is_some() {
                output.kept = Some(planner.kept(&value)?);
            } else {
                // It must outlast the updates of weights.
                output.kept = Some(planner.owned(&value)?);
            }
        }
        Ok(())
    }

    /// Streams what the inner loop has left.
    pub fn stream_kept(&mut self, chips: &mut [Chip]) -> Result<()> {
        let Periods { inner, batches } = self.periods;
        for (position, output) in self.outputs.iter_mut().enumerate() {
            let Some(value) = output.kept.take() else { continue };
            let planner = &mut chips[output.ipu].walker.planner;
            planner.location = outside();
            stream_out(planner, position, &value, output.period / inner, batches / inner)?;
        }
        Ok(())
    }

    /// Sends the new value of each input back to the host, and gives the updates of weights.
    pub fn stream_updated(
        &mut self,
        planner: &mut ChipPlanner,
        all: Vec<Update>,
    ) -> Result<Vec<Update>> {
        let (data, mut weights): (Vec<_>, _) = (self.graph.data_inputs().collect(), Vec::new());
        for update in all {
            let Some(position) = data.iter().position(|input| input.value == update.input) else {
                weights.push(update);
                continue;
            };
            if self.plan.input_group.size > 1 {
                let why = "the model cannot change an input in place that several replicas share";
                return Err(Error::unsupported(why).at(&update.location));
            }
            planner.location = update.location;
            self.plan.updated_inputs.push(position);
            self.add_port(data[position].name.clone(), &update.value.ty, 1)?;
            stream_out(planner, self.plan.outputs.len() - 1, &update.value, 1, 1)?;
        }
        Ok(weights)
    }

    pub fn finish(self, chips: Vec<ChipPlan>) -> Plan {
        Plan { chips, ..self.plan }
    }

    fn add_port(&mut self, name: String, ty: &TensorType, period: usize) -> Result<()> {
        let parts = self.periods.batches / period * self.plan.replicas;
        self.plan.outputs.push(Port::new(name, joined(ty, parts)?));
        Ok(())
    }
}

fn outside() -> Location {
    Location::default().within("Output")
}

fn stacked(ty: &TensorType, count: usize) -> TensorType {
    TensorType::new(ty.dtype, [&[count], &ty.shape[..]].concat())
}

/// The type of `parts` tensors joined on axis 0. Scalars make a vector.
fn joined(part: &TensorType, parts: usize) -> Result<TensorType> {
    let mut ty = part.clone();
    match ty.shape.first_mut() {
        Some(first) => *first = first.saturating_mul(parts),
        None => ty.shape.extend((parts > 1).then_some(parts)),
    }
    ty.check_limits().map(|()| ty)
}

/// Streams `value` in the last of each `period` of the innermost loop's `rounds`.
fn stream_out(
    planner: &mut ChipPlanner,
    output: usize,
    value: &Value,
    period: usize,
    rounds: usize,
) -> Result<()> {
    let Some(transfer) = planner.for_host(value)? else { return Ok(()) };
    let open = (period > 1).then(|| planner.open());
    planner.stream_out(output, transfer);
    if let Some(open) = open {
        let (first, count) = (planner.stage.unwrap_or(0) + period - 1, rounds / period);
        let rounds = Rounds { first, step: if count > 1 { period } else { 1 }, count };
        planner.close(open, |body| Work::When { rounds, body });
    }
    Ok(())
}
