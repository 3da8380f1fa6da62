//! What PyTorch would know of the tensors recorded so far: which share memory or are one object,
//! their strides, and whether they require a gradient.

use std::collections::{BTreeSet, HashSet};

use poptile_graph::{InputKind, Node, Operation, ValueId};

use super::Recorder;
use super::blocks::Outlined;
use crate::AtenOp;
use crate::functionalize::layout_of_output;
use crate::ops::Aliasing;
use crate::strides::Geometry;

/// The operands whose memory the node's results may lie in.
pub(super) fn passes_memory(node: &Node<AtenOp>) -> &[ValueId] {
    match (node.op.subject(), node.op.aliasing()) {
        (_, aliasing) if !aliasing.may_alias() && !node.op.is_in_place => &[],
        (None, _) | (_, Aliasing::AnyOf) => &node.operands,
        (Some(subject), _) => &node.operands[subject..=subject],
    }
}

impl Recorder<'_> {
    /// The tensor that `value` is: itself, unless it is the result of a write.
    pub fn written(&self, mut value: ValueId) -> ValueId {
        while let Some(write) = self.graph.producer(value).filter(|node| node.op.is_in_place)
            && let Some(subject) = write.op.subject()
        {
            value = write.operands[subject];
        }
        value
    }

    /// The same for all values that stand for one tensor.
    pub fn identity(&self, tensor: ValueId) -> ValueId {
        self.current(self.written(self.current(tensor)))
    }

    /// The strides that PyTorch gives `tensor`, if they are certain.
    pub fn layout(&self, tensor: ValueId) -> Option<Geometry> {
        let start = self.start_of_block(false).unwrap_or_default();
        let nodes: Vec<_> = self.nodes_since(start).collect();
        let Outlined { graph, captured } =
            self.outline(&nodes, &[], &[], &[self.current(tensor)]).ok()?;
        let is_plain = |&outer: &ValueId| {
            self.graph.as_input(outer).is_some_and(|input| !self.weights.is_strided(&input.name))
        };
        let plain = graph.inputs().iter().zip(&captured).filter(|(_, outer)| is_plain(outer));
        let plain: BTreeSet<_> = plain.map(|(input, _)| input.name.as_str()).collect();
        layout_of_output(&graph, &|name| !plain.contains(name))
    }

    /// The tensors whose memory `tensor` may lie in. The search ends at those which the node at
    /// `start` already had.
    pub fn owners(&self, tensor: ValueId, start: usize) -> BTreeSet<ValueId> {
        let (mut owners, mut seen) = (BTreeSet::new(), BTreeSet::new());
        let mut pending = vec![self.current(tensor)];
        while let Some(value) = pending.pop() {
            let index = self.graph.producer_index(value).filter(|&index| index >= start);
            match index.map_or(&[][..], |index| passes_memory(&self.graph.nodes()[index])) {
                [] => drop(owners.insert(value)),
                operands => pending.extend(operands.iter().filter(|&&x| seen.insert(x))),
            }
        }
        owners
    }

    /// Notes that an input or a weight may have any strides.
    pub fn forget_strides(&mut self, input: ValueId) {
        self.strided.extend(self.graph.as_input(input).map(|input| input.name.clone()));
    }

    /// Whether an op so far may have written in place to a weight.
    pub fn writes_to_a_weight(&self) -> bool {
        let nodes = self.nodes_since(0).map(|index| &self.graph.nodes()[index]);
        let mut written = nodes
            .filter(|node| node.op.is_in_place)
            .flat_map(|node| self.owners(node.results[0], 0));
        written.any(|owner| self.is_weight(owner))
    }

    pub fn is_weight(&self, tensor: ValueId) -> bool {
        self.graph.as_input(tensor).is_some_and(|input| input.kind != InputKind::Data)
    }

    /// Whether floats lead to `tensor` from a parameter that is not frozen.
    pub fn requires_grad(&self, tensor: ValueId) -> bool {
        let (mut pending, mut seen) = (vec![self.current(tensor)], HashSet::new());
        while let Some(value) = pending.pop() {
            if !self.graph.ty(value).dtype.part().is_float() || !seen.insert(value) {
                continue;
            }
            let node = self.graph.producer(value).filter(|node| node.op.name() != "aten.detach");
            pending.extend(node.iter().flat_map(|node| &node.operands[..]));
            if let Some(input) = self.graph.as_input(value)
                && input.kind == InputKind::Parameter
                && !self.weights.is_frozen(&input.name)
            {
                return true;
            }
        }
        false
    }

    /// Python's `a is b`, if that is certain. Some ops give their operand itself if it suits.
    pub fn are_one_object(&self, a: ValueId, b: ValueId) -> Option<bool> {
        let [a, b] = [a, b].map(|mut tensor| {
            loop {
                tensor = self.identity(tensor);
                match self.graph.producer(tensor) {
                    Some(node) if self.gives_its_operand(node) => tensor = node.operands[0],
                    _ => return tensor,
                }
            }
        });
        let ty = self.graph.ty(a);
        if a == b || ty != self.graph.ty(b) {
            return Some(a == b);
        }
        let [first, second] =
            [a, b].map(|tensor| self.sources_of(tensor, |x| self.graph.ty(x) == ty));
        let is_carried = |all: &BTreeSet<_>| all.iter().any(|x| self.placeholders.contains(x));
        // A loop may carry any tensor from before it.
        let is_older = |all: &BTreeSet<_>| {
            all.iter().any(|&x| self.graph.producer_index(x) < self.start_of_block(false))
        };
        let may_be = !first.is_disjoint(&second)
            || (is_carried(&first) && is_older(&second))
            || (is_carried(&second) && is_older(&first));
        (!may_be).then_some(false)
    }

    fn gives_its_operand(&self, node: &Node<AtenOp>) -> bool {
        let op = &node.op;
        match op.aliasing() {
            Aliasing::View => op.name().contains("dropout"),
            Aliasing::Convert => {
                self.graph.ty(node.operands[0]) == self.graph.ty(node.results[0])
                    && op.value("copy") != Some(&true.into())
                    && op.value("memory_format").or(op.value("device")).is_none()
            }
            _ => false,
        }
    }

    /// The tensors that `tensor` may be a view of, as far back as `goes_on` holds for them.
    fn sources_of(&self, tensor: ValueId, goes_on: impl Fn(ValueId) -> bool) -> BTreeSet<ValueId> {
        let (mut sources, mut pending) = (BTreeSet::new(), vec![tensor]);
        while let Some(value) = pending.pop() {
            if sources.insert(value) {
                let operands = self.graph.producer(value).map_or(&[][..], passes_memory);
                pending.extend(operands.iter().filter(|&&operand| goes_on(operand)));
            }
        }
        sources
    }
}
