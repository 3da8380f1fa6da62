//! The inverse of a view: what a tensor becomes when a view of it is given a new value.

use poptile_graph::{Argument, Error, Location, Range, Result, ValueId, ViewOp, unsupported};

use super::{Pass, View};
use crate::ops::Sketch;

impl Pass<'_> {
    /// The value of the view's parent once the view holds `value`.
    pub(super) fn write_back(
        &mut self,
        view: View,
        value: ValueId,
        at: &Location,
    ) -> Result<ValueId> {
        let sketch = Sketch::of(&view.node.op, &self.old.types(&view.node.operands))?;
        let mut value = value;
        for (index, (step, shape)) in sketch.view_steps(view.result)?.into_iter().enumerate().rev()
        {
            let keeps_elements = self.new.ty(value).elements() == shape.iter().product::<usize>();
            value = match step {
                ViewOp::Broadcast(_) if !keeps_elements => {
                    return Err(unsupported!(
                        "writes through {}, whose elements share memory; clone it first",
                        view.node.origin()
                    ));
                }
                ViewOp::Reshape(_) | ViewOp::Broadcast(_) => {
                    self.emit("aten.reshape", &[value], vec![Argument::named("shape", shape)], at)?
                }
                ViewOp::Transpose(permutation) => {
                    let mut inverse: Vec<usize> = (0..permutation.len()).collect();
                    inverse.sort_by_key(|&axis| permutation[axis]);
                    self.emit("aten.permute", &[value], vec![Argument::named("dims", inverse)], at)?
                }
                ViewOp::Slice(ranges) if index == 0 => {
                    let parent = self.aliases[view.parent].value;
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

fn not_invertible() -> Error {
    Error::internal("a view op does more than cut one axis and then rearrange")
}
