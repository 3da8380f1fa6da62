//! From a model's graph to the graph that one use of it runs.
//!
//! These passes come first. They add the anchored outputs, the generator's state and, for
//! training, the gradients and the optimizer. All state is weights, which the graph updates.

use std::borrow::Cow;
use std::collections::BTreeMap;

use poptile_graph::{DType, Input, Monitor, Result, TensorType, Weights};
use poptile_ir::{Graph, Group, Partials, verify};

use crate::anchors::anchor;
use crate::fp8::quantize_products;
use crate::half_partials::{narrow_attention, narrow_partials};
use crate::memory_hints::place_memory_hints;
use crate::optimize::in_core_ops;
use crate::precision::set_precision;
use crate::random_keys::derive_keys;
use crate::replicas::keep_on_chips;
use crate::stochastic::round_stochastically;
use crate::training::{Training, differentiate, update_weights};
use crate::{Passes, Replication};

/// What a model is compiled for.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Purpose {
    /// `None` for inference.
    pub training: Option<Training>,
    /// Some of [`crate::tensor_names`], which become the last outputs.
    pub anchors: Vec<String>,
    /// The seed of the random generator.
    pub seed: u64,
    /// Whether `f16` results are rounded up or down at random.
    pub stochastic_rounding: bool,
    /// The dtype of the partial sums in products of `f16` operands.
    pub partials: Partials,
    /// What the model's `f32` ops run in, if that is chosen. With an 8-bit float that is `f16`, and
    /// products take their operands in 8 bits.
    pub precision: Option<DType>,
    /// The names of ops, and the paths of modules, that stay in `f32`.
    pub keep_f32: Vec<String>,
    /// Those whose products keep 16-bit operands.
    pub keep_f16: Vec<String>,
    /// The copies of the model that share the data.
    pub replication: Replication,
    /// The parameters of which each group of replicas has a value of its own. The graph has the type
    /// of one such value, and the host has all of them along a first axis.
    pub weight_groups: BTreeMap<String, Group>,
    /// The user's changes to the passes.
    pub passes: Passes,
}

impl Purpose {
    /// The format of the operands of products, if that is an 8-bit float.
    pub fn float8(&self) -> Option<DType> {
        self.precision.filter(|dtype| dtype.float8().is_some())
    }

    /// Whether the model's `f32` ops run in `f16`.
    pub fn runs_in_half(&self) -> bool {
        self.precision.is_some_and(|dtype| dtype != DType::F32)
    }
}

/// A graph for one purpose.
#[derive(Clone, Debug)]
pub struct Specialized {
    /// It has no `RandomKey`.
    pub graph: Graph,
    /// The weights that it has beyond the model's, with their first values.
    pub state: Weights,
    /// The names of the weights in `state` that are sharded over the replicas.
    pub sharded: Vec<String>,
    /// The types of the inputs and the outputs of one batch, before complex numbers become pairs.
    pub declared: [Vec<TensorType>; 2],
}

/// Runs the passes that make the graph for `purpose`, with the verifier after each.
pub fn specialize(model: &Graph, purpose: &Purpose, monitor: &Monitor) -> Result<Specialized> {
    verify(model)?;
    let Purpose { ref passes, ref anchors, seed, mut replication, .. } = *purpose;
    let (training, mut graph) = (purpose.training.as_ref(), Cow::Borrowed(model));
    let groups = &purpose.weight_groups;
    let (mut state, mut anchored, mut gradients) = (Weights::new(), Vec::new(), None);
    passes
        .apply("anchor", &mut graph, |x| anchor(x, anchors, training.is_some(), &mut anchored))?;
    passes.apply("place_memory_hints", &mut graph, |x| place_memory_hints(x).map(Some))?;
    passes.apply("set_precision", &mut graph, |x| {
        set_precision(x, purpose.precision, [&purpose.keep_f32, &purpose.keep_f16])
    })?;
    passes.apply("narrow_attention", &mut graph, |x| {
        (purpose.partials == Partials::F16).then(|| narrow_attention(x)).transpose()
    })?;
    passes.apply("derive_keys", &mut graph, |x| derive_keys(x, seed, &replication, &mut state))?;
    passes.apply("differentiate", &mut graph, |x| {
        let Some(training) = training else { return Ok(None) };
        let (graph, found) = differentiate(x, training, &anchored, &mut state, monitor)?;
        gradients = Some(found);
        Ok(Some(graph))
    })?;
    passes.apply("update_weights", &mut graph, |x| {
        gradients
            .map(|found| update_weights(x, found, &replication, groups, &mut state, monitor))
            .transpose()
    })?;
    if training.is_none() {
        replication.processes = 1;
    }
    passes.apply("broadcast_buffers", &mut graph, |x| replication.broadcast_buffers(x, &state))?;
    passes.apply("group_weights", &mut graph, |x| {
        (!groups.is_empty()).then(|| keep_on_chips(x, groups)).transpose()
    })?;
    let inputs = graph.data_inputs().map(|input| graph.ty(input.value).clone());
    let outputs = graph.outputs().iter().map(|output| graph.ty(output.value).clone());
    let declared = [inputs.collect(), outputs.collect()];
    passes.apply("quantize_products", &mut graph, |x| {
        let quantize =
            |format| quantize_products(&in_core_ops(x, passes)?, format, &purpose.keep_f16);
        purpose.float8().map(quantize).transpose()
    })?;
    passes.apply("narrow_partials", &mut graph, |x| {
        let is_scaling = training.is_some_and(Training::scales_automatically);
        let narrow = || narrow_partials(&in_core_ops(x, passes)?, is_scaling);
        (purpose.partials == Partials::F16).then(narrow).transpose()
    })?;
    passes.apply("round_stochastically", &mut graph, |x| {
        if !purpose.stochastic_rounding {
            return Ok(None);
        }
        let rounded = round_stochastically(&in_core_ops(x, passes)?)?;
        // All replicas get the same keys, or their weights would drift apart.
        Ok(derive_keys(&rounded, seed, &Replication::default(), &mut state)?.or(Some(rounded)))
    })?;
    let is_shard = |input: &&Input| {
        state
            .get(&input.name)
            .is_some_and(|whole| whole.ty().as_real() != graph.ty(input.value).as_real())
    };
    let sharded = graph.inputs().iter().filter(is_shard).map(|input| input.name.clone()).collect();
    Ok(Specialized { graph: graph.into_owned(), state, sharded, declared })
}
