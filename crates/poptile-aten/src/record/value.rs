//! What a variable of a model's code can hold while the model is recorded.

use poptile_graph::{
    DType, Diagnostic, Error, Result, Scalar, TensorType, ValueId, ensure, invalid,
};

/// How deep containers may nest, and how many values one may hold in all.
const MAX_DEPTH: usize = 32;
const MAX_ITEMS: usize = 1 << 20;

const NEEDED_SOONER: &str = "a tensor's value is read into a Python number, or decides one, and that \
    is used where it must be known at compile time, as a size with no bound must; compute it from shapes, or keep \
    it in a tensor and use a mask";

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
    /// A Python number that depends on a tensor's elements, in a rank-0 tensor.
    Computed(ValueId),
    String(String),
    DType(DType),
    Type(TensorType),
    Tensor(ValueId),
    /// A list or a tuple.
    List(Vec<Value>),
    /// A dictionary or a named tuple, in order.
    Dict(Vec<(String, Value)>),
    /// A list, a dictionary or an object of TorchScript, which code may change.
    Reference(usize),
    /// A tensor of a TorchScript archive that the graph has yet to read.
    Stored(usize),
    /// What TorchScript puts in a variable that will not be read.
    Uninitialized,
    /// What a loop or a branch on the tiles has made of a variable, where that has no one type. It
    /// holds the reason, for the code that reads it.
    Undecided(String),
    /// A dotted name of TorchScript that is not a variable, such as `torch.add`.
    Global(String),
    /// What depends on an op that was refused.
    Unknown,
}

impl From<usize> for Value {
    fn from(size: usize) -> Value {
        Value::Number(Scalar::Int(size as i64))
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Value {
        Value::Number(flag.into())
    }
}

impl Value {
    pub fn tensor(&self) -> Result<ValueId> {
        if let Value::Tensor(tensor) = self {
            Ok(*tensor)
        } else {
            Err(invalid!("a tensor is expected"))
        }
    }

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
        let position = |length| index.position(length);
        let item = match (self, index) {
            (Value::Unknown, _) | (_, Value::Unknown) => Some(&Value::Unknown),
            (_, Value::Computed(_)) => return Err(needed_sooner()),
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

    /// The value as an index of a sequence of this length, if it is one.
    pub fn position(&self, length: usize) -> Option<usize> {
        let Value::Number(Scalar::Int(index)) = *self else { return None };
        let index = if index < 0 { index + length as i64 } else { index };
        usize::try_from(index).ok().filter(|&index| index < length)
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
        count.ok_or_else(|| Error::limit("a tuple or a string nests too deep or is too long"))
    }

    fn count_within(&self, depth: usize) -> Option<usize> {
        let inner = |item: &Value| item.count_within(depth.checked_sub(1)?);
        let items: Option<usize> = match self {
            Value::List(items) => items.iter().map(inner).sum(),
            Value::Dict(items) => items.iter().map(|(_, item)| inner(item)).sum(),
            Value::String(text) | Value::Global(text) => Some(text.len() / 8),
            _ => Some(0),
        };
        Some(items? + 1)
    }
}

/// The error for a [`Value::Computed`] where only a known number will do.
pub(crate) fn needed_sooner() -> Error {
    Error::unsupported(NEEDED_SOONER)
}

pub(crate) fn is_needed_sooner(refusal: &Diagnostic) -> bool {
    refusal.message == NEEDED_SOONER
}
