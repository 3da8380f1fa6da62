//! Running an op in the axes of an operand's variable, so that the operand need not move.

use std::cmp::Reverse;

use poptile_graph::{Factor, ViewOp, row_major_strides};
use poptile_ipu::VariableId;

use super::value::{Storage, Value, VariableView};
use crate::plan::ChipPlan;

/// How the axes of a value relate to those of a variable, all of which it is a rearrangement of.
pub(crate) struct Alignment {
    pub variable: VariableId,
    shape: Vec<usize>,
    variable_shape: Vec<usize>,
    /// The factors of the value's axes, in order, each with its axis.
    factors: Vec<(usize, Factor)>,
    /// Positions in `factors`, in the variable's row-major order.
    order: Vec<usize>,
}

impl Alignment {
    pub fn of(chip: &ChipPlan, value: &Value) -> Option<Alignment> {
        let Storage::Tiles(VariableView { variable, view }) = &value.storage else { return None };
        let ty = &chip[*variable].ty;
        let is_whole = ty.elements() == value.ty.elements() && view.copy_out().inverse().is_some();
        if !is_whole || chip[*variable].layout.copies() > 1 {
            return None;
        }
        let of_axis = |axis| view.factors(axis).iter().map(move |&factor| (axis, factor));
        let factors: Vec<_> = (0..value.ty.rank()).flat_map(of_axis).collect();
        let mut order: Vec<_> = (0..factors.len()).collect();
        order.sort_by_key(|&index| Reverse(factors[index].1.stride));
        let (shape, variable_shape) = (value.ty.shape.clone(), ty.shape.clone());
        Some(Alignment { variable: *variable, shape, variable_shape, factors, order })
    }

    /// The views that take any tensor of the value's shape to the variable's axes.
    pub fn forward(&self) -> [ViewOp; 3] {
        [
            ViewOp::Reshape(self.factors.iter().map(|(_, factor)| factor.size).collect()),
            ViewOp::Transpose(self.order.clone()),
            ViewOp::Reshape(self.variable_shape.clone()),
        ]
    }

    /// The views that take a result back to the value's axes, of which `reduced` now have size 1.
    pub fn backward(&self, reduced: &[usize]) -> [ViewOp; 3] {
        let size = |axis: usize, size: usize| if reduced.contains(&axis) { 1 } else { size };
        let factor = |&index: &usize| size(self.factors[index].0, self.factors[index].1.size);
        let mut inverse: Vec<_> = (0..self.order.len()).collect();
        inverse.sort_by_key(|&position| self.order[position]);
        [
            ViewOp::Reshape(self.order.iter().map(factor).collect()),
            ViewOp::Transpose(inverse),
            ViewOp::Reshape(
                self.shape.iter().enumerate().map(|(axis, &n)| size(axis, n)).collect(),
            ),
        ]
    }

    /// The variable's axes that make up these `axes` of the value, unless one of them also holds a
    /// part of another axis.
    pub fn variable_axes(&self, axes: &[usize]) -> Option<Vec<usize>> {
        let strides = row_major_strides(&self.variable_shape);
        let mut found = Vec::new();
        for (axis, &size) in self.variable_shape.iter().enumerate().filter(|(_, size)| **size > 1) {
            let overlaps = |(_, factor): &&(usize, Factor)| {
                let by = factor.stride as usize;
                by < strides[axis] * size && strides[axis] < by * factor.size
            };
            let mut listed =
                self.factors.iter().filter(overlaps).map(|(owner, _)| axes.contains(owner));
            let is_listed = listed.next()?;
            if listed.any(|other| other != is_listed) {
                return None;
            }
            found.extend(is_listed.then_some(axis));
        }
        Some(found)
    }
}
