//! Building a user's own op out of aten ops.

use std::collections::HashMap;

use poptile_graph::{
    Attribute, DType, InputKind, Location, Result, Scalar, TensorType, ensure, invalid,
};

use crate::functionalize::written_inputs;
use crate::{AtenGraph, Operand, Recorded, Recording};

/// A tensor within an [`Expansion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value(pub(crate) Recorded);

/// An argument of an op. Values, numbers, strings, dtypes and vectors of those convert to it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is the Python value of that name")]
pub enum Argument {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    String(String),
    DType(DType),
    Tensor(Value),
    List(Vec<Argument>),
    /// An argument that is given by name.
    Keyword(String, Box<Argument>),
}

macro_rules! conversions {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Argument {
            fn from(value: $from) -> Argument {
                Argument::$variant(value.into())
            }
        }
    )*};
}

conversions!(bool => Bool, i32 => Int, i64 => Int, f64 => Float, &str => String, DType => DType, Value => Tensor);

impl<T: Into<Argument>> From<Vec<T>> for Argument {
    fn from(items: Vec<T>) -> Argument {
        Argument::List(items.into_iter().map(Into::into).collect())
    }
}

impl Argument {
    /// `name=value`
    pub fn keyword(name: &str, value: impl Into<Argument>) -> Argument {
        Argument::Keyword(name.to_owned(), Box::new(value.into()))
    }

    /// Its value, if it is a number.
    pub fn number(&self) -> Option<f64> {
        match *self {
            Argument::Bool(value) => Some(value.into()),
            Argument::Int(value) => Some(value as f64),
            Argument::Float(value) => Some(value),
            _ => None,
        }
    }

    /// An attribute of stage text, whose operands are positions in `tensors`.
    #[doc(hidden)]
    pub fn of(attribute: &Attribute, tensors: &[Value]) -> Argument {
        match attribute {
            Attribute::Scalar(Scalar::Bool(value)) => Argument::Bool(*value),
            Attribute::Scalar(Scalar::Int(value)) => Argument::Int(*value),
            Attribute::Scalar(number) => Argument::Float(number.to_f64()),
            Attribute::String(text) => Argument::String(text.clone()),
            Attribute::DType(dtype) => Argument::DType(*dtype),
            Attribute::List(items) => {
                Argument::List(items.iter().map(|item| Argument::of(item, tensors)).collect())
            }
            Attribute::Operand(position) => {
                tensors.get(*position).map_or(Argument::None, |&x| x.into())
            }
            Attribute::Tensor(tensor) => {
                let mut items = tensor.scalars().map(|x| Argument::of(&Attribute::Scalar(x), &[]));
                match tensor.shape() {
                    [] => items.next().unwrap_or(Argument::None),
                    _ => Argument::List(items.collect()),
                }
            }
            Attribute::None | Attribute::Type(_) => Argument::None,
        }
    }

    fn operand(self) -> (Option<String>, Operand) {
        let operand = match self {
            Argument::None => Operand::None,
            Argument::Bool(value) => Operand::Number(Scalar::Bool(value)),
            Argument::Int(value) => Operand::Number(Scalar::Int(value)),
            Argument::Float(value) => Operand::Number(Scalar::Float(value)),
            Argument::String(text) => Operand::String(text),
            Argument::DType(dtype) => Operand::DType(dtype),
            Argument::Tensor(value) => Operand::Tensor(value.0),
            Argument::List(items) => {
                Operand::List(items.into_iter().map(|x| x.operand().1).collect())
            }
            Argument::Keyword(name, value) => return (Some(name), value.operand().1),
        };
        (None, operand)
    }
}

/// The aten ops that stand for one op of a model. They keep its layer and its line.
pub struct Expansion {
    pub(crate) recording: Recording,
    pub(crate) location: Location,
    pub(crate) types: HashMap<Value, TensorType>,
    inputs: usize,
}

impl Expansion {
    /// Calls an op of PyTorch that has one result, such as `aten.mul`.
    pub fn op(
        &mut self,
        name: &str,
        arguments: impl IntoIterator<Item = impl Into<Argument>>,
    ) -> Result<Value> {
        match self.ops(name, arguments)?[..] {
            [result] => Ok(result),
            ref all => Err(invalid!("{name} has {} results; call it with `ops`", all.len())),
        }
    }

    /// Calls one that has any number of results, such as `aten.split`.
    pub fn ops(
        &mut self,
        name: &str,
        arguments: impl IntoIterator<Item = impl Into<Argument>>,
    ) -> Result<Vec<Value>> {
        let arguments: Vec<_> = arguments.into_iter().map(|x| x.into().operand()).collect();
        let results = self.recording.call_untyped(name, &arguments, &self.location);
        let results =
            results.map_err(|error| error.context(format!("{name}, in its expansion")))?;
        let is_fixed = results.iter().flat_map(|it| &it.formulas).all(Option::is_none);
        ensure!(is_fixed, "an expansion cannot have a shape that depends on data");
        Ok(results.into_iter().map(|it| self.typed(it.handle, it.ty)).collect())
    }

    /// The dtype and shape of a value of this expansion.
    pub fn ty(&self, value: Value) -> Result<&TensorType> {
        self.types.get(&value).ok_or_else(|| invalid!("the value is of another expansion"))
    }

    #[doc(hidden)]
    pub fn new(location: Location) -> Expansion {
        Expansion { recording: Recording::default(), location, types: HashMap::new(), inputs: 0 }
    }

    /// Adds an input to the graph.
    #[doc(hidden)]
    pub fn input(&mut self, ty: &TensorType) -> Result<Value> {
        self.inputs += 1;
        let input =
            self.recording.input(&self.inputs.to_string(), InputKind::Data, ty.clone(), false)?;
        Ok(self.typed(input, ty.clone()))
    }

    /// The graph. It changes none of its inputs, and its outputs are new tensors.
    #[doc(hidden)]
    pub fn finish(mut self, results: &[Value]) -> Result<AtenGraph> {
        let copy = |&result: &Value| {
            self.ty(result).map(drop).and_then(|()| self.op("aten.clone", [result]))
        };
        let results: Vec<_> =
            results.iter().map(copy).map(|x| x.map(|x| x.0)).collect::<Result<_>>()?;
        let graph = self.recording.finish(&results)?;
        ensure!(written_inputs(&graph, &|_| false)?.is_empty(), "its expansion writes to an input");
        Ok(graph)
    }

    pub(crate) fn typed(&mut self, recorded: Recorded, ty: TensorType) -> Value {
        self.types.insert(Value(recorded), ty);
        Value(recorded)
    }
}
