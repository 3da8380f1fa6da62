//! What the names in a list of nodes stand for.

use std::collections::HashMap;
use std::rc::Rc;

use poptile_graph::{Error, Result, ValueId, ensure, invalid, unsupported};

/// What a name stands for.
#[derive(Clone)]
pub(crate) enum Value {
    Tensor(ValueId),
    /// A list of tensors. It exists only while the model is imported.
    Sequence(Rc<[ValueId]>),
    /// An input that is left out, or an output that its rule does not give.
    Absent,
    /// The result of a node that cannot be compiled. Whatever reads it fails with an empty list of
    /// reasons, since that node has the reason.
    Refused,
}

impl Value {
    /// The tensors that it consists of.
    pub fn tensors(&self) -> &[ValueId] {
        match self {
            Value::Tensor(value) => std::slice::from_ref(value),
            Value::Sequence(values) => values,
            Value::Absent | Value::Refused => &[],
        }
    }

    /// The same with other tensors.
    pub fn map(&self, change: impl Fn(ValueId) -> ValueId) -> Value {
        match self {
            Value::Tensor(value) => Value::Tensor(change(*value)),
            Value::Sequence(values) => {
                Value::Sequence(values.iter().copied().map(change).collect())
            }
            other => other.clone(),
        }
    }

    /// The tensor, unless it is left out.
    pub fn optional(&self) -> Result<Option<ValueId>> {
        match self {
            Value::Tensor(value) => Ok(Some(*value)),
            Value::Absent => Ok(None),
            Value::Refused => Err(Error::Unsupported(Vec::new())),
            Value::Sequence(_) => Err(unsupported!(
                "a sequence is not supported here; join it with ConcatFromSequence, or take its \
                 tensors with SequenceAt"
            )),
        }
    }

    /// The tensor, which must be there.
    pub fn tensor(&self) -> Result<ValueId> {
        self.optional()?.ok_or_else(|| invalid!("a tensor is missing"))
    }
}

/// The values that a list of nodes can see.
#[derive(Default)]
pub(crate) struct Names<'a>(HashMap<&'a str, Value>);

impl<'a> Names<'a> {
    pub fn define(&mut self, name: &'a str, value: Value) -> Result<()> {
        ensure!(
            name.is_empty() || self.0.insert(name, value).is_none(),
            "`{name}` is defined twice"
        );
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<Value> {
        match self.0.get(name) {
            Some(value) => Ok(value.clone()),
            None if name.is_empty() => Ok(Value::Absent),
            None => Err(invalid!("`{name}` is used, but no input, initializer or node gives it")),
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }
}
