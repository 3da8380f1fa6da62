//! The order of nodes. The standard asks that a value is defined before it is used, but ONNX
//! Runtime takes any order, and its tools write such files.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use poptile_graph::{Result, invalid};

use crate::proto::{GraphProto, NodeProto};

/// Puts each node after those that it reads, in subgraphs too. Nodes that are in order stay so.
///
/// Only nested graphs take a recursive call, and the decoder has limited their depth.
pub(super) fn sort(nodes: &mut Vec<NodeProto>) -> Result<()> {
    let attributes = nodes.iter_mut().flat_map(|node| &mut node.attribute);
    for graph in attributes.filter_map(|attribute| attribute.g.as_deref_mut()) {
        sort(&mut graph.node)?;
    }
    let order = order(nodes)?;
    *nodes = order.into_iter().map(|position| take(&mut nodes[position])).collect();
    Ok(())
}

#[derive(Clone, Copy)]
enum State {
    New,
    /// The nodes that it reads are being placed.
    Open,
    Placed,
}

/// The positions of the nodes, in the order in which a depth-first search leaves them.
fn order(nodes: &[NodeProto]) -> Result<Vec<usize>> {
    let mut producers = HashMap::new();
    for (position, node) in nodes.iter().enumerate() {
        for name in node.output.iter().filter(|name| !name.is_empty()) {
            producers.entry(name.as_str()).or_insert(position);
        }
    }
    let (mut order, mut states) = (Vec::new(), vec![State::New; nodes.len()]);
    for root in 0..nodes.len() {
        let State::New = states[root] else { continue };
        states[root] = State::Open;
        let mut path = vec![(root, used_names(&nodes[root]).into_iter())];
        while let Some((position, names)) = path.last_mut() {
            let Some(name) = names.next() else {
                states[*position] = State::Placed;
                order.push(*position);
                path.pop();
                continue;
            };
            let Some(&producer) = producers.get(name) else { continue };
            match states[producer] {
                State::New => {
                    states[producer] = State::Open;
                    path.push((producer, used_names(&nodes[producer]).into_iter()));
                }
                State::Open => {
                    return Err(invalid!("the nodes form a cycle: `{name}` depends on itself"));
                }
                State::Placed => {}
            }
        }
    }
    Ok(order)
}

/// A node's inputs, and what its subgraphs take from around it.
pub(crate) fn used_names(node: &NodeProto) -> Vec<&str> {
    let subgraphs = node.attribute.iter().filter_map(|attribute| attribute.g.as_deref());
    node.input.iter().map(String::as_str).chain(subgraphs.flat_map(free_names)).collect()
}

/// The names that `graph` uses and does not define, in order of first use.
pub(crate) fn free_names(graph: &GraphProto) -> Vec<&str> {
    let inputs = graph.input.iter().map(|info| &*info.name);
    let initializers = graph.initializer.iter().map(|proto| &*proto.name);
    let results = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
    let mut seen: HashSet<&str> = inputs.chain(initializers).chain(results).chain([""]).collect();
    let outputs = graph.output.iter().map(|info| &*info.name);
    graph.node.iter().flat_map(used_names).chain(outputs).filter(|name| seen.insert(name)).collect()
}
