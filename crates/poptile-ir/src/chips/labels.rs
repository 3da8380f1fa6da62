//! The attributes that put an op on a chip or in a pipeline stage. Gradients inherit them.

use poptile_graph::{Location, Result, Rewriter};

use crate::{Graph, Node};

/// The key of the chip that the user asks for.
pub const IPU: &str = "ipu";
/// The key of the stage that the user asks for, or that the compiler has chosen.
pub const STAGE: &str = "stage";
/// The key of the stages that the compiler has cut an op between.
pub const SPAN: &str = "poptile.span";
/// The key of the program that an op belongs to, in a graph that holds several.
pub const ENTRY: &str = "poptile.entry";

/// The value of an op's [`ENTRY`].
pub fn entry_of(location: &Location) -> Option<&str> {
    location.attribute(ENTRY)
}

/// The label that [`labelled`] has given to an op, or to the op that it stems from.
pub fn stage_of(location: &Location) -> Option<usize> {
    location.attribute(STAGE)?.parse().ok()
}

/// `graph` with the label that `stage` gives for each position, in place of the user's attributes.
pub fn labelled(graph: &Graph, stage: &dyn Fn(usize) -> Option<usize>) -> Result<Graph> {
    let mut rewriter = Rewriter::new(graph)?;
    for (at, node) in graph.nodes().iter().enumerate() {
        let label = stage(at);
        let node = Node { location: with_label(&node.location, label), ..node.clone() };
        rewriter.copy(&node, |region| labelled(region, &|_| label))?;
    }
    rewriter.finish()
}

/// `location` with `stage` as its label, in place of any other.
pub fn with_label(location: &Location, stage: Option<usize>) -> Location {
    let is_label = |key: &str| [IPU, STAGE, SPAN].contains(&key);
    let others = location.attributes().iter().filter(|(key, _)| !is_label(key));
    let label = stage.map(|stage| (STAGE.to_owned(), stage.to_string()));
    location.clone().with_attributes(others.cloned().chain(label))
}
