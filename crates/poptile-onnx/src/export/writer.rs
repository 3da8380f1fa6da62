//! Collecting ONNX nodes and initializers, under names that differ.

use std::collections::HashMap;

use poptile_graph::text::Namer;
use poptile_graph::{DType, Result, Scalar, Tensor, TensorType};
use poptile_ir::Pads;

use crate::proto::{
    AttributeProto, Bytes, Dimension, GraphProto, NodeProto, ShapeProto, TensorProto,
    TensorTypeProto, TypeProto, ValueInfo,
};

/// A tensor of the ONNX graph.
#[derive(Clone)]
pub(super) struct Value {
    pub name: String,
    pub ty: TensorType,
}

impl Value {
    pub fn declared(&self) -> ValueInfo {
        let size = |&size: &usize| Dimension { dim_value: Some(size as i64), dim_param: None };
        let shape = Some(ShapeProto { dim: self.ty.shape.iter().map(size).collect() });
        let tensor = Some(TensorTypeProto { elem_type: self.ty.dtype.codes().onnx as i32, shape });
        ValueInfo {
            name: self.name.clone(),
            ty: Some(TypeProto { tensor, ..TypeProto::default() }),
        }
    }
}

pub(super) fn names(x: &[Value]) -> Vec<&str> {
    x.iter().map(|x| &*x.name).collect()
}

fn attribute(name: &str, kind: i32) -> AttributeProto {
    AttributeProto { name: name.to_owned(), kind, ..AttributeProto::default() }
}

pub(super) fn int(name: &str, value: usize) -> AttributeProto {
    AttributeProto { i: Some(value as i64), ..attribute(name, AttributeProto::INT) }
}

pub(super) fn flag(name: &str, value: bool) -> AttributeProto {
    int(name, value.into())
}

pub(super) fn ints(name: &str, values: &[usize]) -> AttributeProto {
    let ints = values.iter().map(|&value| value as i64).collect();
    AttributeProto { ints, ..attribute(name, AttributeProto::INTS) }
}

pub(super) fn float(name: &str, value: Scalar) -> AttributeProto {
    AttributeProto { f: Some(value.to_f64() as f32), ..attribute(name, AttributeProto::FLOAT) }
}

pub(super) fn text(name: &str, value: &str) -> AttributeProto {
    AttributeProto { s: Some(value.into()), ..attribute(name, AttributeProto::STRING) }
}

pub(super) fn texts(name: &str, values: &[&str]) -> AttributeProto {
    let strings = values.iter().map(|&value| value.into()).collect();
    AttributeProto { strings, ..attribute(name, AttributeProto::STRINGS) }
}

/// All the amounts before, and then all those after, for `rank` axes.
pub(super) fn listed(pads: &Pads, rank: usize) -> Vec<usize> {
    let unpadded = || std::iter::repeat_n(0, rank - pads.0.len());
    (0..2).flat_map(|side| unpadded().chain(pads.0.iter().map(move |sides| sides[side]))).collect()
}

#[derive(Default)]
pub(super) struct Writer {
    /// The module path of the nodes being written.
    pub scope: String,
    /// The tokens of the run-time checks in the graph being written.
    pub tokens: Vec<String>,
    nodes: Vec<NodeProto>,
    initializers: Vec<TensorProto>,
    constants: HashMap<(TensorType, Bytes), String>,
    names: Namer,
}

impl Writer {
    pub fn finish(self) -> (Vec<NodeProto>, Vec<TensorProto>) {
        (self.nodes, self.initializers)
    }

    /// `stem`, with a number if it is taken.
    pub fn fresh(&mut self, stem: &str) -> String {
        let name = self.names.fresh(stem);
        // An empty name would mean a missing value.
        if name.is_empty() { self.names.fresh(stem) } else { name }
    }

    pub fn initializer(&mut self, name: &str, tensor: &Tensor) {
        self.store(name, tensor.ty(), Bytes::from_owner(Shared(tensor.clone())));
    }

    fn store(&mut self, name: &str, ty: &TensorType, raw_data: Bytes) {
        let dims = ty.shape.iter().map(|&size| size as i64).collect();
        let (name, data_type) = (name.to_owned(), ty.dtype.codes().onnx as i32);
        let tensor = TensorProto { dims, data_type, name, raw_data, ..TensorProto::default() };
        self.initializers.push(tensor);
    }

    /// An initializer, which equal constants share.
    fn literal(&mut self, ty: TensorType, bytes: Vec<u8>) -> String {
        let key = (ty, Bytes::from(bytes));
        if let Some(name) = self.constants.get(&key) {
            return name.clone();
        }
        let name = self.fresh("constant");
        self.store(&name, &key.0, key.1.clone());
        self.constants.insert(key, name.clone());
        name
    }

