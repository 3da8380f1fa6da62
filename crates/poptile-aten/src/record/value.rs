//! What a variable of a model's code can hold while the model is recorded.

use poptile_graph::{DType, Error, Result, Scalar, TensorType, ValueId, ensure, invalid};

/// How deep containers may nest, and how many values one may hold in all.
const MAX_DEPTH: usize = 32;
const MAX_ITEMS: usize = 1 << 20;

#[derive(Clone, Debug)]
pub(crate) enum Value {
    None,
    Number(Scalar),
    /// A Python number that TorchScript holds in a rank-0 tensor. It promotes as a number.
    Boxed {
        number: Scalar,
        /// Whether it is a constant of the file, rather than worked out from sizes.
        is_stored: bool,
    },
    String(String),
    DType(DType),
    Type(TensorType),
    Tensor(ValueId),
    /// A list or a tuple.
    List(Vec<Value>),
    /// A dictionary or a named tuple, in order.
    Dict(Vec<(String, Value)>),
    /// A module of a TorchScript archive.
    Module(usize),
    /// A dotted name of TorchScript that is not a variable, such as `torch.add`.
    Global(String),
    /// What depends on an op that was refused.
    Unknown,
}

impl Value {
    pub fn is_unknown(&self) -> bool {
        match self {
            Value::List(items) => items.iter().any(Value::is_unknown),
            other => matches!(other, Value::Unknown),
        }
    }

    /// The items of a sequence that must have `count` of them.
    pub fn unpack(self, count: usize) -> Result<Vec<Value>> {
        let items = match self {
            Value::List(items) => items,
            Value::Dict(items) => items.into_iter().map(|(_, item)| item).collect(),
            Value::Unknown => vec![Value::Unknown; count],
            _ => return Err(invalid!("{count} values are expected, but there is one")),
        };
        ensure!(items.len() == count, "{count} values are expected, but there are {}", items.len());
        Ok(items)
    }

    /// `self[index]`
    pub fn item(&self, index: &Value) -> Result<Value> {
        let position = |length: usize| match index {
            Value::Number(Scalar::Int(index)) if *index < 0 => {
                length.checked_sub(usize::try_from(index.unsigned_abs()).ok()?)
            }
            Value::Number(Scalar::Int(index)) => usize::try_from(*index).ok(),
            _ => None,
        };
        let item = match (self, index) {
            (Value::Unknown, _) | (_, Value::Unknown) => Some(&Value::Unknown),
            (Value::List(items), _) => position(items.len()).and_then(|at| items.get(at)),
            (Value::Dict(items), _) => {
                let key = index.key()?;
                let by_key = items.iter().find(|(name, _)| *name == key);
                by_key.or_else(|| items.get(position(items.len())?)).map(|(_, item)| item)
            }
            _ => None,
        };
        item.cloned().ok_or_else(|| invalid!("the code reads an item that is not there"))
    }

    /// The value as the key of a dictionary.
    pub fn key(&self) -> Result<String> {
        match self {
            Value::String(text) => Ok(text.clone()),
            Value::Number(number) => Ok(number.to_string()),
            _ => Err(invalid!("a dictionary's key is neither a string nor a number")),
        }
    }

    /// How many values this is, itself included, or an error if that is beyond the limits.
    pub fn count(&self) -> Result<usize> {
        let count = self.count_within(MAX_DEPTH).filter(|&count| count <= MAX_ITEMS);
        count.ok_or_else(|| Error::limit("a tuple or list nests too deep or is too long"))
    }

    fn count_within(&self, depth: usize) -> Option<usize> {
        let inner = |item: &Value| item.count_within(depth.checked_sub(1)?);
        let items: Option<usize> = match self {
            Value::List(items) => items.iter().map(inner).sum(),
            Value::Dict(items) => items.iter().map(|(_, item)| inner(item)).sum(),
            _ => Some(0),
        };
        Some(items? + 1)
    }
}
