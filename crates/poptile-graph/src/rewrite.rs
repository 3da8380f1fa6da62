//! Building a new graph from an old one, which is what every pass does.

use crate::{Error, Graph, Input, Node, Operation, Result, ValueId, text};

/// A new graph over ops `N`, with a record of what each value of an old one over `O` became.
pub struct Rewriter<'a, O, N = O> {
    /// The graph being read.
    pub old: &'a Graph<O>,
    /// The graph being built.
    pub new: Graph<N>,
    mapped: Vec<Option<ValueId>>,
}

impl<'a, O: Operation, N: Operation> Rewriter<'a, O, N> {
    /// Starts a graph with the same inputs as `old`.
    pub fn new(old: &'a Graph<O>) -> Result<Self> {
        Self::keeping_inputs(old, |_| true)
    }

    /// Starts a graph with those inputs of `old` that `keep` picks.
    pub fn keeping_inputs(old: &'a Graph<O>, keep: impl Fn(&Input) -> bool) -> Result<Self> {
        let mut this = Self { old, new: Graph::default(), mapped: vec![None; old.value_count()] };
        for input in old.inputs().iter().filter(|input| keep(input)) {
            let value = this.new.add_input(&input.name, input.kind, old.ty(input.value).clone())?;
            this.mapped[input.value.index()] = Some(value);
        }
        Ok(this)
    }

    /// What an old value became.
    pub fn get(&self, old: ValueId) -> Result<ValueId> {
        self.mapped[old.index()].ok_or_else(|| Error::internal("a pass dropped a value in use"))
    }

    /// What an old node's operands became.
    pub fn operands(&self, node: &Node<O>) -> Result<Vec<ValueId>> {
        node.operands.iter().map(|&value| self.get(value)).collect()
    }

    /// Records that the `old` values became the `new` ones, which must have the same types.
    pub fn replace(&mut self, old: &[ValueId], new: &[ValueId]) -> Result<()> {
        let (before, after) = (self.old.types(old), self.new.types(new));
        if before != after {
            let (before, after) = (text::join(before, ", "), text::join(after, ", "));
            let error = Error::internal(format!("a pass replaced ({before}) by ({after})"));
            let producer = old.first().and_then(|&value| self.old.producer(value));
            return Err(error.at(&producer.map(Node::origin).unwrap_or_default()));
        }
        for (old, &new) in old.iter().zip(new) {
            self.mapped[old.index()] = Some(new);
        }
        Ok(())
    }

    /// The new graph, returning what the old one's outputs became.
    pub fn finish(mut self) -> Result<Graph<N>> {
        for output in self.old.outputs() {
            let value = self.get(output.value)?;
            self.new.add_output(output.name.clone(), value);
        }
        Ok(self.new)
    }
}

impl<O: Operation> Rewriter<'_, O> {
    /// Carries a node over, with `pass` applied to each of its regions.
    pub fn copy(
        &mut self,
        node: &Node<O>,
        pass: impl FnMut(&Graph<O>) -> Result<Graph<O>>,
    ) -> Result<()> {
        let regions = node.regions.iter().map(pass).collect::<Result<_>>()?;
        let operands = self.operands(node)?;
        let (op, location) = (node.op.clone(), node.location.clone());
        let results = self.new.add_node(op, &operands, regions, location)?.to_vec();
        self.replace(&node.results, &results)
    }
}
