//! A model as its file holds it.

mod external;
mod inputs;
mod tensor;
mod weights;

use std::collections::HashMap;
use std::fmt;

use poptile_graph::{Result, SharedBytes, Weights, ensure, invalid};
use prost::Message;

use self::external::ExternalData;
pub use self::external::Folder;
pub use self::inputs::DeclaredInput;
pub(crate) use self::inputs::check_output;
use self::inputs::declared_dtype;
pub(crate) use self::tensor::{dtype, tensor};
use crate::proto::{Bytes, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetId};

/// A model's nodes and weights, before the types of its inputs are fixed.
pub struct OnnxModel {
    /// Its initializers, and those of its subgraphs, have moved to `weights`.
    pub(crate) graph: GraphProto,
    pub(crate) opsets: Vec<OperatorSetId>,
    /// By domain, name and overload.
    functions: HashMap<[String; 3], FunctionProto>,
    inputs: Vec<DeclaredInput>,
    weights: Weights,
}

impl OnnxModel {
    /// Whether `bytes` begin as an ONNX file does: with the field that holds its IR version.
    pub fn recognizes(bytes: &[u8]) -> bool {
        bytes.starts_with(&[0x08])
    }

    /// Reads a file. Weights share `bytes`, or the files in `folder`, wherever they are aligned.
    pub fn read(bytes: SharedBytes, folder: Option<Folder>) -> Result<OnnxModel> {
        let _span = tracing::info_span!("read").entered();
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
        let weights = weights::extract(&mut graph)?;
        // An input that has an initializer is a weight.
        let inputs = graph.input.iter().filter(|info| !weights.contains_key(&info.name));
        let inputs = inputs.map(|info| {
            DeclaredInput::read(info).map_err(|e| e.context(format!("the input `{}`", info.name)))
        });
        let inputs = inputs.collect::<Result<_>>()?;
        for info in &graph.output {
            declared_dtype(info).map_err(|e| e.context(format!("the output `{}`", info.name)))?;
        }

        let count = functions.len();
        let key = |f: &FunctionProto| [&f.domain, &f.name, &f.overload].map(String::clone);
        let functions: HashMap<_, _> = functions.into_iter().map(|f| (key(&f), f)).collect();
        ensure!(functions.len() == count, "two functions have one name");
        Ok(OnnxModel { graph, opsets, functions, inputs, weights })
    }

    /// The inputs that a caller gives, in order.
    pub fn inputs(&self) -> &[DeclaredInput] {
        &self.inputs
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

impl fmt::Debug for OnnxModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("OnnxModel");
        fields.field("inputs", &self.inputs).field("weights", &self.weights.len());
        fields.finish_non_exhaustive()
    }
}
