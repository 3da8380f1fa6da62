//! Graph to Graphviz.

use std::collections::BTreeMap;

use petgraph::dot::{Config, Dot};
use petgraph::graph::{DiGraph, NodeIndex};

use super::print::{keyword, value_names};
use super::{Name, Style, join};
use crate::{Graph, Operation};

/// Vertices have their label and their shape; edges, whether they lead into or out of a region.
type Drawing = DiGraph<(String, &'static str), bool>;

/// `graph` in the DOT language. A region's nodes hang from the node that has it, by dashed edges.
pub fn dot<O: Operation>(graph: &Graph<O>, style: Style) -> String {
    let mut drawing = Drawing::new();
    for (position, source) in draw(graph, style, &mut drawing).into_iter().enumerate() {
        let name = graph.outputs()[position].name.clone().unwrap_or_else(|| position.to_string());
        let output = drawing.add_node((format!("output {}", Name(&name)), "oval"));
        drawing.add_edge(source, output, false);
    }
    // petgraph escapes quotes and backslashes, but Graphviz also reads HTML entities in labels.
    let labels = drawing.map(|_, (label, _)| label.replace('&', "&amp;"), |_, _| "");
    let edge = |_, edge: petgraph::graph::EdgeReference<_>| {
        let is_nested = drawing[petgraph::visit::EdgeRef::id(&edge)];
        if is_nested { "style = dashed " } else { "" }.to_owned()
    };
    let vertex = |_, (vertex, _): (NodeIndex, _)| format!("shape = {} ", drawing[vertex].1);
    Dot::with_attr_getters(&labels, &[Config::EdgeNoLabel], &edge, &vertex).to_string()
}

/// Adds a graph's vertices, and gives those of its outputs.
fn draw<O: Operation>(graph: &Graph<O>, style: Style, drawing: &mut Drawing) -> Vec<NodeIndex> {
    let (names, mut vertices) = (value_names(graph), BTreeMap::new());
    for input in graph.inputs() {
        let (name, ty) = (Name(&names[input.value.index()]), graph.ty(input.value));
        let label = format!("{} {name}\n{ty}\n", keyword(input.kind));
        vertices.insert(input.value, drawing.add_node((label, "oval")));
    }
    for node in graph.nodes() {
        let (types, place) = (join(graph.types(&node.results), ", "), style.place(&node.location));
        let lines = [&Name(&node.op.name()).to_string(), &types, place.trim_start()];
        let label = join(lines.into_iter().filter(|line| !line.is_empty()), "\n") + "\n";
        let vertex = drawing.add_node((label, "box"));
        for operand in &node.operands {
            drawing.add_edge(vertices[operand], vertex, false);
        }
        for region in &node.regions {
            for output in draw(region, style, drawing) {
                drawing.add_edge(output, vertex, true);
            }
        }
        vertices.extend(node.results.iter().map(|&result| (result, vertex)));
    }
    graph.outputs().iter().map(|output| vertices[&output.value]).collect()
}
