//! Pools and convolutions whose window is too wide for a tile.
//!
//! A vertex needs all that its window spans. So a wide window is cut into two with half the taps
//! each, whose results are combined; and so on, until the pieces are narrow enough.

use poptile_graph::{Range, Result, ViewOp};
use poptile_ir::{BinaryOp, ReduceOp, Window};
use poptile_kernels::Kernel;

use super::kernels::Input;
use super::planner::ChipPlanner;
use super::value::{Value, along};

/// A window may span at most one part in this many of a tile.
const SHARE: usize = 8;

impl ChipPlanner<'_> {
    /// The kernel's output, if its window is too wide to run whole.
    pub fn in_halves(
        &mut self,
        kernel: &Kernel,
        extents: &[usize],
        inputs: &[Input],
    ) -> Result<Option<Value>> {
        let (window, combine) = match kernel {
            Kernel::Contract(window, _) => (window, BinaryOp::Add),
            Kernel::Window(op, window) if *op != ReduceOp::Merge => (window, op.pairwise()),
            _ => return Ok(None),
        };
        let Input { value, pads, fill } = &inputs[0];
        let spans = (0..window.rank()).map(|axis| window.span(axis));
        let is_wide =
            value.ty.dtype.bytes(spans.product()) > self.chip.target.bytes_per_tile / SHARE;
        let widest = (0..window.rank()).max_by_key(|&axis| window.span(axis));
        let Some(axis) = widest.filter(|&axis| is_wide && window.sizes[axis] > 1) else {
            return Ok(None);
        };

        let padded = match fill {
            Some(_) => self.assemble(
                &inputs[0].padded_type(),
                *fill,
                &[(value, pads.around(&value.ty.shape).1)],
            )?,
            None => value.clone(),
        };
        // In every operand, the window's axes are the last.
        let from_end = window.rank() - axis;
        let (taps, first_half) = (window.sizes[axis], window.sizes[axis].div_ceil(2));
        let mut halves = Vec::new();
        for taps in [Range::dense(0, first_half), Range::dense(first_half, taps - first_half)] {
            let mut half: Window = window.clone();
            half.sizes[axis] = taps.size;
            let length =
                (extents[extents.len() - from_end] - 1) * half.strides[axis] + half.span(axis);
            let field = Range::dense(taps.start * half.dilations[axis], length);
            let mut operands = vec![self.sliced(&padded, from_end, field)?.into()];
            let half = match kernel {
                Kernel::Window(op, _) => Kernel::Window(*op, half),
                Kernel::Contract(_, partials) => {
                    operands.push(self.sliced(&inputs[1].value, from_end, taps)?.into());
                    Kernel::Contract(half, *partials)
                }
                _ => unreachable!("no other kernel has a window"),
            };
            halves.push(self.kernel(&half, extents, ReduceOp::Sum, operands)?);
        }
        self.elementwise(combine, &halves[0], &halves[1]).map(Some)
    }

    fn sliced(&mut self, value: &Value, from_end: usize, range: Range) -> Result<Value> {
        let ranges = along(&value.ty.shape, value.ty.rank() - from_end, range);
        self.settled(value, &[ViewOp::Slice(ranges)])
    }
}
