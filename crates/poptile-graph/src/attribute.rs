//! An op's arguments in the form that every stage's text shares.

use crate::{DType, Result, Scalar, Tensor, TensorType, invalid, suggestion};

/// The value of an argument.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Attribute {
    /// `none`
    None,
    /// `true`, `3`, `0.5`
    Scalar(Scalar),
    /// `"text"`
    String(String),
    /// `f32`
    DType(DType),
    /// `f32[2,3]`
    Type(TensorType),
    /// `[1, 2]`
    List(Vec<Attribute>),
    /// `f32[2]{1.0, 2.0}`
    Tensor(Tensor),
    /// `%x`: the node's operand at this position. Operands are numbered as they appear in the text.
    Operand(usize),
}

/// An argument, named or positional.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Argument {
    /// Printed as `name=`.
    pub name: Option<String>,
    /// Its value.
    pub value: Attribute,
}

impl Argument {
    /// `name=value`
    pub fn named(name: &str, value: impl Into<Attribute>) -> Self {
        Argument { name: Some(name.to_owned()), value: value.into() }
    }

    /// An argument without a name.
    pub fn positional(value: impl Into<Attribute>) -> Self {
        Argument { name: None, value: value.into() }
    }
}

/// Parsed arguments, which are taken out one by one so that none goes unread.
#[derive(Debug)]
pub struct Arguments {
    /// Those that are left.
    pub given: Vec<Argument>,
    /// The names that have been asked for, and were not given.
    absent: Vec<&'static str>,
}

impl Arguments {
    pub(crate) fn new(given: Vec<Argument>) -> Arguments {
        Arguments { given, absent: Vec::new() }
    }

    /// Takes the argument `name`, which must be there.
    pub fn take<T: FromAttribute>(&mut self, name: &'static str) -> Result<T> {
        self.take_optional(name)?.ok_or_else(|| {
            let mut labels = self.given.iter().filter_map(|argument| argument.name.as_deref());
            match labels.find(|label| !suggestion(label, [name]).is_empty()) {
                Some(label) => invalid!("the argument `{name}` is missing; is that `{label}`?"),
                None => invalid!("the argument `{name}` is missing"),
            }
        })
    }

    /// Takes the argument `name` if it is there.
    pub fn take_optional<T: FromAttribute>(&mut self, name: &'static str) -> Result<Option<T>> {
        let Some(position) = self.given.iter().position(|a| a.name.as_deref() == Some(name)) else {
            self.absent.push(name);
            return Ok(None);
        };
        T::from_attribute(&self.given.remove(position).value)
            .map(Some)
            .ok_or_else(|| invalid!("the argument `{name}` must be {}", T::expected()))
    }

    /// Fails if anything but positional operands is left.
    pub fn finish(self) -> Result<()> {
        self.given.iter().try_for_each(|argument| match (&argument.name, &argument.value) {
            (None, Attribute::Operand(_)) => Ok(()),
            (None, _) => Err(invalid!("an argument that is not a value needs a name")),
            (Some(name), _) => Err(invalid!(
                "there is no argument `{name}`, or it is given twice{}",
                suggestion(name, &self.absent)
            )),
        })
    }
}

/// A type that an [`Attribute`] may hold.
pub trait FromAttribute: Sized {
    /// What to call the type in an error, with its article.
    fn expected() -> String;
    /// The value, if the attribute is of this type.
    fn from_attribute(attribute: &Attribute) -> Option<Self>;
}

macro_rules! conversions {
    ($($ty:ty, $expected:literal, $pattern:pat => $read:expr, |$value:ident| $write:expr;)*) => {$(
        impl FromAttribute for $ty {
            fn expected() -> String {
                $expected.to_owned()
            }

            fn from_attribute(attribute: &Attribute) -> Option<Self> {
                if let $pattern = attribute { $read } else { None }
            }
        }

        impl From<$ty> for Attribute {
            fn from($value: $ty) -> Self {
                $write
            }
        }
    )*};
}

conversions! {
    bool, "true or false", Attribute::Scalar(Scalar::Bool(v)) => Some(*v),
        |v| Attribute::Scalar(v.into());
    i64, "an integer", Attribute::Scalar(Scalar::Int(v)) => Some(*v),
        |v| Attribute::Scalar(v.into());
    usize, "an integer of 0 or more", Attribute::Scalar(Scalar::Int(v)) => (*v).try_into().ok(),
        |v| Attribute::Scalar(Scalar::Int(v as i64));
    f64, "a number", Attribute::Scalar(v) => Some(v.to_f64()), |v| Attribute::Scalar(v.into());
    Scalar, "a number", Attribute::Scalar(v) => Some(*v), |v| Attribute::Scalar(v);
    String, "a string", Attribute::String(v) => Some(v.clone()), |v| Attribute::String(v);
    DType, "a dtype", Attribute::DType(v) => Some(*v), |v| Attribute::DType(v);
    TensorType, "a type", Attribute::Type(v) => Some(v.clone()), |v| Attribute::Type(v);
    Tensor, "a tensor literal", Attribute::Tensor(v) => Some(v.clone()), |v| Attribute::Tensor(v);
}

impl<T: FromAttribute> FromAttribute for Vec<T> {
    fn expected() -> String {
        format!("a list, each item {}", T::expected())
    }

    fn from_attribute(attribute: &Attribute) -> Option<Self> {
        let Attribute::List(items) = attribute else { return None };
        items.iter().map(T::from_attribute).collect()
    }
}

impl<T: Into<Attribute>> From<Vec<T>> for Attribute {
    fn from(items: Vec<T>) -> Self {
        Attribute::List(items.into_iter().map(Into::into).collect())
    }
}

impl<T: FromAttribute> FromAttribute for Option<T> {
    fn expected() -> String {
        format!("{} or none", T::expected())
    }

    fn from_attribute(attribute: &Attribute) -> Option<Self> {
        match attribute {
            Attribute::None => Some(None),
            other => T::from_attribute(other).map(Some),
        }
    }
}

/// Lets an enum of plain variants be an attribute, which is written as a variant's name in quotes.
#[macro_export]
#[doc(hidden)]
macro_rules! named_attribute {
    ($name:ident: $($variant:ident),+) => {
        impl From<$name> for $crate::Attribute {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => stringify!($variant),)+ }.to_owned().into()
            }
        }

        impl $crate::FromAttribute for $name {
            fn expected() -> String {
                format!("one of {}", [$(stringify!($variant)),+].join(", "))
            }

            fn from_attribute(attribute: &$crate::Attribute) -> Option<Self> {
                match String::from_attribute(attribute)?.as_str() {
                    $(stringify!($variant) => Some($name::$variant),)+
                    _ => None,
                }
            }
        }
    };
}
