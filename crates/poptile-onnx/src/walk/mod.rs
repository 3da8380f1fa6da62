//! The walk over a list of nodes.

mod custom;
mod known;
mod location;
mod subgraph;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use poptile_graph::{Diagnostic, Error, Monitor, Result, ValueId, ensure, invalid, unsupported};
use poptile_ir::Builder;
use prost::Message;

pub use self::custom::Definitions;
pub(crate) use self::known::{Known, Need};
use self::location::locate;
pub(crate) use self::subgraph::Subgraph;
use crate::OnnxModel;
use crate::proto::{AttributeProto, FunctionProto, NodeProto, OperatorSetId};

/// How deep functions and subgraphs may nest.
const MAX_DEPTH: usize = 32;

/// The most nodes that are imported, with a function's counted at each call.
const MAX_NODES: usize = 1 << 20;

/// A large node counts once more for each this many of its bytes.
const BYTES_PER_STEP: usize = 1024;

/// A node's attributes by name.
pub(crate) type Attributes<'a> = HashMap<&'a str, &'a AttributeProto>;

/// Builds a node, from its inputs and its attributes.
pub(crate) type NodeRule = dyn Fn(
    &mut Builder,
    Context,
    &Names,
    &NodeProto,
    Vec<Option<ValueId>>,
    Attributes,
) -> Result<Vec<ValueId>>;

/// What a name stands for.
#[derive(Clone, Copy)]
enum Slot {
    Value(ValueId),
    /// An input of a function that its call leaves out.
    Absent,
    /// The result of a node that cannot be compiled.
    Refused,
}

/// The values that a list of nodes can see.
#[derive(Default)]
pub(crate) struct Names<'a>(HashMap<&'a str, Slot>);

impl<'a> Names<'a> {
    /// Names a value, or an input that is left out.
    pub fn define(&mut self, name: &'a str, value: Option<ValueId>) -> Result<()> {
        self.insert(name, value.map_or(Slot::Absent, Slot::Value))
    }

    /// The value of `name`, unless it stands for an input that is left out.
    pub fn get(&self, name: &str) -> Result<Option<ValueId>> {
        match self.0.get(name) {
            Some(&Slot::Value(value)) => Ok(Some(value)),
            Some(Slot::Absent) => Ok(None),
            Some(Slot::Refused) => Err(Error::Unsupported(Vec::new())),
            None if name.is_empty() => Ok(None),
            None => Err(invalid!(
                "`{name}` is used before it is defined; the nodes must be in order, with no cycle"
            )),
        }
    }

    fn insert(&mut self, name: &'a str, slot: Slot) -> Result<()> {
        ensure!(
            name.is_empty() || self.0.insert(name, slot).is_none(),
            "`{name}` is defined twice"
        );
        Ok(())
    }
}

/// What a list of nodes is imported in.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub model: &'a OnnxModel,
    /// The rule for a node, in a model or function that imports those opsets.
    pub find_rule: fn(&NodeProto, &[OperatorSetId]) -> Result<Box<NodeRule>>,
    pub custom: &'a Definitions<'a>,
    pub monitor: &'a Monitor,
    /// How many nodes have been imported.
    pub steps: &'a Cell<usize>,
    /// For the graph that is being built.
    pub known: &'a Known<'a>,
    /// The random key that the nodes with a `seed` share, once one has asked for it.
    pub seeded_key: &'a Cell<Option<ValueId>>,
    pub opsets: &'a [OperatorSetId],
    /// Those of the call, within a function.
    pub attributes: &'a Attributes<'a>,
    pub depth: usize,
}

