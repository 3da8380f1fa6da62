//! Op schemas, and binding a call's arguments to them.
//!
//! The syntax is that of PyTorch's `native_functions.yaml` without the results, and with three
//! additions:
//! - The type `Operand` is a tensor or a Python number, so one schema stands for both overloads.
//! - `~` before a name waives the argument: it cannot change a result, so it is dropped.
//! - `TensorOptions` stands for `dtype`, `layout`, `device` and `pin_memory`.
//!
//! `SymInt` is written as `int`. A `Generator` must be `None`.

use poptile_graph::{Argument, Attribute, Scalar};

use crate::dtypes;

const TENSOR_OPTIONS: &str =
    "ScalarType? dtype=None, Layout? ~layout, Device? ~device, bool? ~pin_memory";

/// In the order of `c10::MemoryFormat`.
const MEMORY_FORMATS: [&str; 4] =
    ["contiguous_format", "preserve_format", "channels_last", "channels_last_3d"];

pub(crate) struct Schema {
    pub name: &'static str,
    pub parameters: Vec<Parameter>,
}

pub(crate) struct Parameter {
    pub name: &'static str,
    pub kind: Kind,
    pub default: Option<Attribute>,
    pub is_waived: bool,
    is_optional: bool,
    is_keyword_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Tensor,
    Operand,
    Tensors,
    OptionalTensors,
    /// A tensor's value, written out.
    Literal,
    /// A list of tensor types.
    Types,
    Scalar,
    Int,
    /// A list for which, if there is a length, one number may stand.
    Ints(Option<usize>),
    Float,
    Floats,
    Scalars,
    Bool,
    /// A list that must have this length.
    Bools(usize),
    Generator,
    String,
    ScalarType,
    Layout,
    Device,
    MemoryFormat,
}

impl Schema {
    /// # Panics
    /// If `text` is malformed. Every schema is a literal in the table, which a test reads whole.
    pub fn parse(text: &'static str) -> Schema {
        let (name, list) = text.strip_suffix(')').and_then(|t| t.split_once('(')).expect(text);
        let items = split_items(list).into_iter().flat_map(|item| match item {
            "TensorOptions" => split_items(TENSOR_OPTIONS),
            item => vec![item],
        });
        let (mut parameters, mut is_keyword_only) = (Vec::new(), false);
        for item in items {
            match item {
                "*" => is_keyword_only = true,
                _ => parameters.push(Parameter::parse(item, is_keyword_only).expect(text)),
            }
        }
        Schema { name, parameters }
    }

    /// The value of each parameter, if the arguments fit.
    ///
    /// Among the arguments, a tensor literal stands for a number that TorchScript has boxed in a
    /// tensor. It becomes a number again wherever one is allowed.
    pub fn bind(&self, arguments: &[Argument]) -> Option<Vec<Attribute>> {
        let mut values = vec![None; self.parameters.len()];
        for (position, argument) in arguments.iter().enumerate() {
            let index = match &argument.name {
                // An in-place op calls it so, even where the pure one has another name.
                Some(name) if name == "self" && position == 0 => 0,
                Some(name) => self.position(name)?,
                None => Some(position)
                    .filter(|&at| self.parameters.get(at).is_some_and(|p| !p.is_keyword_only))?,
            };
            let value = self.parameters[index].convert(&argument.value)?;
            if values[index].replace(value).is_some() {
                return None;
            }
        }
        let pairs = self.parameters.iter().zip(values);
        pairs.map(|(p, value)| value.filter(|_| !p.is_waived).or(p.default.clone())).collect()
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.parameters.iter().position(|parameter| parameter.name == name)
    }
}

impl Parameter {
    fn parse(text: &'static str, is_keyword_only: bool) -> Option<Parameter> {
        let (ty, rest) = text.split_once(' ')?;
        let (name, default) = rest.split_once('=').map_or((rest, None), |(n, d)| (n, Some(d)));
        let length = |of: &str, ty: &str| ty.strip_prefix(of)?.strip_suffix(']')?.parse().ok();
        let kind = match ty.trim_end_matches('?') {
            "Tensor" => Kind::Tensor,
            "Operand" => Kind::Operand,
            "Tensor[]" => Kind::Tensors,
            "Tensor?[]" => Kind::OptionalTensors,
            "Literal" => Kind::Literal,
            "Type[]" => Kind::Types,
            "Scalar" => Kind::Scalar,
            "int" => Kind::Int,
            "int[]" => Kind::Ints(None),
            "float" => Kind::Float,
            "float[]" => Kind::Floats,
            "Scalar[]" => Kind::Scalars,
            "bool" => Kind::Bool,
            "Generator" => Kind::Generator,
            "str" => Kind::String,
            "ScalarType" => Kind::ScalarType,
            "Layout" => Kind::Layout,
            "Device" => Kind::Device,
            "MemoryFormat" => Kind::MemoryFormat,
            other if other.starts_with("bool") => Kind::Bools(length("bool[", other)?),
            other => Kind::Ints(Some(length("int[", other)?)),
        };
        let is_waived = name.starts_with('~');
        let mut parameter = Parameter {
            name: name.trim_start_matches('~'),
            kind,
            default: is_waived.then_some(Attribute::None),
            is_waived,
            is_optional: is_waived || ty.ends_with('?'),
            is_keyword_only,
        };
        if let Some(default) = default {
            parameter.default = Some(parameter.convert(&literal(default)?)?);
        }
        Some(parameter)
    }

