//! Small files, built in memory.

use poptile_graph::{Monitor, Result, SharedBytes};
use poptile_ir::Graph;
use poptile_onnx::proto::*;
use poptile_onnx::{Folder, Given, OnnxModel};
use prost::Message;

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

/// A node that is named for its outputs.
pub fn node(op: &str, inputs: &str, outputs: &str, attribute: &[AttributeProto]) -> NodeProto {
    let (input, output, attribute) = (words(inputs), words(outputs), attribute.to_vec());
    let name = format!("/net/{outputs}");
    NodeProto { op_type: op.into(), input, output, attribute, name, ..Default::default() }
}

pub fn int(name: &str, value: i64) -> AttributeProto {
    let (name, kind) = (name.into(), AttributeProto::INT);
    AttributeProto { name, kind, i: Some(value), ..Default::default() }
}

pub fn subgraph(name: &str, inputs: &str, node: Vec<NodeProto>, outputs: &str) -> AttributeProto {
    let graph =
        GraphProto { node, input: untyped(inputs), output: untyped(outputs), ..Default::default() };
    let (name, kind) = (name.into(), AttributeProto::GRAPH);
    AttributeProto { name, kind, g: Some(Box::new(graph)), ..Default::default() }
}

fn untyped(names: &str) -> Vec<ValueInfo> {
    words(names).into_iter().map(|name| ValueInfo { name, ty: None }).collect()
}

pub fn integers(name: &str, values: &[i64]) -> TensorProto {
    let (name, dims) = (name.into(), vec![values.len() as i64]);
    TensorProto { name, dims, data_type: 7, int64_data: values.to_vec(), ..Default::default() }
}

pub fn floats(name: &str, values: &[f32]) -> TensorProto {
    let (name, dims) = (name.into(), vec![values.len() as i64]);
    let raw_data = values.iter().flat_map(|x| x.to_le_bytes()).collect();
    TensorProto { name, dims, data_type: 1, raw_data, ..Default::default() }
}

fn opsets() -> Vec<OperatorSetId> {
    vec![OperatorSetId { domain: String::new(), version: 18 }]
}

/// A function from `x` to `y`.
pub fn function(name: &str, node: Vec<NodeProto>) -> FunctionProto {
    let (name, input, output) = (name.into(), words("x"), words("y"));
    FunctionProto { name, input, output, node, opset_import: opsets(), ..Default::default() }
}

/// A model from `x: f32[2,3]` to `y`.
pub fn model(node: Vec<NodeProto>, initializer: Vec<TensorProto>) -> ModelProto {
    let dim = [2, 3].map(|size| Dimension { dim_value: Some(size), dim_param: None }).to_vec();
    let tensor = Some(TensorTypeProto { elem_type: 1, shape: Some(ShapeProto { dim }) });
    let ty = Some(TypeProto { tensor, ..Default::default() });
    let (input, output) = (vec![ValueInfo { name: "x".into(), ty }], untyped("y"));
    let graph = Some(GraphProto { node, initializer, input, output, ..Default::default() });
    ModelProto { ir_version: 10, graph, opset_import: opsets(), ..Default::default() }
}

pub fn read(model: &ModelProto, folder: Option<Folder>) -> Result<OnnxModel> {
    OnnxModel::read(SharedBytes::new(model.encode_to_vec()), folder)
}

/// The `ir` stage for the inputs whose types are declared in full.
pub fn import_bytes(bytes: Vec<u8>) -> Result<Graph> {
    let model = OnnxModel::read(SharedBytes::new(bytes), None)?;
    let types: Vec<_> = model.inputs().iter().filter_map(|input| input.ty()).collect();
    Ok(model.import(Given::Types(&types), model.weights(), &Monitor::default())?.graph)
}

pub fn import(model: &ModelProto) -> Result<Graph> {
    import_bytes(model.encode_to_vec())
}

pub fn refusal(model: &ModelProto) -> String {
    import(model).unwrap_err().to_string()
}
