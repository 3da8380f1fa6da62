//! The table of aten ops.
//!
//! An entry is a schema (see [`crate::schema`]) and a rule that builds the op from IR ops. The rule
//! is also the op's type rule, by way of a [`Sketch`]. Overloads of one name are tried in the order
//! of the table.
//!
//! Other forms are derived: `add_` is `add` written to its first argument, `t_copy` is `t` in new
//! memory, and `batch_norm_functional` returns what `batch_norm` writes to its arguments. The
//! recorder sees to `out=`. Where an in-place op has other arguments than its namesake, as `normal_`
//! does, its pure form is an entry such as `normal_functional`.

mod aliasing;
mod arguments;
mod bound;
mod counted;
mod device;
mod fourier;
mod indexing;
mod linear;
mod loss;
mod pointwise;
mod positions;
mod promotion;
mod random;
mod readers;
mod reduction;
mod shape;
mod sketch;
mod solvers;
mod spatial;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use poptile_graph::{Result, ValueId, ensure, unsupported};
use poptile_ir::counted::Size;
use poptile_ir::{Builder, Graph};

use self::arguments::Args;
use crate::schema::Schema;
use crate::strides::Geometry;

pub(crate) use self::aliasing::Aliasing;
pub(crate) use self::arguments::wrap_axis;
pub use self::bound::{AtenGraph, AtenOp};
pub(crate) use self::counted::{Counted, Place};
pub(crate) use self::device::{EFFECTS, HOST_CALL};
pub(crate) use self::linear::refuse_packed;
pub(crate) use self::promotion::{can_cast, promote};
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
        solvers::FAMILIES,
        fourier::FAMILIES,
        spatial::FAMILIES,
        loss::FAMILIES,
        random::FAMILIES,
    ];
    groups.into_iter().flatten().copied()
}

/// The suffix of the form of an op that returns what it would write.
pub(crate) const FUNCTIONAL: &str = "_functional";

/// The refusal of an op that is not in the table.
pub(crate) const NO_RULE: &str = "the op is not supported";

/// One overload of an op that can be compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SupportedOp {
    /// The group that it is listed under, such as `activation`.
    pub family: &'static str,
    /// Its name without `aten.`, such as `relu` or `torchvision.roi_align`.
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

/// One form of an entry, with its schema parsed.
pub(crate) struct Overload {
    /// The schema's name, with the suffix of a derived form.
    pub name: String,
    pub text: &'static str,
    pub schema: Schema,
    pub aliasing: Aliasing,
    /// Whether the new values of the arguments that the rule updates follow its results.
    returns_updates: bool,
    is_updating: bool,
    /// Whether the data may decide the size of a result.
    pub is_selecting: bool,
    rule: Rule,
}

#[derive(Clone, Copy)]
enum Rule {
    One(fn(&mut Builder, &Args) -> Result<ValueId>),
    /// For an op that returns a tuple or a list.
    Many(fn(&mut Builder, &Args) -> Result<Vec<ValueId>>),
    /// For a view that is best told by what it does to strides.
    Restride(fn(&Args, Geometry) -> Result<Geometry>),
}

pub(crate) struct Entry {
    text: &'static str,
    rule: Rule,
    aliasing: Aliasing,
    is_updating: bool,
    is_selecting: bool,
}

const fn op(text: &'static str, rule: fn(&mut Builder, &Args) -> Result<ValueId>) -> Entry {
    Entry::new(text, Rule::One(rule))
}

const fn many(text: &'static str, rule: fn(&mut Builder, &Args) -> Result<Vec<ValueId>>) -> Entry {
    Entry::new(text, Rule::Many(rule))
}

const fn restride(text: &'static str, rule: fn(&Args, Geometry) -> Result<Geometry>) -> Entry {
    Entry::new(text, Rule::Restride(rule)).with(Aliasing::View)
}

impl Entry {
    const fn new(text: &'static str, rule: Rule) -> Entry {
        Entry { text, rule, aliasing: Aliasing::Fresh, is_updating: false, is_selecting: false }
    }

