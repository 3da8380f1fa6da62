//! From the `ir` stage of an inference graph to a standard ONNX model.
//!
//! A composite that ONNX has an op for becomes that op, and any other goes through its expansion.
//! The file computes what the graph does, on NaN and on bad indices too, or the export is refused.

mod checks;
mod composites;
mod control;
mod core_ops;
mod elementwise;
mod extremes;
mod integers;
mod layers;
mod writer;

use poptile_graph::{InputKind, Result, Weights, ensure, invalid, unsupported};
use poptile_ir::counted::CountOutput;
use poptile_ir::expand;
use poptile_ir::{Graph, Node, Op};
use poptile_passes::{remove_dead_code, without_complex};
use prost::Message;

use self::writer::{Value, Writer};
use crate::proto::{GraphProto, ModelProto, OperatorSetId, ValueInfo};

/// The opset that is written, and the first version of the file format that has it.
const OPSET: i64 = 23;
const IR_VERSION: i64 = 11;

/// The most that one protocol buffer can hold.
const LARGEST_FILE: usize = i32::MAX as usize;

/// ONNX has few ops for these, and its casts to them treat large numbers differently.
fn refuse_narrow_dtypes(graph: &Graph) -> Result<()> {
    let results = graph.nodes().iter().flat_map(|node| &node.results);
    let values = graph.inputs().iter().map(|input| &input.value).chain(results);
    let mut dtypes = values.map(|&value| graph.ty(value).dtype);
    match dtypes.find(|dtype| dtype.float8().is_some() || dtype.bits() < 8) {
        Some(dtype) => Err(unsupported!("{dtype} cannot be exported to ONNX")),
        None => {
            graph.nodes().iter().flat_map(|node| &node.regions).try_for_each(refuse_narrow_dtypes)
        }
    }
}

/// The bytes of an ONNX file that computes `graph`, with `weights` as initializers.
pub fn export(graph: &Graph, weights: &Weights) -> Result<Vec<u8>> {
    let mut ports =
        graph.data_inputs().map(|x| x.value).chain(graph.outputs().iter().map(|x| x.value));
    if ports.any(|x| graph.ty(x).dtype.is_complex()) {
        return Err(refusal("complex inputs and outputs"));
    }
    let graph = &remove_dead_code(&without_complex(&remove_dead_code(graph)?)?)?;
    refuse_narrow_dtypes(graph)?;
    let (mut w, uses) = (Writer::default(), graph.use_counts());
    let (mut arguments, mut input) = (Vec::new(), Vec::new());
    for port in graph.inputs() {
        let value = Value { name: w.fresh(&port.name), ty: graph.ty(port.value).clone() };
        if port.kind == InputKind::Data {
            input.push(value.declared());
        } else if uses[port.value.index()] > 0 {
            let name = &port.name;
            let tensor =
                weights.get(name).ok_or_else(|| invalid!("the weight `{name}` has no value"))?;
            let tensor = &tensor.as_real()?;
            ensure!(*tensor.ty() == value.ty, "the weight `{name}` must be {}", value.ty);
            w.initializer(&value.name, tensor);
        }
        arguments.push(value);
    }
    let name = |(position, output): (usize, &poptile_graph::Output)| {
        w.fresh(&output.name.clone().unwrap_or_else(|| format!("output{position}")))
    };
    let names: Vec<_> = graph.outputs().iter().enumerate().map(name).collect();
    let mut results = inline(&mut w, graph, &arguments)?;
    if let Some(token) = checks::token(&mut w) {
        results = results.iter().map(|x| checks::after(&mut w, x, &token)).collect();
    }
    let output = outputs(&mut w, graph, names, results)?;

    let (node, initializer) = w.finish();
    let name = "main".to_owned();
    let model = ModelProto {
        ir_version: IR_VERSION,
        producer_name: "poptile".to_owned(),
        producer_version: env!("CARGO_PKG_VERSION").to_owned(),
        graph: Some(GraphProto { node, name, initializer, input, output, ..GraphProto::default() }),
        opset_import: vec![OperatorSetId { domain: String::new(), version: OPSET }],
        functions: Vec::new(),
    };
    match model.encoded_len() {
        ..=LARGEST_FILE => Ok(model.encode_to_vec()),
        bytes => Err(unsupported!("the model takes {bytes} bytes, but an ONNX file holds 2 GiB")),
    }
}

