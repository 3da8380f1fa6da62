//! The Rust types that attributes and known inputs are read as.

use poptile_graph::{DType, Result, Tensor, ensure, invalid};

use crate::proto::{AttributeProto, GraphProto};
use crate::read::{dtype, tensor};

/// What an attribute can be read as.
pub(super) trait FromAttribute<'a>: Sized {
    fn from_attribute(attribute: &'a AttributeProto) -> Result<Self>;
}

macro_rules! attributes {
    ($($ty:ty: $kind:ident, $what:literal, |$attribute:ident| $value:expr;)*) => {$(
        impl<'a> FromAttribute<'a> for $ty {
            fn from_attribute($attribute: &'a AttributeProto) -> Result<Self> {
                ensure!($attribute.kind == AttributeProto::$kind, "it must be {}", $what);
                $value
            }
        }
    )*};
}

attributes! {
    i64: INT, "an integer", |a| Ok(a.i());
    usize: INT, "an integer", |a| size(a.i());
    bool: INT, "an integer", |a| Ok(a.i() != 0);
    DType: INT, "an integer", |a| dtype(a.i());
    f64: FLOAT, "a float", |a| Ok(a.f().into());
    &'a str: STRING, "a string", |a| text(a.s());
    Vec<i64>: INTS, "a list of integers", |a| Ok(a.ints.clone());
    Vec<usize>: INTS, "a list of integers", |a| a.ints.iter().copied().map(size).collect();
    Vec<f64>: FLOATS, "a list of floats", |a| Ok(a.floats.iter().map(|&x| x.into()).collect());
    Vec<&'a str>: STRINGS, "a list of strings", |a| a.strings.iter().map(|s| text(s)).collect();
    Tensor: TENSOR, "a tensor", |a| tensor(a.t.as_ref().ok_or_else(|| invalid!("it is empty"))?);
    &'a GraphProto: GRAPH, "a graph", |a| a.g.as_deref().ok_or_else(|| invalid!("it is empty"));
}

fn size(number: i64) -> Result<usize> {
    usize::try_from(number).map_err(|_| invalid!("{number} must not be negative"))
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| invalid!("it is not UTF-8"))
}

/// What a known input can be read as. A list is the elements in order, whatever the shape.
pub(super) trait FromTensor: Sized {
    fn from_tensor(tensor: &Tensor) -> Result<Self>;
}

impl FromTensor for Tensor {
    fn from_tensor(tensor: &Tensor) -> Result<Self> {
        Ok(tensor.clone())
    }
}

macro_rules! elements {
    ($($ty:ty: |$tensor:ident| $list:expr;)*) => {$(
        impl FromTensor for Vec<$ty> {
            fn from_tensor($tensor: &Tensor) -> Result<Self> {
                $list
            }
        }

        impl FromTensor for $ty {
            fn from_tensor(tensor: &Tensor) -> Result<Self> {
                match Vec::<$ty>::from_tensor(tensor)?[..] {
                    [one] => Ok(one),
                    _ => Err(invalid!("it is {}, but must be one number", tensor.ty())),
                }
            }
        }
    )*};
}

elements! {
    i64: |tensor| integers(tensor);
    usize: |tensor| integers(tensor)?.into_iter().map(size).collect();
    f64: |tensor| Ok(tensor.to_f64_vec());
    bool: |tensor| Ok(tensor.scalars().map(|x| x.to_f64() != 0.0).collect());
}

fn integers(tensor: &Tensor) -> Result<Vec<i64>> {
    ensure!(tensor.dtype().is_integer(), "it is {}, but must hold integers", tensor.ty());
    Ok(tensor.scalars().map(|x| x.to_i64()).collect())
}
