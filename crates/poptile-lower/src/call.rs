//! One call of the program: its ports, its device iterations, and the updates that end each.
//!
//! Each iteration streams in its own part of every input, so tile memory does not grow with them.

use poptile_graph::{InputKind, Location, Monitor, Result, Scalar, TensorType, ensure};
use poptile_ipu::{Action as Step, Port, Program};
use poptile_ir::{BinaryOp, Graph};

use crate::control::{Boundary, Update, Walker};
use crate::emit::Emitter;
use crate::host::Origin;
use crate::value::{Storage, Value};
use crate::{Options, OutputMode};

pub(crate) fn lower_call(graph: &Graph, options: &Options, monitor: &Monitor) -> Result<Program> {
    let iterations = options.iterations.get();
    // Outputs go to the host after each period, of which there are `parts`.
    let period = match options.output_mode {
        OutputMode::All => 1,
        OutputMode::Final | OutputMode::Sum => iterations,
        OutputMode::Every(period) => period,
    };
    ensure!(
        iterations.is_multiple_of(period),
        "the output period {period} does not divide {iterations} device iterations"
    );
    let parts = iterations / period;

    let mut emitter = Emitter::new(options);
    let arguments = inputs(&mut emitter, graph, iterations)?;
    let types: Vec<_> = graph.outputs().iter().map(|output| graph.ty(output.value)).collect();
    for (position, (output, ty)) in graph.outputs().iter().zip(&types).enumerate() {
        let name = output.name.clone().unwrap_or_else(|| position.to_string());
        emitter.program.outputs.push(Port::new(name, joined(ty, parts)?));
    }
    let outside = Location::default().within("Output");
    emitter.location = outside.clone();
    let totals = (options.output_mode == OutputMode::Sum && period > 1)
        .then(|| Boundary::new(&mut emitter, &types));
    if let Some(totals) = &totals {
        let zeros = types.iter().map(|ty| emitter.hosts.splat(ty, Scalar::Int(0)));
        let zeros = zeros.collect::<Result<Vec<_>>>()?;
        totals.assign(&mut emitter, &zeros)?;
    }
    for count in [parts, period].into_iter().filter(|&count| count > 1) {
        emitter.step(Step::Repeat { count });
    }

    let mut walker = Walker { emitter, monitor, updates: Vec::new() };
    let results = walker.region(graph, arguments)?;
    let Walker { mut emitter, updates, .. } = walker;
    if period == 1 {
        stream_out(&mut emitter, 0, &results)?;
        update(&mut emitter, graph, updates, iterations)?;
    } else {
        let kept = match totals {
            Some(totals) => add_to(&mut emitter, totals, &results)?,
            None => keep(&mut emitter, results)?,
        };
        update(&mut emitter, graph, updates, iterations)?;
        emitter.location = outside;
        emitter.step(Step::End);
        stream_out(&mut emitter, 0, &kept)?;
    }
    if parts > 1 {
        emitter.step(Step::End);
    }
    Ok(emitter.program)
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

fn inputs(emitter: &mut Emitter, graph: &Graph, iterations: usize) -> Result<Vec<Value>> {
    let mut values = Vec::new();
    for input in graph.inputs() {
        let ty = graph.ty(input.value);
        let mut origin = Origin::Weight;
        if input.kind == InputKind::Data {
            origin = Origin::Input(emitter.program.inputs.len());
            emitter.program.inputs.push(Port::new(&input.name, joined(ty, iterations)?));
        }
        values.push(emitter.hosts.add(&input.name, ty, origin));
    }
    Ok(values)
}

/// Streams `values` to the output ports from `first` on.
fn stream_out(emitter: &mut Emitter, first: usize, values: &[Value]) -> Result<()> {
    for (output, value) in (first..).zip(values) {
        if let Some(transfer) = emitter.for_host(value)? {
            emitter.step(Step::StreamOut { output, transfer });
        }
    }
    Ok(())
}

/// `values` in temporary variables, which outlast the updates of weights and the loop.
fn keep(emitter: &mut Emitter, mut values: Vec<Value>) -> Result<Vec<Value>> {
    for value in values.iter_mut().filter(|value| value.ty.elements() > 0) {
        let held = emitter.held(value)?;
        if emitter.program[held.variable].is_resident() {
            *value = emitter.copy(value)?;
        } else {
            value.storage = Storage::Tiles(held);
        }
    }
    Ok(values)
}

fn add_to(emitter: &mut Emitter, totals: Boundary, values: &[Value]) -> Result<Vec<Value>> {
    let sums = totals
        .values
        .iter()
        .zip(values)
        .map(|(sum, value)| emitter.elementwise(BinaryOp::Add, sum, value));
    let sums = sums.collect::<Result<Vec<_>>>()?;
    totals.assign(emitter, &sums)?;
    Ok(totals.values)
}

/// Weights change last, so that every read sees their old values, and a failed iteration changes
/// none. The new value of an input goes back to the host.
fn update(
    emitter: &mut Emitter,
    graph: &Graph,
    updates: Vec<Update>,
    iterations: usize,
) -> Result<()> {
    let mut assignments = Vec::new();
    for Update { input, target, value, location } in updates {
        emitter.location = location;
        if let Some((position, input)) =
            graph.data_inputs().enumerate().find(|(_, i)| i.value == input)
        {
            emitter.program.updated_inputs.push(position);
            emitter.program.outputs.push(Port::new(&input.name, joined(&value.ty, iterations)?));
            stream_out(emitter, emitter.program.outputs.len() - 1, &[value])?;
        } else if let Storage::Host(host, _) = target.storage {
            let (variable, ops) = emitter.home(host);
            assignments.push((variable, emitter.viewed(&value, &ops)?));
        }
    }
    emitter.assign(&assignments)
}