    pub fn constant(&mut self, tensor: &Tensor) -> String {
        self.literal(tensor.ty().clone(), tensor.as_bytes().to_vec())
    }

    /// A constant of a type that has no elements.
    pub fn empty(&mut self, ty: &TensorType) -> String {
        self.literal(ty.clone(), Vec::new())
    }

    pub fn scalar(&mut self, value: impl Into<Scalar>, dtype: DType) -> String {
        self.literal(
            TensorType::new(dtype, []),
            value.into().to_bytes(dtype)[..dtype.size()].to_vec(),
        )
    }

    /// A vector of `i64`.
    pub fn vector(&mut self, values: impl IntoIterator<Item = i64>) -> String {
        let bytes: Vec<_> = values.into_iter().flat_map(i64::to_le_bytes).collect();
        self.literal(TensorType::new(DType::I64, [bytes.len() / 8]), bytes)
    }

    pub fn sizes(&mut self, values: &[usize]) -> String {
        self.vector(values.iter().map(|&value| value as i64))
    }

    /// A node with `count` outputs. It and they are named for the module path and the op.
    pub fn node(
        &mut self,
        op: &str,
        inputs: &[&str],
        attribute: Vec<AttributeProto>,
        count: usize,
    ) -> Vec<String> {
        let stem =
            if self.scope.is_empty() { op.to_owned() } else { format!("{}/{op}", self.scope) };
        let name = self.fresh(&stem);
        let output: Vec<_> =
            (0..count).map(|index| self.fresh(&format!("{name}:{index}"))).collect();
        let (input, op_type) =
            (inputs.iter().map(|&input| input.to_owned()).collect(), op.to_owned());
        self.nodes.push(NodeProto {
            input,
            output: output.clone(),
            name,
            op_type,
            attribute,
            ..NodeProto::default()
        });
        output
    }

    /// A node with attributes and one output.
    pub fn with(&mut self, op: &str, inputs: &[&str], attributes: Vec<AttributeProto>) -> String {
        self.node(op, inputs, attributes, 1).remove(0)
    }

    pub fn op(&mut self, op: &str, inputs: &[&str]) -> String {
        self.with(op, inputs, Vec::new())
    }

    /// `op(x, number)`
    pub fn by(&mut self, op: &str, x: &str, number: impl Into<Scalar>, dtype: DType) -> String {
        let number = self.scalar(number, dtype);
        self.op(op, &[x, &number])
    }

    /// A graph's output, which must be the result of a node of that graph.
    pub fn output(&mut self, name: String, x: &Value) -> ValueInfo {
        let (input, output) = (vec![x.name.clone()], vec![name.clone()]);
        self.nodes.push(NodeProto {
            input,
            output,
            op_type: "Identity".to_owned(),
            ..NodeProto::default()
        });
        Value { name, ty: x.ty.clone() }.declared()
    }

    /// An attribute that is the graph from `inputs` to what `body` gives.
    pub fn subgraph(
        &mut self,
        name: &str,
        inputs: &[Value],
        body: impl FnOnce(&mut Writer) -> Result<Vec<Value>>,
    ) -> Result<AttributeProto> {
        let (outer, scope) = (std::mem::take(&mut self.nodes), self.scope.clone());
        let (outer_tokens, mut output) = (std::mem::take(&mut self.tokens), Vec::new());
        for result in body(self)? {
            let name = self.fresh("result");
            output.push(self.output(name, &result));
        }
        let node = std::mem::replace(&mut self.nodes, outer);
        (self.scope, self.tokens) = (scope, outer_tokens);
        let input = inputs.iter().map(Value::declared).collect();
        let graph =
            GraphProto { node, name: self.fresh(name), input, output, ..GraphProto::default() };
        Ok(AttributeProto { g: Some(Box::new(graph)), ..attribute(name, AttributeProto::GRAPH) })
    }

    pub fn cast(&mut self, x: &str, from: DType, to: DType) -> String {
        if from == to {
            x.to_owned()
        } else {
            self.with("Cast", &[x], vec![int("to", to.codes().onnx as usize)])
        }
    }

    pub fn reshape(&mut self, x: &str, shape: &[usize]) -> String {
        let shape = self.sizes(shape);
        self.with("Reshape", &[x, &shape], vec![flag("allowzero", true)])
    }

    pub fn expand(&mut self, x: &str, shape: &[usize]) -> String {
        let shape = self.sizes(shape);
        self.op("Expand", &[x, &shape])
    }
}

/// A weight's bytes, without a copy.
struct Shared(Tensor);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}
