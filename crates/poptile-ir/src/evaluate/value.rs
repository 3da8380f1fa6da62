//! The evaluator's values: views of slots, which are copied only when a kernel needs it.

use std::cmp::Reverse;

use poptile_graph::{TensorType, View, ordered_strides};

use super::memory::{Place, Slot};

#[derive(Clone)]
pub(super) struct Value {
    pub ty: TensorType,
    pub slot: Slot,
    /// Meaningless if the value is empty; no action reads an empty operand.
    pub view: View,
}

impl Value {
    /// All of a slot, whose axes lie in `order` from the outermost.
    pub fn ordered(ty: TensorType, slot: Slot, order: &[usize]) -> Value {
        let view = View::strided(0, &ty.shape, &ordered_strides(&ty.shape, order));
        Value { ty, slot, view }
    }

    pub fn contiguous(ty: &TensorType, slot: Slot) -> Value {
        Value { ty: ty.clone(), slot, view: View::contiguous(&ty.shape) }
    }

    /// Where its first element is.
    pub fn place(&self) -> Place {
        Place { slot: self.slot, start: self.ty.dtype.bytes(self.view.offset()) }
    }

    /// The order of its axes in memory, unless it repeats elements or has no plain strides. Results
    /// keep their operands' order, so that images stay channels-last between convolutions.
    pub fn order(&self) -> Option<Vec<usize>> {
        let (strides, shape) = (self.view.strides()?, &self.ty.shape);
        let mut order: Vec<_> = (0..shape.len()).collect();
        order.sort_by_key(|&axis| Reverse(strides[axis]));
        order.iter().all(|&axis| strides[axis] > 0 || shape[axis] == 1).then_some(order)
    }
}
