//! How each op's name and attributes are printed and read back.

use poptile_graph::text::ParseOperation;
use poptile_graph::{
    Argument, Arguments, Attribute, FromAttribute, Range, Result, ViewOp, ensure, invalid,
    suggestion,
};
use poptile_kernels::{BinaryOp, Collective, Group, ScalarOp, UnaryOp, Window};

use crate::{ChipOp, Composite, CoreOp, Loop, Op, Pads};

/// Declares the text form of a type of op. `"Name"(attributes) = [op];` both prints and reads an
/// op, since what is in brackets serves as a pattern and as an expression. An entry after `else`
/// is `pattern => name, attributes;`, and only prints.
macro_rules! syntax {
    ($ty:ident, $vis:vis fn $get_name:ident: $($name:literal($($field:ident),*) = [$($form:tt)*];)*
        else $($other:pat $(if $guard:expr)? => $other_name:expr, $attributes:expr;)*) => {
        #[allow(unused_variables, dead_code, reason = "no op needs all that is declared here")]
        impl $ty {
            const NAMES: &[&str] = &[$($name),*];

            /// The name in stage text.
            $vis fn $get_name(&self) -> &'static str {
                match self { $($($form)* => $name,)* $($other $(if $guard)? => $other_name,)* }
            }

            pub(crate) fn attributes(&self) -> Vec<Argument> {
                match self {
                    $($($form)* => {
                        vec![$(Argument::named(stringify!($field), $field.to_owned())),*]
                    })*
                    $($other $(if $guard)? => $attributes,)*
                }
            }

            fn read(name: &str, arguments: &mut Arguments) -> Result<Option<$ty>> {
                $(if name == $name {
                    $(let $field = arguments.take(stringify!($field))?;)*
                    return Ok(Some($($form)*));
                })*
                Ok(None)
            }
        }
    };
}

syntax! {
    Op, pub(crate) fn text_name:
    "Constant"(value) = [Op::Constant(value)];
    "While"() = [Op::While];
    "If"() = [Op::If];
    "CustomGradient"(results) = [Op::CustomGradient { results }];
    "RandomKey"() = [Op::RandomKey];
    "Check"(message) = [Op::Check { message }];
    "Objective"() = [Op::Objective];
    "HostCall"(function, results) = [Op::HostCall { function, results }];
    "VarUpdate"() = [Op::VarUpdate];
    else
    Op::Core(op) => op.name(), op.attributes();
    Op::Composite(op) => op.name(), op.attributes();
    Op::Chip(op) => op.name(), op.attributes();
    Op::Repeat(rounds) => "Repeat", rounds.attributes();
    Op::Accumulate { count } => "Accumulate", vec![Argument::named("count", *count)];
    Op::Call { function } if function.is_empty() => "Call", Vec::new();
    Op::Call { function } => "Call", vec![Argument::named("function", function.clone())];
}

syntax! {
    CoreOp, pub fn name:
    "Cast"(to) = [CoreOp::Elementwise(ScalarOp::Cast(to))];
    "Bitcast"(to) = [CoreOp::Elementwise(ScalarOp::Bitcast(to))];
    "Reduce"(op, axes) = [CoreOp::Reduce { op, axes }];
    "Dot"() = [CoreOp::Dot];
    "Convolve"(strides, dilations, pads, groups) =
        [CoreOp::Convolve { strides, dilations, pads, groups }];
    "ReduceWindow"(op, window, strides, dilations, pads) =
        [CoreOp::ReduceWindow { op, window: Window { sizes: window, strides, dilations }, pads }];
    "RecomputationCheckpoint"() = [CoreOp::Checkpoint];
    "Lookup"() = [CoreOp::Lookup];
    "Scatter"(op, rows) = [CoreOp::Scatter { op, rows }];
    "Scan"(op, axis) = [CoreOp::Scan { op, axis }];
    "Sort"(axis) = [CoreOp::Sort { axis }];
    "Iota"(size) = [CoreOp::Iota { size }];
    "Reshape"(shape) = [CoreOp::View(ViewOp::Reshape(shape))];
    "Transpose"(perm) = [CoreOp::View(ViewOp::Transpose(perm))];
    "Broadcast"(shape) = [CoreOp::View(ViewOp::Broadcast(shape))];
    "Reverse"(axes) = [CoreOp::View(ViewOp::Reverse(axes))];
    "Concat"(axis) = [CoreOp::Concat { axis }];
    "Pad"(pads, value) = [CoreOp::Pad { pads, value }];
    else
    CoreOp::Elementwise(op) => op.name(), Vec::new();
    CoreOp::Map(program) => "Map", vec![Argument::named("body", program.to_string())];
    CoreOp::View(ViewOp::Slice(ranges)) => "Slice", range_attributes(ranges);
    CoreOp::UpdateSlice { ranges } => "UpdateSlice", range_attributes(ranges);
}

