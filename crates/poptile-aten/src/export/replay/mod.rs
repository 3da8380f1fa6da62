//! Records an exported graph node by node, and holds each result to the type that PyTorch gave it.

mod autocast;
mod nested;

use std::collections::HashMap;

use poptile_graph::{
    DType, Error, Location, Result, Scalar, Tensor, TensorType, ensure, invalid, unsupported,
};

use super::Export;
use super::schema::{
    Argument, Device, Float, Graph, InputSpec, NamedArgument, Node, OutputSpec, STRIDED, TreeSpec,
};
use crate::dtypes;
use crate::record::{Recorder, Value};
use crate::unknown_gradient::Cause;

/// On inputs without a batch axis, PyTorch records another shape for these than it computes.
const MISTYPED: [&str; 2] = ["aten.multi_margin_loss", "aten.multilabel_margin_loss"];

impl Export {
    /// Records the program, and gives what it returns.
    pub fn record(&self, recorder: &mut Recorder, inputs: &[Value]) -> Result<Value> {
        let module = &self.program.graph_module;
        let values = self.inputs.iter().map(String::as_str).zip(inputs.iter().cloned()).collect();
        let is_small = |(name, input): (&String, &Value)| {
            let sizes = self.meta(name).ok().zip(input.tensor().ok());
            sizes.is_some_and(|(meta, tensor)| meta.has_small_open_size(recorder.ty(tensor)))
        };
        let modes = Modes {
            has_small_size: self.inputs.iter().zip(inputs).any(is_small),
            ..Modes::default()
        };
        let mut replay = Replay::new(&module.graph, values, modes);
        for (name, value) in &self.integers {
            replay.values.insert(name, Value::Number((*value).into()));
        }
        for (name, held) in &self.held {
            replay.values.insert(name, recorder.held(held)?);
        }
        for spec in &module.signature.input_specs {
            if let InputSpec::Token { arg } = spec {
                replay.values.insert(&arg.name, Value::None);
            }
        }
        replay.run(recorder)?;

        // After decompositions, mutations are outputs. They all take effect at once, so every
        // output is copied before the first is written.
        let (mut outputs, mut writes) = (Vec::new(), Vec::new());
        for spec in &module.signature.output_specs {
            match spec {
                OutputSpec::UserOutput { arg } => outputs.push(replay.value(arg)?),
                OutputSpec::BufferMutation { arg, buffer_name } => {
                    let target = self.placeholders.get(buffer_name).unwrap_or(buffer_name);
                    writes.push((replay.named(target)?, replay.named(&arg.name)?));
                }
                OutputSpec::UserInputMutation { arg, user_input_name } => {
                    writes.push((replay.named(user_input_name)?, replay.named(&arg.name)?));
                }
                OutputSpec::Token(_) => {}
                OutputSpec::LossOutput(_) => {
                    return Err(unsupported!(
                        "the program returns gradients; export the forward pass alone"
                    ));
                }
            }
        }
        let nowhere = Location::default();
        if !writes.is_empty() {
            let values = outputs.iter_mut().chain(writes.iter_mut().map(|(_, new)| new));
            for value in values.filter(|value| matches!(value, Value::Tensor(_))) {
                *value = recorder.apply("aten.clone", [value.clone()], &nowhere)?;
            }
        }
        for (target, new) in writes {
            recorder.apply("aten.copy_", [target, new], &nowhere)?;
        }
        Ok(self.nest(&outputs).unwrap_or(Value::List(outputs)))
    }

    /// The outputs in the containers that `forward` returned them in, for the sake of their keys.
    fn nest(&self, outputs: &[Value]) -> Option<Value> {
        let signature = self.program.graph_module.module_call_graph.first()?.signature.as_ref()?;
        let (_version, spec): (u32, TreeSpec) = serde_json::from_str(&signature.out_spec).ok()?;
        let mut leaves = outputs.iter();
        spec.fill(&mut leaves).filter(|_| leaves.next().is_none())
    }
}

impl TreeSpec {
    fn fill(&self, leaves: &mut std::slice::Iter<Value>) -> Option<Value> {
        if self.container.is_none() {
            return leaves.next().cloned();
        }
        let items = self.children_spec.iter().map(|child| child.fill(leaves));
        let items: Vec<Value> = items.collect::<Option<_>>()?;
        let keys = self.context.as_str().and_then(|k| serde_json::from_str::<Vec<String>>(k).ok());
        Some(match keys.filter(|keys| keys.len() == items.len()) {
            Some(keys) => Value::Dict(keys.into_iter().zip(items).collect()),
            None => Value::List(items),
        })
    }
}

struct Replay<'a> {
    graph: &'a Graph,
    values: HashMap<&'a str, Value>,
    /// Results to which the file gives another type than the op's rule, with both types. That
    /// matters only if they are used: a norm's statistics, for one, vary by device.
    disputed: HashMap<&'a str, String>,
    modes: Modes,
}

