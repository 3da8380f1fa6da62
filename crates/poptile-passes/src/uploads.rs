//! Which values the host computes at an upload, for the tiles to hold in place of their weights.
//!
//! No choice enlarges what the tiles hold. So a narrow weight stays narrow, and each call expands it.

use std::collections::{BTreeMap, HashSet};

use poptile_graph::{TensorType, ValueId};
use poptile_ir::Graph;

use crate::frozen::{Dependence, dependences};

/// A vector of up to so many bytes moves even if it grows, since a step's code would take as much.
const SMALL_VECTOR: usize = 1 << 16;
/// So does a value that is so many times smaller than its weights, even if those stay too.
const SUMMARY: usize = 64;

/// The weights that a value is made from, each with the bytes of it that count.
type Sources = BTreeMap<ValueId, usize>;

/// For each value, whether the prepare graph can compute it.
pub(crate) fn movable(graph: &Graph) -> Vec<bool> {
    let mut can_move: Vec<_> = dependences(graph).iter().map(|&on| on < Dependence::Call).collect();
    for node in graph.nodes() {
        let can = node.results.len() == 1 && node.operands.iter().all(|v| can_move[v.index()]);
        node.results.iter().for_each(|result| can_move[result.index()] &= can);
    }
    can_move
}

/// For each value, whether the tiles hold it ready. Views are left to the tiles, since they cost
/// nothing and a weight is placed through them.
pub(crate) fn prepared(graph: &Graph, can_move: &[bool]) -> Vec<bool> {
    let (sources, mut kept) = (sources(graph, can_move), HashSet::new());
    loop {
        let (is_prepared, held) = choose(graph, &sources, &kept);
        let is_enlarged =
            |(weight, bytes): &(ValueId, usize)| *bytes > sources[weight.index()][weight];
        let before = kept.len();
        kept.extend(held.into_iter().filter(is_enlarged).map(|(weight, _)| weight));
        if kept.len() == before {
            return is_prepared;
        }
    }
}

/// Goes back from the outputs, and takes each value that is no larger than its sources, unless one
/// of those is to be `kept` as it is. It also gives what the tiles then hold for each weight.
fn choose(graph: &Graph, sources: &[Sources], kept: &HashSet<ValueId>) -> (Vec<bool>, Sources) {
    let (mut is_prepared, mut held) = (vec![false; graph.value_count()], Sources::new());
    let mut is_needed = is_prepared.clone();
    graph.outputs().iter().for_each(|output| is_needed[output.value.index()] = true);
    for node in graph.nodes().iter().rev() {
        if !node.has_effect() && !node.results.iter().any(|result| is_needed[result.index()]) {
            continue;
        }
        let frozen = node.results.first().filter(|it| !sources[it.index()].is_empty());
        if let Some(&result) = frozen.filter(|_| !node.op.is_view()) {
            let (ty, own) = (graph.ty(result), &sources[result.index()]);
            let bytes: usize = own.values().sum();
            let is_slight = is_small_vector(ty) || ty.bytes() <= bytes / SUMMARY;
            if is_slight || (ty.bytes() <= bytes && own.keys().all(|it| !kept.contains(it))) {
                for (&weight, &part) in own.iter().filter(|_| !is_slight) {
                    let share = part as f64 / bytes as f64;
                    *held.entry(weight).or_default() += (ty.bytes() as f64 * share) as usize;
                }
                is_prepared[result.index()] = true;
                continue;
            }
        }
        node.operands.iter().for_each(|operand| is_needed[operand.index()] = true);
    }
    for (weight, bytes) in held.iter_mut().filter(|(weight, _)| is_needed[weight.index()]) {
        *bytes += sources[weight.index()][weight];
    }
    (is_prepared, held)
}

/// Those of each value that can move. Other values have none.
fn sources(graph: &Graph, can_move: &[bool]) -> Vec<Sources> {
    let mut all = vec![Sources::new(); graph.value_count()];
    for value in graph.inputs().iter().map(|it| it.value).filter(|it| can_move[it.index()]) {
        // A weight of 4-bit integers counts as it is packed.
        let ty = graph.ty(value);
        all[value.index()].insert(value, ty.elements().saturating_mul(ty.dtype.bits()).div_ceil(8));
    }
    for node in graph.nodes() {
        let Some(&result) = node.results.first().filter(|it| can_move[it.index()]) else {
            continue;
        };
        let mut found = Sources::new();
        for &operand in &node.operands {
            let [whole, part] = [operand, result].map(|it| graph.ty(it).elements() as f64);
            let share = if node.op.is_view() && part < whole { part / whole } else { 1.0 };
            for (&weight, &bytes) in &all[operand.index()] {
                // Two slices of a weight may count for more than one does, but not for more than it.
                let total = found.entry(weight).or_default();
                let most = all[weight.index()][&weight];
                *total = (*total + (bytes as f64 * share).ceil() as usize).min(most);
            }
        }
        all[result.index()] = found;
    }
    all
}

fn is_small_vector(ty: &TensorType) -> bool {
    ty.bytes() <= SMALL_VECTOR && ty.shape.iter().filter(|&&size| size > 1).count() <= 1
}
