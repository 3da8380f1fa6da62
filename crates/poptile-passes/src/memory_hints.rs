//! Moving the user's memory proportions from values to the ops that make them.

use poptile_graph::{Location, Result, Rewriter};
use poptile_ir::composite::Annotation;
use poptile_ir::{Composite, CoreOp, Graph, Node, Op};

/// The attribute that holds an op's proportion.
const KEY: &str = "poptile:available_memory";

/// The share of a tile that the user has given to the temporary variables of the op at `location`.
pub fn available_memory(location: &Location) -> Option<f64> {
    location.attribute(KEY)?.parse().ok()
}

/// Gives each `AvailableMemory` to the last op before it that is no view and no elementwise op. The
/// op's expansion and its gradients then inherit it with the location.
pub(crate) fn place_memory_hints(graph: &Graph) -> Result<Graph> {
    let mut hints = vec![None; graph.nodes().len()];
    for (at, node) in graph.nodes().iter().enumerate().rev() {
        let passed_on = match &node.op {
            Op::Composite(Composite::Annotation(Annotation::AvailableMemory { proportion })) => {
                Some(proportion.to_f64())
            }
            Op::Core(CoreOp::View(_) | CoreOp::Elementwise(_) | CoreOp::Checkpoint)
            | Op::Composite(
                Composite::Activation(_) | Composite::Annotation(Annotation::KeepF32),
            ) => hints[at].take(),
            _ => None,
        };
        let producer = node.operands.iter().find_map(|&value| graph.producer_index(value));
        if let (Some(producer), Some(_)) = (producer, passed_on) {
            hints[producer] = passed_on;
        }
    }
    let mut rewriter = Rewriter::new(graph)?;
    for (node, hint) in graph.nodes().iter().zip(hints) {
        match hint {
            None => rewriter.copy(node, place_memory_hints)?,
            Some(proportion) => {
                let earlier = node.location.attributes().iter().cloned();
                let attributes = earlier.chain([(KEY.to_owned(), proportion.to_string())]);
                let location = node.location.clone().with_attributes(attributes);
                rewriter.copy(&Node { location, ..node.clone() }, place_memory_hints)?;
            }
        }
    }
    rewriter.finish()
}
