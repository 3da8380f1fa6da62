//! One call of the program: its ports, its batches, and the updates that end each.
//!
//! A call runs the graph on several batches: the device iterations, times those over which
//! gradients accumulate. Each streams in its own part of every input, so tile memory does not grow
//! with them. Whatever happens once in so many batches gets a loop of that many, and these nest.

use poptile_graph::{InputKind, Location, Monitor, Result, TensorType, ValueId, ensure, invalid};
use poptile_ipu::{Action as Step, Port, Program};
use poptile_ir::{Graph, Op};

use crate::control::{Boundary, Frame, Update, Walker};
use crate::emit::Emitter;
use crate::host::Origin;
use crate::value::{Storage, Value};
use crate::{Options, OutputMode};

/// An output on its way to the host. Periods are counted in batches.
struct Output {
    id: ValueId,
    /// How often it is computed.
    computed: usize,
    /// How often it is streamed.
    streamed: usize,
    /// Its sum so far, if that is what the host gets.
    total: Option<Boundary>,
    latest: Option<Value>,
}

pub(crate) fn lower_call(graph: &Graph, options: &Options, monitor: &Monitor) -> Result<Program> {
    let accumulate = graph.nodes().iter().enumerate().find_map(|(position, node)| match node.op {
        Op::Accumulate { count } => Some((position, count)),
        _ => None,
    });
    let (boundary, accumulation) = accumulate.unwrap_or((usize::MAX, 1));
    let batches = options.iterations.get().checked_mul(accumulation);
    let batches = batches.ok_or_else(|| invalid!("a call has too many batches"))?;

    let mut emitter = Emitter::new(options);
    let mut frame = Frame::new(graph, inputs(&mut emitter, graph, batches)?);
    let outside = Location::default().within("Output");
    emitter.location = outside.clone();
    let is_after = |id| graph.producer_index(id).is_some_and(|position| position > boundary);
    let computed = |id| if is_after(id) { accumulation } else { 1 };
    let mut outputs = outputs(&mut emitter, graph, options, batches, computed)?;
    let periods =
        periods(outputs.iter().map(|output| output.streamed).chain([accumulation]), batches)?;

    let mut sums = None;
    for pair in periods.windows(2).rev() {
        if let Some(node) = graph.nodes().get(boundary).filter(|_| pair[1] == accumulation) {
            sums = Some((node, Boundary::zeroed(&mut emitter, &graph.types(&node.results))?));
        }
        emitter.step(Step::Repeat { count: pair[1] / pair[0] });
    }
    let mut walker = Walker { emitter, monitor, updates: Vec::new() };
    for period in periods {
        walker.emitter.location = outside.clone();
        if period > 1 {
            walker.emitter.step(Step::End);
        }
        if period == 1 || period == accumulation {
            walker.walk(&mut frame)?;
        }
        let emitter = &mut walker.emitter;
        if let Some((node, sums)) = sums.take() {
            emitter.location = node.origin();
            sums.add(emitter, &frame.operands(node))?;
            frame.define(&node.results, sums.values);
            emitter.location = outside.clone();
        }
        for (position, output) in outputs.iter_mut().enumerate() {
            if output.computed == period {
                output.take(emitter, frame.value(output.id))?;
            }
            if let Some(value) = output.latest.as_ref().filter(|_| output.streamed == period) {
                stream_out(emitter, position, value)?;
            }
        }
        update(emitter, graph, std::mem::take(&mut walker.updates), batches)?;
    }
    Ok(walker.emitter.program)
}

