//! Training: one graph for the forward pass, the backward pass and the update.
//!
//! Hyperparameters are weights, so that they can change without a compile. The optimizer's state
//! is weights too: `poptile.KEY.PARAMETER`, with PyTorch's keys.

mod gradients;
mod loss_scale;
mod objective;
mod optimizer;
mod settings;
mod update;

use std::collections::{BTreeMap, HashMap, HashSet};

use poptile_graph::{
    Buffer, DType, Error, InputKind, Location, Monitor, Result, Rewriter, SharedBytes, ValueId,
    ViewOp, Weights, ensure, invalid,
};
use poptile_ir::chips::stage_of;
use poptile_ir::{BinaryOp, Builder, CoreOp, Graph, Group, Op};

use self::gradients::{Combined, Combiner, total, unscaled};
pub use self::optimizer::{Adam, Lamb, Optimizer, RmsProp, Sgd};
pub use self::settings::Training;
use self::settings::{LOSS_SCALING, MAX_GRAD_NORM};
use self::update::Update;
use crate::Replication;
use crate::anchors::Anchored;
use crate::autodiff::{Gradient, Tape};

/// The op that each step of a weight's update is a part of.
pub const OPTIMIZER: &str = "Optimizer";

/// The op that the scaling, accumulating and combining of gradients are parts of.
pub const GRADIENTS: &str = "Gradients";

/// A parameter to train, with its values in the new graph.
struct Trained<'a> {
    name: String,
    group: usize,
    optimizer: &'a Optimizer,
    input: ValueId,
    /// The value that each pipeline stage reads. The stages' gradients are summed once per update.
    uses: BTreeMap<Option<usize>, ValueId>,
    /// If the forward pass writes to the parameter, the new value and the place of the write.
    written: Option<(ValueId, Location)>,
}

/// What the update needs to know of the graph that [`differentiate`] has made.
pub(crate) struct Differentiated<'a> {
    training: &'a Training,
    anchored: &'a [Anchored],
    trained: Vec<Trained<'a>>,
    /// The gradient of each of those, times `scale`, in one part for each stage that reads it. From
    /// here on, a complex tensor counts as pairs of reals, as it does in PyTorch's optimizers.
    scaled: Vec<Vec<Gradient>>,
    scale: ValueId,
    settings: HashMap<String, ValueId>,
    /// With automatic loss scaling, its weight and the scale that this holds.
    automatic: Option<(ValueId, ValueId)>,
    has_stages: bool,
}

