//! `as_strided` and its kin, which address the memory that their operand lies in.
//!
//! That memory is the whole that the operand is a view of, with its axes in the order of their
//! strides. The ops become `poptile.strided` and `poptile.strided_scatter` on it.

use poptile_graph::{Argument, Error, Location, Node, Result, ValueId, unsupported};

use super::layout::{self, Relation};
use super::{Alias, DETACH, Pass, View};
use crate::AtenOp;
use crate::ops::{self, Aliasing};
use crate::strides::{Geometry, inverse};

impl<'a> Pass<'a> {
    pub(super) fn address_memory(&mut self, node: &'a Node<AtenOp>) -> Result<()> {
        let operands = self.read_operands(node)?;
        let subject = node.op.subject().unwrap_or(0);
        let alias = self.alias(node.operands[subject]);
        let (current, wanted) = self.place(&node.op, alias)?;
        let (storage, at) = (self.aliases[alias].storage, &node.location);
        let whole = self.storages[storage].whole;
        let mut views =
            std::iter::successors(self.aliases[alias].view, |v| self.aliases[v.parent].view);
        let detaches = views.any(|view| view.detaches);
        let memory = self.memory(whole, detaches, at)?;
        let value = if node.op.aliasing() == Aliasing::MemoryScatter {
            if current.may_overlap() {
                return Err(unsupported!(
                    "the operand's elements may share memory; clone it first"
                ));
            }
            let written = self.scatter(memory, operands[1 - subject], &wanted, at)?;
            self.gather(written, &current, at)?
        } else {
            self.gather(memory, &wanted, at)?
        };
        if node.op.aliasing() == Aliasing::Memory {
            let view = Some(View { parent: whole, node, result: 0, detaches });
            let (layout, version) = (Some(wanted), self.storages[storage].version);
            self.add_alias(node.results[0], Alias { storage, view, layout, value, version });
        } else {
            let (_, layout) = layout::relations(self.old, node, &self.layouts(node))?.remove(0);
            self.add_result(node, 0, value, Relation::Separate, layout);
        }
        Ok(())
    }

    /// Where `alias` lies in its memory, and where the view that `op` takes of it does.
    fn place(&self, op: &AtenOp, alias: usize) -> Result<(Geometry, Geometry)> {
        let alias = &self.aliases[alias];
        let storage = &self.storages[alias.storage];
        let whole = &self.aliases[storage.whole];
        let is_absolute = op.value("storage_offset").is_some();
        let is_known = whole.layout.as_ref().is_some_and(Geometry::is_dense)
            && self.new.ty(whole.value).dtype == self.new.ty(alias.value).dtype
            && !storage.is_constant
            && !(is_absolute && storage.may_start_late);
        let current = alias.layout.clone().filter(|_| is_known).ok_or_else(|| {
            unsupported!(
                "the result depends on how the operand lies in memory, which cannot be known; \
                 take it from clone(memory_format=torch.contiguous_format)"
            )
        })?;
        let given = ops::given_geometry(op)?;
        let offset = if is_absolute { given.offset } else { current.offset };
        Ok((current, Geometry { offset, ..given }))
    }

    /// The current value of an alias that `as_strided` made.
    pub(super) fn read_memory(&mut self, alias: usize, view: View) -> Result<ValueId> {
        let memory = self.memory(view.parent, view.detaches, &view.node.location)?;
        self.gather(memory, &self.known_layout(alias)?, &view.node.location)
    }

    /// The value of the whole once such an alias holds `value`.
    pub(super) fn write_memory(
        &mut self,
        alias: usize,
        whole: usize,
        value: ValueId,
        at: &Location,
    ) -> Result<ValueId> {
        let memory = self.memory(whole, false, at)?;
        let written = self.scatter(memory, value, &self.known_layout(alias)?, at)?;
        self.permute(written, inverse(&self.known_layout(whole)?.order()), at)
    }

    /// The whole, with its axes in the order of their strides.
    fn memory(&mut self, whole: usize, detaches: bool, at: &Location) -> Result<ValueId> {
        let mut value = self.aliases[whole].value;
        if detaches {
            value = self.emit(DETACH, &[value], Vec::new(), at)?;
        }
        self.permute(value, self.known_layout(whole)?.order(), at)
    }

    fn known_layout(&self, alias: usize) -> Result<Geometry> {
        let lost = || Error::internal("the layout of addressed memory is lost");
        self.aliases[alias].layout.clone().ok_or_else(lost)
    }

    pub(super) fn permute(
        &mut self,
        x: ValueId,
        order: Vec<usize>,
        at: &Location,
    ) -> Result<ValueId> {
        if order.is_sorted() {
            return Ok(x);
        }
        self.emit("aten.permute", &[x], vec![Argument::named("dims", order)], at)
    }

    fn gather(&mut self, x: ValueId, view: &Geometry, at: &Location) -> Result<ValueId> {
        self.emit("poptile.strided", &[x], view.arguments(), at)
    }

    pub(super) fn scatter(
        &mut self,
        x: ValueId,
        new: ValueId,
        view: &Geometry,
        at: &Location,
    ) -> Result<ValueId> {
        self.emit("poptile.strided_scatter", &[x, new], view.arguments(), at)
    }
}