impl<'a> Context<'a> {
    /// Imports `nodes`, and gives the values of the names `returned`.
    ///
    /// It goes on after a node that cannot be compiled, to list the others too. A node that reads
    /// a result of such a one fails with an empty list.
    pub fn run<'n>(
        self,
        b: &mut Builder,
        nodes: &'n [NodeProto],
        mut names: Names<'n>,
        returned: impl Iterator<Item = &'n str>,
    ) -> Result<Vec<ValueId>> {
        if self.depth > MAX_DEPTH {
            let message = format!("functions and subgraphs nest more than {MAX_DEPTH} deep");
            return Err(Error::limit(message + "; a function may be calling itself"));
        }
        self.count_steps(names.0.len())?;
        let mut refused: Option<Vec<Diagnostic>> = None;
        for node in nodes {
            self.count_steps(node.encoded_len())?;
            let location = locate(node, b.location());
            let origin = location.within(&node.op_type);
            let results = self.node(&mut b.at(location), node, &names).map_err(|error| {
                // Control flow passes on the errors of the nodes within it.
                let has_body = node.attribute.iter().any(|attribute| attribute.g.is_some());
                let has_body = has_body || self.model.function(node).is_some();
                if has_body { error.or_at(&origin) } else { error.at(&origin) }
            });
            let slots: Vec<_> = match results {
                Ok(results) => results.into_iter().map(Slot::Value).collect(),
                Err(Error::Unsupported(list)) => {
                    refused.get_or_insert_default().extend(list);
                    vec![Slot::Refused; node.output.len()]
                }
                Err(error) => return Err(error),
            };
            for (name, slot) in node.output.iter().zip(slots) {
                names.insert(name, slot).map_err(|error| error.at(&origin))?;
            }
        }
        if let Some(list) = refused {
            return Err(Error::Unsupported(list));
        }
        returned
            .map(|name| names.get(name)?.ok_or_else(|| invalid!("`{name}` has no value")))
            .collect()
    }

    /// The context of a function or subgraph.
    pub fn deeper(self) -> Self {
        Context { depth: self.depth + 1, ..self }
    }

    fn count_steps(self, bytes: usize) -> Result<()> {
        let done = self.steps.replace(self.steps.get() + 1 + bytes / BYTES_PER_STEP);
        if done >= MAX_NODES {
            return Err(Error::limit(format!("the model unfolds to over {MAX_NODES} nodes")));
        }
        self.monitor.report("import", done, self.model.graph.node.len().max(done + 1))
    }

    fn node(self, b: &mut Builder, node: &NodeProto, names: &Names) -> Result<Vec<ValueId>> {
        let inputs = || node.input.iter().map(|name| names.get(name)).collect::<Result<Vec<_>>>();
        let results = match self.model.function(node) {
            Some(function) => self.call(b, function, &inputs()?, self.attributes_of(node)?)?,
            None => match (self.find_rule)(node, self.opsets) {
                Ok(rule) => rule(b, self, names, node, inputs()?, self.attributes_of(node)?)?,
                // A node that reads a refused result is still listed, unless it might be the
                // user's.
                Err(error) => match inputs() {
                    Ok(inputs) => {
                        self.custom(b, node, &inputs, &self.attributes_of(node)?).ok_or(error)??
                    }
                    Err(unread) if self.custom(b, node, &[], &Attributes::new()).is_some() => {
                        return Err(unread);
                    }
                    Err(_) => return Err(error),
                },
            },
        };
        match node.output.iter().skip(results.len()).find(|name| !name.is_empty()) {
            Some(name) => Err(unsupported!("the output `{name}` is not supported")),
            None => Ok(results),
        }
    }

    /// With references to the call's attributes resolved, or dropped if the call has none such.
    fn attributes_of<'n>(self, node: &'n NodeProto) -> Result<Attributes<'n>>
    where
        'a: 'n,
    {
        let mut attributes = Attributes::new();
        for attribute in &node.attribute {
            let (name, reference) = (&*attribute.name, &*attribute.ref_attr_name);
            let value = match reference {
                "" => Some(attribute),
                _ => self.attributes.get(reference).copied(),
            };
            if let Some(value) = value.filter(|_| !reference.is_empty()) {
                self.count_steps(value.encoded_len())?;
            }
            let is_new = value.is_none_or(|value| attributes.insert(name, value).is_none());
            ensure!(is_new, "the attribute `{name}` is given twice");
        }
        Ok(attributes)
    }

    fn call(
        self,
        b: &mut Builder,
        function: &FunctionProto,
        inputs: &[Option<ValueId>],
        given: Attributes,
    ) -> Result<Vec<ValueId>> {
        let (most, count) = (function.input.len(), inputs.len());
        ensure!(count <= most, "takes {most} inputs, but got {count}");
        let mut names = Names::default();
        for (position, name) in function.input.iter().enumerate() {
            names.define(name, inputs.get(position).copied().flatten())?;
        }
        let mut attributes: Attributes =
            function.attribute_proto.iter().map(|default| (&*default.name, default)).collect();
        let required: HashSet<_> = function.attribute.iter().map(String::as_str).collect();
        let is_declared = |name: &str| attributes.contains_key(name) || required.contains(name);
        if let Some(name) = given.keys().filter(|name| !is_declared(name)).min() {
            return Err(invalid!("has no attribute `{name}`"));
        }
        attributes.extend(given);
        if attributes.values().any(|attribute| attribute.g.is_some()) {
            return Err(unsupported!("a graph as a function's attribute is not supported"));
        }
        let opsets = &function.opset_import;
        let context = Context { opsets, attributes: &attributes, ..self.deeper() };
        context.run(b, &function.node, names, function.output.iter().map(String::as_str))
    }
}
