//! Nodes of ops that the user defines.

use poptile_graph::{
    Argument, Attribute, Location, Result, Scalar, TensorType, ValueId, unsupported,
};
use poptile_ir::{Builder, Graph};

use super::{Attributes, Context};
use crate::proto::{AttributeProto, NodeProto};

/// Gives the graph of an op, if the user has defined it, from its name, its arguments, the types of
/// the operands among those, and its place. The name follows its domain and a dot, unless that is
/// standard.
pub type Definitions<'a> =
    dyn Fn(&str, &[Argument], &[&TensorType], &Location) -> Option<Result<Graph>> + 'a;

impl Context<'_> {
    /// The node's results, if the user has defined its op.
    pub(super) fn custom(
        self,
        b: &mut Builder,
        node: &NodeProto,
        inputs: &[Option<ValueId>],
        attributes: &Attributes,
    ) -> Option<Result<Vec<ValueId>>> {
        let name = match &*node.domain {
            "" | "ai.onnx" => node.op_type.clone(),
            domain => format!("{domain}.{}", node.op_type),
        };
        let mut positions = 0..;
        let mut operand = |_| Attribute::Operand(positions.next().unwrap_or_default());
        let mut arguments: Vec<_> = inputs
            .iter()
            .map(|input| Argument::positional(input.map_or(Attribute::None, &mut operand)))
            .collect();
        let named =
            attributes.iter().map(|(name, value)| Some(Argument::named(name, converted(value)?)));
        let is_whole = named.clone().all(|argument| argument.is_some());
        arguments.extend(named.flatten());
        let operands: Vec<_> = inputs.iter().flatten().copied().collect();
        let types: Vec<_> = operands.iter().map(|&operand| b.ty(operand)).collect();
        let graph = (self.custom)(&name, &arguments, &types, b.location())?;
        Some(match is_whole {
            true => (self.known.counted.ensure_fixed(&operands, "a custom op"))
                .and_then(|()| b.inline(&graph?, &operands)),
            false => Err(unsupported!(
                "a custom op's attributes must be numbers, strings or lists of them"
            )),
        })
    }
}

fn converted(attribute: &AttributeProto) -> Option<Attribute> {
    let float = |&x: &f32| Attribute::Scalar(Scalar::Float(x.into()));
    let int = |&x: &i64| Attribute::Scalar(Scalar::Int(x));
    let string = |bytes: &Vec<u8>| Attribute::String(String::from_utf8_lossy(bytes).into_owned());
    Some(match attribute.kind {
        AttributeProto::FLOAT => float(&attribute.f.unwrap_or_default()),
        AttributeProto::INT => int(&attribute.i.unwrap_or_default()),
        AttributeProto::STRING => string(attribute.s.as_ref().unwrap_or(&Vec::new())),
        AttributeProto::FLOATS => Attribute::List(attribute.floats.iter().map(float).collect()),
        AttributeProto::INTS => Attribute::List(attribute.ints.iter().map(int).collect()),
        AttributeProto::STRINGS => Attribute::List(attribute.strings.iter().map(string).collect()),
        _ => return None,
    })
}