/// What the blocks around a graph have set.
#[derive(Clone, Copy, Default)]
struct Modes {
    /// Why no gradient is known for any of its nodes.
    cause: Option<Cause>,
    /// Whether autocast is on: for the CPU, and for other devices.
    autocast: [bool; 2],
    /// Whether an open size is 0 or 1. The export took it to be more, so an op such as `squeeze` may
    /// now give another shape than the file records.
    has_small_size: bool,
}

impl<'a> Replay<'a> {
    fn new(graph: &'a Graph, values: HashMap<&'a str, Value>, modes: Modes) -> Self {
        Replay { graph, values, disputed: HashMap::new(), modes }
    }

    /// Records a nested graph on these arguments, and gives its outputs.
    fn inline(
        graph: &'a Graph,
        arguments: Vec<Value>,
        modes: Modes,
        recorder: &mut Recorder,
    ) -> Result<Vec<Value>> {
        let (wanted, given) = (graph.inputs.len(), arguments.len());
        ensure!(wanted == given, "a nested graph takes {wanted} values, but is given {given}");
        let mut body = Replay::new(graph, HashMap::new(), modes);
        for (parameter, argument) in graph.inputs.iter().zip(arguments) {
            body.define(parameter, argument, recorder)?;
        }
        body.run(recorder)?;
        graph.outputs.iter().map(|output| body.value(output)).collect()
    }

    fn run(&mut self, recorder: &mut Recorder) -> Result<()> {
        let mut follows_function = false;
        for node in &self.graph.nodes {
            let (target, inputs, outputs) = node.without_token();
            let (name, mut location) = (op_name(target), node.location());
            if recorder.is_training
                && let Some(cause) = self.why_gradient_is_unknown(node)
            {
                location = cause.mark(location);
            }
            // A function's `forward` runs with the grad mode off. If it sets the mode itself,
            // PyTorch also records the nodes after it as if the mode had stayed off.
            let is_function = recorder.is_training && is_block_of_function(node);
            let is_doubtful = std::mem::replace(&mut follows_function, is_function) || is_function;
            let nested = name.strip_prefix("higher_order.");
            let result = match nested {
                Some(kind) => self.nested(kind, node, is_doubtful, recorder, &location),
                None => self.call(&name, node, inputs, recorder, &location),
            };
            let result = result.or_else(|e| recorder.refuse(e.or_at(&location.within(&name))))?;
            let defined = match outputs {
                [] => Ok(()),
                [output] if nested.is_none() => self.define(output, result, recorder),
                outputs => result.unpack(outputs.len()).and_then(|results| {
                    outputs.iter().zip(results).try_for_each(|(o, r)| self.define(o, r, recorder))
                }),
            };
            defined.map_err(|error| error.at(&location.within(&name)))?;
            for token in &node.outputs[..node.outputs.len() - outputs.len()] {
                self.define(token, Value::None, recorder)?;
            }
            if let [Argument::Tensor(only)] = outputs
                && let Some(why) = self.disputed.remove(only.name.as_str())
                && !MISTYPED.contains(&name.as_str())
            {
                return Err(Error::invalid(why).at(&location.within(&name)));
            }
        }
        Ok(())
    }

    fn call(
        &self,
        name: &str,
        node: &Node,
        inputs: &[NamedArgument],
        recorder: &mut Recorder,
        location: &Location,
    ) -> Result<Value> {
        // Python's operators have no schema, so their arguments' names mean nothing.
        let has_names = node.target.starts_with("torch.ops.");
        let arguments = inputs.iter().map(|input| {
            let name = Some(input.name.as_str()).filter(|name| has_names && !name.is_empty());
            match &input.arg {
                Argument::Complex { real, imag } => {
                    Ok((name, self.complex([float(real)?, float(imag)?], node, recorder)?))
                }
                other => Ok((name, self.value(other)?)),
            }
        });
        let mut arguments = arguments.collect::<Result<Vec<_>>>()?;
        self.autocast(name, node, &mut arguments, recorder, location)?;
        recorder.call(name, arguments, location)
    }

    /// A rank-0 constant, as wide as the tensors of `node` so that it promotes as the number does.
    fn complex(&self, parts: [Scalar; 2], node: &Node, recorder: &mut Recorder) -> Result<Value> {
        let mut tensors = node.inputs.iter().flat_map(|input| self.value(&input.arg)?.tensor());
        let is_wide = tensors.any(|x| recorder.ty(x).dtype.part() == DType::F64);
        let ty = TensorType::new(if is_wide { DType::C128 } else { DType::C64 }, []);
        recorder.constant(Tensor::from_scalars(ty, &parts)?).map(Value::Tensor)
    }

    fn why_gradient_is_unknown(&self, node: &Node) -> Option<Cause> {
        let grad_mode = node.has_lost_grad_mode().then_some(Cause::GradMode);
        self.modes.cause.or(grad_mode).or_else(|| node.is_in_function().then_some(Cause::Function))
    }

