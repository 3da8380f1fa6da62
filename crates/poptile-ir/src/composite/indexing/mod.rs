//! Picking and placing elements by index.
//!
//! No index may be negative. One that is out of range is an error at run time.

mod gather;
mod gradient;
mod scatter;
mod table;

use crate::ReduceOp;

composites! {
    /// Picking or placing elements by index.
    Indexing:

    /// `(data, indices)`: the axes of `indices` take the place of `axis`.
    Gather { axis: usize }, 2..=2, Own => gather::slices;
    /// `(data, indices)` of one rank: each index picks along `axis` at its own position.
    GatherElements { axis: usize }, 2..=2, Own => gather::elements;
    /// `(table, indices)`: rows of a matrix. The attributes bear on the gradient alone: the row
    /// `padding`, unless that is -1, gets none, and with `by_frequency` each row's is divided by
    /// the number of times that it was picked.
    Embedding { padding: i64, by_frequency: bool }, 2..=2, Own => gather::embedding, gradient::embedding;
    /// `(data, indices, updates)`: `data`, with `updates` in place of what `Gather` would pick. They
    /// broadcast to its shape. Of several for one place, the last wins, but each gets
    /// its gradient.
    ScatterSlices { axis: usize }, 3..=3, Own => scatter::replace_slices, gradient::replace_slices;
    /// The same for `GatherElements`.
    ScatterElements { axis: usize }, 3..=3, Own => scatter::replace_elements, gradient::replace_elements;
    /// `ScatterSlices`, but each element is combined with all its updates.
    ReduceIntoSlices { axis: usize, op: ReduceOp }, 3..=3, Own => scatter::slices, gradient::slices;
    /// The same for `ScatterElements`.
    ReduceIntoElements { axis: usize, op: ReduceOp }, 3..=3, Own => scatter::elements, gradient::elements;
}

impl Indexing {
    /// The scatter of slices that combines by `op`, or without one replaces.
    pub fn scatter_slices(axis: usize, op: Option<ReduceOp>) -> Indexing {
        op.map_or(Indexing::ScatterSlices { axis }, |op| Indexing::ReduceIntoSlices { axis, op })
    }

    /// The same for elements.
    pub fn scatter_elements(axis: usize, op: Option<ReduceOp>) -> Indexing {
        op.map_or(Indexing::ScatterElements { axis }, |op| Indexing::ReduceIntoElements {
            axis,
            op,
        })
    }
}