// The parser asks for none of these but `AllReduce`, since only the compiler makes the others.
syntax! {
    ChipOp, fn name:
    "Phase"(index, ipu) = [ChipOp::Phase { index, ipu }];
    "PipelineStage"(index, ipu) = [ChipOp::PipelineStage { index, ipu }];
    "Meet"() = [ChipOp::Meet];
    "Entry"(index) = [ChipOp::Entry { index }];
    "IpuCopy"(ipu) = [ChipOp::IpuCopy { ipu }];
    "Restore"() = [ChipOp::Restore];
    "Offload"() = [ChipOp::Offload];
    else
    ChipOp::Stash { stages, off_chip } => "Stash", [Argument::named("stages", *stages)]
        .into_iter().chain(off_chip.then(|| Argument::named("off_chip", true))).collect();
    ChipOp::Collective { op, replicas } => op.name(), [Argument::named("replicas", replicas.size)]
        .into_iter().chain((replicas.stride > 1).then(|| Argument::named("stride", replicas.stride))).collect();
}

impl ParseOperation for Op {
    fn parse(name: &str, mut arguments: Arguments) -> Result<Op> {
        let op = parse(name, &mut arguments)?;
        arguments.finish().map(|()| op)
    }
}

fn parse(name: &str, a: &mut Arguments) -> Result<Op> {
    let unary = UnaryOp::ALL.iter().map(|&op| ScalarOp::Unary(op));
    let binary = BinaryOp::ALL.iter().map(|&op| ScalarOp::Binary(op));
    let scalar = unary.chain(binary).chain([ScalarOp::Where]);
    let found = match name {
        "Repeat" => Some(Op::Repeat(Loop::parse(a)?)),
        "Call" => Some(Op::Call { function: a.take_optional("function")?.unwrap_or_default() }),
        "AllReduce" => {
            let (size, stride) = (a.take("replicas")?, a.take_optional("stride")?.unwrap_or(1));
            let replicas = Group { size, stride };
            Some(Op::Chip(ChipOp::Collective { op: Collective::AllReduce, replicas }))
        }
        "Slice" => Some(CoreOp::View(ViewOp::Slice(take_ranges(a)?)).into()),
        "UpdateSlice" => Some(CoreOp::UpdateSlice { ranges: take_ranges(a)? }.into()),
        _ => Op::read(name, a)?.or(Composite::parse(name, a)?.map(Op::Composite)),
    };
    let elementwise = || scalar.clone().find(|op| op.name() == name).map(CoreOp::Elementwise);
    found.or(CoreOp::read(name, a)?.or_else(elementwise).map(Op::Core)).ok_or_else(|| {
        let names =
            [Op::NAMES, &["Repeat", "Call", "AllReduce"], CoreOp::NAMES, &["Slice", "UpdateSlice"]];
        let names = scalar.map(ScalarOp::name).chain(names.concat()).chain(Composite::names());
        invalid!("the `ir` stage has no such op{}", suggestion(name, names))
    })
}

fn range_attributes(ranges: &[Range]) -> Vec<Argument> {
    let field = |name, get: fn(&Range) -> usize| {
        Argument::named(name, Vec::from_iter(ranges.iter().map(get)))
    };
    let mut fields = vec![field("starts", |r| r.start), field("sizes", |r| r.size)];
    fields.extend(ranges.iter().any(|r| r.step != 1).then(|| field("steps", |r| r.step)));
    fields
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
