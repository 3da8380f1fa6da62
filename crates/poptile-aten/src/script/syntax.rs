//! TorchScript as PyTorch prints it into an archive.
//!
//! That is a small part of Python. Operators are calls, each value has a name of its own, and
//! `break`, `continue` and early returns have become flags.

use std::collections::{BTreeSet, HashMap};

use poptile_graph::{Result, Scalar};

/// A class or a function at the top level of a file.
pub(super) enum Definition {
    Class(Class),
    Function(Function),
}

#[derive(Default)]
pub(super) struct Class {
    /// Its base, such as `Module`, `NamedTuple` or `Enum`.
    pub base: String,
    /// The attributes in order, with their types.
    pub fields: Vec<(String, Expression)>,
    /// What its body assigns: an enum's members, and lists such as `__parameters__`.
    pub constants: Vec<(String, Expression)>,
    pub methods: HashMap<String, Function>,
}

pub(super) struct Function {
    pub parameters: Vec<Parameter>,
    /// Code that cannot be read is an error only if it is called.
    pub body: Result<Suite, String>,
}

pub(super) struct Parameter {
    pub name: String,
    pub ty: Expression,
    pub default: Option<Expression>,
}

/// The statements of a function, or under an `if` or a loop.
#[derive(Default)]
pub(super) struct Suite {
    /// Each with its offset in the file, by which debug information knows it.
    pub statements: Vec<(usize, Statement)>,
    /// The variables that they assign, at any depth.
    pub assigned: BTreeSet<String>,
}

pub(super) enum Statement {
    /// To a variable or an attribute.
    Assign(Expression, Expression),
    Unpack(Vec<String>, Expression),
    Evaluate(Expression),
    Return(Expression),
    If(Expression, [Suite; 2]),
    /// `for name in range(count)`
    For(String, Expression, Suite),
    While(Expression, Suite),
    /// `with manager as name`
    With(Expression, Option<String>, Suite),
}

/// Types are expressions too.
pub(super) enum Expression {
    None,
    Number(Scalar),
    String(String),
    Name(String),
    Tuple(Vec<Expression>),
    List(Vec<Expression>),
    Dict(Vec<(Expression, Expression)>),
    Attribute(Box<Expression>, String),
    Subscript(Box<Expression>, Box<Expression>),
    Call {
        callee: Box<Expression>,
        arguments: Vec<(Option<String>, Expression)>,
        /// Of the opening parenthesis in the file.
        offset: usize,
    },
}

impl Class {
    /// The names in one of its lists, such as `__parameters__`.
    pub fn names_in(&self, list: &str) -> Vec<&str> {
        let Some((_, Expression::List(items))) = self.constants.iter().find(|x| x.0 == list) else {
            return Vec::new();
        };
        let names = items.iter().filter_map(|item| match item {
            Expression::String(name) => Some(name.as_str()),
            _ => None,
        });
        names.collect()
    }
}

impl Expression {
    /// A name with its dots, such as `__torch__.Net`.
    pub fn path(&self) -> Option<String> {
        match self {
            Expression::Name(name) => Some(name.clone()),
            Expression::Attribute(owner, name) => Some(format!("{}.{name}", owner.path()?)),
            _ => None,
        }
    }

    /// `T`, for the type `Optional[T]` or `T`.
    pub fn without_optional(&self) -> &Expression {
        match self.as_type() {
            (name, [inner]) if name == "Optional" => inner,
            _ => self,
        }
    }

    /// A type as its name and its arguments: `Dict` with `str` and `int`, for `Dict[str, int]`.
    pub fn as_type(&self) -> (String, &[Expression]) {
        let Expression::Subscript(name, arguments) = self else {
            return (self.path().unwrap_or_default(), &[]);
        };
        let arguments = match &**arguments {
            Expression::Tuple(several) => several,
            one => std::slice::from_ref(one),
        };
        (name.path().unwrap_or_default(), arguments)
    }
}
