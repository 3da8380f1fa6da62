//! Turns in-place ops and writes through views into pure data flow.
//!
//! Every tensor is an *alias* of one *storage*: the whole of it, or a view of another alias. A write
//! works out the alias's new value with the pure op, and carries it up the chain of views to the
//! whole. An alias that is read after a write to its storage is viewed afresh from there.
//!
//! Whether `reshape`, `contiguous` and `to` alias depends on strides, which are followed as far as
//! they are certain. Where they are not, the result gets a storage of its own in the same *family*
//! as its operand's. A write to one storage of a family puts the others in doubt, and a graph that
//! depends on a storage in doubt is refused.

mod layout;
mod memory;
mod write_back;

use poptile_graph::{
    Argument, DType, Error, Location, Node, Operation, Result, ValueId, unsupported,
};

use self::layout::{Layout, Relation};
use crate::ops::Aliasing;
use crate::prune::prune;
use crate::strides::Geometry;
use crate::{AtenGraph, AtenOp};

const DETACH: &str = "aten.detach";

/// The `functional` stage of `graph`.
///
/// No in-place op is left but one `aten.copy_` at the end for each input or weight that the graph
/// changes, in the order of the inputs. Inputs are taken to be contiguous and apart from each other.
pub fn functionalize(graph: &AtenGraph) -> Result<AtenGraph> {
    if !depends_on_memory(graph) && graph.nodes().iter().all(|node| node.regions.is_empty()) {
        return Ok(graph.clone());
    }
    let _span = tracing::info_span!("functionalize").entered();
    prune(&Pass::run(graph, &|_| false)?.new)
}

/// Whether the strides or the aliases of the graph's inputs could bear on what it does.
pub(crate) fn depends_on_memory(graph: &AtenGraph) -> bool {
    graph.nodes().iter().any(|node| node.op.is_in_place || node.op.aliasing().addresses_memory())
}

/// A loop's body or a branch, which may write only to what it has made itself.
fn pure_region(region: &AtenGraph) -> Result<AtenGraph> {
    let pass = Pass::run(region, &|_| true)?;
    if let Some(write) = pass.storages[..region.inputs().len()].iter().find_map(|s| s.last_write) {
        return Err(unsupported!(
            "a loop's body or a branch writes in place to a tensor from outside it; return the new \
             value instead"
        )
        .at(&write.origin()));
    }
    prune(&pass.new)
}

/// The inputs that `graph` changes, each with its last write. Those that are strided may have any
/// strides.
pub(crate) fn written_inputs<'a>(
    graph: &'a AtenGraph,
    is_strided: &dyn Fn(&str) -> bool,
) -> Result<Vec<(&'a str, Location)>> {
    let pass = Pass::run(graph, is_strided)?;
    let inputs = graph.inputs().iter().zip(&pass.storages);
    Ok(inputs.filter_map(|(input, s)| Some((&*input.name, s.last_write?.origin()))).collect())
}

/// Where the graph's first output lies in PyTorch's memory, if that is certain.
pub(crate) fn layout_of_output(
    graph: &AtenGraph,
    is_strided: &dyn Fn(&str) -> bool,
) -> Option<Geometry> {
    let pass = Pass::run(graph, is_strided).ok()?;
    pass.aliases[pass.alias(graph.outputs().first()?.value)].layout.clone()
}

pub(crate) fn write_to_constant() -> Error {
    unsupported!(
        "writes to a tensor that was captured as a constant; make it a buffer with \
         register_buffer, or clone it first"
    )
}

