//! The graph container.
//!
//! Invariants, which [`Graph::verify`] checks:
//! - Every value is defined once, by an input or a node, before it is used. Nodes are in program
//!   order, and effects happen in that order.
//! - Every value's type is what its op infers.
//! - A region is a closed graph: it sees only what its node passes in.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use smallvec::SmallVec;

use crate::wording::join;
use crate::{Argument, Error, Location, Result, TensorType, ensure};

/// The most nodes of one graph, apart from those of its regions.
const MAX_NODES: usize = 1 << 21;

/// How deep regions may nest. Passes recurse on them, and on nothing else.
const MAX_NESTING: usize = 64;

/// A stage's op type.
pub trait Operation: Clone {
    /// The name in stage text and errors.
    fn name(&self) -> Cow<'_, str>;

    /// The arguments as printed, for a node with this many operands. They must name each operand
    /// once, in order.
    fn arguments(&self, operands: usize) -> Vec<Argument>;

    /// The types of the results, or why these operands and regions are wrong.
    fn infer(&self, operands: &[&TensorType], regions: &[Graph<Self>]) -> Result<Vec<TensorType>>;

    /// Whether the op does more than give results. Effects are never dropped, merged or reordered.
    fn is_effect(&self) -> bool;

    /// Where the ops that were fused into this one came from.
    fn parts(&self) -> Vec<&Location> {
        Vec::new()
    }
}

/// A value of one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueId(u32);

impl ValueId {
    /// The position in a side table of [`Graph::value_count`] entries.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where an input's value comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InputKind {
    /// The caller gives it on each call; or, in a region, the enclosing node does.
    Data,
    /// A weight that training would change.
    Parameter,
    /// A weight that training leaves to the model.
    Buffer,
    /// An output of the prepare graph, which is computed from weights at each upload.
    Prepared,
}

/// A named value that comes from outside the graph.
#[derive(Clone, Debug, Hash)]
pub struct Input {
    /// Unique among the graph's inputs. For a weight, its key in [`crate::Weights`].
    pub name: String,
    /// Who supplies it.
    pub kind: InputKind,
    /// The value that it defines.
    pub value: ValueId,
}

/// A result of the graph.
#[derive(Clone, Debug, Hash)]
pub struct Output {
    /// Its name, if the model gave it one.
    pub name: Option<String>,
    /// The value returned.
    pub value: ValueId,
}

/// One application of an op.
#[derive(Clone, Debug, Hash)]
pub struct Node<O> {
    /// What it does.
    pub op: O,
    /// What it reads.
    pub operands: SmallVec<[ValueId; 3]>,
    /// What it defines.
    pub results: SmallVec<[ValueId; 1]>,
    /// Its nested graphs, such as a loop's body.
    pub regions: Vec<Graph<O>>,
    /// Where it came from.
    pub location: Location,
}

impl<O: Operation> Node<O> {
    /// Whether the node, or any node nested in it, is an effect.
    pub fn has_effect(&self) -> bool {
        self.op.is_effect() || self.regions.iter().flat_map(Graph::nodes).any(Node::has_effect)
    }

    /// The location, with this node's op unless it is a part of another.
    pub fn origin(&self) -> Location {
        self.location.within(&self.op.name())
    }
}

/// A data-flow graph in SSA form over ops of type `O`. It only grows: a pass builds a new one.
#[derive(Clone, Debug, Hash)]
pub struct Graph<O> {
    inputs: Vec<Input>,
    nodes: Vec<Node<O>>,
    outputs: Vec<Output>,
    values: Vec<Value>,
    /// How deep its regions nest.
    nesting: usize,
}

#[derive(Clone, Debug, Hash)]
struct Value {
    ty: TensorType,
    definition: Definition,
}

#[derive(Clone, Copy, Debug, Hash)]
enum Definition {
    Input(usize),
    Node(usize),
}

impl<O> Default for Graph<O> {
    fn default() -> Self {
        let (inputs, nodes, outputs, values) = Default::default();
        Graph { inputs, nodes, outputs, values, nesting: 0 }
    }
}

impl<O: Operation> Graph<O> {
    /// Adds an input.
    pub fn add_input(&mut self, name: &str, kind: InputKind, ty: TensorType) -> Result<ValueId> {
        ty.check_limits().map_err(|error| error.context(name))?;
        let value = self.define(ty, Definition::Input(self.inputs.len()));
        self.inputs.push(Input { name: name.to_owned(), kind, value });
        Ok(value)
    }

    /// Appends a node, inferring the types of its results. This is the only way to make one.
    pub fn add_node(
        &mut self,
        op: O,
        operands: &[ValueId],
        regions: Vec<Graph<O>>,
        location: Location,
    ) -> Result<&[ValueId]> {
        let index = self.nodes.len();
        let nesting =
            regions.iter().map(|region| region.nesting + 1).fold(self.nesting, usize::max);
        let types = match (index, nesting) {
            (MAX_NODES.., _) => Err(Error::limit(format!("a graph has over {MAX_NODES} nodes"))),
            (_, ..=MAX_NESTING) => self.infer(&op, operands, &regions),
            _ => Err(Error::limit(format!("loops and branches nest over {MAX_NESTING} deep"))),
        };
        let types = types.map_err(|error| error.at(&location.within(&op.name())))?;
        self.nesting = nesting;
        let results = types.into_iter().map(|t| self.define(t, Definition::Node(index))).collect();
        self.nodes.push(Node { op, operands: operands.into(), results, regions, location });
        Ok(&self.nodes[index].results)
    }