/// Declares the outputs, without any padding and without those that are its lengths.
fn outputs(
    w: &mut Writer,
    graph: &Graph,
    names: Vec<String>,
    mut results: Vec<Value>,
) -> Result<Vec<ValueInfo>> {
    let counts = graph.outputs().iter().map(|it| CountOutput::named(it.name.as_deref()?));
    let counts: Vec<_> = counts.collect();
    for (length, count) in results.clone().iter().zip(&counts) {
        let Some(CountOutput { output, axis }) = *count else { continue };
        let padded =
            results.get_mut(output).ok_or_else(|| invalid!("there is no output {output}"))?;
        let (start, end, axes) = (w.sizes(&[0]), w.reshape(&length.name, &[1]), w.sizes(&[axis]));
        padded.name = w.op("Slice", &[&padded.name, &start, &end, &axes]);
    }
    let shown = names.into_iter().zip(&results).enumerate().filter(|(at, _)| counts[*at].is_none());
    let declare = |(output, (name, x))| {
        let mut info = w.output(name, x);
        let shape = info.ty.as_mut().and_then(|ty| ty.tensor.as_mut()?.shape.as_mut());
        for (axis, size) in shape.into_iter().flat_map(|shape| &mut shape.dim).enumerate() {
            size.dim_value.take_if(|_| counts.contains(&Some(CountOutput { output, axis })));
        }
        info
    };
    Ok(shown.map(declare).collect())
}

/// Writes the nodes of `graph`, on `arguments`, and gives its outputs.
fn inline(w: &mut Writer, graph: &Graph, arguments: &[Value]) -> Result<Vec<Value>> {
    let mut names = vec![String::new(); graph.value_count()];
    for (input, argument) in graph.inputs().iter().zip(arguments) {
        names[input.value.index()].clone_from(&argument.name);
    }
    let value = |names: &[String], id: poptile_graph::ValueId| Value {
        name: names[id.index()].clone(),
        ty: graph.ty(id).clone(),
    };
    for node in graph.nodes() {
        let operands: Vec<_> = node.operands.iter().map(|&id| value(&names, id)).collect();
        node.location.scope().clone_into(&mut w.scope);
        let results =
            translate(w, graph, node, &operands).map_err(|error| error.at(&node.origin()))?;
        for (id, name) in node.results.iter().zip(results) {
            names[id.index()] = name;
        }
    }
    Ok(graph.outputs().iter().map(|output| value(&names, output.value)).collect())
}

/// The names of the node's results.
fn translate(w: &mut Writer, graph: &Graph, node: &Node, x: &[Value]) -> Result<Vec<String>> {
    let types = graph.types(&node.results);
    let names = |values: &[Value]| values.iter().map(|value| value.name.clone()).collect();
    Ok(match &node.op {
        Op::Constant(tensor) => vec![w.constant(tensor)],
        // Runtimes mishandle empty tensors in many ops.
        Op::Core(_) if types[0].elements() == 0 => vec![w.empty(types[0])],
        Op::Core(op) => vec![core_ops::translate(w, op, x, types[0])?],
        Op::Composite(op) => match composites::translate(w, op, x, types[0]) {
            Some(results) => results,
            None => names(&inline(w, &expansion(node, x)?, x)?),
        },
        Op::Repeat(rounds) => control::repeat(w, rounds, &node.regions[0], x)?,
        Op::While => control::repeat_while(w, &node.regions[0], x)?,
        Op::If => control::branch(w, &node.regions, x)?,
        Op::Call { .. } => names(&inline(w, &node.regions[0], x)?),
        Op::CustomGradient { .. } | Op::Objective => names(&x[..types.len()]),
        Op::Check { message } => {
            checks::check(w, &x[0].name, message);
            Vec::new()
        }
        Op::RandomKey => return Err(refusal("random draws")),
        Op::VarUpdate => return Err(refusal("a change to an input or a weight")),
        Op::HostCall { .. } => return Err(refusal("a call to the host")),
        Op::Chip(_) => return Err(refusal("a graph for several chips")),
        Op::Accumulate { .. } => return Err(refusal("training")),
    })
}

/// A graph of core ops that computes `node` alone.
fn expansion(node: &Node, operands: &[Value]) -> Result<Graph> {
    let mut graph = Graph::default();
    let input = |x: &Value| {
        graph.add_input(&format!("operand{}", graph.inputs().len()), InputKind::Data, x.ty.clone())
    };
    let inputs = operands.iter().map(input).collect::<Result<Vec<_>>>()?;
    for result in
        graph.add_node(node.op.clone(), &inputs, Vec::new(), node.location.clone())?.to_vec()
    {
        graph.add_output(None, result);
    }
    remove_dead_code(&expand(&graph)?)
}

fn refusal(what: &str) -> poptile_graph::Error {
    unsupported!("{what} cannot be exported to ONNX")
}
