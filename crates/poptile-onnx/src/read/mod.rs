//! A model as its file holds it.

mod external;
mod inputs;
mod order;
mod tensor;
mod weights;

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use poptile_graph::{Result, SharedBytes, Weights, ensure, invalid, unsupported};
use prost::Message;

use self::external::ExternalData;
pub use self::external::Folder;
pub use self::inputs::DeclaredInput;
use self::inputs::declared_dtype;
pub(crate) use self::inputs::{check_output, declared_item};
pub(crate) use self::order::{free_names, used_names};
pub(crate) use self::tensor::{dtype, tensor};
use crate::proto::{
    Bytes, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetId, ValueInfo,
};

/// A model's nodes and weights, before the types of its inputs are fixed.
#[derive(Clone)]
pub struct OnnxModel {
    /// Its initializers, and those of its subgraphs, have moved to `weights`.
    pub(crate) graph: Arc<GraphProto>,
    pub(crate) opsets: Vec<OperatorSetId>,
    /// By domain, name and overload.
    functions: Arc<HashMap<[String; 3], FunctionProto>>,
    inputs: Vec<DeclaredInput>,
    weights: Weights,
}

impl OnnxModel {
    /// Whether `bytes` begin as an ONNX file does: with the field that holds its IR version.
    /// ONNX Runtime's own format counts too, so that `read` can explain it.
    pub fn recognizes(bytes: &[u8]) -> bool {
        bytes.starts_with(&[0x08]) || is_ort_format(bytes)
    }

    /// Reads a file. Weights share `bytes`, or the files in `folder`, wherever they are aligned.
    pub fn read(bytes: SharedBytes, folder: Option<Folder>) -> Result<OnnxModel> {
        let _span = tracing::info_span!("read").entered();
        if is_ort_format(&bytes) {
            return Err(unsupported!(
                "this is an .ort file, in a format that only ONNX Runtime reads; give the .onnx \
                 file that it was converted from"
            ));
        }
        let ModelProto { graph, opset_import: opsets, mut functions, .. } =
            ModelProto::decode(Bytes::from_owner(bytes))
                .map_err(|error| invalid!("the ONNX file is truncated or corrupt: {error}"))?;
        let missing = |part| invalid!("the ONNX file is truncated or corrupt: it has no {part}");
        let mut graph = graph.ok_or_else(|| missing("graph"))?;
        if opsets.is_empty() {
            return Err(missing("opset"));
        }

        let mut external = ExternalData::new(folder);
        weights::attach_all(&mut graph, &mut functions, &mut external)?;
        order::sort(&mut graph.node)?;
        functions.iter_mut().try_for_each(|function| order::sort(&mut function.node))?;
        // An input that has an initializer is a weight, until it is overridden.
        let defaults: HashSet<_> = graph.initializer.iter().map(|it| it.name.clone()).collect();
        let weights = weights::extract(&mut graph)?;
        let inputs = graph.input.iter().filter(|info| !defaults.contains(&info.name));
        let inputs = inputs.map(read_input);
        let inputs = inputs.collect::<Result<_>>()?;
        for info in &graph.output {
            declared_dtype(info).map_err(|e| e.context(format!("the output `{}`", info.name)))?;
        }

        let count = functions.len();
        let key = |f: &FunctionProto| [&f.domain, &f.name, &f.overload].map(String::clone);
        let functions: HashMap<_, _> = functions.into_iter().map(|f| (key(&f), f)).collect();
        ensure!(functions.len() == count, "two functions have one name");
        Ok(OnnxModel {
            graph: Arc::new(graph),
            opsets,
            functions: Arc::new(functions),
            inputs,
            weights,
        })
    }

    /// The inputs that a caller gives, in order.
    pub fn inputs(&self) -> &[DeclaredInput] {
        &self.inputs
    }

    /// The inputs that have an initializer as their default, and are not overridden.
    pub fn optional_inputs(&self) -> impl Iterator<Item = &str> {
        let names = self.graph.input.iter().map(|info| &*info.name);
        names.filter(|name| self.weights.contains_key(*name))
    }

    /// The model that takes the optional input `name` after its other inputs, and has no such weight.
    pub fn overriding(mut self, name: &str) -> Result<OnnxModel> {
        let info = self.graph.input.iter().find(|info| info.name == name);
        let (Some(info), Some(_)) = (info, self.weights.remove(name)) else {
            return Err(invalid!("the model has no optional input `{name}`"));
        };
        self.inputs.push(read_input(info)?);
        Ok(self)
    }

    /// The initializers by name. Those that fix a shape are constants once the model is imported.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// The model's own function that `node` calls, if it calls one.
    pub(crate) fn function(&self, node: &NodeProto) -> Option<&FunctionProto> {
        if self.functions.is_empty() {
            return None;
        }
        self.functions.get(&[&node.domain, &node.op_type, &node.overload].map(String::clone))
    }
}

/// A FlatBuffer has its identifier after the offset of its root.
fn is_ort_format(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(b"ORTM")
}

fn read_input(info: &ValueInfo) -> Result<DeclaredInput> {
    DeclaredInput::read(info).map_err(|error| error.context(format!("the input `{}`", info.name)))
}

impl fmt::Debug for OnnxModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("OnnxModel");
        fields.field("inputs", &self.inputs).field("weights", &self.weights.len());
        fields.finish_non_exhaustive()
    }
}
