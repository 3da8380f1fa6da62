//! Splitting ops, with their weights, over chips.
//!
//! Products and lookups are split first: each one under tensor parallelism, and otherwise those
//! that span several stages. Other ops follow the pieces of their operands. The new graph has one
//! node for each piece of an op, labelled with its chip. An op that is not split runs on every chip
//! of its stage.
//!
//! Where an op needs a value in other pieces than it has, those are joined, or partial results are
//! added. These are the collectives. They are ordinary ops, whose operands `split_chips` later sends
//! over the links. Any choice of pieces therefore gives the same values, up to the order of sums.

mod choose;
mod emit;
mod rules;
mod seeds;

use std::collections::BTreeMap;

use poptile_graph::Result;
use poptile_ipu::Target;
use poptile_ir::Graph;
use poptile_passes::{Pieces, fuse_elementwise, remove_dead_code};

use crate::arrange::schedule;
use crate::partition::Partition;

/// The optimized `graph` with its ops split, and the weights that it now takes in pieces. A weight
/// stays whole if `is_fixed` holds for its name.
pub(crate) fn shard(
    graph: &Graph,
    stages: &Partition,
    target: &Target,
    is_fixed: &dyn Fn(&str) -> bool,
) -> Result<(Graph, BTreeMap<String, Pieces>)> {
    // The order of the ops cannot change much once they are split.
    let graph = &schedule(graph)?;
    let choices = choose::choose(graph, stages.width, is_fixed);
    let cut = |input: &poptile_graph::Input| {
        Some((input.name.clone(), choices.values[input.value.index()].as_ref()?.pieces.clone()))
    };
    let weights = graph.inputs().iter().filter_map(cut).collect();
    let split = remove_dead_code(&emit::emit(graph, &choices, stages.width, target)?)?;
    Ok((remove_dead_code(&fuse_elementwise(&split)?)?, weights))
}
