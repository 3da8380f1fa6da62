//! How each op's attributes are printed and read back.

use poptile_graph::text::ParseOperation;
use poptile_graph::{
    Argument, Arguments, Attribute, FromAttribute, Range, Result, ViewOp, ensure, invalid,
    suggestion,
};
use poptile_kernels::{BinaryOp, ReduceOp, ScalarOp, UnaryOp, Window};

use crate::{Composite, CoreOp, Loop, Op, Pads};

/// The ops that are read here by name, to offer in place of a misspelt one.
const NAMES: &str = "Constant Repeat If Call CustomGradient RandomKey Check Objective HostCall \
    VarUpdate Cast Bitcast Reduce Dot Convolve ReduceWindow RecomputationCheckpoint Lookup Scatter \
    Scan Sort Iota Reshape Transpose Slice Broadcast Reverse Concat Pad UpdateSlice";

pub(crate) fn arguments(op: &Op, operands: usize) -> Vec<Argument> {
    let attributes = match op {
        Op::Constant(value) => vec![Argument::named("value", value.clone())],
        Op::Core(op) => core_attributes(op),
        Op::Composite(op) => op.attributes(),
        Op::Chip(op) => op.attributes(),
        Op::Repeat(rounds) => rounds.attributes(),
        Op::HostCall { function, results } => {
            vec![
                Argument::named("function", function.clone()),
                Argument::named("results", results.clone()),
            ]
        }
        Op::CustomGradient { results } => vec![Argument::named("results", *results)],
        Op::Check { message } => vec![Argument::named("message", message.clone())],
        Op::Accumulate { count } => vec![Argument::named("count", *count)],
        Op::Call { function } if function.is_empty() => Vec::new(),
        Op::Call { function } => vec![Argument::named("function", function.clone())],
        Op::If | Op::RandomKey | Op::Objective | Op::VarUpdate => Vec::new(),
    };
    (0..operands).map(|i| Argument::positional(Attribute::Operand(i))).chain(attributes).collect()
}

fn core_attributes(op: &CoreOp) -> Vec<Argument> {
    let list = |name, values: &Vec<usize>| Argument::named(name, values.clone());
    let reduction = |op: &ReduceOp| Argument::named("op", *op);
    let padding = |pads: &Pads| Argument::named("pads", pads.clone());
    match op {
        CoreOp::Elementwise(ScalarOp::Cast(to) | ScalarOp::Bitcast(to)) => {
            vec![Argument::named("to", *to)]
        }
        CoreOp::Elementwise(_) | CoreOp::Dot | CoreOp::Lookup | CoreOp::Checkpoint => Vec::new(),
        CoreOp::Map(program) => vec![Argument::named("body", program.to_string())],
        CoreOp::Reduce { op, axes } => vec![reduction(op), list("axes", axes)],
        CoreOp::Convolve { strides, dilations, pads, groups } => {
            let groups = Argument::named("groups", *groups);
            vec![list("strides", strides), list("dilations", dilations), padding(pads), groups]
        }
        CoreOp::ReduceWindow { op, window: Window { sizes, strides, dilations }, pads } => vec![
            reduction(op),
            list("window", sizes),
            list("strides", strides),
            list("dilations", dilations),
            padding(pads),
        ],
        CoreOp::Scatter { op, rows } => vec![reduction(op), Argument::named("rows", *rows)],
        CoreOp::Scan { op, axis } => vec![reduction(op), Argument::named("axis", *axis)],
        CoreOp::Iota { size } => vec![Argument::named("size", *size)],
        CoreOp::View(ViewOp::Reshape(shape) | ViewOp::Broadcast(shape)) => {
            vec![list("shape", shape)]
        }
        CoreOp::View(ViewOp::Transpose(order)) => vec![list("perm", order)],
        CoreOp::View(ViewOp::Reverse(axes)) => vec![list("axes", axes)],
        CoreOp::View(ViewOp::Slice(ranges)) | CoreOp::UpdateSlice { ranges } => {
            let field =
                |name, get: fn(&Range) -> usize| list(name, &ranges.iter().map(get).collect());
            let mut fields = vec![field("starts", |r| r.start), field("sizes", |r| r.size)];
            fields.extend(ranges.iter().any(|r| r.step != 1).then(|| field("steps", |r| r.step)));
            fields
        }
        CoreOp::Concat { axis } | CoreOp::Sort { axis } => vec![Argument::named("axis", *axis)],
        CoreOp::Pad { pads, value } => vec![padding(pads), Argument::named("value", *value)],
    }
}

