//! The table of ONNX ops.
//!
//! An entry is an op's name, the first opset that its rule covers, and that rule, which builds the
//! op from IR ops. It covers every later opset, asking [`Args::opset`] where they differ. An
//! attribute or input that the rule does not read is an error, so none is silently ignored.

mod advice;
mod arguments;
mod axes;
mod contrib;
mod control;
mod convert;
mod counted;
mod indexing;
mod layers;
mod pointwise;
mod reduction;
mod shape;
mod spatial;

use std::collections::HashMap;
use std::sync::LazyLock;

use poptile_graph::{Result, ValueId, invalid, unsupported};
use poptile_ir::Builder;

use self::arguments::Args;
use crate::proto::{NodeProto, OperatorSetId};
use crate::walk::{Context, NodeRule, Value};

/// The newest version of the standard ops that the rules know.
pub const LATEST_OPSET: i64 = 29;

/// The same for the ops of the other domains.
const LATEST_OF_OTHERS: i64 = 1;

/// The name that some ops are listed under, and those ops.
type Family = (&'static str, &'static [Entry]);

fn families() -> impl Iterator<Item = Family> {
    let groups = [
        pointwise::FAMILIES,
        reduction::FAMILIES,
        shape::FAMILIES,
        indexing::FAMILIES,
        spatial::FAMILIES,
        layers::FAMILIES,
        control::FAMILIES,
        contrib::FAMILIES,
    ];
    groups.into_iter().flatten().copied()
}

/// An op that can be compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SupportedOp {
    /// The group that it is listed under, such as `activation`.
    pub family: &'static str,
    /// Its name, after its domain and a dot unless that is the standard one.
    pub name: &'static str,
    /// The first opset that is covered. So are all later ones.
    pub since: i64,
}

/// Every op that can be compiled, by family.
pub fn supported_ops() -> impl Iterator<Item = SupportedOp> {
    families().flat_map(|(family, entries)| {
        entries.iter().map(move |&Entry { name, since, .. }| SupportedOp { family, name, since })
    })
}

#[derive(Clone, Copy)]
enum Rule {
    One(fn(&mut Builder, &Args) -> Result<ValueId>),
    Many(fn(&mut Builder, &Args) -> Result<Vec<ValueId>>),
    General(fn(&mut Builder, &Args) -> Result<Vec<Value>>),
}

struct Entry {
    name: &'static str,
    since: i64,
    rule: Rule,
    /// Whether the rule itself sees to sizes that depend on data.
    takes_padding: bool,
}

impl Entry {
    const fn new(name: &'static str, since: i64, rule: Rule) -> Entry {
        Entry { name, since, rule, takes_padding: false }
    }

    const fn taking_padding(self) -> Entry {
        Entry { takes_padding: true, ..self }
    }
}

/// An op with one output.
const fn op(
    name: &'static str,
    since: i64,
    rule: fn(&mut Builder, &Args) -> Result<ValueId>,
) -> Entry {
    Entry::new(name, since, Rule::One(rule))
}

/// An op with several. The rule may leave out the last ones, as far as the node wants none.
const fn many(
    name: &'static str,
    since: i64,
    rule: fn(&mut Builder, &Args) -> Result<Vec<ValueId>>,
) -> Entry {
    Entry::new(name, since, Rule::Many(rule))
}

/// An op that may take or give sequences, or leave out any output.
const fn general(
    name: &'static str,
    since: i64,
    rule: fn(&mut Builder, &Args) -> Result<Vec<Value>>,
) -> Entry {
    Entry::new(name, since, Rule::General(rule))
}

fn tensors(values: Vec<ValueId>) -> Vec<Value> {
    values.into_iter().map(Value::Tensor).collect()
}

/// The rule for `node`, in a model or function that imports `opsets`.
pub(crate) fn find(node: &NodeProto, opsets: &[OperatorSetId]) -> Result<Box<NodeRule>> {
    static TABLE: LazyLock<HashMap<&str, &Entry>> = LazyLock::new(|| {
        families().flat_map(|(_, entries)| entries).map(|entry| (entry.name, entry)).collect()
    });
    fn plain(domain: &str) -> &str {
        if domain == "ai.onnx" { "" } else { domain }
    }
    let domain = plain(&node.domain);
    let (entry, latest) = match domain {
        "" => (TABLE.get(&*node.op_type), LATEST_OPSET),
        _ => (TABLE.get(&*format!("{domain}.{}", node.op_type)), LATEST_OF_OTHERS),
    };
    let &&Entry { since, rule, takes_padding, .. } =
        entry.ok_or_else(|| advice::no_rule(domain, &node.op_type))?;
    // Of several imports of one domain, the standard binds a node to the highest.
    let imported = opsets.iter().filter(|opset| plain(&opset.domain) == domain);
    let highest = imported.map(|opset| opset.version).max();
    // ONNX Runtime needs no import for its own domain, and not all of its tools add one.
    let highest = highest.or((domain == "com.microsoft").then_some(latest));
    let opset = highest.ok_or_else(|| invalid!("no opset is imported for its domain"))?;
    if !(since..=latest).contains(&opset) {
        return Err(unsupported!(
            "is supported in opsets {since} to {latest}, but not in {opset}; export the model for \
             one of those, or use onnx.version_converter"
        ));
    }
    Ok(Box::new(move |b, context, names, node, inputs, attributes| {
        for input in &inputs {
            if !matches!((rule, input), (Rule::General(_), Value::Sequence(_))) {
                input.optional()?;
            }
        }
        let build = |b: &mut Builder, context: Context, inputs| {
            let a = Args::new(context, names, node, opset, inputs, attributes.clone());
            let results = match rule {
                Rule::One(rule) => vec![Value::Tensor(rule(b, &a)?)],
                Rule::Many(rule) => tensors(rule(b, &a)?),
                Rule::General(rule) => rule(b, &a)?,
            };
            a.check_all_read()?;
            Ok((results, a.selection()))
        };
        counted::node(b, context, node, inputs, takes_padding, &build)
    }))
}
