//! The attributes of a window that slides over a field.

use poptile_graph::{Dims, Result, TensorType, ValueId, ensure};
use poptile_ir::{BinaryOp, Builder, CoreOp, Pads, ReduceOp, Window};

use crate::ops::Args;

/// The largest size, step or padding. It keeps their products from overflowing.
const LARGEST: usize = 1 << 30;

/// What `auto_pad` asks for.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::ops) enum AutoPad {
    Explicit,
    Valid,
    /// One window for each stride, with an odd element of padding after the field.
    SameUpper,
    /// The same, with that element before it.
    SameLower,
}

impl AutoPad {
    pub fn is_same(self) -> bool {
        matches!(self, AutoPad::SameUpper | AutoPad::SameLower)
    }

    /// `total` as the padding before and after.
    pub fn share(self, total: usize) -> [usize; 2] {
        let (less, more) = (total / 2, total.div_ceil(2));
        if self == AutoPad::SameUpper { [less, more] } else { [more, less] }
    }
}

/// An attribute of `count` numbers.
pub(super) fn list(a: &Args, name: &str, count: usize, default: usize) -> Result<Vec<usize>> {
    let numbers: Vec<usize> = a.or(name, vec![default; count])?;
    ensure!(numbers.len() == count, "`{name}` has {} numbers, but needs {count}", numbers.len());
    ensure!(numbers.iter().all(|&number| number <= LARGEST), "`{name}` is too large");
    Ok(numbers)
}

pub(in crate::ops) struct Sliding {
    pub window: Window,
    pub pads: Pads,
    pub auto_pad: AutoPad,
    /// Whether a last window counts that overhangs the padding.
    pub ceil: bool,
}

impl Sliding {
    /// A window of `sizes`, with the pads that the node lists.
    pub fn read(a: &Args, sizes: Vec<usize>) -> Result<Sliding> {
        use AutoPad::*;
        let rank = sizes.len();
        ensure!(sizes.iter().all(|&size| size <= LARGEST), "the window is too large");
        let (strides, dilations) = (list(a, "strides", rank, 1)?, list(a, "dilations", rank, 1)?);
        let window = Window { sizes, strides, dilations };
        window.check()?;
        let choices = [
            ("NOTSET", Explicit),
            ("", Explicit),
            ("VALID", Valid),
            ("SAME_UPPER", SameUpper),
            ("SAME_LOWER", SameLower),
        ];
        let (auto_pad, pads) = (a.choice("auto_pad", &choices)?, list(a, "pads", 2 * rank, 0)?);
        let pads = Pads((0..rank).map(|i| [pads[i], pads[rank + i]]).collect());
        ensure!(auto_pad == Explicit || pads.is_zero(), "both `auto_pad` and `pads` are given");
        Ok(Sliding { window, pads, auto_pad, ceil: false })
    }

    /// The same, with the pads that `auto_pad` gives to `field`.
    pub fn over(a: &Args, sizes: Vec<usize>, field: &[usize]) -> Result<Sliding> {
        let suits = sizes.len() == field.len();
        ensure!(suits, "a window of {} does not suit a field of {}", Dims(&sizes), Dims(field));
        let mut sliding = Sliding::read(a, sizes)?;
        let Sliding { window, pads, auto_pad, .. } = &mut sliding;
        for (i, &size) in field.iter().enumerate().filter(|_| auto_pad.is_same()) {
            let last_start = size.saturating_sub(1) / window.strides[i] * window.strides[i];
            pads.0[i] = auto_pad.share((last_start + window.span(i)).saturating_sub(size));
        }
        Ok(sliding)
    }

    /// The window of a pooling. With `auto_pad`, `ceil_mode` changes no size.
    pub fn of_pooling(a: &Args, field: &[usize]) -> Result<Sliding> {
        let sliding = Sliding::over(a, a.attribute("kernel_shape")?, field)?;
        let ceil = a.or("ceil_mode", false)? && sliding.auto_pad == AutoPad::Explicit;
        Ok(Sliding { ceil, ..sliding })
    }

    /// The pads, with as much more as a last window needs. It must start before those after.
    fn with_overhang(&self, field: &[usize]) -> Pads {
        let axis = |(i, (size, [before, after])): (usize, (&usize, &[usize; 2]))| {
            let (span, stride) = (self.window.span(i), self.window.strides[i]);
            let padded = before + size + after;
            let last_start = padded.saturating_sub(span).next_multiple_of(stride);
            let counts = self.ceil && last_start < before + size;
            let overhang = if counts { (last_start + span).saturating_sub(padded) } else { 0 };
            [*before, after + overhang]
        };
        Pads(field.iter().zip(&self.pads.0).enumerate().map(axis).collect())
    }

    /// The sum of each window.
    pub fn sums(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let pads = self.with_overhang(&super::field(b, x)?);
        b.op(CoreOp::ReduceWindow { op: ReduceOp::Sum, window: self.window.clone(), pads }, &[x])
    }

    /// The mean of each window. With `counts_pads`, its overhang counts too.
    pub fn means(&self, b: &mut Builder, x: ValueId, counts_pads: bool) -> Result<ValueId> {
        let sums = self.sums(b, x)?;
        if counts_pads {
            let taps: f64 = self.window.sizes.iter().map(|&taps| taps as f64).product();
            return b.with(BinaryOp::Div, sums, taps);
        }
        let shape = [vec![1, 1], super::field(b, x)?].concat();
        let ones = b.full(1, &TensorType::new(b.dtype(x), shape))?;
        let counts = self.sums(b, ones)?;
        b.div(sums, counts)
    }
}
