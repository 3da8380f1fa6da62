//! The order of a stack's axes within a loop.
//!
//! A map with a broadcast operand works in runs along the innermost axis, so the longest axis goes
//! there. With many small matrices that is the stack's own, and a run has one element of each.

use poptile_graph::{Result, ValueId};

use crate::Builder;

#[derive(Clone, Copy)]
pub(super) struct Lanes {
    order: [usize; 3],
}

impl Lanes {
    /// The axes in this order, but with the longest of `shape` last.
    pub fn new(shape: [usize; 3], mut order: [usize; 3]) -> Lanes {
        let longest = (0..3).max_by_key(|&at| shape[order[at]]).unwrap_or(0);
        order[longest..].rotate_left(1);
        Lanes { order }
    }

    /// Where an axis of the stack lies within the loop.
    pub fn axis(self, axis: usize) -> usize {
        self.order.iter().take_while(|&&other| other != axis).count()
    }

    pub fn enter(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        b.transpose(x, &self.order)
    }

    pub fn leave(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        b.transpose(x, &[0, 1, 2].map(|axis| self.axis(axis)))
    }

    /// The sequence of the slices of `x` along `axis`, each in the loop's order.
    pub fn sequence(self, b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
        let x = self.enter(b, x)?;
        let x = b.regroup(x, 0..0, &[1])?;
        b.swap_axes(x, 0, 1 + self.axis(axis))
    }

    /// The stack whose [`Self::sequence`] is `items`.
    pub fn stack(self, b: &mut Builder, items: ValueId, axis: usize) -> Result<ValueId> {
        let x = b.swap_axes(items, 0, 1 + self.axis(axis))?;
        let x = b.regroup(x, 0..1, &[])?;
        self.leave(b, x)
    }
}
