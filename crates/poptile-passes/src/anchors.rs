//! Anchors: values within the model that the user wants as outputs.

use std::collections::HashSet;

use poptile_graph::text::value_names;
use poptile_graph::{InputKind, Result, ValueId, invalid};
use poptile_ir::Graph;

const GRADIENT: &str = "Gradient___";
const UPDATED: &str = "UpdatedVar___";

/// What an anchored output should become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Anchored {
    Value,
    /// The value's gradient in one batch, without the loss scaling.
    Gradient,
    /// The parameter after the update.
    Updated,
}

/// Adds an output for each anchor, and its meaning to `kinds`. For a gradient or an updated
/// parameter the output is the plain value, until the passes of training replace it.
pub(crate) fn anchor(
    model: &Graph,
    anchors: &[String],
    is_training: bool,
    kinds: &mut Vec<Anchored>,
) -> Result<Option<Graph>> {
    if anchors.is_empty() {
        return Ok(None);
    }
    let mut graph = model.clone();
    let known: HashSet<_> = tensor_names(model, is_training).into_iter().collect();
    let values: Vec<_> = named_values(model).collect();
    for anchor in anchors {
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
    Ok(Some(graph))
}

/// The anchor of the gradient of each parameter that `is_trained` picks by its name, with that name.
pub(crate) fn gradient_anchors(
    graph: &Graph,
    is_trained: impl Fn(&str) -> bool,
) -> Vec<(String, String)> {
    let anchor = |(value, name)| {
        let input = graph.as_input(value).filter(|it| it.kind == InputKind::Parameter)?;
        let counts = graph.ty(value).dtype.part().is_float() && is_trained(&input.name);
        counts.then(|| (format!("{GRADIENT}{name}"), input.name.clone()))
    };
    named_values(graph).filter_map(anchor).collect()
}

/// What can be anchored: each value by its name in the `ir` stage and, in training, the gradient
/// of each float and the new value of each parameter.
pub fn tensor_names(graph: &Graph, is_training: bool) -> Vec<String> {
    let mut names = Vec::new();
    for (value, name) in named_values(graph) {
        let is_parameter = graph.as_input(value).is_some_and(|i| i.kind == InputKind::Parameter);
        let prefixes =
            [(GRADIENT, graph.ty(value).dtype.part().is_float()), (UPDATED, is_parameter)];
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
