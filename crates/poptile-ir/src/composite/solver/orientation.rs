//! Whether matrices lie transposed within a loop.
//!
//! A map with a broadcast operand works in runs along the innermost axis, so their longer side goes
//! there. The axes that these methods take are the stack's: 1 for rows, and 2 for columns.

use poptile_graph::{Result, ValueId};

use crate::Builder;

#[derive(Clone, Copy)]
pub(super) struct Orientation {
    pub is_transposed: bool,
}

impl Orientation {
    /// Where an axis lies within the loop.
    pub fn axis(self, axis: usize) -> usize {
        if self.is_transposed { 3 - axis } else { axis }
    }

    /// `x` as it lies within the loop, or back again.
    pub fn turn(self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        b.swap_axes(x, 1, self.axis(1))
    }

    /// The sequence of the slices of `x` along `axis`, each as it lies within the loop.
    pub fn sequence(self, b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
        let x = self.turn(b, x)?;
        let x = b.regroup(x, 0..0, &[1])?;
        b.swap_axes(x, 0, 1 + self.axis(axis))
    }

    /// The stack whose [`Self::sequence`] is `items`.
    pub fn stack(self, b: &mut Builder, items: ValueId, axis: usize) -> Result<ValueId> {
        let x = b.swap_axes(items, 0, 1 + self.axis(axis))?;
        let x = b.regroup(x, 0..1, &[])?;
        self.turn(b, x)
    }
}
