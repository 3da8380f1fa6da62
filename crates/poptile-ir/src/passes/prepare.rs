//! Moving work on frozen weights out of the call.

use std::collections::HashSet;

use poptile_graph::text::Namer;
use poptile_graph::{InputKind, Result, Rewriter, ValueId};

use super::frozen::{Dependence, dependences};
use super::{Optimized, remove_dead_code};
use crate::{CoreOp, Graph, Node, Op};

/// Splits off the ops that depend on frozen weights alone, to be run at each upload.
///
/// Views stay behind, since they cost nothing and the lowering places a weight through them. So
/// does an op whose result has more elements than went into it, as that would stay on the tiles.
pub fn split_prepare(graph: &Graph) -> Result<Optimized> {
    let (can_move, is_view) =
        (movable(graph), |node: &Node| matches!(node.op, Op::Core(CoreOp::View(_))));
    let dependence = dependences(graph);
    let mut namer = Namer::default();
    graph.inputs().iter().for_each(|input| drop(namer.fresh(&input.name)));

    let mut main = Rewriter::new(graph)?;
    let mut prepare = Rewriter::keeping_inputs(graph, |input| can_move[input.value.index()])?;
    let mut moved: Vec<(String, ValueId)> = Vec::new();
    for node in graph.nodes() {
        let result = node.results.first().filter(|result| can_move[result.index()]);
        if result.is_some() {
            prepare.copy(node, |region| Ok(region.clone()))?;
        }
        match result {
            Some(&result)
                if dependence[result.index()] == Dependence::FrozenWeights && !is_view(node) =>
            {
                let name = namer.fresh(&stem(graph, node));
                let value =
                    main.new.add_input(&name, InputKind::Prepared, graph.ty(result).clone())?;
                main.replace(&[result], &[value])?;
                moved.push((name, result));
            }
            _ => main.copy(node, |region| Ok(region.clone()))?,
        }
    }

    let main = remove_dead_code(&main.finish()?)?;
    let needed: HashSet<_> = main.inputs().iter().map(|input| &input.name).collect();
    for (name, value) in moved.into_iter().filter(|(name, _)| needed.contains(name)) {
        let value = prepare.get(value)?;
        prepare.new.add_output(Some(name), value);
    }
    Ok(Optimized { prepare: remove_dead_code(&prepare.new)?, main })
}

/// For each value, whether the prepare graph can compute it.
fn movable(graph: &Graph) -> Vec<bool> {
    let mut can_move: Vec<_> = dependences(graph).iter().map(|&on| on < Dependence::Call).collect();
    // The elements behind each value, which a broadcast does not add to.
    let mut stored = vec![0; graph.value_count()];
    for input in graph.inputs() {
        stored[input.value.index()] = graph.ty(input.value).elements();
    }
    for node in graph.nodes().iter().filter(|node| node.results.len() == 1) {
        let (result, elements) = (node.results[0].index(), graph.ty(node.results[0]).elements());
        let read = node.operands.iter().fold(0, |sum, v| stored[v.index()].saturating_add(sum));
        let is_view = matches!(node.op, Op::Core(CoreOp::View(_)));
        stored[result] = if is_view { elements.min(read) } else { elements };
        let grows = !node.operands.is_empty() && stored[result] > read;
        can_move[result] &= !grows && node.operands.iter().all(|v| can_move[v.index()]);
    }
    can_move
}

/// A prepared value is named after the weight that it is a version of, or else after its layer.
fn stem(graph: &Graph, node: &Node) -> String {
    let shape = &graph.ty(node.results[0]).shape;
    let weights = node.operands.iter().filter(|&&v| graph.ty(v).shape == *shape);
    match (weights.filter_map(|&v| graph.as_input(v)).next(), node.location.scope()) {
        (Some(weight), _) => format!("{}.prepared", weight.name),
        (None, "") => "prepared".to_owned(),
        (None, scope) => format!("{scope}.prepared"),
    }
}
