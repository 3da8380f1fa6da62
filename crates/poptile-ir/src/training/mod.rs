//! Training: one graph for the forward pass, the backward pass and the update.
//!
//! Rates and the like are weights, so that they can change without a compile. The optimizer's state
//! is weights too: `poptile.KEY.PARAMETER`, with PyTorch's keys.

mod loss_scale;
mod objective;
mod optimizer;
mod settings;
mod update;

use std::collections::{HashMap, HashSet};

use poptile_graph::{
    DType, Error, InputKind, Location, Monitor, Result, Rewriter, ValueId, Weights, ensure, invalid,
};

pub use self::optimizer::{Adam, Lamb, Optimizer, RmsProp, Sgd};
pub use self::settings::Training;
use self::settings::{LOSS_SCALING, MAX_GRAD_NORM};
use self::update::{Update, sum_of_squares};
use crate::BinaryOp::{Add, Div, Min};
use crate::autodiff::Tape;
use crate::{Builder, Graph, Op, UnaryOp};

/// What an anchored output should become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Anchored {
    Value,
    /// The value's gradient in one batch, without the loss scaling.
    Gradient,
    /// The parameter after the update.
    Updated,
}

/// A parameter to train, with its values in the new graph.
struct Trained<'a> {
    name: &'a str,
    group: usize,
    optimizer: &'a Optimizer,
    input: ValueId,
    /// What the forward pass leaves of it, and where, if that writes to it.
    written: Option<(ValueId, Location)>,
}

