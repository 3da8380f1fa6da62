//! The sizes in one graph that depend on data.
//!
//! ONNX holds sizes in tensors. So besides the tensors that have padding, this follows the small ones
//! that are computed from their shapes.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};

use poptile_graph::{Result, ValueId, unsupported};
use poptile_ir::Builder;
use poptile_ir::composite::Activation;
use poptile_ir::counted::{Count, Padded, Size};

/// How many positions of some of a node's outputs hold elements.
pub(crate) struct Selection {
    /// An `i64` of rank 0.
    pub count: ValueId,
    /// Each output's position, and its axis.
    pub axes: Vec<(usize, usize)>,
    /// A bound on the count, if the outputs have more room than they need.
    pub most: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Counted {
    /// Each with the value of the model that it stands for.
    counts: RefCell<Vec<(Count, ValueId)>>,
    sizes: RefCell<HashMap<ValueId, Vec<Size>>>,
    /// The counts that each such small tensor is computed from.
    behind: RefCell<HashMap<ValueId, BTreeSet<usize>>>,
}

impl Counted {
    pub fn counts(&self) -> Vec<Count> {
        self.counts.borrow().iter().map(|(count, _)| *count).collect()
    }

    pub fn origin(&self, count: usize) -> ValueId {
        self.counts.borrow()[count].1
    }

    pub fn is_count(&self, value: ValueId) -> bool {
        self.behind(value).iter().any(|&count| self.origin(count) == value)
    }

    pub fn has_padding(&self, value: ValueId) -> bool {
        self.sizes.borrow().contains_key(&value)
    }

    /// The counts that the elements of `value` follow from.
    pub fn behind(&self, value: ValueId) -> BTreeSet<usize> {
        self.behind.borrow().get(&value).cloned().unwrap_or_default()
    }

    pub fn note_behind(&self, value: ValueId, counts: &BTreeSet<usize>) {
        if !counts.is_empty() {
            self.behind.borrow_mut().entry(value).or_insert_with(|| counts.clone());
        }
    }

    pub fn padded(&self, b: &Builder, value: ValueId) -> Padded {
        let sizes = self.sizes.borrow().get(&value).cloned();
        sizes.map_or_else(|| Padded::whole(b, value), |sizes| Padded { value, sizes })
    }

    /// A value that has the sizes of `x`. It is a new one if the old has others.
    pub fn own(&self, b: &mut Builder, x: Padded) -> Result<ValueId> {
        if self.padded(b, x.value) == x {
            return Ok(x.value);
        }
        let value = b.op(Activation::Identity, &[x.value])?;
        if x.is_counted() {
            self.sizes.borrow_mut().insert(value, x.sizes);
        }
        Ok(value)
    }

    /// A new count, from an `i64` of rank 0 that is at most `capacity`.
    pub fn new_count(&self, value: ValueId, capacity: usize) -> Size {
        self.count_for(value, Count { value, capacity })
    }

    /// The same for a count that stands for `origin` wherever that is a size.
    pub fn count_for(&self, origin: ValueId, count: Count) -> Size {
        if count.capacity == 0 {
            return 0.into();
        }
        let position = self.counts.borrow().len();
        self.counts.borrow_mut().push((count, origin));
        self.behind.borrow_mut().insert(origin, [position].into());
        Size::count(position)
    }

    /// A size as a tensor, from the values that its counts stand for.
    pub fn number(&self, b: &mut Builder, size: &Size) -> Result<ValueId> {
        let mut counts = self.counts();
        for count in size.counts() {
            counts[count].value = b.reshape(self.origin(count), &[])?;
        }
        size.build(b, &counts)
    }

    /// Refuses `what` if any of the tensors has padding.
    pub fn ensure_fixed(&self, values: &[ValueId], what: &str) -> Result<()> {
        if values.iter().any(|&value| self.has_padding(value)) {
            return Err(unsupported!(
                "{what} needs fixed shapes, but one depends on data; keep all the elements, and mask \
                 them with Where"
            ));
        }
        Ok(())
    }
}
