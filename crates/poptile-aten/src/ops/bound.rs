//! An overload with its arguments: the op type of the `aten` and `functional` stages.

use std::sync::Arc;

use poptile_graph::{Attribute, Graph};

use super::{Aliasing, Counted, Overload};

/// A graph of aten ops with static types.
pub type AtenGraph = Graph<AtenOp>;

/// An overload of an aten op, with its arguments bound to the schema.
///
/// Text shows the op without the overload's name, since the arguments tell it. Arguments that have
/// their default value are left out.
#[derive(Clone)]
pub struct AtenOp {
    pub(crate) overload: &'static Overload,
    /// Whether this is the variant that writes its result to its first argument, as `add_` does.
    pub(crate) is_in_place: bool,
    /// One for each parameter of the schema. Tensors refer to the node's operands.
    pub(crate) values: Vec<Attribute>,
    /// The sizes among its operands and arguments that depend on data, if any do.
    pub(crate) counted: Option<Arc<Counted>>,
}

impl AtenOp {
    /// The schema of the overload, as [`supported_ops`](crate::supported_ops) lists it. A
    /// derived form, such as an in-place one, has that of the op that it is derived from.
    pub fn schema(&self) -> &'static str {
        self.overload.text
    }

    /// The op that gives the same result without writing it anywhere.
    pub(crate) fn pure(&self) -> AtenOp {
        AtenOp { is_in_place: false, ..self.clone() }
    }

    /// The op that returns what this one may write to its arguments.
    pub(crate) fn functional(&self) -> Option<AtenOp> {
        Some(AtenOp { overload: self.overload.functional()?, ..self.clone() })
    }

    pub(crate) fn aliasing(&self) -> Aliasing {
        let is_set =
            |name| matches!(self.value(name), Some(Attribute::Scalar(n)) if n.to_f64() != 0.0);
        match self.overload.aliasing {
            // Dropout returns its operand only when it drops nothing.
            Aliasing::View if is_set("train") && is_set("p") => Aliasing::Fresh,
            aliasing => aliasing,
        }
    }

    pub(crate) fn is_resize(&self) -> bool {
        matches!(self.overload.schema.name, "resize" | "resize_as")
    }

    /// Sets the argument `name`, if the schema has it.
    pub(crate) fn set(&mut self, name: &str, value: Attribute) {
        if let Some(position) = self.overload.schema.position(name) {
            self.values[position] = value;
        }
    }

    /// The argument `name`, if the schema has it and it is not `None`.
    pub(crate) fn value(&self, name: &str) -> Option<&Attribute> {
        let value = &self.values[self.overload.schema.position(name)?];
        (*value != Attribute::None).then_some(value)
    }

    /// The operand that is the first argument: what a view views, or an in-place op writes.
    pub(crate) fn subject(&self) -> Option<usize> {
        if let Some(Attribute::Operand(index)) = self.values.first() { Some(*index) } else { None }
    }
}