/// Adds the backward pass, with the parameters' gradients as further outputs. The last outputs of
/// `model` are `anchored`.
pub(crate) fn differentiate<'a>(
    model: &Graph,
    training: &'a Training,
    anchored: &'a [Anchored],
    state: &mut Weights,
    monitor: &Monitor,
) -> Result<(Graph, Differentiated<'a>)> {
    let mut rewriter = Rewriter::new(model)?;
    let (optimizer_of, mut trained) = (training.optimizers(), Vec::new());
    for input in model.inputs().iter().filter(|input| input.kind == InputKind::Parameter) {
        let dtype = model.ty(input.value).dtype;
        if let Some((group, optimizer)) =
            optimizer_of(&input.name).filter(|_| dtype.is_float() || dtype.is_complex())
        {
            let value = rewriter.get(input.value)?;
            trained.push(Trained {
                name: input.name.clone(),
                group,
                optimizer,
                input: value,
                uses: BTreeMap::new(),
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
    ensure!(!model.ty(objective).dtype.is_complex(), "the loss is complex, but must be real");
    let objective = rewriter.get(objective)?;
    let mut results: Vec<_> =
        model.outputs().iter().map(|output| rewriter.get(output.value)).collect::<Result<_>>()?;
    let mut graph = rewriter.new;

    let declare = || loss_scale::declare(&mut graph, training.loss_scaling, state);
    let automatic = training.automatic_loss_scaling.then(declare).transpose()?;
    let b = &mut Builder::new(&mut graph, Location::default().within(GRADIENTS));
    let setting = automatic.map_or(Ok(settings[LOSS_SCALING]), |x| loss_scale::scale(b, x))?;
    let seed = b.cast(setting, b.dtype(objective))?;
    // The cast to an `f16` loss may round the scale, so gradients are divided by the rounded one.
    let scale = b.cast(seed, DType::F64)?;
    let gradients = tape.backward(b, [(objective, Gradient::certain(seed))], monitor)?;
    let parts_of = |value: ValueId, parameter: Option<&Trained>| {
        let others = parameter.iter().flat_map(|p| p.uses.values()).filter(|&&x| x != value);
        [&value]
            .into_iter()
            .chain(others)
            .filter_map(|x| gradients.get(x).copied())
            .collect::<Vec<_>>()
    };
    for (result, _) in results[outputs.len()..]
        .iter_mut()
        .zip(anchored)
        .filter(|(_, kind)| **kind == Anchored::Gradient)
    {
        let gradient = match &parts_of(*result, trained.iter().find(|p| p.input == *result))[..] {
            [] => b.zeros_like(*result)?,
            parts => {
                let parts: Vec<_> =
                    parts.iter().map(|part| part.or_zeros(b)).collect::<Result<_>>()?;
                total(b, &parts).and_then(|gradient| unscaled(b, gradient, scale))?
            }
        };
        *result = b.cast(gradient, b.dtype(*result))?;
    }

    // As in PyTorch, a parameter without a gradient is left alone: it does not even decay.
    let (trained, unreached): (Vec<_>, Vec<_>) =
        trained.into_iter().partition(|p| !parts_of(p.input, Some(p)).is_empty());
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
    let mut scaled: Vec<_> = trained.iter().map(|p| parts_of(p.input, Some(p))).collect();
    for Gradient { value, .. } in scaled.iter_mut().flatten() {
        let location = b.producer(*value).map(|node| node.location.clone()).unwrap_or_default();
        *value = b.at(location).as_real(*value)?;
    }
    for (output, result) in model.outputs().iter().zip(results) {
        graph.add_output(output.name.clone(), result);
    }
    for (Trained { name, .. }, parts) in trained.iter().zip(&scaled) {
        parts
            .iter()
            .for_each(|x| graph.add_output(Some(format!("ScaledGradient___{name}")), x.value));
    }
    let has_stages = model.nodes().iter().any(|node| stage_of(&node.location).is_some());
    let automatic = automatic.map(|weight| (weight, setting));
    Ok((
        graph,
        Differentiated {
            training,
            anchored,
            trained,
            scaled,
            scale,
            settings,
            automatic,
            has_stages,
        },
    ))
}

/// Replaces the outputs that are the parameters' gradients by the optimizer's update.
pub(crate) fn update_weights(
    graph: &Graph,
    found: Differentiated,
    replication: &Replication,
    groups: &BTreeMap<String, Group>,
    state: &mut Weights,
    monitor: &Monitor,
) -> Result<Graph> {
    let Differentiated { training, trained, scaled, scale, settings, has_stages, .. } = found;
    let values: Vec<_> = scaled.iter().flatten().map(|part| part.value).collect();
    // A clone has the same ids, which `found` refers to.
    let mut graph = graph.clone();
    let mut outputs = graph.take_outputs();
    outputs.truncate(outputs.len() - values.len());
    let watched =
        found.automatic.map(|(_, scale)| loss_scale::half_gradients(&graph, scale, &values));
    let b = &mut Builder::new(&mut graph, Location::default().within(GRADIENTS));
    let groups = &Vec::from_iter(trained.iter().map(|it| groups.get(&it.name).copied()));
    let is_spread = has_stages || replication.total() > 1;
    let combiner = Combiner { training, replication, groups, is_spread };
    let (mut steps, is_good) = combiner.combined(b, &scaled, scale, watched.transpose()?)?;
    if let Some(((automatic, _), is_good)) = found.automatic.zip(is_good) {
        loss_scale::adjust(b, automatic, is_good)?;
    }
    if training.max_grad_norm.is_some() {
        combiner.clip(b, &mut steps, settings[MAX_GRAD_NORM])?;
    }

    let count = trained.len();
    let widest =
        |x: &Trained| graph.ty(x.input).dtype.accumulator().bytes(graph.ty(x.input).elements());
    let zeros = SharedBytes::new(Buffer::zeroed(trained.iter().map(widest).max().unwrap_or(0))?);
    for (done, (parameter, gradient)) in trained.into_iter().zip(steps).enumerate() {
        monitor.report("update", done, count)?;
        let Trained { name, group, optimizer, input, written, .. } = parameter;
        let Combined { value: gradient, is_shard, group: sharing, is_present } = gradient;
        let shards = replication.dividing(is_shard, sharing);
        let location =
            Location::new(name.rsplit_once('.').unwrap_or_default().0, "").within(OPTIMIZER);
        let b = &mut Builder::new(&mut graph, location.clone());
        let weight = b.as_real(written.map_or(input, |(value, _)| value))?;
        let (mut shape, dtype) = (b.shape(weight), b.dtype(input));
        shape.splice(..0, sharing.map(|sharing| replication.replicas / sharing.size));
        let weight = if is_shard { replication.shard(b, weight)? } else { weight };
        let weight = b.widen(weight)?;
        let gradient = b.cast(gradient, b.dtype(weight))?;
        let is_taken = match (is_good, is_present) {
            (Some(is_good), Some(is_present)) => {
                Some(b.binary(BinaryOp::And, is_good, is_present)?)
            }
            _ => is_good.or(is_present),
        };
        let mut update = Update {
            graph: &mut graph,
            location: location.clone(),
            settings: &settings,
            state,
            zeros: &zeros,
            group,
            name: &name,
            weight,
            shape: &shape,
            is_complex: dtype.is_complex(),
            shards: shards.as_ref(),
            is_taken,
        };
        let mut new = update.apply(optimizer, gradient)?;
        if is_shard {
            let b = &mut Builder::new(update.graph, location.clone());
            let rounded = b.cast(new, dtype.part())?;
            new = replication.whole(b, rounded, &shape)?;
        }
        if dtype.is_complex() {
            new = Builder::new(update.graph, location.clone()).as_complex(new)?;
        }
        update.store(input, new)?;
        let first_anchor = outputs.len() - found.anchored.len();
        let anchors = outputs[first_anchor..].iter_mut().zip(found.anchored);
        for (output, _) in
            anchors.filter(|(x, kind)| x.value == input && **kind == Anchored::Updated)
        {
            let b = &mut Builder::new(&mut graph, location.clone());
            output.value = b.cast(new, b.dtype(input))?;
        }
    }
    outputs.into_iter().for_each(|output| graph.add_output(output.name, output.value));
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
        let mut operands = rewriter.operands(node)?;
        if node.op == Op::VarUpdate
            && let Ok(position) = trained.binary_search_by_key(&operands[0], |p| p.input)
        {
            trained[position].written = Some((operands[1], node.origin()));
            continue;
        }
        for operand in &mut operands {
            let Ok(position) = trained.binary_search_by_key(operand, |p| p.input) else { continue };
            let (uses, stage) = (&mut trained[position].uses, stage_of(&node.location));
            if !uses.is_empty() && !uses.contains_key(&stage) {
                let b = &mut Builder::new(&mut rewriter.new, node.origin());
                *operand = b.op(CoreOp::View(ViewOp::Reshape(b.shape(*operand))), &[*operand])?;
                tape.watch(*operand);
            }
            *operand = *uses.entry(stage).or_insert(*operand);
        }
        let results = tape.record(
            &mut Builder::new(&mut rewriter.new, Location::default()),
            node,
            &operands,
        )?;
        rewriter.replace(&node.results, &results)?;
        let sources = node.results.iter().zip(results).filter(|(old, _)| watched.contains(old));
        sources.for_each(|(_, new)| tape.watch(new));
    }
    Ok(())
}
