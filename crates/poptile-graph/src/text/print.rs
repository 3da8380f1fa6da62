//! Graph to text.

use std::fmt::Write;

use super::join;
use super::names::{Name, Namer, Quoted};
use crate::{Attribute, Graph, InputKind, Location, Node, Operation};

/// What to print beyond the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct Style {
    /// Source lines. They change whenever the model's file does, so snapshots leave them out.
    pub sources: bool,
    /// Marks of where each line stems from, which [`unmarked`](super::unmarked) takes out again.
    pub marks: bool,
}

impl Style {
    /// How a line ends that is about `location`: ` @scope with [key="value"] at "file:line"`, or
    /// less.
    pub fn place(self, location: &Location) -> String {
        let mut text = String::new();
        if !location.scope().is_empty() {
            let _ = write!(text, " @{}", Name(location.scope()));
        }
        if !location.attributes().is_empty() {
            let pairs =
                location.attributes().iter().map(|(k, v)| format!("{}={}", Name(k), Quoted(v)));
            let _ = write!(text, " with [{}]", join(pairs, ", "));
        }
        if let Some(source) = location.source().filter(|_| self.sources) {
            let _ = write!(text, " at {}", Quoted(source));
        }
        text
    }
}

/// The text of `graph` under `header`. It depends on nothing but the graph.
pub fn print<O: Operation>(header: &str, graph: &Graph<O>, style: Style) -> String {
    let mut text = header.to_owned();
    print_block(&mut text, graph, style, 0);
    text + "\n"
}

pub(super) fn keyword(kind: InputKind) -> &'static str {
    match kind {
        InputKind::Data => "input",
        InputKind::Parameter => "parameter",
        InputKind::Buffer => "buffer",
        InputKind::Prepared => "prepared",
    }
}

fn print_block<O: Operation>(text: &mut String, graph: &Graph<O>, style: Style, depth: usize) {
    let names: Vec<_> = value_names(graph).iter().map(|name| format!("%{}", Name(name))).collect();
    let indent = "  ".repeat(depth + 1);
    text.push_str(" {\n");
    for input in graph.inputs() {
        let (name, ty) = (&names[input.value.index()], graph.ty(input.value));
        let _ = writeln!(text, "{indent}{} {name}: {ty}", keyword(input.kind));
    }
    for node in graph.nodes() {
        text.push_str(&indent);
        print_node(text, graph, node, &names, style);
        for region in &node.regions {
            print_block(text, region, style, depth + 1);
        }
        text.push('\n');
    }
    let outputs = graph.outputs().iter().map(|output| {
        let label = output.name.as_ref().map(|name| format!("{}=", Name(name)));
        format!(" {}{}", label.unwrap_or_default(), names[output.value.index()])
    });
    let _ = write!(text, "{indent}return{}\n{}}}", join(outputs, ","), &indent[2..]);
}

fn print_node<O: Operation>(
    text: &mut String,
    graph: &Graph<O>,
    node: &Node<O>,
    names: &[String],
    style: Style,
) {
    if !node.results.is_empty() {
        let _ = write!(text, "{} = ", join(node.results.iter().map(|v| &names[v.index()]), ", "));
    }
    let operands: Vec<_> = node.operands.iter().map(|v| names[v.index()].as_str()).collect();
    let arguments = node.op.arguments(operands.len()).into_iter().map(|argument| {
        let label = argument.name.map(|name| format!("{}=", Name(&name))).unwrap_or_default();
        label + &attribute(&argument.value, &operands)
    });
    let _ = write!(text, "{}({})", Name(&node.op.name()), join(arguments, ", "));
    if !node.results.is_empty() {
        let _ = write!(text, " : {}", join(graph.types(&node.results), ", "));
    }
    text.push_str(&style.place(&node.location));
    if style.marks {
        text.push_str(&style.mark([&node.origin()].into_iter().chain(node.op.parts())));
    }
}

fn attribute(value: &Attribute, operands: &[&str]) -> String {
    match value {
        Attribute::None => "none".to_owned(),
        Attribute::Scalar(scalar) => scalar.to_string(),
        Attribute::String(text) => Quoted(text).to_string(),
        Attribute::DType(dtype) => dtype.to_string(),
        Attribute::Type(ty) => ty.to_string(),
        Attribute::List(items) => {
            format!("[{}]", join(items.iter().map(|item| attribute(item, operands)), ","))
        }
        Attribute::Tensor(tensor) => {
            let values = tensor.scalars().map(|value| value.shortest(tensor.dtype()));
            format!("{}{{{}}}", tensor.ty(), join(values, ", "))
        }
        Attribute::Operand(index) => operands[*index].to_owned(),
    }
}

/// The name of each value, by its index.
///
/// Inputs keep their names. A result is named after its module, or its op in the top module.
pub fn value_names<O: Operation>(graph: &Graph<O>) -> Vec<String> {
    let mut namer = Namer::default();
    let mut names = vec![String::new(); graph.value_count()];
    for input in graph.inputs() {
        names[input.value.index()] = namer.fresh(&input.name);
    }
    for node in graph.nodes() {
        let stem = match node.location.scope() {
            "" => node.op.name().rsplit('.').next().unwrap_or_default().to_lowercase(),
            scope => scope.to_owned(),
        };
        for result in &node.results {
            names[result.index()] = namer.fresh(&stem);
        }
    }
    names
}
