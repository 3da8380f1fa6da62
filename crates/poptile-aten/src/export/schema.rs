//! The parts of `torch/_export/serde/schema.py` (version 8) that Poptile reads.

use std::collections::HashMap;

use serde::Deserialize;
use serde::de::IgnoredAny;

/// The fields that every version has, for naming the version of a file that cannot be read.
#[derive(Deserialize)]
pub(super) struct Header {
    pub schema_version: Version,
    pub torch_version: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Version {
    pub major: u32,
    pub minor: u32,
}

#[derive(Deserialize)]
pub(super) struct Program {
    pub graph_module: GraphModule,
    pub range_constraints: HashMap<String, Bounds>,
    pub schema_version: Version,
    #[serde(default)]
    pub guards_code: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Bounds {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub(super) struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    pub module_call_graph: Vec<ModuleCall>,
    /// By the context of a named tuple's [`TreeSpec`].
    #[serde(default)]
    pub treespec_namedtuple_fields: HashMap<String, NamedTuple>,
}

#[derive(Deserialize)]
pub(super) struct NamedTuple {
    pub field_names: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct ModuleCall {
    pub signature: Option<CallSignature>,
}

#[derive(Deserialize)]
pub(super) struct CallSignature {
    /// A [`TreeSpec`] after its version, as JSON.
    pub out_spec: String,
    /// The same for `(args, kwargs)`.
    #[serde(default)]
    pub in_spec: String,
    /// Those of `args`, and then those of `kwargs`.
    pub forward_arg_names: Option<Vec<String>>,
}

/// The containers around flattened values.
#[derive(Deserialize)]
pub(super) struct TreeSpec {
    /// Nothing for a leaf.
    #[serde(rename = "type")]
    pub container: Option<String>,
    /// For a mapping, its keys as JSON.
    pub context: serde_json::Value,
    pub children_spec: Vec<TreeSpec>,
}

#[derive(Deserialize)]
pub(super) struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<String, TensorMeta>,
    /// Only those of inputs are read, and others may be of any form.
    #[serde(default)]
    pub sym_int_values: HashMap<String, serde_json::Value>,
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    pub metadata: Metadata,
}

#[derive(Deserialize)]
pub(super) struct Metadata {
    #[serde(default)]
    pub stack_trace: String,
    #[serde(default)]
    pub nn_module_stack: String,
    /// The function of PyTorch that Python called.
    #[serde(default)]
    pub torch_fn: String,
}

#[derive(Deserialize)]
pub(super) struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub(super) struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub(super) enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_complex")]
    Complex { real: Float, imag: Float },
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_bools")]
    Bools(Vec<bool>),
    #[serde(rename = "as_string")]
    String(String),
    /// A number that an earlier node computed.
    #[serde(rename = "as_name")]
    Name(String),
    /// A union of some of the other variants.
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool")]
    #[serde(alias = "as_optional_tensor")]
    Union(Box<Argument>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools")]
    #[serde(alias = "as_optional_tensors")]
    Unions(Vec<Argument>),
    #[serde(rename = "as_scalar_type")]
    ScalarType(i64),
    #[serde(rename = "as_memory_format")]
    MemoryFormat(i64),
    #[serde(rename = "as_layout")]
    Layout(i64),
    #[serde(rename = "as_device")]
    Device(Device),
    #[serde(rename = "as_graph")]
    Graph { graph: Box<Graph> },
    #[serde(rename = "as_operator")]
    Operator(String),
    /// What no supported op takes.
    #[serde(rename = "as_strings", alias = "as_custom_obj")]
    #[serde(alias = "as_nested_tensors", alias = "as_int_lists")]
    #[serde(alias = "as_string_to_argument", alias = "as_float_lists")]
    Other(IgnoredAny),
}

#[derive(Deserialize)]
pub(super) struct Device {
    #[serde(rename = "type")]
    pub kind: String,
}

/// JSON has no infinities or NaN, so those are written as strings.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Float {
    Finite(f64),
    Spelt(String),
}

#[derive(Deserialize)]
pub(super) struct TensorMeta {
    pub dtype: i64,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub storage_offset: Size,
    pub layout: i64,
    pub device: Device,
    pub requires_grad: Option<bool>,
}

#[derive(Deserialize)]
pub(super) enum Size {
    #[serde(rename = "as_int")]
    Static(usize),
    #[serde(rename = "as_expr")]
    Dynamic {
        /// As SymPy's `srepr` prints it.
        expr_str: String,
        /// The value for the example inputs.
        hint: Option<Box<Size>>,
    },
}

#[derive(Deserialize)]
pub(super) struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum InputSpec {
    UserInput {
        arg: Argument,
    },
    Parameter {
        arg: Named,
        parameter_name: String,
    },
    Buffer {
        arg: Named,
        buffer_name: String,
    },
    TensorConstant {
        arg: Named,
        tensor_constant_name: String,
    },
    ConstantInput(IgnoredAny),
    /// What the ops with effects hand on, to keep their order.
    Token {
        arg: Named,
    },
    CustomObj(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OutputSpec {
    UserOutput {
        arg: Argument,
    },
    #[serde(alias = "parameter_mutation")]
    BufferMutation {
        arg: Named,
        #[serde(alias = "parameter_name")]
        buffer_name: String,
    },
    UserInputMutation {
        arg: Named,
        user_input_name: String,
    },
    Token(IgnoredAny),
    #[serde(alias = "gradient_to_parameter", alias = "gradient_to_user_input")]
    LossOutput(IgnoredAny),
}

/// Where each weight or constant is stored.
#[derive(Deserialize)]
pub(super) struct Payloads {
    pub config: HashMap<String, Payload>,
}

#[derive(Deserialize)]
pub(super) struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}

/// The code of `torch.strided`.
pub(super) const STRIDED: i64 = 7;