fn in_doubt(link: &Node<AtenOp>) -> Error {
    match link.op.aliasing() {
        Aliasing::AnyOf => unsupported!(
            "what the write changes depends on a branch or a loop on a tensor{}, whose result \
             may be a tensor from before it; use the op without `_`, or clone that result first",
            link.location.source().map(|line| format!(" at {line}")).unwrap_or_default()
        ),
        aliasing
            if link.op.counted.is_some()
                || matches!(aliasing, Aliasing::Reinterpret | Aliasing::MaybeSame) =>
        {
            unsupported!(
                "the write cannot be followed between the operand and the result of {}, which may \
             share memory; clone one of them first",
                link.origin()
            )
        }
        _ => unsupported!(
            "the result depends on whether {} copies its operand or aliases it, which depends on \
             strides that cannot be known; use view() to alias or clone() to copy",
            link.origin()
        ),
    }
}

struct Pass<'a> {
    old: &'a AtenGraph,
    new: AtenGraph,
    /// For each value of the old graph, by index, its alias.
    alias_of: Vec<usize>,
    aliases: Vec<Alias<'a>>,
    /// Those of the inputs come first, in order.
    storages: Vec<Storage<'a>>,
    /// The storages of each family.
    families: Vec<Vec<usize>>,
}

struct Alias<'a> {
    storage: usize,
    /// Nothing for the whole of the storage, whose value is always current.
    view: Option<View<'a>>,
    layout: Layout,
    /// Its value in the new graph, as of this many writes to the storage.
    value: ValueId,
    version: usize,
}

/// An alias as one result of a node that views another.
#[derive(Clone, Copy)]
struct View<'a> {
    parent: usize,
    node: &'a Node<AtenOp>,
    result: usize,
    /// Whether a `detach` lies between the parent and the view.
    detaches: bool,
}

#[derive(Default)]
struct Storage<'a> {
    /// The alias that is all of it.
    whole: usize,
    /// Whether PyTorch's memory may have elements before those of the whole.
    may_start_late: bool,
    /// How many writes there have been.
    version: usize,
    last_write: Option<&'a Node<AtenOp>>,
    is_constant: bool,
    family: usize,
    /// The op that may have aliased this storage's data rather than copied it.
    maybe_copied_by: Option<&'a Node<AtenOp>>,
    /// A write to another storage that may have changed this one, and the op that links the two.
    doubt: Option<(&'a Node<AtenOp>, &'a Node<AtenOp>)>,
}

impl<'a> Pass<'a> {
    fn run(old: &'a AtenGraph, is_strided: &dyn Fn(&str) -> bool) -> Result<Self> {
        let mut pass = Pass {
            old,
            new: AtenGraph::default(),
            alias_of: vec![0; old.value_count()],
            aliases: Vec::new(),
            storages: Vec::new(),
            families: Vec::new(),
        };
        let mut originals = Vec::new();
        for input in old.inputs() {
            let ty = old.ty(input.value);
            let value = pass.new.add_input(&input.name, input.kind, ty.clone())?;
            let layout = if is_strided(&input.name) { None } else { layout::row_major(ty) };
            pass.add_whole(input.value, value, layout, None, Storage::default());
            originals.push(value);
        }
        for node in old.nodes() {
            if node.op.is_in_place {
                pass.write(node)?;
            } else if node.op.aliasing().addresses_memory() {
                pass.address_memory(node).map_err(|error| error.at(&node.origin()))?;
            } else {
                pass.compute(node)?;
            }
        }
        for output in old.outputs() {
            let value = pass.read(pass.alias(output.value))?;
            pass.new.add_output(output.name.clone(), value);
        }
        // The whole of input `i` is alias `i`, of storage `i`.
        for (index, original) in originals.into_iter().enumerate() {
            let value = pass.read(index)?;
            if let Some(write) = pass.storages[index].last_write {
                pass.emit("aten.copy_", &[original, value], Vec::new(), &write.location)?;
            }
        }
        Ok(pass)
    }

