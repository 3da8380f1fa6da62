//! The inverse of a view: what a tensor becomes when a view of it is given a new value.

use poptile_graph::{Argument, Error, Location, Range, Result, ValueId, ViewOp, unsupported};

use super::{Pass, View};
use crate::ops::{Aliasing, Sketch};
use crate::strides::{Geometry, inverse};

impl Pass<'_> {
    /// The value of the view's parent once `alias`, which is that view, holds `value`.
    ///
    /// A write through `detach` changes the parent's elements, but not where its gradient goes.
    pub(super) fn write_back(
        &mut self,
        alias: usize,
        view: View,
        value: ValueId,
        at: &Location,
    ) -> Result<ValueId> {
        let (old, new) = (self.aliases[view.parent].value, self.invert(alias, view, value, at)?);
        let dtype = self.new.ty(old).dtype;
        if view.detaches && (dtype.is_float() || dtype.is_complex()) {
            return self.emit("poptile.replace_value", &[old, new], Vec::new(), at);
        }
        Ok(new)
    }

    fn invert(
        &mut self,
        alias: usize,
        view: View,
        value: ValueId,
        at: &Location,
    ) -> Result<ValueId> {
        let (op, parent) = (&view.node.op, self.aliases[view.parent].value);
        if let Some(within_parent) =
            op.restride(&Geometry::row_major(&self.new.ty(parent).shape))?
        {
            if within_parent.may_overlap() {
                return Err(shares_memory(view));
            }
            return self.scatter(parent, value, &within_parent, at);
        }
        match op.aliasing() {
            Aliasing::Memory => return self.write_memory(alias, view.parent, value, at),
            Aliasing::Picked => {
                let index = self.read(self.alias(view.node.operands[1]))?;
                let axis = op.value("dim").cloned().map(|axis| Argument::named("dim", axis));
                let operands = [parent, value, index];
                return self.emit("poptile.select_scatter", &operands, Vec::from_iter(axis), at);
            }
            Aliasing::Retype => {
                let dtype = Argument::named("dtype", self.new.ty(parent).dtype);
                return self.emit("aten.view", &[value], vec![dtype], at);
            }
            _ => {}
        }
        let sketch = Sketch::of(op, &self.old.types(&view.node.operands))?;
        let (_, steps) = sketch.view_steps(view.result).ok_or_else(not_invertible)?;
        let mut value = value;
        for (index, (step, shape)) in steps.into_iter().enumerate().rev() {
            let keeps_elements = self.new.ty(value).elements() == shape.iter().product::<usize>();
            value = match step {
                ViewOp::Broadcast(_) if !keeps_elements => return Err(shares_memory(view)),
                ViewOp::Reshape(_) | ViewOp::Broadcast(_) => {
                    self.emit("aten.reshape", &[value], vec![Argument::named("shape", shape)], at)?
                }
                ViewOp::Transpose(permutation) => self.permute(value, inverse(&permutation), at)?,
                ViewOp::Slice(ranges) if index == 0 => {
                    self.emit("aten.slice_scatter", &[parent, value], window(&ranges, &shape)?, at)?
                }
                _ => return Err(not_invertible()),
            };
        }
        Ok(value)
    }
}

/// The arguments that name the one axis which `ranges` cut, and the range along it.
fn window(ranges: &[Range], shape: &[usize]) -> Result<Vec<Argument>> {
    let mut cut = (0..shape.len()).filter(|&axis| ranges[axis].size != shape[axis]);
    let (Some(dim), None) = (cut.next(), cut.next()) else { return Err(not_invertible()) };
    let Range { start, size, step } = ranges[dim];
    let end = start + size.checked_sub(1).map_or(0, |steps| steps * step + 1);
    let arguments = [("dim", dim), ("start", start), ("end", end), ("step", step)];
    Ok(arguments.into_iter().map(|(name, value)| Argument::named(name, value)).collect())
}

fn shares_memory(view: View) -> Error {
    unsupported!(
        "writes through {}, whose elements share memory; clone it first",
        view.node.origin()
    )
}

fn not_invertible() -> Error {
    Error::internal("a view op does more than cut one axis and then rearrange")
}