    const fn with(self, aliasing: Aliasing) -> Entry {
        Entry { aliasing, ..self }
    }

    /// For a rule that may call [`Args::update`].
    const fn updating(self) -> Entry {
        Entry { is_updating: true, ..self }
    }

    /// For a rule that may call [`Args::select`].
    const fn selecting(self) -> Entry {
        Entry { is_selecting: true, ..self }
    }

    fn overload(&self, suffix: &str) -> Overload {
        let &Entry { text, rule, aliasing, is_updating, is_selecting } = self;
        let schema = Schema::parse(text);
        let name = format!("{}{suffix}", schema.name);
        let returns_updates = suffix == FUNCTIONAL;
        Overload { name, text, schema, aliasing, returns_updates, is_updating, is_selecting, rule }
    }

    /// The op's own form, and then the one that is derived from it, if any.
    fn overloads(&self) -> impl Iterator<Item = Overload> {
        let copy = |aliasing| Some(Overload { aliasing, ..self.overload("_copy") });
        let derived = match self.aliasing {
            _ if self.is_updating => Some(self.overload(FUNCTIONAL)),
            Aliasing::Memory => copy(Aliasing::MemoryCopy),
            Aliasing::View | Aliasing::Retype | Aliasing::Reinterpret => copy(Aliasing::RowMajor),
            _ => None,
        };
        [self.overload("")].into_iter().chain(derived)
    }
}

impl Overload {
    pub fn returns_many(&self) -> bool {
        matches!(self.rule, Rule::Many(_)) || self.returns_updates
    }

    /// The form that returns what this one writes to its arguments, if it may write any.
    pub fn functional(&self) -> Option<&'static Overload> {
        let forms =
            self.is_updating.then(|| TABLE.get(&format!("{}{FUNCTIONAL}", self.name)))??;
        forms.iter().find(|form| form.text == self.text)
    }
}

static TABLE: LazyLock<BTreeMap<String, Vec<Overload>>> = LazyLock::new(|| {
    let mut table: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let entries = families().flat_map(|(_, entries)| entries);
    let own = [
        device::OPS,
        readers::OPS,
        indexing::padded::INTERNAL,
        linear::recurrent::INTERNAL,
        shape::restride::INTERNAL,
        spatial::batch_norm::INTERNAL,
    ];
    let entries = entries.chain(own.into_iter().flatten());
    for overload in entries.flat_map(Entry::overloads) {
        table.entry(overload.name.clone()).or_default().push(overload);
    }
    table
});

/// The overloads of `name`, such as `aten.add_`, and whether that is their in-place form.
pub(crate) fn find(name: &str) -> Result<(&'static [Overload], bool)> {
    let missing = || match solvers::lacking(name) {
        Some(what) => unsupported!("the op needs {what}, which are not supported"),
        None => unsupported!("{NO_RULE}"),
    };
    // Ops from outside aten keep their namespace in the table.
    if name.contains('.') && !name.starts_with("aten.") {
        return TABLE.get(name).map(|overloads| (&overloads[..], false)).ok_or_else(missing);
    }
    let name = name.strip_prefix("aten.").filter(|name| !name.contains('.')).ok_or_else(missing)?;
    if let Some(overloads) = TABLE.get(name) {
        return Ok((overloads, false));
    }
    let pure = match name.strip_prefix("__i") {
        Some(operator) => TABLE.get(format!("__{operator}").as_str()),
        None => name.strip_suffix('_').and_then(|pure| {
            let functional = TABLE.get(&format!("{pure}{FUNCTIONAL}"));
            functional.filter(|forms| !forms[0].returns_updates).or_else(|| TABLE.get(pure))
        }),
    };
    pure.map(|overloads| (&overloads[..], true)).ok_or_else(missing)
}