    /// Carries over a node that writes nothing.
    fn compute(&mut self, node: &'a Node<AtenOp>) -> Result<()> {
        let operands = self.read_operands(node)?;
        let regions = node.regions.iter().map(pure_region).collect::<Result<_>>()?;
        let results =
            self.new.add_node(node.op.clone(), &operands, regions, node.location.clone())?.to_vec();
        let relations = layout::relations(self.old, node, &self.layouts(node))?;
        for (result, (relation, layout)) in relations.into_iter().enumerate() {
            self.add_result(node, result, results[result], relation, layout);
        }
        Ok(())
    }

    fn layouts(&self, node: &Node<AtenOp>) -> Vec<Option<&Geometry>> {
        node.operands.iter().map(|&v| self.aliases[self.alias(v)].layout.as_ref()).collect()
    }

    fn add_result(
        &mut self,
        node: &'a Node<AtenOp>,
        result: usize,
        value: ValueId,
        relation: Relation,
        layout: Layout,
    ) {
        let (old, aliasing) = (node.results[result], node.op.aliasing());
        let storage_of = |operand: usize| self.aliases[self.alias(node.operands[operand])].storage;
        match relation {
            Relation::Alias(operand) => {
                let (parent, storage) = (self.alias(node.operands[operand]), storage_of(operand));
                let view = Some(View { parent, node, result, detaches: node.op.name() == DETACH });
                let version = self.storages[storage].version;
                self.add_alias(old, Alias { storage, view, layout, value, version });
            }
            Relation::Either(_) | Relation::Any => {
                let operands = match relation {
                    Relation::Either(operand) => operand..operand + 1,
                    _ => 0..node.operands.len(),
                };
                let storages: Vec<_> = operands.map(storage_of).collect();
                let family = self.unite(&storages);
                let storage = Storage {
                    maybe_copied_by: Some(node),
                    may_start_late: true,
                    ..Storage::default()
                };
                self.add_whole(old, value, layout, Some(family), storage);
            }
            Relation::Separate => {
                let may_start_late =
                    matches!(aliasing, Aliasing::Scatter | Aliasing::MemoryScatter)
                        && (self.storages[storage_of(0)].may_start_late
                            || self.layouts(node)[0].is_none_or(|layout| layout.offset > 0));
                let is_constant = aliasing == Aliasing::Constant;
                let storage = Storage { is_constant, may_start_late, ..Storage::default() };
                self.add_whole(old, value, layout, None, storage);
            }
        }
    }

    /// Makes one family of those of `storages`, of which there is at least one.
    fn unite(&mut self, storages: &[usize]) -> usize {
        let family = self.storages[storages[storages.len() - 1]].family;
        for &storage in storages {
            let members = std::mem::take(&mut self.families[self.storages[storage].family]);
            members.iter().for_each(|&member| self.storages[member].family = family);
            self.families[family].extend(members);
        }
        family
    }

    fn write(&mut self, node: &'a Node<AtenOp>) -> Result<()> {
        let subject = node.op.subject().ok_or_else(|| Error::internal("a write has no target"))?;
        if node.op.aliasing().may_alias() || node.op.aliasing().addresses_memory() {
            return Err(unsupported!("changes a tensor's shape in place").at(&node.origin()));
        }
        let target = self.alias(node.operands[subject]);
        let storage = self.aliases[target].storage;
        let family = self.storages[storage].family;
        if self.families[family].iter().any(|&member| self.storages[member].is_constant) {
            return Err(write_to_constant().at(&node.origin()));
        }
        let whole = &self.aliases[self.storages[storage].whole];
        if whole.layout.as_ref().is_some_and(Geometry::may_overlap) {
            let error = unsupported!("writes to a tensor whose elements may share memory");
            return Err(error.at(&node.origin()));
        }

        let operands = self.read_operands(node)?;
        let mut value = self.add(node.op.pure(), &operands, &node.location)?[0];
        let (from, dtype) = (self.new.ty(value).dtype, self.old.ty(node.results[0]).dtype);
        if from != dtype {
            let arguments = vec![Argument::named("dtype", dtype)];
            value = self.emit("aten.to", &[value], arguments, &node.location)?;
        }
        if from == DType::Bool && dtype.is_float() {
            // A comparison that is written to floats gives its operands gradients of zeros.
            for &operand in &operands {
                value =
                    self.emit("poptile.regardless", &[value, operand], Vec::new(), &node.location)?;
            }
        }

        // Reading the target has brought all that it is a view of up to date.
        self.storages[storage].version += 1;
        self.storages[storage].last_write = Some(node);
        let mut alias = target;
        loop {
            self.aliases[alias].value = value;
            self.aliases[alias].version = self.storages[storage].version;
            let Some(view) = self.aliases[alias].view else { break };
            value = self
                .write_back(alias, view, value, &node.location)
                .map_err(|e| e.at(&node.origin()))?;
            alias = view.parent;
        }
        for &other in self.families[family].iter().filter(|&&other| other != storage) {
            if let Some(link) = self.storages[other.max(storage)].maybe_copied_by {
                self.storages[other].doubt = Some((node, link));
            }
        }
        self.alias_of[node.results[0].index()] = target;
        Ok(())
    }

