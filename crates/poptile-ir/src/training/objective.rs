//! Finding what to minimise.

use std::collections::{BTreeSet, HashSet};

use poptile_graph::text::join;
use poptile_graph::{Result, ValueId, ensure, invalid};

use crate::composite::Annotation;
use crate::{Composite, Graph, Node, Op};

const WAY_OUT: &str =
    "mark the one to minimise with poptile.identity_loss (in Rust, Training::objective)";

/// The last value that is marked; or else the output that depends on all of PyTorch's losses.
///
/// Only what `is_active` counts, so a loss that merely measures, on detached values, does not.
pub(super) fn objective(
    graph: &Graph,
    outputs: &[ValueId],
    is_active: impl Fn(ValueId) -> bool,
) -> Result<ValueId> {
    if let Some(mark) = graph.nodes().iter().rfind(|node| node.op == Op::Objective) {
        return Ok(mark.operands[0]);
    }
    let ancestors = |value, barriers: &[ValueId]| ancestors(graph, value, barriers, &is_active);
    let losses_of = |value: ValueId| -> BTreeSet<usize> {
        let nodes = ancestors(value, &[]).into_iter().filter_map(|v| graph.producer_index(v));
        nodes.filter(|&index| is_loss(&graph.nodes()[index])).collect()
    };
    let outputs: BTreeSet<_> = outputs.iter().copied().collect();
    let reached: Vec<_> = outputs.iter().map(|&output| losses_of(output)).collect();
    let all: BTreeSet<_> = reached.iter().flatten().copied().collect();
    ensure!(
        !all.is_empty(),
        "the model returns no loss that depends on a parameter to train: return one of PyTorch's \
         losses from forward, or {}",
        WAY_OUT.replace("the one", "what")
    );
    let whole = outputs.iter().zip(&reached).filter(|(_, losses)| **losses == all);
    let whole: Vec<_> = whole.map(|(&output, _)| output).collect();
    let Some((&last, others)) = whole.split_last() else {
        let losses = join(all.iter().map(|&index| graph.nodes()[index].origin()), "; ");
        return Err(invalid!(
            "no returned value depends on all the losses ({losses}): return their sum, or {WAY_OUT}"
        ));
    };
    // A total may be returned beside its main part. But of a loss and a mere function of it, such as
    // a perplexity, either could be meant.
    let own = ancestors(last, others);
    let has_terms_of_its_own = own.iter().any(|&value| graph.as_input(value).is_some());
    let is_total = has_terms_of_its_own && others.iter().all(|other| own.contains(other));
    ensure!(
        others.is_empty() || is_total,
        "{} returned values depend on all the losses: {WAY_OUT}",
        whole.len()
    );
    Ok(last)
}

fn is_loss(node: &Node) -> bool {
    matches!(
        node.op,
        Op::Composite(Composite::Loss(_) | Composite::Annotation(Annotation::ComposedLoss))
    ) || node.regions.iter().flat_map(Graph::nodes).any(is_loss)
}

/// `value` and the active values that it depends on, not looking behind `barriers`.
fn ancestors(
    graph: &Graph,
    value: ValueId,
    barriers: &[ValueId],
    is_active: impl Fn(ValueId) -> bool,
) -> HashSet<ValueId> {
    let (mut found, mut waiting) = (HashSet::new(), vec![value]);
    while let Some(value) = waiting.pop() {
        if is_active(value) && found.insert(value) && !barriers.contains(&value) {
            waiting.extend(graph.producer(value).into_iter().flat_map(|node| &node.operands));
        }
    }
    found
}