    /// Whether stage text gives the argument without its name when it is among the first.
    pub fn is_data(&self) -> bool {
        use Kind::{Literal, Operand, OptionalTensors, Tensor, Tensors};
        matches!(self.kind, Tensor | Operand | Tensors | OptionalTensors | Literal)
            && !self.is_keyword_only
    }

    /// `value` in the one form that this parameter holds it in, if it is of the right type.
    fn convert(&self, value: &Attribute) -> Option<Attribute> {
        use Attribute as A;
        let is_tensor = |item: &A| matches!(item, A::Operand(_) | A::Tensor(_));
        let is_int = |item: &A| matches!(item, A::Scalar(Scalar::Int(_)));
        let each = |items: &[A], kind| {
            let item = Parameter { kind, default: None, is_optional: false, ..*self };
            items.iter().map(|value| item.convert(value)).collect::<Option<_>>().map(A::List)
        };
        let fits = match (self.kind, value) {
            (_, A::None) => self.is_optional,
            (Kind::Operand | Kind::Scalar, A::Tensor(boxed)) => {
                return boxed.scalars().next().map(A::Scalar);
            }
            (Kind::Ints(Some(length)), A::Scalar(Scalar::Int(_))) => {
                return Some(A::List(vec![value.clone(); length]));
            }
            (Kind::Float, A::Scalar(number @ Scalar::Int(_))) => return Some(number.to_f64().into()),
            (Kind::Floats, A::List(items)) => return each(items, Kind::Float),
            (Kind::Scalars, A::List(items)) => return each(items, Kind::Scalar),
            (Kind::Bools(length), A::List(items)) if length == items.len() => {
                return each(items, Kind::Bool);
            }
            // Python passes these for each other.
            (Kind::Bool, A::Scalar(Scalar::Int(flag @ (0 | 1)))) => return Some((*flag == 1).into()),
            (Kind::Int, A::Scalar(Scalar::Bool(flag))) => return Some(i64::from(*flag).into()),
            (Kind::ScalarType, A::Scalar(Scalar::Int(code))) => {
                return dtypes::from_script(*code).ok().map(A::DType);
            }
            (Kind::MemoryFormat, A::Scalar(Scalar::Int(code))) => {
                let name = MEMORY_FORMATS.get(usize::try_from(*code).ok()?)?;
                return self.convert(&A::String((*name).to_owned()));
            }
            (Kind::MemoryFormat, A::String(name)) if name == "preserve_format" => {
                return Some(A::None);
            }
            (Kind::Device, A::String(name)) if name == "cpu" => return Some(A::None),
            (Kind::MemoryFormat, A::String(name)) => MEMORY_FORMATS.contains(&name.as_str()),
            (Kind::Tensor, _) => is_tensor(value),
            (Kind::Tensors, A::List(items)) => items.iter().all(is_tensor),
            (Kind::OptionalTensors, A::List(items)) => {
                items.iter().all(|item| is_tensor(item) || *item == A::None)
            }
            (Kind::Types, A::List(items)) => items.iter().all(|item| matches!(item, A::Type(_))),
            (Kind::Ints(_), A::List(items)) => items.iter().all(is_int),
            (Kind::Operand, A::Operand(_) | A::Scalar(_))
            | (Kind::Literal, A::Tensor(_))
            | (Kind::Scalar, A::Scalar(_))
            | (Kind::Int, A::Scalar(Scalar::Int(_)))
            | (Kind::Float, A::Scalar(Scalar::Float(_)))
            | (Kind::Bool, A::Scalar(Scalar::Bool(_)))
            | (Kind::String | Kind::Device, A::String(_))
            | (Kind::ScalarType, A::DType(_))
            // `torch.strided`
            | (Kind::Layout, A::Scalar(Scalar::Int(0))) => true,
            _ => false,
        };
        fits.then(|| value.clone())
    }
}

/// The parts of `list` between those commas that are not within brackets or quotes.
fn split_items(list: &str) -> Vec<&str> {
    let (mut in_brackets, mut in_quotes) = (false, false);
    let items = list.split(|c| {
        match c {
            '[' | ']' => in_brackets = c == '[',
            '\'' | '"' => in_quotes = !in_quotes,
            _ => {}
        }
        c == ',' && !in_brackets && !in_quotes
    });
    items.map(str::trim).filter(|item| !item.is_empty()).collect()
}

fn literal(text: &str) -> Option<Attribute> {
    Some(match text {
        "None" => Attribute::None,
        "True" | "False" => (text == "True").into(),
        _ if text.starts_with('[') => {
            let items = split_items(text.strip_prefix('[')?.strip_suffix(']')?);
            Attribute::List(items.into_iter().map(literal).collect::<Option<_>>()?)
        }
        _ if text.starts_with(['\'', '"']) => text.trim_matches(['\'', '"']).to_owned().into(),
        _ => match text.parse::<i64>() {
            Ok(value) => value.into(),
            Err(_) => text.parse::<f64>().ok()?.into(),
        },
    })
}
