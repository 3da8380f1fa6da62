//! From a model's graph to the graph that one use of it runs.
//!
//! This comes before the passes. It adds the anchored outputs, the generator's state and, for
//! training, the gradients and the optimizer. All state is weights, which the graph updates.

use std::collections::HashSet;

use poptile_graph::text::value_names;
use poptile_graph::{
    DType, Input, InputKind, Monitor, Result, Tensor, TensorType, ValueId, Weights, ensure, invalid,
};
use poptile_ir::{Graph, Partials, verify};

use crate::half_partials::narrow_partials;
use crate::memory_hints::place_memory_hints;
use crate::optimize::in_core_ops;
use crate::random_keys::derive_keys;
use crate::stochastic::round_stochastically;
use crate::training::{Anchored, Training, train};
use crate::{Passes, Replication, run_in_half};

/// The weight that holds the generator's seed and the number of steps so far, as two `i64`.
pub const RANDOM_STATE: &str = "poptile.random_state";

const GRADIENT: &str = "Gradient___";
const UPDATED: &str = "UpdatedVar___";

/// What a model is compiled for.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Purpose {
    /// Nothing for inference.
    pub training: Option<Training>,
    /// Some of [`tensor_names`], which become the last outputs.
    pub anchors: Vec<String>,
    /// What the generator starts from.
    pub seed: u64,
    /// Whether `f16` results are rounded up or down at random.
    pub stochastic_rounding: bool,
    /// For products of `f16` operands.
    pub partials: Partials,
    /// What the model's `f32` ops run in, if that is chosen.
    pub precision: Option<DType>,
    /// The names of ops, and the paths of modules, that stay in `f32`.
    pub keep_f32: Vec<String>,
    /// The copies of the model that share the data.
    pub replication: Replication,
    /// The user's changes to the passes.
    pub passes: Passes,
}

/// A graph for one purpose.
#[derive(Clone, Debug)]
pub struct Specialized {
    /// It has no `RandomKey`.
    pub graph: Graph,
    /// The weights that it has beyond the model's, with their first values.
    pub state: Weights,
    /// Those of them of which the graph takes only this replica's shard.
    pub sharded: Vec<String>,
    /// The types of the inputs and the outputs of one batch, before complex numbers become pairs.
    pub declared: [Vec<TensorType>; 2],
}

/// What can be anchored: each value by its name in the `ir` stage and, in training, the gradient
/// of each float and the new value of each parameter.
pub fn tensor_names(graph: &Graph, is_training: bool) -> Vec<String> {
    let mut names = Vec::new();
    for (value, name) in named_values(graph) {
        let is_parameter = graph.as_input(value).is_some_and(|i| i.kind == InputKind::Parameter);
        let prefixes = [(GRADIENT, graph.ty(value).dtype.is_float()), (UPDATED, is_parameter)];
        let prefixes = prefixes.into_iter().filter(|&(_, applies)| applies && is_training);
        names.extend(
            [name.clone()].into_iter().chain(prefixes.map(|(prefix, _)| format!("{prefix}{name}"))),
        );
    }
    names
}

fn named_values(graph: &Graph) -> impl Iterator<Item = (ValueId, String)> {
    let mut names = value_names(graph);
    let results = graph.nodes().iter().flat_map(|node| node.results.iter().copied());
    let values = graph.inputs().iter().map(|input| input.value).chain(results);
    values.map(move |value| (value, std::mem::take(&mut names[value.index()])))
}

/// The graph to optimize and run.
pub fn specialize(model: &Graph, purpose: &Purpose, monitor: &Monitor) -> Result<Specialized> {
    verify(model)?;
    let (mut graph, anchored) = with_anchors(model, purpose)?;
    graph = place_memory_hints(&graph)?;
    match purpose.precision {
        Some(DType::F16) => graph = run_in_half(&graph, &purpose.keep_f32)?,
        None | Some(DType::F32) => {
            ensure!(
                purpose.keep_f32.is_empty(),
                "ops are kept in f32 only if the precision is f16"
            );
        }
        Some(other) => return Err(invalid!("the precision must be f16 or f32, but is {other}")),
    }
    let mut state = Weights::new();
    graph = with_keys(graph, purpose.seed, &purpose.replication, &mut state)?;
    let mut replication = purpose.replication;
    match &purpose.training {
        Some(training) => {
            graph = train(&graph, training, &replication, &anchored, &mut state, monitor)?;
        }
        None => replication.processes = 1,
    }
    graph = replication.broadcast_buffers(graph, &state)?;
    let inputs = graph.data_inputs().map(|input| graph.ty(input.value).clone());
    let outputs = graph.outputs().iter().map(|output| graph.ty(output.value).clone());
    let declared = [inputs.collect(), outputs.collect()];
    if purpose.partials == Partials::F16 {
        let is_scaling = purpose.training.as_ref().is_some_and(Training::scales_automatically);
        graph = narrow_partials(&in_core_ops(&graph, &purpose.passes)?, is_scaling)?;
    }
    if purpose.stochastic_rounding {
        // All replicas round alike, or their weights would drift apart.
        let rounded = round_stochastically(&in_core_ops(&graph, &purpose.passes)?)?;
        graph = with_keys(rounded, purpose.seed, &Replication::default(), &mut state)?;
    }
    let is_shard = |input: &&Input| {
        state
            .get(&input.name)
            .is_some_and(|whole| whole.ty().as_real() != graph.ty(input.value).as_real())
    };
    let sharded = graph.inputs().iter().filter(is_shard).map(|input| input.name.clone()).collect();
    Ok(Specialized { graph, state, sharded, declared })
}

/// The graph with a key for each draw. If it has any, `state` gets the generator's.
fn with_keys(
    graph: Graph,
    seed: u64,
    replication: &Replication,
    state: &mut Weights,
) -> Result<Graph> {
    let Some(keyed) = derive_keys(&graph, RANDOM_STATE, replication)? else { return Ok(graph) };
    state.insert(RANDOM_STATE.to_owned(), Tensor::new(&[2], &[seed as i64, 0])?);
    Ok(keyed)
}

/// The graph with one more output for each anchor: the value that it is, or is about.
fn with_anchors(model: &Graph, purpose: &Purpose) -> Result<(Graph, Vec<Anchored>)> {
    let (mut graph, mut kinds) = (model.clone(), Vec::new());
    if purpose.anchors.is_empty() {
        return Ok((graph, kinds));
    }
    let known: HashSet<_> = tensor_names(model, purpose.training.is_some()).into_iter().collect();
    let values: Vec<_> = named_values(model).collect();
    for anchor in &purpose.anchors {
        let meanings =
            [("", Anchored::Value), (GRADIENT, Anchored::Gradient), (UPDATED, Anchored::Updated)];
        let meaning = |(prefix, kind)| {
            let name = anchor.strip_prefix(prefix).filter(|_| known.contains(anchor))?;
            values.iter().find(|(_, other)| other == name).map(|&(value, _)| (value, kind))
        };
        let (value, kind) = meanings.into_iter().find_map(meaning).ok_or_else(|| {
            invalid!(
                "there is no tensor `{anchor}` to anchor. A name is that of a value in the `ir` \
                 stage; in training it may start with {GRADIENT} or, for a parameter, {UPDATED}"
            )
        })?;
        graph.add_output(Some(anchor.clone()), value);
        kinds.push(kind);
    }
    Ok((graph, kinds))
}
