//! How an [`AtenOp`] is looked up, typed, printed and parsed.

use std::borrow::Cow;
use std::fmt;

use poptile_graph::text::{ParseOperation, join};
use poptile_graph::{
    Argument, Arguments, Attribute, Error, Operation, Result, Scalar, TensorType, ensure, invalid,
    suggestion, unsupported,
};

use crate::ops::{self, AtenGraph, AtenOp};
use crate::schema::Kind;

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
        Ok(AtenOp { overload, is_in_place, values, counted: None })
    }

    /// The overload of `name` whose first arguments are `count` operands.
    pub(crate) fn on_operands(name: &str, count: usize, rest: Vec<Argument>) -> Result<AtenOp> {
        let tensors = (0..count).map(|index| Argument::positional(Attribute::Operand(index)));
        AtenOp::resolve(name, &tensors.chain(rest).collect::<Vec<_>>())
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

    fn arguments(&self, operands: usize) -> Vec<Argument> {
        let (mut arguments, mut is_leading) = (Vec::new(), true);
        for (parameter, value) in self.overload.schema.parameters.iter().zip(&self.values) {
            let is_default = parameter.default.as_ref() == Some(value);
            is_leading &= parameter.is_data() && !is_default;
            if !is_default {
                let name = (!is_leading).then(|| parameter.name.to_owned());
                arguments.push(Argument { name, value: value.clone() });
            }
        }
        arguments.extend(
            self.counted.iter().flat_map(|it| it.arguments(&self.overload.schema, operands)),
        );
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
        // The type of a counted op's result is true only if its checks hold, and code may read that
        // type alone.
        self.is_in_place
            || self.counted.is_some()
            || ops::EFFECTS.contains(&self.overload.schema.name)
    }
}

impl ParseOperation for AtenOp {
    fn parse(name: &str, mut arguments: Arguments) -> Result<Self> {
        let counted = ops::Counted::take_from(&mut arguments)?;
        let mut op = AtenOp::resolve(name, &arguments.given)
            .map_err(|error| misspelling(name, &arguments.given).unwrap_or(error))?;
        op.counted = counted.map(|parse| parse(&op.overload.schema).map(Into::into)).transpose()?;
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
    ops::refuse_packed(name, arguments).ok()?;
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
        write!(
            f,
            "{}({})",
            self.name(),
            join(
                self.arguments(self.counted.as_ref().map_or(0, |it| it.capacities.len()))
                    .iter()
                    .map(describe),
                ", "
            )
        )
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