    fn define(&mut self, output: &'a Argument, value: Value, recorder: &Recorder) -> Result<()> {
        match output {
            Argument::Tensor(tensor) => self.define_name(&tensor.name, value, recorder),
            Argument::Name(name) => self.define_name(name, value, recorder),
            Argument::Union(inner) => self.define(inner, value, recorder),
            Argument::Tensors(tensors) => {
                let mut pairs = tensors.iter().zip(value.unpack(tensors.len())?);
                pairs
                    .try_for_each(|(tensor, value)| self.define_name(&tensor.name, value, recorder))
            }
            _ => Ok(()),
        }
    }

    fn define_name(&mut self, name: &'a str, value: Value, recorder: &Recorder) -> Result<()> {
        if let (Value::Tensor(tensor), Some(meta)) = (&value, self.graph.tensor_values.get(name))
            && let ty = recorder.ty(*tensor)
            && !meta.admits(ty, !self.modes.has_small_size)
        {
            let theirs = meta.example("")?.ty;
            let why = format!("Poptile makes `{name}` a {ty}, but the file says {theirs}");
            self.disputed.insert(name, why);
        }
        self.values.insert(name, value);
        Ok(())
    }

    fn named(&self, name: &str) -> Result<Value> {
        if let Some(why) = self.disputed.get(name) {
            return Err(Error::invalid(why));
        }
        self.values.get(name).cloned().ok_or_else(|| invalid!("`{name}` is not defined"))
    }

    fn value(&self, argument: &Argument) -> Result<Value> {
        fn list<T>(items: &[T], value: impl Fn(&T) -> Result<Value>) -> Result<Value> {
            items.iter().map(value).collect::<Result<_>>().map(Value::List)
        }
        let number = |number: Scalar| Ok(Value::Number(number));
        match argument {
            Argument::None(_) | Argument::Layout(STRIDED) => Ok(Value::None),
            Argument::Tensor(tensor) => self.named(&tensor.name),
            Argument::Tensors(tensors) => list(tensors, |tensor| self.named(&tensor.name)),
            Argument::Int(value) => number((*value).into()),
            Argument::Ints(values) => list(values, |&value| number(value.into())),
            Argument::Float(value) => float(value).and_then(number),
            Argument::Floats(values) => list(values, |value| float(value).and_then(number)),
            Argument::Bool(value) => number((*value).into()),
            Argument::Bools(values) => list(values, |&value| number(value.into())),
            // A model that was exported without its weights stands for the same on the host.
            Argument::Device(Device { kind }) if kind == "meta" => {
                Ok(Value::String("cpu".to_owned()))
            }
            Argument::String(text) | Argument::Device(Device { kind: text }) => {
                Ok(Value::String(text.clone()))
            }
            Argument::Name(name) => self.named(name),
            Argument::Union(inner) => self.value(inner),
            Argument::Unions(items) => list(items, |item| self.value(item)),
            Argument::ScalarType(code) => dtypes::from_export(*code).map(Value::DType),
            Argument::MemoryFormat(code) => Ok(Value::String(String::from(match code {
                1 => "contiguous_format",
                2 => "channels_last",
                3 => "channels_last_3d",
                4 => "preserve_format",
                _ => return Err(invalid!("there is no memory format {code}")),
            }))),
            Argument::Layout(_) => Err(unsupported!(
                "sparse tensors are not supported; use to_dense() before the export"
            )),
            Argument::Complex { .. }
            | Argument::Graph { .. }
            | Argument::Operator(_)
            | Argument::Other(_) => Err(unsupported!(
                "an argument is a complex number, an object or a function; pass a tensor instead"
            )),
        }
    }
}

impl Node {
    /// Its target, inputs and outputs, or those of the op that `with_effects` wraps. The recorder
    /// keeps effects in order, and so needs no token.
    fn without_token(&self) -> (&str, &[NamedArgument], &[Argument]) {
        match (self.target.as_str(), &self.inputs[..], &self.outputs[..]) {
            (
                "torch.ops.higher_order.with_effects",
                [_, NamedArgument { arg: Argument::Operator(target), .. }, inputs @ ..],
                [_, outputs @ ..],
            ) => (target, inputs, outputs),
            whole => whole,
        }
    }
}

/// Whether `node` has a body that is all within an `autograd.Function`.
fn is_block_of_function(node: &Node) -> bool {
    node.inputs.iter().any(|input| match &input.arg {
        Argument::Graph { graph } => {
            !graph.nodes.is_empty() && graph.nodes.iter().all(Node::is_in_function)
        }
        _ => false,
    })
}

fn float(value: &Float) -> Result<Scalar> {
    let value = match value {
        Float::Finite(value) => *value,
        Float::Spelt(text) => text.parse().map_err(|_| invalid!("`{text}` is not a number"))?,
    };
    Ok(value.into())
}

/// `aten.add` for `torch.ops.aten.add.Tensor`: the arguments tell the overload.
fn op_name(target: &str) -> String {
    match target.strip_prefix("torch.ops.") {
        Some(name) => name.splitn(3, '.').take(2).collect::<Vec<_>>().join("."),
        None => target.to_owned(),
    }
}
