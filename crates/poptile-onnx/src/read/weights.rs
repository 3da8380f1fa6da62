//! Finding the tensors of a model, wherever its file puts them.

use std::collections::HashSet;
use std::mem::take;

use poptile_graph::{Error, Result, Weights, ensure, unsupported};

use super::external::ExternalData;
use super::tensor::{tensor, tensor_type};
use crate::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto};

/// A `Constant` node with more elements is a weight, so that it stays out of the stages' text.
const MAX_CONSTANT_ELEMENTS: usize = 256;

/// Attaches the external data of every tensor.
pub(super) fn attach_all(
    graph: &mut GraphProto,
    functions: &mut [FunctionProto],
    external: &mut ExternalData,
) -> Result<()> {
    attach_graph(graph, external)?;
    for FunctionProto { node, attribute_proto, .. } in functions {
        attach_attributes(attributes(node).chain(attribute_proto), external)?;
    }
    Ok(())
}

fn attach_graph(graph: &mut GraphProto, external: &mut ExternalData) -> Result<()> {
    if !graph.sparse_initializer.is_empty() {
        return Err(unsupported!("sparse initializers are not supported; store them dense"));
    }
    graph.initializer.iter_mut().try_for_each(|proto| attach(proto, external))?;
    attach_attributes(attributes(&mut graph.node), external)
}

fn attach_attributes<'a>(
    mut attributes: impl Iterator<Item = &'a mut AttributeProto>,
    external: &mut ExternalData,
) -> Result<()> {
    attributes.try_for_each(|AttributeProto { t, g, .. }| {
        t.iter_mut().try_for_each(|proto| attach(proto, external))?;
        g.iter_mut().try_for_each(|graph| attach_graph(graph, external))
    })
}

fn attach(proto: &mut TensorProto, external: &mut ExternalData) -> Result<()> {
    external.attach(proto).map_err(|error| error.context(format!("the tensor `{}`", proto.name)))
}

fn attributes(nodes: &mut [NodeProto]) -> impl Iterator<Item = &mut AttributeProto> {
    nodes.iter_mut().flat_map(|node| &mut node.attribute)
}

/// Takes the initializers and large constants out of `graph` and its subgraphs.
pub(super) fn extract(graph: &mut GraphProto) -> Result<Weights> {
    let mut found = Found::default();
    found.note_names(graph);
    for (name, proto) in take_tensors(graph) {
        found.insert(name, &proto)?;
    }
    found.hoist_from_subgraphs(graph)?;
    Ok(found.weights)
}

#[derive(Default)]
struct Found {
    weights: Weights,
    /// The name of every value, in any graph.
    names: HashSet<String>,
}

impl Found {
    fn note_names(&mut self, graph: &mut GraphProto) {
        let inputs = graph.input.iter().map(|info| &info.name);
        let initializers = graph.initializer.iter().map(|proto| &proto.name);
        let outputs = graph.node.iter().flat_map(|node| &node.output);
        self.names.extend(inputs.chain(initializers).chain(outputs).cloned());
        subgraphs(graph).for_each(|subgraph| self.note_names(subgraph));
    }

    fn insert(&mut self, name: String, proto: &TensorProto) -> Result<()> {
        let value = tensor(proto).map_err(|error| error.context(format!("the tensor `{name}`")))?;
        ensure!(!self.weights.contains_key(&name), "`{name}` is defined twice");
        self.weights.insert(name, value);
        Ok(())
    }

    /// Two subgraphs may use one name, so each tensor gets a new one, and a node gives it the old.
    fn hoist_from_subgraphs(&mut self, graph: &mut GraphProto) -> Result<()> {
        for subgraph in subgraphs(graph) {
            let mut nodes = Vec::new();
            for (name, proto) in take_tensors(subgraph) {
                let mut fresh = format!("{name}.{}", self.weights.len());
                while !self.names.insert(fresh.clone()) {
                    fresh.push('_');
                }
                self.insert(fresh.clone(), &proto)?;
                let (op_type, input, output) = ("Identity".into(), vec![fresh], vec![name]);
                nodes.push(NodeProto { op_type, input, output, ..NodeProto::default() });
            }
            subgraph.node.splice(..0, nodes);
            self.hoist_from_subgraphs(subgraph)?;
        }
        Ok(())
    }
}

fn subgraphs(graph: &mut GraphProto) -> impl Iterator<Item = &mut GraphProto> {
    attributes(&mut graph.node).filter_map(|attribute| attribute.g.as_deref_mut())
}

fn take_tensors(graph: &mut GraphProto) -> Vec<(String, TensorProto)> {
    let named = |proto: TensorProto| (proto.name.clone(), proto);
    let is_refused = |proto: &TensorProto| matches!(tensor_type(proto), Err(Error::Unsupported(_)));
    let (refused, tensors): (Vec<_>, Vec<_>) =
        take(&mut graph.initializer).into_iter().partition(is_refused);
    graph.node.splice(..0, refused.into_iter().map(constant_node));
    let mut tensors: Vec<_> = tensors.into_iter().map(named).collect();
    graph.node.retain_mut(|node| {
        take_large_constant(node).map(|constant| tensors.push(constant)).is_none()
    });
    tensors
}

/// As a node, a tensor such as an assertion's message is an error only if an output depends on it.
fn constant_node(proto: TensorProto) -> NodeProto {
    let (name, output) = (proto.name.clone(), vec![proto.name.clone()]);
    let (t, kind) = (Some(Box::new(proto)), AttributeProto::TENSOR);
    let attribute = vec![AttributeProto { name: "value".into(), t, kind, ..Default::default() }];
    NodeProto { op_type: "Constant".into(), name, output, attribute, ..NodeProto::default() }
}

fn take_large_constant(node: &mut NodeProto) -> Option<(String, TensorProto)> {
    let ([attribute], [name]) = (&mut node.attribute[..], &node.output[..]) else { return None };
    let is_constant = node.op_type == "Constant" && node.domain.is_empty() && node.input.is_empty();
    let is_large = |proto: &mut Box<TensorProto>| {
        tensor_type(proto).is_ok_and(|ty| ty.elements() > MAX_CONSTANT_ELEMENTS)
    };
    let has_value = is_constant && attribute.name == "value";
    attribute.t.take_if(|proto| has_value && is_large(proto)).map(|proto| (name.clone(), *proto))
}
