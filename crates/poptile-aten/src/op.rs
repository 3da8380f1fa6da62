//! The op type of the `aten` and `functional` stages.

use std::borrow::Cow;
use std::fmt;

use poptile_graph::text::{ParseOperation, join};
use poptile_graph::{
    Argument, Arguments, Attribute, Error, Graph, Operation, Result, Scalar, TensorType, ensure,
    invalid, suggestion, unsupported,
};

use crate::ops::{self, Aliasing, Overload};
use crate::schema::Kind;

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
}

impl AtenOp {
    /// The first overload of `name` that the arguments fit.
    pub(crate) fn resolve(name: &str, arguments: &[Argument]) -> Result<AtenOp> {
        ops::refuse_packed(name, arguments)?;
        let (overloads, is_in_place) = ops::find(name)?;
        let bound = overloads.iter().find_map(|o| Some((o, o.schema.bind(arguments)?)));
        let (overload, values) = bound.ok_or_else(|| {
            let arguments = join(arguments.iter().map(describe), ", ");
            unsupported!("no overload that takes ({arguments}) is supported")
        })?;
        Ok(AtenOp { overload, is_in_place, values })
    }

    /// The overload of `name` whose first arguments are `count` operands.
    pub(crate) fn on_operands(name: &str, count: usize, rest: Vec<Argument>) -> Result<AtenOp> {
        let tensors = (0..count).map(|index| Argument::positional(Attribute::Operand(index)));
        AtenOp::resolve(name, &tensors.chain(rest).collect::<Vec<_>>())
    }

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

impl Operation for AtenOp {
    fn name(&self) -> Cow<'_, str> {
        let name = self.overload.name.as_str();
        match (self.is_in_place, name.strip_prefix("__")) {
            _ if name.contains('.') => name.into(),
            (false, _) => format!("aten.{name}").into(),
            (true, Some(operator)) => format!("aten.__i{operator}").into(),
            (true, None) => format!("aten.{}_", name.trim_end_matches(ops::FUNCTIONAL)).into(),
        }
    }

    fn arguments(&self, _operands: usize) -> Vec<Argument> {
        let (mut arguments, mut is_leading) = (Vec::new(), true);
        for (parameter, value) in self.overload.schema.parameters.iter().zip(&self.values) {
            let is_default = parameter.default.as_ref() == Some(value);
            is_leading &= parameter.is_data() && !is_default;
            if !is_default {
                let name = (!is_leading).then(|| parameter.name.to_owned());
                arguments.push(Argument { name, value: value.clone() });
            }
        }
        arguments
    }

    fn infer(&self, operands: &[&TensorType], regions: &[AtenGraph]) -> Result<Vec<TensorType>> {
        let results = ops::Sketch::with_regions(self, operands, regions)?.types();
        if !self.is_in_place {
            return Ok(results);
        }
        let (Some(subject), [result]) = (self.subject(), &results[..]) else {
            return Err(unsupported!("has no in-place form with these arguments"));
        };
        let target = operands[subject];
        ensure!(
            result.shape == target.shape && ops::can_cast(result.dtype, target.dtype),
            "gives {result}, which cannot be written to {target}"
        );
        Ok(vec![target.clone()])
    }

    fn is_effect(&self) -> bool {
        self.is_in_place || ops::EFFECTS.contains(&self.overload.schema.name)
    }
}

impl ParseOperation for AtenOp {
    fn parse(name: &str, arguments: Arguments) -> Result<Self> {
        let op = AtenOp::resolve(name, &arguments.given)
            .map_err(|error| misspelling(name, &arguments.given).unwrap_or(error))?;
        let takes_literal = op.overload.schema.parameters.iter().any(|p| p.kind == Kind::Literal);
        ensure!(
            takes_literal
                || !arguments.given.iter().any(|a| matches!(a.value, Attribute::Tensor(_))),
            "a tensor literal must be given to aten.constant"
        );
        Ok(op)
    }
}

/// The error for a typed op, or a keyword of it, that is near one of the table.
fn misspelling(name: &str, arguments: &[Argument]) -> Option<Error> {
    let Ok((overloads, _)) = ops::find(name) else {
        if let Some((op, _)) = name.rsplit_once('.').filter(|(op, _)| ops::find(op).is_ok()) {
            return Some(invalid!("an op is written without its overload, as `{op}`"));
        }
        let (namespace, bare) = name.split_once('.').unwrap_or(("aten", name));
        let nearest = suggestion(bare, ops::supported_ops().map(|op| op.name));
        let is_near = namespace == "aten" && !nearest.is_empty();
        return is_near.then(|| unsupported!("the op is not supported{nearest}"));
    };
    let valid: Vec<_> =
        overloads.iter().flat_map(|o| &o.schema.parameters).map(|p| p.name).collect();
    let mut keywords = arguments.iter().filter_map(|argument| argument.name.as_deref());
    let wrong = keywords.find(|keyword| !valid.contains(keyword))?;
    Some(invalid!("there is no argument `{wrong}`{}", suggestion(wrong, valid)))
}

impl fmt::Debug for AtenOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.name(), join(self.arguments(0).iter().map(describe), ", "))
    }
}

fn describe(argument: &Argument) -> String {
    fn value(attribute: &Attribute) -> String {
        match attribute {
            Attribute::None => "None".to_owned(),
            Attribute::Scalar(Scalar::Bool(value)) => if *value { "True" } else { "False" }.into(),
            Attribute::Scalar(number) => number.to_string(),
            Attribute::String(text) => format!("{text:?}"),
            Attribute::DType(dtype) => dtype.to_string(),
            Attribute::Type(ty) => ty.to_string(),
            Attribute::List(items) => format!("[{}]", join(items.iter().map(value), ", ")),
            Attribute::Tensor(_) | Attribute::Operand(_) => "Tensor".to_owned(),
        }
    }
    let label = argument.name.as_ref().map(|name| format!("{name}="));
    label.unwrap_or_default() + &value(&argument.value)
}