/// `model` with its gradients and updates. Its last outputs are `anchored`.
pub(crate) fn train(
    model: &Graph,
    training: &Training,
    anchored: &[Anchored],
    state: &mut Weights,
    monitor: &Monitor,
) -> Result<Graph> {
    let mut rewriter = Rewriter::new(model)?;
    let (optimizer_of, mut trained) = (training.optimizers(), Vec::new());
    for input in model.inputs().iter().filter(|input| input.kind == InputKind::Parameter) {
        let dtype = model.ty(input.value).dtype;
        if let Some((group, optimizer)) =
            optimizer_of(&input.name).filter(|_| dtype.is_float() || dtype.is_complex())
        {
            let value = rewriter.get(input.value)?;
            trained.push(Trained {
                name: &input.name,
                group,
                optimizer,
                input: value,
                written: None,
            });
        }
    }
    let mut settings = HashMap::new();
    for (name, value) in training.settings()? {
        settings.insert(
            name.clone(),
            rewriter.new.add_input(&name, InputKind::Buffer, value.ty().clone())?,
        );
        state.insert(name, value);
    }

    let (outputs, anchors) = model.outputs().split_at(model.outputs().len() - anchored.len());
    let watched = anchors.iter().zip(anchored).filter(|(_, kind)| **kind == Anchored::Gradient);
    let watched: HashSet<_> = watched.map(|(anchor, _)| anchor.value).collect();
    let mut tape = Tape::new(trained.iter().map(|parameter| parameter.input));
    forward(&mut rewriter, &mut tape, &mut trained, &watched, monitor)?;

    let outputs: Vec<_> = outputs.iter().map(|output| output.value).collect();
    let is_active = |value| rewriter.get(value).is_ok_and(|value| tape.is_active(value));
    let objective = match training.objective {
        Some(position) => *outputs
            .get(position)
            .ok_or_else(|| invalid!("there is no output {position} to minimise"))?,
        None => objective::objective(model, &outputs, is_active)?,
    };
    ensure!(is_active(objective), "the loss does not depend on any parameter to train");
    let objective = rewriter.get(objective)?;
    let mut results: Vec<_> =
        model.outputs().iter().map(|output| rewriter.get(output.value)).collect::<Result<_>>()?;
    let mut graph = rewriter.new;

    let declare = || loss_scale::declare(&mut graph, training.loss_scaling, state);
    let automatic = training.automatic_loss_scaling.then(declare).transpose()?;
    let location = Location::default().within("Gradients");
    let b = &mut Builder::new(&mut graph, location.clone());
    let setting = automatic.map_or(Ok(settings[LOSS_SCALING]), |x| loss_scale::scale(b, x))?;
    let seed = b.cast(setting, b.dtype(objective))?;
    // An `f16` loss may not hold the setting, and gradients must be divided by what it did hold.
    let scale = b.cast(seed, DType::F64)?;
    let gradients = tape.backward(b, [(objective, seed)], monitor)?;
    for (result, _) in results[outputs.len()..]
        .iter_mut()
        .zip(anchored)
        .filter(|(_, kind)| **kind == Anchored::Gradient)
    {
        let gradient = match gradients.get(result) {
            Some(&gradient) => unscaled(b, gradient, scale)?,
            None => b.zeros_like(*result)?,
        };
        *result = b.cast(gradient, b.dtype(*result))?;
    }

    // As in PyTorch, a parameter without a gradient is left alone: it does not even decay.
    let (trained, unreached): (Vec<_>, Vec<_>) =
        trained.into_iter().partition(|p| gradients.contains_key(&p.input));
    for Trained { input, written, .. } in unreached {
        if let Some((value, location)) = written {
            b.at(location).node(Op::VarUpdate, &[input, value], Vec::new())?;
        }
    }
    if let Some((_, location)) =
        trained.iter().find_map(|p| p.written.as_ref()).filter(|_| training.accumulation > 1)
    {
        return Err(Error::unsupported(
            "forward cannot write to a parameter while its gradients accumulate",
        )
        .at(location));
    }
    let scaled: Vec<_> = trained.iter().map(|p| gradients[&p.input]).collect();
    let watched = automatic.map(|_| loss_scale::half_gradients(&graph, setting, &scaled));
    let b = &mut Builder::new(&mut graph, location);
    let (mut steps, is_good) = combined(b, training, scaled, scale, watched.transpose()?)?;
    if let Some((automatic, is_good)) = automatic.zip(is_good) {
        loss_scale::adjust(b, automatic, is_good)?;
    }
    if training.max_grad_norm.is_some() {
        steps = clipped(b, steps, settings[MAX_GRAD_NORM])?;
    }

    let count = trained.len();
    for (done, (parameter, gradient)) in trained.into_iter().zip(steps).enumerate() {
        monitor.report("update", done, count)?;
        let Trained { name, group, optimizer, input, written } = parameter;
        let location =
            Location::new(name.rsplit_once('.').unwrap_or_default().0, "").within("Optimizer");
        let b = &mut Builder::new(&mut graph, location.clone());
        let weight = b.widen(written.map_or(input, |(value, _)| value))?;
        let gradient = b.cast(gradient, b.dtype(weight))?;
        let mut update = Update {
            graph: &mut graph,
            location: location.clone(),
            settings: &settings,
            state,
            group,
            name,
            weight,
            is_good,
        };
        let new = update.apply(optimizer, gradient)?;
        update.store(input, new)?;
        let anchors = results[outputs.len()..].iter_mut().zip(anchored);
        for (result, _) in
            anchors.filter(|(result, kind)| **result == input && **kind == Anchored::Updated)
        {
            let b = &mut Builder::new(&mut graph, location.clone());
            *result = b.cast(new, b.dtype(input))?;
        }
    }
    for (output, result) in model.outputs().iter().zip(results) {
        graph.add_output(output.name.clone(), result);
    }
    Ok(graph)
}

