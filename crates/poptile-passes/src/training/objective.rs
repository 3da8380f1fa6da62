//! Finding what to minimise.

use std::collections::{BTreeMap, HashSet};

use poptile_graph::text::join;
use poptile_graph::{Result, ValueId, ensure, invalid};
use poptile_ir::composite::Annotation;
use poptile_ir::{Composite, Graph, Node, Op};

const WAY_OUT: &str =
    "mark the one to minimise with poptile.identity_loss (in Rust, Training::objective)";

/// The returned or marked value that depends on all the losses: PyTorch's, and the marked values.
///
/// Only what `is_active` counts, so a loss that merely measures, on detached values, does not.
pub(super) fn objective(
    graph: &Graph,
    outputs: &[ValueId],
    is_active: impl Fn(ValueId) -> bool,
) -> Result<ValueId> {
    let marks = graph.nodes().iter().filter(|node| node.op == Op::Objective);
    let marks: BTreeMap<_, _> = marks.map(|mark| (mark.operands[0], mark)).collect();
    // `value` and the active values that it depends on. The search stops at `barriers`.
    let ancestors = |value, barriers: &[ValueId]| -> HashSet<ValueId> {
        let nodes = graph.ancestors(&[value], |x| !is_active(x) || barriers.contains(&x));
        let operands = nodes.iter().flat_map(|&at| &graph.nodes()[at].operands);
        operands.copied().chain([value]).filter(|&x| is_active(x)).collect()
    };
    // A value is a loss if an `Objective` marks it, or if a loss op computes it.
    let loss = |value: ValueId| match marks.get(&value) {
        Some(&mark) => Some((value, mark)),
        None => {
            graph.producer(value).filter(|node| is_loss(node)).map(|node| (node.results[0], node))
        }
    };
    let losses_of = |value| ancestors(value, &[]).into_iter().filter_map(loss).collect();
    let candidates = outputs.iter().chain(marks.keys());
    let reached: BTreeMap<_, BTreeMap<_, _>> = candidates.map(|&x| (x, losses_of(x))).collect();
    let all: BTreeMap<_, _> = reached.values().flatten().collect();
    if all.is_empty() {
        ensure!(marks.is_empty(), "the loss does not depend on any parameter to train");
        return Err(invalid!(
            "the model returns no loss that depends on a parameter to train: return one of \
             PyTorch's losses from forward, or {}",
            WAY_OUT.replace("the one", "what")
        ));
    }
    let whole = reached.iter().filter(|(_, losses)| losses.len() == all.len());
    let whole: Vec<_> = whole.map(|(&value, _)| value).collect();
    let returned: Vec<_> = whole.iter().copied().filter(|x| outputs.contains(x)).collect();
    let Some((&last, others)) = returned.split_last().or(whole.split_last()) else {
        let losses = join(all.values().map(|node| node.origin()), "; ");
        return Err(invalid!(
            "no returned value depends on all the losses ({losses}): return their sum, or detach \
             what goes into a loss that only measures"
        ));
    };
    // If a model returns a loss and a total that adds terms to it, the total is minimised. A loss
    // and a function of it alone, such as a perplexity, are ambiguous, so the user must mark one.
    let has_terms_beyond = |value, parts: &[ValueId]| {
        ancestors(value, parts).iter().any(|x| !parts.contains(x) && graph.as_input(*x).is_some())
    };
    if let Some(&marked) = returned.iter().find(|x| marks.contains_key(x)) {
        ensure!(
            !returned.iter().any(|&x| has_terms_beyond(x, &[marked])),
            "the model returns both a marked loss and a value that adds more to it: mark that \
             value with poptile.identity_loss to minimise it, or else detach it"
        );
        return Ok(marked);
    }
    let sources = ancestors(last, others);
    let is_total =
        has_terms_beyond(last, others) && others.iter().all(|other| sources.contains(other));
    ensure!(
        others.is_empty() || is_total,
        "{} returned values depend on all the losses: {WAY_OUT}",
        returned.len()
    );
    Ok(last)
}

fn is_loss(node: &Node) -> bool {
    matches!(
        node.op,
        Op::Composite(Composite::Loss(_) | Composite::Annotation(Annotation::ComposedLoss))
    ) || node.regions.iter().flat_map(Graph::nodes).any(is_loss)
}