    /// Appends the nodes of `other`, with `arguments` for its inputs, and gives its outputs.
    pub fn inline(&mut self, other: &Graph<O>, arguments: &[ValueId]) -> Result<Vec<ValueId>> {
        let inputs: Vec<_> = other.inputs.iter().map(|input| input.value).collect();
        let (taken, given) = (other.types(&inputs), self.types(arguments));
        ensure!(
            taken == given,
            "a region takes ({}), but is given ({})",
            join(&taken, ", "),
            join(&given, ", ")
        );
        let mut mapped: HashMap<_, _> = inputs.into_iter().zip(arguments.iter().copied()).collect();
        for Node { op, operands, results, regions, location } in other.nodes.iter().cloned() {
            let operands: Vec<_> = operands.iter().map(|value| mapped[value]).collect();
            mapped.extend(
                results
                    .into_iter()
                    .zip(self.add_node(op, &operands, regions, location)?.iter().copied()),
            );
        }
        Ok(other.outputs.iter().map(|output| mapped[&output.value]).collect())
    }

    /// Appends an output.
    pub fn add_output(&mut self, name: Option<String>, value: ValueId) {
        self.outputs.push(Output { name, value });
    }

    /// The inputs of all kinds, in order.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The inputs that a caller gives, in order.
    pub fn data_inputs(&self) -> impl Iterator<Item = &Input> {
        self.inputs.iter().filter(|input| input.kind == InputKind::Data)
    }

    /// The nodes in program order.
    pub fn nodes(&self) -> &[Node<O>] {
        &self.nodes
    }

    /// The outputs in order.
    pub fn outputs(&self) -> &[Output] {
        &self.outputs
    }

    /// How many values there are.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// A value's type.
    pub fn ty(&self, value: ValueId) -> &TensorType {
        &self.values[value.index()].ty
    }

    /// The types of several values.
    pub fn types(&self, values: &[ValueId]) -> Vec<&TensorType> {
        values.iter().map(|&value| self.ty(value)).collect()
    }

    /// The position of the node that defines `value`, unless an input does.
    pub fn producer_index(&self, value: ValueId) -> Option<usize> {
        match self.values[value.index()].definition {
            Definition::Node(index) => Some(index),
            Definition::Input(_) => None,
        }
    }

    /// The node that defines `value`, unless an input does.
    pub fn producer(&self, value: ValueId) -> Option<&Node<O>> {
        self.producer_index(value).map(|index| &self.nodes[index])
    }

    /// The input that defines `value`, unless a node does.
    pub fn as_input(&self, value: ValueId) -> Option<&Input> {
        match self.values[value.index()].definition {
            Definition::Input(index) => Some(&self.inputs[index]),
            Definition::Node(_) => None,
        }
    }

    /// How often each value is an operand or an output, by [`ValueId::index`].
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.values.len()];
        let operands = self.nodes.iter().flat_map(|node| node.operands.iter().copied());
        for value in operands.chain(self.outputs.iter().map(|output| output.value)) {
            counts[value.index()] += 1;
        }
        counts
    }

    /// Removes the outputs, and returns them.
    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    /// Checks the invariants of this graph and its regions.
    pub fn verify(&self) -> Result<()> {
        let mut names = HashSet::new();
        for input in &self.inputs {
            ensure!(names.insert(&input.name), "two inputs are named `{}`", input.name);
        }
        for (index, node) in self.nodes.iter().enumerate() {
            self.verify_node(index, node).map_err(|error| error.at(&node.origin()))?;
            node.regions.iter().try_for_each(Graph::verify)?;
        }
        let is_defined = |output: &Output| output.value.index() < self.values.len();
        ensure!(self.outputs.iter().all(is_defined), "an output is not a value of the graph");
        Ok(())
    }

    fn verify_node(&self, index: usize, node: &Node<O>) -> Result<()> {
        let inferred = self.infer(&node.op, &node.operands, &node.regions)?;
        let is_earlier = |&value: &ValueId| self.producer_index(value).is_none_or(|at| at < index);
        ensure!(node.operands.iter().all(is_earlier), "an operand is used before it is defined");
        ensure!(inferred.iter().eq(self.types(&node.results)), "the results have the wrong types");
        let only_data = |region: &Graph<O>| region.data_inputs().count() == region.inputs.len();
        ensure!(node.regions.iter().all(only_data), "a region declares a weight; pass it in");
        Ok(())
    }

    fn infer(&self, op: &O, operands: &[ValueId], regions: &[Graph<O>]) -> Result<Vec<TensorType>> {
        if operands.iter().any(|value| value.index() >= self.values.len()) {
            return Err(Error::internal("an operand is a value of another graph"));
        }
        let types = op.infer(&self.types(operands), regions)?;
        types.iter().try_for_each(TensorType::check_limits)?;
        Ok(types)
    }

    fn define(&mut self, ty: TensorType, definition: Definition) -> ValueId {
        self.values.push(Value { ty, definition });
        ValueId(self.values.len() as u32 - 1)
    }
}