/// Copies the model's nodes. A write to a trained parameter waits, since the update must follow it.
/// The `watched` values get gradients even if no trained parameter feeds them.
fn forward(
    rewriter: &mut Rewriter<Op>,
    tape: &mut Tape,
    trained: &mut [Trained],
    watched: &HashSet<ValueId>,
    monitor: &Monitor,
) -> Result<()> {
    for input in rewriter.old.inputs().iter().filter(|input| watched.contains(&input.value)) {
        tape.watch(rewriter.get(input.value)?);
    }
    for (done, node) in rewriter.old.nodes().iter().enumerate() {
        monitor.report("differentiate", done, rewriter.old.nodes().len())?;
        let operands = rewriter.operands(node)?;
        if node.op == Op::VarUpdate
            && let Ok(position) = trained.binary_search_by_key(&operands[0], |p| p.input)
        {
            trained[position].written = Some((operands[1], node.origin()));
            continue;
        }
        let results = tape.record(
            &mut Builder::new(&mut rewriter.new, Location::default()),
            node,
            &operands,
        )?;
        rewriter.replace(&node.results, &results)?;
        let own = node.results.iter().zip(results).filter(|(old, _)| watched.contains(old));
        own.for_each(|(_, new)| tape.watch(new));
    }
    Ok(())
}

/// `gradient / scale`, in the accumulator type.
fn unscaled(b: &mut Builder, gradient: ValueId, scale: ValueId) -> Result<ValueId> {
    let (gradient, inverse) = (b.widen(gradient)?, b.number_with(Div, 1, scale)?);
    let inverse = b.cast(inverse, b.dtype(gradient))?;
    b.mul(gradient, inverse)
}

/// The gradients of all the batches of one update, without the loss scaling; and, if values are
/// `watched` for saturation, whether the step is good.
fn combined(
    b: &mut Builder,
    training: &Training,
    mut gradients: Vec<ValueId>,
    scale: ValueId,
    watched: Option<Vec<ValueId>>,
) -> Result<(Vec<ValueId>, Option<ValueId>)> {
    let mut saturated = watched.map(|x| loss_scale::count_saturated(b, &x)).transpose()?;
    let count = training.accumulation;
    if count > 1 {
        for gradient in &mut gradients {
            let widened = b.widen(*gradient)?;
            // Dividing first keeps the sums in the range of a narrow accumulator.
            let share =
                if training.sum_gradients { widened } else { b.with(Div, widened, count as f64)? };
            *gradient = if training.accumulator_type == DType::F32 {
                share
            } else {
                b.cast(share, training.accumulator_type)?
            };
        }
        gradients.extend(saturated);
        gradients = b.node(Op::Accumulate { count }, &gradients, Vec::new())?.to_vec();
        saturated = saturated.and_then(|_| gradients.pop());
        if let Some(total) = saturated.as_mut().filter(|_| training.accumulator_type == DType::F16)
        {
            let in_sums = loss_scale::count_saturated(b, &gradients)?;
            *total = b.add(*total, in_sums)?;
        }
    }
    let gradients = gradients.into_iter().map(|gradient| unscaled(b, gradient, scale));
    let gradients: Vec<_> = gradients.collect::<Result<_>>()?;
    let is_good = saturated.map(|count| loss_scale::is_good(b, count, &gradients)).transpose()?;
    Ok((gradients, is_good))
}

/// As `torch.nn.utils.clip_grad_norm_`.
fn clipped(b: &mut Builder, gradients: Vec<ValueId>, most: ValueId) -> Result<Vec<ValueId>> {
    let mut total = b.scalar(0, DType::F64)?;
    for &gradient in &gradients {
        let squares = sum_of_squares(b, gradient)?;
        let squares = b.cast(squares, DType::F64)?;
        total = b.add(total, squares)?;
    }
    let norm = b.unary(UnaryOp::Sqrt, total)?;
    let norm = b.with(Add, norm, 1e-6)?;
    let ratio = b.div(most, norm)?;
    let factor = b.with(Min, ratio, 1)?;
    let scaled = |gradient| {
        let factor = b.cast(factor, b.dtype(gradient))?;
        b.mul(gradient, factor)
    };
    gradients.into_iter().map(scaled).collect()
}
