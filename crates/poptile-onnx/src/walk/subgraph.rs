//! The graphs that are attributes of control flow. They see the values around them by name, whereas
//! a region of the IR is closed.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use poptile_graph::{InputKind, Result, TensorType, ValueId, ensure, unsupported};
use poptile_ir::{Builder, Graph};

use super::{Context, Known, Names};
use crate::proto::GraphProto;
use crate::read::tensor;

/// A subgraph, with the values that it takes from around it.
pub(crate) struct Subgraph<'a> {
    context: Context<'a>,
    pub proto: &'a GraphProto,
    /// By name. There is no value for an input of a function that its call leaves out.
    captured: Vec<(&'a str, Option<ValueId>)>,
}

impl<'a> Subgraph<'a> {
    pub fn new(context: Context<'a>, proto: &'a GraphProto, names: &Names) -> Result<Self> {
        let capture = |name| Ok((name, names.get(name)?));
        let captured = free_names(proto).into_iter().map(capture).collect::<Result<_>>()?;
        Ok(Subgraph { context: context.deeper(), proto, captured })
    }

    /// The values that it takes from around it.
    pub fn captures(&self) -> Vec<ValueId> {
        self.captured.iter().filter_map(|&(_, value)| value).collect()
    }

    /// Adds its nodes, on `arguments`, to the graph that it is an attribute in.
    pub fn inline(&self, b: &mut Builder, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
        self.run(b, self.context, arguments, &|value| value)
    }

    /// A region whose inputs are of the types `before`, then `fixed`, which must include the
    /// captures, and then of the types `after`. `body` gets them all.
    pub fn region(
        &self,
        b: &Builder,
        (before, fixed, after): (&[TensorType], &[ValueId], &[TensorType]),
        body: impl FnOnce(&mut Builder, &[ValueId], &Inside) -> Result<Vec<ValueId>>,
    ) -> Result<Graph> {
        let mut region = Graph::default();
        let types = before.iter().chain(fixed.iter().map(|&value| b.ty(value))).chain(after);
        let declare = |(position, ty): (usize, &TensorType)| {
            region.add_input(&format!("operand{position}"), InputKind::Data, ty.clone())
        };
        let inputs = types.enumerate().map(declare).collect::<Result<Vec<_>>>()?;
        let source = |input: ValueId, need| match input
            .index()
            .checked_sub(before.len())
            .and_then(|at| fixed.get(at))
        {
            Some(&outer) => self.context.known.value(b, outer, need),
            None => Err(unsupported!("it changes from one round of a loop to the next")),
        };
        let inner: HashMap<_, _> =
            fixed.iter().copied().zip(inputs[before.len()..].iter().copied()).collect();
        let inside = Inside { subgraph: self, known: &Known::new(&source), inner };
        let mut builder = Builder::new(&mut region, b.location().clone());
        for output in body(&mut builder, &inputs, &inside)? {
            region.add_output(None, output);
        }
        Ok(region)
    }

    fn run(
        &self,
        b: &mut Builder,
        context: Context,
        arguments: &[ValueId],
        translate: &dyn Fn(ValueId) -> ValueId,
    ) -> Result<Vec<ValueId>> {
        let GraphProto { input, initializer, node, output, .. } = self.proto;
        let (taken, given) = (input.len(), arguments.len());
        ensure!(taken == given, "its subgraph takes {taken} inputs, but is given {given}");
        let mut names = Names::default();
        for &(name, value) in &self.captured {
            names.define(name, value.map(translate))?;
        }
        for (info, &value) in input.iter().zip(arguments) {
            names.define(&info.name, Some(value))?;
        }
        // Only a subgraph within a function still has its initializers.
        for proto in initializer {
            names.define(&proto.name, Some(b.constant(tensor(proto)?)?))?;
        }
        // Each round of a loop draws anew, even if it is unrolled.
        let context = Context { seeded_key: &Cell::new(None), ..context };
        context.run(b, node, names, output.iter().map(|info| &*info.name))
    }
}

/// A subgraph within a region that is being built for it.
pub(crate) struct Inside<'a> {
    subgraph: &'a Subgraph<'a>,
    /// For the region.
    pub known: &'a Known<'a>,
    /// The region's input for each value from around it.
    inner: HashMap<ValueId, ValueId>,
}

impl Inside<'_> {
    /// Adds the subgraph's nodes to the region, on `arguments`.
    pub fn run(&self, b: &mut Builder, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
        let context = Context { known: self.known, ..self.subgraph.context };
        self.subgraph.run(b, context, arguments, &|value| self.inner[&value])
    }
}

/// The names that `graph` uses and does not define, in order of first use.
fn free_names(graph: &GraphProto) -> Vec<&str> {
    let inputs = graph.input.iter().map(|info| &*info.name);
    let initializers = graph.initializer.iter().map(|proto| &*proto.name);
    let mut seen: HashSet<&str> = inputs.chain(initializers).chain([""]).collect();
    let mut free = Vec::new();
    for node in &graph.node {
        let subgraphs = node.attribute.iter().filter_map(|attribute| attribute.g.as_deref());
        let used = node.input.iter().map(String::as_str).chain(subgraphs.flat_map(free_names));
        free.extend(used.filter(|name| seen.insert(name)));
        seen.extend(node.output.iter().map(String::as_str));
    }
    free.extend(graph.output.iter().map(|info| &*info.name).filter(|name| seen.insert(name)));
    free
}
