//! Stretches of recorded nodes that become the regions of loops and branches.
//!
//! A body is recorded in the top graph like any other code, and then taken out. So a value has one
//! id however deep it is used, and whatever the body reads from outside is found afterwards.

use std::collections::HashMap;

use poptile_graph::{
    Argument, InputKind, Location, Result, Rewriter, TensorType, ValueId, unsupported,
};

use super::Recorder;
use crate::functionalize::written_inputs;
use crate::prune::prune;
use crate::{AtenGraph, AtenOp};

/// Nodes that are no longer part of the top graph.
pub(crate) struct Block {
    /// How many nodes there were when it began.
    pub(super) start: usize,
    pub(super) nodes: Vec<usize>,
}

/// A block as a graph of its own.
pub(super) struct Outlined {
    pub graph: AtenGraph,
    /// What its inputs after the parameters stand for.
    pub captured: Vec<ValueId>,
}

impl Recorder<'_> {
    /// A block that `repeats` may run many times.
    pub fn begin_block(&mut self, repeats: bool) {
        self.open_blocks.push((self.graph.nodes().len(), repeats));
    }

    /// Takes out the nodes since the last [`Recorder::begin_block`].
    pub fn end_block(&mut self) -> Block {
        let (start, _) = self.open_blocks.pop().expect("a block has begun");
        let nodes: Vec<_> = self.nodes_since(start).filter(|x| !self.pinned.contains(x)).collect();
        self.taken.extend(&nodes);
        Block { start, nodes }
    }

    /// Puts a block's nodes back where they were.
    pub fn keep_block(&mut self, block: &Block) {
        for index in &block.nodes {
            self.taken.remove(index);
        }
    }

    /// A tensor that stands for one which a region gets, or which its node will give. It is part of
    /// no graph, so a use that is not replaced is an internal error.
    pub fn placeholder(&mut self, ty: &TensorType) -> Result<ValueId> {
        let placeholder = self.zeros(ty)?;
        self.placeholders.insert(placeholder);
        Ok(placeholder)
    }

    pub(super) fn zeros(&mut self, ty: &TensorType) -> Result<ValueId> {
        let arguments =
            vec![Argument::named("size", ty.shape.clone()), Argument::named("dtype", ty.dtype)];
        self.emit("aten.zeros", &[], arguments, &Location::default())
    }

    /// The nodes of the top graph from this one on.
    pub(super) fn nodes_since(&self, start: usize) -> impl Iterator<Item = usize> {
        let is_placeholder = |index: usize| {
            self.graph.nodes()[index].results.first().is_some_and(|x| self.placeholders.contains(x))
        };
        (start..self.graph.nodes().len())
            .filter(move |&at| !self.taken.contains(&at) && !is_placeholder(at))
    }

    /// The first node of the innermost block that repeats, or with `any` of the innermost block.
    pub(super) fn start_of_block(&self, any: bool) -> Option<usize> {
        self.open_blocks.iter().rfind(|(_, repeats)| any || *repeats).map(|(start, _)| *start)
    }

    /// Lets `new` stand for `tensor` from now on.
    pub(super) fn reshape_in_place(&mut self, tensor: ValueId, new: ValueId) -> Result<()> {
        if self.graph.producer_index(self.written(tensor)) < self.start_of_block(true) {
            return Err(unsupported!(
                "a loop's body or a branch changes the shape of a tensor from outside it in place; \
                 use the op without `_`"
            ));
        }
        self.replaced.insert(tensor, new);
        Ok(())
    }

    /// The graph of `nodes`. It takes the `parameters`, the tensors that are `written`, and whatever
    /// else it reads. It gives the `outputs`, and then the new values of those that are written.
    pub(super) fn outline(
        &self,
        nodes: &[usize],
        parameters: &[ValueId],
        written: &[ValueId],
        outputs: &[ValueId],
    ) -> Result<Outlined> {
        let mut new = Outlined { graph: AtenGraph::default(), captured: Vec::new() };
        let mut mapped = HashMap::new();
        for (position, &value) in parameters.iter().enumerate() {
            let (name, ty) = (format!("operand{position}"), self.graph.ty(value).clone());
            mapped.insert(value, new.graph.add_input(&name, InputKind::Data, ty)?);
        }
        let find = |new: &mut Outlined, mapped: &mut HashMap<_, _>, value| -> Result<ValueId> {
            let outer = if mapped.contains_key(&value) { value } else { self.written(value) };
            if let Some(&inner) = mapped.get(&outer) {
                return Ok(inner);
            }
            let (name, ty) = (format!("outer{}", new.captured.len()), self.graph.ty(outer).clone());
            let input = new.graph.add_input(&name, InputKind::Data, ty)?;
            mapped.insert(outer, input);
            new.captured.push(outer);
            Ok(input)
        };
        for &value in written {
            let input = find(&mut new, &mut mapped, value)?;
            let clone = AtenOp::on_operands("aten.clone", 1, Vec::new())?;
            mapped
                .insert(value, new.graph.add_node(clone, &[input], Vec::new(), <_>::default())?[0]);
        }
        for node in nodes.iter().map(|&index| &self.graph.nodes()[index]) {
            let operands = node.operands.iter().map(|&value| find(&mut new, &mut mapped, value));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            let (op, regions, at) = (node.op.clone(), node.regions.clone(), node.location.clone());
            let results = new.graph.add_node(op, &operands, regions, at)?;
            mapped.extend(node.results.iter().copied().zip(results.iter().copied()));
        }
        for output in
            outputs.iter().map(|&output| self.current(output)).chain(written.iter().copied())
        {
            let output = find(&mut new, &mut mapped, output)?;
            new.graph.add_output(None, output);
        }
        Ok(Outlined { graph: prune(&new.graph)?, ..new })
    }

    /// The tensors from outside that `block` writes to.
    pub(super) fn written_by(&self, block: &Block) -> Result<Vec<ValueId>> {
        if !block.nodes.iter().any(|&index| self.graph.nodes()[index].op.is_in_place) {
            return Ok(Vec::new());
        }
        let Outlined { graph, captured } = self.outline(&block.nodes, &[], &[], &[])?;
        let written = written_inputs(&graph, &|_| true)?;
        let inputs = graph.inputs().iter().zip(captured);
        let inputs =
            inputs.filter(|(input, _)| written.iter().any(|(name, _)| *name == input.name));
        Ok(inputs.map(|(_, outer)| outer).collect())
    }

    /// The top graph without its blocks and its dead nodes.
    pub(super) fn top_graph(&self) -> Result<AtenGraph> {
        if self.taken.is_empty() && self.placeholders.is_empty() {
            return prune(&self.graph);
        }
        let mut rewriter = Rewriter::new(&self.graph)?;
        for index in self.nodes_since(0) {
            rewriter.copy(&self.graph.nodes()[index], |region| Ok(region.clone()))?;
        }
        prune(&rewriter.finish()?)
    }
}