/// Adds the IR for the pure form of `op`. A result that is not `used` need not be computed.
pub(crate) fn expand(
    op: &AtenOp,
    b: &mut Builder,
    operands: &[ValueId],
    regions: &[Graph],
    used: &[bool],
) -> Result<Vec<ValueId>> {
    run(op, b, operands, regions, used).map(|outcome| outcome.results)
}

/// What a rule gives.
#[derive(Default)]
pub(crate) struct Outcome {
    /// The op's own results. Then come the new values of the operands that it updates, or the count.
    pub results: Vec<ValueId>,
    /// The positions of those operands.
    pub updated: Vec<usize>,
    /// The results of which the last one counts an axis, each with that axis.
    pub selected: Vec<(usize, usize)>,
    /// For a counted op, the sizes of each result, in the op's own counts.
    pub sizes: Vec<Vec<Size>>,
}

fn run(
    op: &AtenOp,
    b: &mut Builder,
    operands: &[ValueId],
    regions: &[Graph],
    used: &[bool],
) -> Result<Outcome> {
    let Some(counted) = &op.counted else {
        return run_rule(op, b, Args::new(op, operands, regions, used));
    };
    counted.check_arguments(&op.overload.schema, &op.values)?;
    let outcome = OnceCell::new();
    let results = counted.apply(b, operands, &op.values, |b, operands, values| {
        let plain = AtenOp { values, counted: None, ..op.clone() };
        let mut own = run_rule(&plain, b, Args::new(&plain, operands, regions, used))?;
        let results = std::mem::take(&mut own.results);
        outcome.get_or_init(|| own);
        Ok(results)
    })?;
    let (results, sizes) = results.into_iter().map(|x| (x.value, x.sizes)).unzip();
    Ok(Outcome { results, sizes, ..outcome.into_inner().unwrap_or_default() })
}

fn run_rule(op: &AtenOp, b: &mut Builder, args: Args) -> Result<Outcome> {
    pointwise::complex::admit(op.overload.schema.name, b, args.operands())?;
    let mut results = match op.overload.rule {
        Rule::One(rule) => vec![rule(b, &args)?],
        Rule::Many(rule) => rule(b, &args)?,
        Rule::Restride(rule) => {
            let view = rule(&args, Geometry::row_major(&b.ty(args.this()?).shape))?;
            vec![shape::strided::read(b, args.this()?, &view)?]
        }
    };
    pointwise::complex::admit(op.overload.schema.name, b, &results)?;
    let (count, selected) = args.selection().unzip();
    let (updated, values): (Vec<_>, Vec<_>) = args.finish()?.into_iter().unzip();
    ensure!(
        updated.is_empty() || op.overload.returns_updates,
        "changes its arguments, which a graph spells as {}{FUNCTIONAL} and copy_",
        op.overload.name
    );
    results.extend(values.into_iter().chain(count));
    Ok(Outcome { results, updated, selected: selected.unwrap_or_default(), sizes: Vec::new() })
}

impl AtenOp {
    /// Whether it may be a view that [`AtenOp::restride`] gives.
    pub(crate) fn is_told_by_strides(&self) -> bool {
        matches!(self.overload.rule, Rule::Restride(_))
            || self.overload.aliasing == Aliasing::Einsum
    }

    /// The view that the op takes of an operand with this geometry, if it is told by its strides.
    pub(crate) fn restride(&self, operand: &Geometry) -> Result<Option<Geometry>> {
        let args = &Args::new(self, &[], &[], &[]);
        match self.overload.rule {
            Rule::Restride(rule) => rule(args, operand.clone()).map(Some),
            _ if self.overload.aliasing == Aliasing::Einsum => linear::einsum_view(args, operand),
            _ => Ok(None),
        }
    }
}

/// The geometry that the arguments of `as_strided` or one of its kin spell out.
pub(crate) fn given_geometry(op: &AtenOp) -> Result<Geometry> {
    shape::restride::given(&Args::new(op, &[], &[], &[]))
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
            let space = if op.name.contains('.') { "" } else { "aten." };
            assert!(matches!(find(&format!("{space}{}", op.name)), Ok((_, false))));
        }
    }
}
