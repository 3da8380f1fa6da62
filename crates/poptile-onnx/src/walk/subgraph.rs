//! The graphs that are attributes of control flow. They see the values around them by name, whereas
//! a region of the IR is closed.

use std::cell::Cell;
use std::collections::HashMap;

use poptile_graph::{InputKind, Result, TensorType, ValueId, ensure, unsupported};
use poptile_ir::{Builder, Graph};

use super::{Context, Known, Names, Value};
use crate::proto::GraphProto;
use crate::read::{free_names, tensor};

/// A subgraph, with the values that it takes from around it.
pub(crate) struct Subgraph<'a> {
    context: Context<'a>,
    pub proto: &'a GraphProto,
    captured: Vec<(&'a str, Value)>,
}

impl<'a> Subgraph<'a> {
    pub fn new(context: Context<'a>, proto: &'a GraphProto, names: &Names) -> Result<Self> {
        let capture = |name| Ok((name, names.get(name)?));
        let captured = free_names(proto).into_iter().map(capture).collect::<Result<_>>()?;
        Ok(Subgraph { context: context.deeper(), proto, captured })
    }

    /// The values that it takes from around it.
    pub fn captures(&self) -> Vec<ValueId> {
        self.captured.iter().flat_map(|(_, value)| value.tensors()).copied().collect()
    }

    /// Adds its nodes, on `arguments`, to the graph that it is an attribute in.
    pub fn inline(&self, b: &mut Builder, arguments: &[Value]) -> Result<Vec<Value>> {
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
        self.context.known.counted.ensure_fixed(fixed, "a loop or a branch on the tiles")?;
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
        let outputs = body(&mut builder, &inputs, &inside)?;
        inside
            .known
            .counted
            .ensure_fixed(&outputs, "a result of a loop or a branch on the tiles")?;
        for output in outputs {
            region.add_output(None, output);
        }
        Ok(region)
    }

    fn run(
        &self,
        b: &mut Builder,
        context: Context,
        arguments: &[Value],
        translate: &dyn Fn(ValueId) -> ValueId,
    ) -> Result<Vec<Value>> {
        let GraphProto { input, initializer, node, output, .. } = self.proto;
        let (taken, given) = (input.len(), arguments.len());
        ensure!(taken == given, "its subgraph takes {taken} inputs, but is given {given}");
        let mut names = Names::default();
        for (name, value) in &self.captured {
            context.spend(value.tensors().len() / 64)?;
            names.define(name, value.map(translate))?;
        }
        for (info, value) in input.iter().zip(arguments) {
            names.define(&info.name, value.clone())?;
        }
        // Only a subgraph within a function still has its initializers.
        for proto in initializer {
            names.define(&proto.name, Value::Tensor(b.constant(tensor(proto)?)?))?;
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
        let arguments: Vec<_> = arguments.iter().copied().map(Value::Tensor).collect();
        let results = self.subgraph.run(b, context, &arguments, &|value| self.inner[&value])?;
        results.iter().map(Value::tensor).collect()
    }
}