    fn read_operands(&mut self, node: &Node<AtenOp>) -> Result<Vec<ValueId>> {
        node.operands.iter().map(|&operand| self.read(self.alias(operand))).collect()
    }

    /// The current value of an alias.
    fn read(&mut self, alias: usize) -> Result<ValueId> {
        let storage = &self.storages[self.aliases[alias].storage];
        if let Some((write, link)) = storage.doubt {
            return Err(in_doubt(link).at(&write.origin()));
        }
        let (version, mut stale, mut at) = (storage.version, Vec::new(), alias);
        while let Some(view) = self.aliases[at].view.filter(|_| self.aliases[at].version != version)
        {
            stale.push((at, view));
            at = view.parent;
        }
        for (at, view @ View { node, result, .. }) in stale.into_iter().rev() {
            // Any operand but the viewed one only lends its type, so its age does not matter.
            let operands: Vec<_> =
                node.operands.iter().map(|&v| self.aliases[self.alias(v)].value).collect();
            self.aliases[at].value = match node.op.aliasing() {
                Aliasing::Memory => self.read_memory(at, view)?,
                _ => self.add(node.op.clone(), &operands, &node.location)?[result],
            };
            self.aliases[at].version = version;
        }
        Ok(self.aliases[alias].value)
    }

    fn alias(&self, old: ValueId) -> usize {
        self.alias_of[old.index()]
    }

    fn add_alias(&mut self, old: ValueId, alias: Alias<'a>) {
        self.alias_of[old.index()] = self.aliases.len();
        self.aliases.push(alias);
    }

    /// Adds `storage` to a family, or to a new one, with `old` as the whole of it.
    fn add_whole(
        &mut self,
        old: ValueId,
        value: ValueId,
        layout: Layout,
        family: Option<usize>,
        storage: Storage<'a>,
    ) {
        let family = family.unwrap_or_else(|| {
            self.families.push(Vec::new());
            self.families.len() - 1
        });
        let index = self.storages.len();
        self.families[family].push(index);
        self.storages.push(Storage { family, whole: self.aliases.len(), ..storage });
        self.add_alias(old, Alias { storage: index, view: None, layout, value, version: 0 });
    }

    fn add(&mut self, op: AtenOp, operands: &[ValueId], at: &Location) -> Result<Vec<ValueId>> {
        Ok(self.new.add_node(op, operands, Vec::new(), at.clone())?.to_vec())
    }

    /// Adds an op of one result, whose first arguments are the operands.
    fn emit(
        &mut self,
        name: &str,
        operands: &[ValueId],
        rest: Vec<Argument>,
        at: &Location,
    ) -> Result<ValueId> {
        let op = AtenOp::on_operands(name, operands.len(), rest)?;
        debug_assert!(!op.overload.returns_many(), "{} has several results", op.name());
        Ok(self.add(op, operands, at)?[0])
    }
}