impl ParseOperation for Op {
    fn parse(name: &str, mut arguments: Arguments) -> Result<Op> {
        let op = match name {
            "Constant" => Op::Constant(arguments.take("value")?),
            "Repeat" => Op::Repeat(Loop::parse(&mut arguments)?),
            "If" => Op::If,
            "Call" => {
                Op::Call { function: arguments.take_optional("function")?.unwrap_or_default() }
            }
            "CustomGradient" => Op::CustomGradient { results: arguments.take("results")? },
            "RandomKey" => Op::RandomKey,
            "Check" => Op::Check { message: arguments.take("message")? },
            "Objective" => Op::Objective,
            "HostCall" => Op::HostCall {
                function: arguments.take("function")?,
                results: arguments.take("results")?,
            },
            "VarUpdate" => Op::VarUpdate,
            _ => match Composite::parse(name, &mut arguments)? {
                Some(op) => Op::Composite(op),
                None => Op::Core(parse_core(name, &mut arguments)?),
            },
        };
        arguments.finish()?;
        Ok(op)
    }
}

fn parse_core(name: &str, a: &mut Arguments) -> Result<CoreOp> {
    let unary = UnaryOp::ALL.iter().map(|&op| ScalarOp::Unary(op));
    let binary = BinaryOp::ALL.iter().map(|&op| ScalarOp::Binary(op));
    let scalar = unary.chain(binary).chain([ScalarOp::Where]);
    if let Some(op) = scalar.clone().find(|op| op.name() == name) {
        return Ok(CoreOp::Elementwise(op));
    }
    Ok(match name {
        "Cast" => CoreOp::Elementwise(ScalarOp::Cast(a.take("to")?)),
        "Bitcast" => CoreOp::Elementwise(ScalarOp::Bitcast(a.take("to")?)),
        "Reduce" => CoreOp::Reduce { op: a.take("op")?, axes: a.take("axes")? },
        "Dot" => CoreOp::Dot,
        "Convolve" => CoreOp::Convolve {
            strides: a.take("strides")?,
            dilations: a.take("dilations")?,
            pads: a.take("pads")?,
            groups: a.take("groups")?,
        },
        "ReduceWindow" => CoreOp::ReduceWindow {
            op: a.take("op")?,
            window: Window {
                sizes: a.take("window")?,
                strides: a.take("strides")?,
                dilations: a.take("dilations")?,
            },
            pads: a.take("pads")?,
        },
        "RecomputationCheckpoint" => CoreOp::Checkpoint,
        "Lookup" => CoreOp::Lookup,
        "Scatter" => CoreOp::Scatter { op: a.take("op")?, rows: a.take("rows")? },
        "Scan" => CoreOp::Scan { op: a.take("op")?, axis: a.take("axis")? },
        "Sort" => CoreOp::Sort { axis: a.take("axis")? },
        "Iota" => CoreOp::Iota { size: a.take("size")? },
        "Reshape" => CoreOp::View(ViewOp::Reshape(a.take("shape")?)),
        "Transpose" => CoreOp::View(ViewOp::Transpose(a.take("perm")?)),
        "Slice" => CoreOp::View(ViewOp::Slice(take_ranges(a)?)),
        "Broadcast" => CoreOp::View(ViewOp::Broadcast(a.take("shape")?)),
        "Reverse" => CoreOp::View(ViewOp::Reverse(a.take("axes")?)),
        "Concat" => CoreOp::Concat { axis: a.take("axis")? },
        "Pad" => CoreOp::Pad { pads: a.take("pads")?, value: a.take("value")? },
        "UpdateSlice" => CoreOp::UpdateSlice { ranges: take_ranges(a)? },
        _ => {
            let names = scalar.map(ScalarOp::name).chain(NAMES.split_whitespace());
            let nearest = suggestion(name, names.chain(Composite::names()));
            return Err(invalid!("the `ir` stage has no such op{nearest}"));
        }
    })
}

fn take_ranges(arguments: &mut Arguments) -> Result<Vec<Range>> {
    let starts: Vec<usize> = arguments.take("starts")?;
    let sizes: Vec<usize> = arguments.take("sizes")?;
    let steps = arguments.take_optional("steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    let agree = sizes.len() == starts.len() && steps.len() == starts.len();
    ensure!(agree, "`starts`, `sizes` and `steps` must have one length");
    Ok((0..starts.len())
        .map(|i| Range { start: starts[i], size: sizes[i], step: steps[i] })
        .collect())
}

/// As in ONNX: what comes before each axis, then what comes after each.
impl From<Pads> for Attribute {
    fn from(pads: Pads) -> Attribute {
        let side = |side: usize| pads.0.iter().map(move |sides| sides[side]);
        side(0).chain(side(1)).collect::<Vec<_>>().into()
    }
}

impl FromAttribute for Pads {
    fn expected() -> String {
        "a list of the padding before each axis and then after each".to_owned()
    }

    fn from_attribute(attribute: &Attribute) -> Option<Pads> {
        let all =
            Vec::<usize>::from_attribute(attribute).filter(|all| all.len().is_multiple_of(2))?;
        let (before, after) = all.split_at(all.len() / 2);
        Some(Pads(before.iter().zip(after).map(|(&before, &after)| [before, after]).collect()))
    }
}
