//! The walk over a list of nodes.

mod counted;
mod custom;
mod known;
mod location;
mod names;
mod refusals;
mod subgraph;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use poptile_graph::{Error, Monitor, Result, ValueId, ensure, invalid, unsupported};
use poptile_ir::Builder;
use prost::Message;

pub(crate) use self::counted::Selection;
pub use self::custom::Definitions;
pub(crate) use self::known::{Known, Need};
use self::location::locate;
pub(crate) use self::names::{Names, Value};
use self::refusals::Refusals;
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
pub(crate) type NodeRule =
    dyn Fn(&mut Builder, Context, &Names, &NodeProto, Vec<Value>, Attributes) -> Result<Vec<Value>>;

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
    /// A node that cannot be compiled is an error only if one of those depends on it. The walk goes
    /// on after it, so that the error lists the others too.
    pub fn run<'n>(
        self,
        b: &mut Builder,
        nodes: &'n [NodeProto],
        mut names: Names<'n>,
        returned: impl Iterator<Item = &'n str>,
    ) -> Result<Vec<Value>> {
        if self.depth > MAX_DEPTH {
            let message = format!("functions and subgraphs nest more than {MAX_DEPTH} deep");
            return Err(Error::limit(message + "; a function may be calling itself"));
        }
        self.count_steps(names.count())?;
        let mut refusals = Refusals::default();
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
            let mut results = match results {
                Ok(results) => results.into_iter(),
                Err(Error::Unsupported(reasons)) => {
                    refusals.add(&node.output, reasons);
                    vec![Value::Refused; node.output.len()].into_iter()
                }
                Err(error) => return Err(error),
            };
            for name in &node.output {
                let mut value = results.next().unwrap_or(Value::Absent);
                if let (Value::Absent, false) = (&value, name.is_empty()) {
                    let error = unsupported!(
                        "the output `{name}` is not supported; export the model without it"
                    );
                    let error = error.at(&origin);
                    let Error::Unsupported(reasons) = error else { return Err(error) };
                    refusals.add(std::slice::from_ref(name), reasons);
                    value = Value::Refused;
                }
                names.define(name, value).map_err(|error| error.at(&origin))?;
            }
        }
        let returned: Vec<_> = returned.collect();
        let mut values = Vec::new();
        for name in &returned {
            values.push(match names.get(name)? {
                Value::Absent => return Err(invalid!("`{name}` has no value")),
                Value::Refused => return Err(refusals.into_error(nodes, &returned)),
                value => value,
            });
        }
        Ok(values)
    }

    /// The context of a function or subgraph.
    pub fn deeper(self) -> Self {
        Context { depth: self.depth + 1, ..self }
    }

    fn count_steps(self, bytes: usize) -> Result<()> {
        self.spend(1 + bytes / BYTES_PER_STEP)
    }

    /// Counts work that is like importing this many nodes.
    pub fn spend(self, steps: usize) -> Result<()> {
        let done = self.steps.replace(self.steps.get().saturating_add(steps));
        if done >= MAX_NODES {
            return Err(Error::limit(format!("the model unfolds to over {MAX_NODES} nodes")));
        }
        self.monitor.report("import", done, self.model.graph.node.len().max(done + 1))
    }

    fn node(self, b: &mut Builder, node: &NodeProto, names: &Names) -> Result<Vec<Value>> {
        let inputs = node.input.iter().map(|name| names.get(name)).collect::<Result<Vec<_>>>()?;
        let attributes = self.attributes_of(node)?;
        if let Some(function) = self.model.function(node) {
            return self.call(b, function, &inputs, attributes);
        }
        let error = match (self.find_rule)(node, self.opsets) {
            Ok(rule) => return rule(b, self, names, node, inputs, attributes),
            Err(error) => error,
        };
        match inputs.iter().map(Value::optional).collect::<Result<Vec<_>>>() {
            Ok(inputs) => {
                let results = self.custom(b, node, &inputs, &attributes).ok_or(error)??;
                Ok(results.into_iter().map(Value::Tensor).collect())
            }
            // A node that reads a refused result is still listed, unless it might be the user's.
            Err(unread) if self.custom(b, node, &[], &Attributes::new()).is_some() => Err(unread),
            Err(_) => Err(error),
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
        inputs: &[Value],
        given: Attributes,
    ) -> Result<Vec<Value>> {
        let (most, count) = (function.input.len(), inputs.len());
        ensure!(count <= most, "takes {most} inputs, but got {count}");
        let mut names = Names::default();
        for (position, name) in function.input.iter().enumerate() {
            names.define(name, inputs.get(position).cloned().unwrap_or(Value::Absent))?;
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
            return Err(unsupported!(
                "a graph as a function's attribute is not supported; inline the call with onnx.inliner"
            ));
        }
        let opsets = &function.opset_import;
        let context = Context { opsets, attributes: &attributes, ..self.deeper() };
        context.run(b, &function.node, names, function.output.iter().map(String::as_str))
    }
}