fn outputs(
    emitter: &mut Emitter,
    graph: &Graph,
    options: &Options,
    batches: usize,
    computed: impl Fn(ValueId) -> usize,
) -> Result<Vec<Output>> {
    let mut outputs = Vec::new();
    for (position, output) in graph.outputs().iter().enumerate() {
        let own_mode =
            (position + options.last_output_modes.len()).checked_sub(graph.outputs().len());
        let mode =
            own_mode.and_then(|i| options.last_output_modes[i]).unwrap_or(options.output_mode);
        let period = match mode {
            OutputMode::All => 1,
            OutputMode::Final | OutputMode::Sum => batches,
            OutputMode::Every(period) => period,
        };
        ensure!(
            batches.is_multiple_of(period),
            "the output period {period} does not divide {batches} device iterations"
        );
        let (id, computed, ty) = (output.value, computed(output.value), graph.ty(output.value));
        let streamed = period.max(computed);
        let name = output.name.clone().unwrap_or_else(|| position.to_string());
        emitter.program.outputs.push(Port::new(name, joined(ty, batches / streamed)?));
        let is_summed = mode == OutputMode::Sum && streamed > computed;
        let total = is_summed.then(|| Boundary::zeroed(emitter, &[ty])).transpose()?;
        outputs.push(Output { id, computed, streamed, total, latest: None });
    }
    Ok(outputs)
}

/// The distinct periods from 1 to `batches`, each of which must divide the next.
fn periods(wanted: impl Iterator<Item = usize>, batches: usize) -> Result<Vec<usize>> {
    let mut periods: Vec<_> = wanted.chain([1, batches]).collect();
    periods.sort_unstable();
    periods.dedup();
    for pair in periods.windows(2) {
        let [short, long] = [pair[0], pair[1]];
        ensure!(
            long.is_multiple_of(short),
            "of the output periods and the gradient accumulation, each must divide the longer \
             ones, but {short} does not divide {long}"
        );
    }
    Ok(periods)
}

impl Output {
    /// Notes the value of this batch. One that is streamed later must outlast the updates of
    /// weights, so it is put in a temporary variable.
    fn take(&mut self, emitter: &mut Emitter, mut value: Value) -> Result<()> {
        if let Some(total) = &self.total {
            total.add(emitter, &[value])?;
            value = total.values[0].clone();
        } else if self.streamed > self.computed && value.ty.elements() > 0 {
            let held = emitter.held(&value)?;
            if emitter.program[held.variable].is_resident() {
                value = emitter.copy(&value)?;
            } else {
                value.storage = Storage::Tiles(held);
            }
        }
        self.latest = Some(value);
        Ok(())
    }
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

fn inputs(emitter: &mut Emitter, graph: &Graph, batches: usize) -> Result<Vec<Value>> {
    let mut values = Vec::new();
    for input in graph.inputs() {
        let ty = graph.ty(input.value);
        let mut origin = Origin::Weight;
        if input.kind == InputKind::Data {
            origin = Origin::Input(emitter.program.inputs.len());
            emitter.program.inputs.push(Port::new(&input.name, joined(ty, batches)?));
        }
        values.push(emitter.hosts.add(&input.name, ty, origin));
    }
    Ok(values)
}

fn stream_out(emitter: &mut Emitter, output: usize, value: &Value) -> Result<()> {
    if let Some(transfer) = emitter.for_host(value)? {
        emitter.step(Step::StreamOut { output, transfer });
    }
    Ok(())
}

/// Weights change last, so that every read sees their old values, and a failed iteration changes
/// none. The new value of an input goes back to the host.
fn update(
    emitter: &mut Emitter,
    graph: &Graph,
    updates: Vec<Update>,
    batches: usize,
) -> Result<()> {
    let (data, mut assignments): (Vec<_>, _) =
        (graph.data_inputs().enumerate().collect(), Vec::new());
    for Update { input, target, value, location } in updates {
        emitter.location = location;
        if let Some(&(position, input)) = data.iter().find(|(_, i)| i.value == input) {
            emitter.program.updated_inputs.push(position);
            emitter.program.outputs.push(Port::new(&input.name, joined(&value.ty, batches)?));
            stream_out(emitter, emitter.program.outputs.len() - 1, &value)?;
        } else if let Storage::Host(host, _) = target.storage {
            let (variable, ops) = emitter.home(host);
            assignments.push((variable, emitter.viewed(&value, &ops)?));
        }
    }
    emitter.assign(&assignments)
}
