//! The table of aten ops.
//!
//! An entry is a schema (see [`crate::schema`]) and a rule that builds the op from IR ops. The rule
//! is also the op's type rule, by way of a [`Sketch`]. In-place forms are derived: `add_` is `add`
//! written to its first argument. Overloads of one name are tried in the order of the table.

mod arguments;
mod device;
mod indexing;
mod linear;
mod loss;
mod pointwise;
mod promotion;
mod reduction;
mod shape;
mod sketch;
mod spatial;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use poptile_graph::{Error, Result, ValueId, unsupported};
use poptile_ir::{Builder, Graph};

use self::arguments::Args;
use crate::AtenOp;
use crate::schema::Schema;

pub(crate) use self::device::HOST_CALL;
pub(crate) use self::promotion::can_cast;
pub(crate) use self::sketch::Sketch;

/// The name that some ops are listed under, and those ops.
type Family = (&'static str, &'static [Entry]);

fn families() -> impl Iterator<Item = Family> {
    let groups = [
        pointwise::FAMILIES,
        shape::FAMILIES,
        indexing::FAMILIES,
        reduction::FAMILIES,
        linear::FAMILIES,
        spatial::FAMILIES,
        loss::FAMILIES,
    ];
    groups.into_iter().flatten().copied()
}

/// The ops that only a module in training mode is decomposed into.
const TRAINING_ONLY: &[&str] = &["native_dropout", "_native_batch_norm_legit_functional"];

/// One overload of an op that can be compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SupportedOp {
    /// The group that it is listed under, such as `activation`.
    pub family: &'static str,
    /// Its name without `aten.`, such as `relu`.
    pub name: &'static str,
    /// Its name and arguments in PyTorch's syntax. `Operand` is a tensor or a number, and `~` marks
    /// an argument that has no effect.
    pub schema: &'static str,
}

/// Every overload that can be compiled, by family. Each may also be used in place, as `relu_`.
pub fn supported_ops() -> impl Iterator<Item = SupportedOp> {
    families().flat_map(|(family, entries)| {
        entries.iter().map(move |&Entry { text: schema, .. }| SupportedOp {
            family,
            name: Schema::parse(schema).name,
            schema,
        })
    })
}

/// An entry with its schema parsed.
pub(crate) struct Overload {
    pub text: &'static str,
    pub schema: Schema,
    pub aliasing: Aliasing,
    rule: Rule,
}

/// How PyTorch lays out an op's results, which matters only to writes through aliases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Aliasing {
    /// New memory, with its axes in the order that the operands have theirs.
    Fresh,
    /// New memory in row-major order.
    RowMajor,
    /// New memory in an order that the kernel chooses.
    AnyLayout,
    /// Memory that outlives the call.
    Constant,
    /// Always an alias of the first argument.
    View,
    /// An alias if the strides allow the new shape.
    Reshape,
    /// The first argument itself if that has the memory format.
    Contiguous,
    /// The first argument itself if that has the dtype, the device and the memory format.
    Convert,
}

impl Aliasing {
    pub fn may_alias(self) -> bool {
        matches!(self, Self::View | Self::Reshape | Self::Contiguous | Self::Convert)
    }
}

#[derive(Clone, Copy)]
enum Rule {
    One(fn(&mut Builder, &Args) -> Result<ValueId>),
    /// For an op that returns a tuple or a list.
    Many(fn(&mut Builder, &Args) -> Result<Vec<ValueId>>),
}

pub(crate) struct Entry {
    text: &'static str,
    rule: Rule,
    aliasing: Aliasing,
}

const fn op(text: &'static str, rule: fn(&mut Builder, &Args) -> Result<ValueId>) -> Entry {
    Entry { text, rule: Rule::One(rule), aliasing: Aliasing::Fresh }
}

const fn many(text: &'static str, rule: fn(&mut Builder, &Args) -> Result<Vec<ValueId>>) -> Entry {
    Entry { text, rule: Rule::Many(rule), aliasing: Aliasing::Fresh }
}

impl Entry {
    const fn with(self, aliasing: Aliasing) -> Entry {
        Entry { aliasing, ..self }
    }
}

impl Overload {
    pub fn returns_many(&self) -> bool {
        matches!(self.rule, Rule::Many(_))
    }
}

/// The overloads of `name`, such as `aten.add_`, and whether that is their in-place form.
pub(crate) fn find(name: &str) -> Result<(&'static [Overload], bool)> {
    static TABLE: LazyLock<BTreeMap<&str, Vec<Overload>>> = LazyLock::new(|| {
        let mut table: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let entries = families().flat_map(|(_, entries)| entries).chain(device::OPS);
        for &Entry { text, rule, aliasing } in entries {
            let schema = Schema::parse(text);
            table.entry(schema.name).or_default().push(Overload { text, schema, aliasing, rule });
        }
        table
    });
    let missing = || unsupported!("the op is not supported");
    // Our own ops keep their namespace in the table.
    if name.starts_with("poptile.") {
        return TABLE.get(name).map(|overloads| (&overloads[..], false)).ok_or_else(missing);
    }
    let name = name.strip_prefix("aten.").filter(|name| !name.contains('.')).ok_or_else(missing)?;
    if let Some(overloads) = TABLE.get(name) {
        return Ok((overloads, false));
    }
    let pure = match name.strip_prefix("__i") {
        Some(operator) => TABLE.get(format!("__{operator}").as_str()),
        None => name.strip_suffix('_').and_then(|pure| TABLE.get(pure)),
    };
    match pure {
        Some(overloads) => Ok((overloads, true)),
        None if TRAINING_ONLY.contains(&name) => Err(in_training_mode()),
        None => Err(missing()),
    }
}

/// Adds the IR for the pure form of `op`. A result that is not `used` need not be computed.
pub(crate) fn expand(
    op: &AtenOp,
    b: &mut Builder,
    operands: &[ValueId],
    regions: &[Graph],
    used: &[bool],
) -> Result<Vec<ValueId>> {
    let args = Args::new(op, operands, regions, used);
    let results = match op.overload.rule {
        Rule::One(rule) => vec![rule(b, &args)?],
        Rule::Many(rule) => rule(b, &args)?,
    };
    args.finish().map(|()| results)
}

fn in_training_mode() -> Error {
    unsupported!("the module is in training mode; call eval() on the model before capturing it")
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_schema_parses_and_is_there_once() {
        let mut seen = HashSet::new();
        for op in supported_ops() {
            assert!(seen.insert(op.schema), "{} is there twice", op.schema);
            assert!(matches!(find(&format!("aten.{}", op.name)), Ok((_, false))));
        }
    }
}
