//! How types, numbers, tensors and graphs are written in a saved executable.
//!
//! What is read goes through the same constructors as what is compiled, so it has their invariants.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{
    DType, Graph, InputKind, Location, Operation, Result, Scalar, Tensor, TensorType, ValueId,
    invalid,
};

/// `["f32", [2, 3]]`
impl Serialize for TensorType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.dtype, &self.shape).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for TensorType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (dtype, shape) = <(DType, Vec<usize>)>::deserialize(deserializer)?;
        let ty = TensorType::new(dtype, shape);
        ty.check_limits().map(|()| ty).map_err(D::Error::custom)
    }
}

/// A float is its bits, since JSON has no infinities and no NaN.
#[derive(Serialize, Deserialize)]
enum StoredScalar {
    Bool(bool),
    Int(i64),
    Float(u64),
}

impl Serialize for Scalar {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Scalar::Bool(value) => StoredScalar::Bool(value),
            Scalar::Int(value) => StoredScalar::Int(value),
            Scalar::Float(value) => StoredScalar::Float(value.to_bits()),
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match StoredScalar::deserialize(deserializer)? {
            StoredScalar::Bool(value) => Scalar::Bool(value),
            StoredScalar::Int(value) => Scalar::Int(value),
            StoredScalar::Float(bits) => Scalar::Float(f64::from_bits(bits)),
        })
    }
}

/// Its type, and its bytes in base 64.
impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.ty(), BASE64_STANDARD.encode(self.as_bytes())).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (ty, text) = <(TensorType, String)>::deserialize(deserializer)?;
        let bytes = BASE64_STANDARD.decode(text).map_err(D::Error::custom)?;
        Tensor::from_bytes(ty.dtype, &ty.shape, &bytes).map_err(D::Error::custom)
    }
}

/// A graph or one of its regions. Values are numbered: the inputs, and then each node's results.
#[derive(Serialize, Deserialize)]
struct Block<O> {
    inputs: Vec<(String, InputKind, TensorType)>,
    nodes: Vec<StoredNode<O>>,
    outputs: Vec<(Option<String>, usize)>,
}

#[derive(Serialize, Deserialize)]
struct StoredNode<O> {
    op: O,
    operands: Vec<usize>,
    /// The positions of earlier blocks.
    regions: Vec<usize>,
    location: Location,
}

/// A flat list of blocks, which ends with the graph's own. So reading one needs no recursion.
impl<O: Operation + Serialize> Serialize for Graph<O> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut blocks = Vec::new();
        flatten(self, &mut blocks);
        blocks.serialize(serializer)
    }
}

fn flatten<'a, O: Operation>(graph: &'a Graph<O>, blocks: &mut Vec<Block<&'a O>>) -> usize {
    let mut numbers = vec![0; graph.value_count()];
    let results = graph.nodes().iter().flat_map(|node| &node.results);
    for (number, value) in graph.inputs().iter().map(|x| &x.value).chain(results).enumerate() {
        numbers[value.index()] = number;
    }
    let inputs = graph.inputs().iter().map(|x| (x.name.clone(), x.kind, graph.ty(x.value).clone()));
    let nodes = graph.nodes().iter().map(|node| StoredNode {
        op: &node.op,
        operands: node.operands.iter().map(|value| numbers[value.index()]).collect(),
        regions: node.regions.iter().map(|region| flatten(region, blocks)).collect(),
        location: node.location.clone(),
    });
    let outputs = graph.outputs().iter().map(|x| (x.name.clone(), numbers[x.value.index()]));
    let block =
        Block { inputs: inputs.collect(), nodes: nodes.collect(), outputs: outputs.collect() };
    blocks.push(block);
    blocks.len() - 1
}

impl<'de, O: Operation + Deserialize<'de>> Deserialize<'de> for Graph<O> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        rebuild(Vec::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

fn rebuild<O: Operation>(blocks: Vec<Block<O>>) -> Result<Graph<O>> {
    let mut built: Vec<Option<Graph<O>>> = Vec::new();
    for Block { inputs, nodes, outputs } in blocks {
        let (mut graph, mut values) = (Graph::default(), Vec::new());
        let find = |values: &[ValueId], number: usize| {
            values.get(number).copied().ok_or_else(|| invalid!("value {number} is not defined"))
        };
        for (name, kind, ty) in inputs {
            values.push(graph.add_input(&name, kind, ty)?);
        }
        for StoredNode { op, operands, regions, location } in nodes {
            let operands = operands.iter().map(|&number| find(&values, number));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let regions: Option<_> = regions.iter().map(|&at| built.get_mut(at)?.take()).collect();
            let regions = regions.ok_or_else(|| invalid!("a region is missing, or used twice"))?;
            values.extend(graph.add_node(op, &operands, regions, location)?);
        }
        for (name, number) in outputs {
            graph.add_output(name, find(&values, number)?);
        }
        built.push(Some(graph));
    }
    let graph = built.pop().flatten().ok_or_else(|| invalid!("a graph has no block"))?;
    graph.verify().map(|()| graph)
}
