//! Padding with the operand's own elements, in the modes of ONNX's `Pad`.
//!
//! Nothing here is arithmetic, so any dtype will do. An amount may be larger than its axis.

use poptile_graph::{Range, Result, ValueId, ViewOp, ensure};

use crate::{Builder, CoreOp, Pads};

composites! {
    /// Padding with the operand's own elements.
    Padding:

    /// Mirrors about the first and the last element: `c b | a b c | b a`.
    ReflectPad { pads: Pads }, 1..=1, Own => reflect;
    /// Repeats the first and the last element: `a a | a b c | c c`.
    EdgePad { pads: Pads }, 1..=1, Own => edge;
    /// Goes on from the other end: `b c | a b c | a b`.
    WrapPad { pads: Pads }, 1..=1, Own => wrap;
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Before,
    After,
}

/// What is to be added to one side of an axis that has `size` elements.
#[derive(Clone, Copy)]
struct Margin {
    axis: usize,
    size: usize,
    side: Side,
    amount: usize,
}

fn reflect(b: &mut Builder, x: &[ValueId], pads: Pads) -> Result<ValueId> {
    pad(b, x[0], &pads, |b, x, Margin { axis, size, side, amount }| {
        if size == 1 {
            return Ok(x);
        }
        let count = amount.min(size - 1);
        let start = if side == Side::Before { 1 } else { size - 1 - count };
        let near = b.slice(x, axis, Range::dense(start, count))?;
        let mirrored = b.view(near, ViewOp::Reverse(vec![axis]))?;
        if amount == count {
            return Ok(mirrored);
        }
        // Beyond the mirror image lies the image of that.
        let upright = b.slice(x, axis, Range::dense(1 - start, count))?;
        let period = if side == Side::Before { [upright, mirrored] } else { [mirrored, upright] };
        b.op(CoreOp::Concat { axis }, &period)
    })
}

fn edge(b: &mut Builder, x: &[ValueId], pads: Pads) -> Result<ValueId> {
    pad(b, x[0], &pads, |b, x, Margin { axis, size, side, .. }| {
        b.slice(x, axis, Range::dense(if side == Side::Before { 0 } else { size - 1 }, 1))
    })
}

fn wrap(b: &mut Builder, x: &[ValueId], pads: Pads) -> Result<ValueId> {
    pad(b, x[0], &pads, |_, x, _| Ok(x))
}

/// Pads one axis after another. A margin consists of copies of its `period`, laid from the
/// operand outwards.
fn pad(
    b: &mut Builder,
    mut x: ValueId,
    pads: &Pads,
    period: fn(&mut Builder, ValueId, Margin) -> Result<ValueId>,
) -> Result<ValueId> {
    let rank = b.ty(x).rank();
    ensure!(pads.0.len() <= rank, "cannot pad {} axes of {}", pads.0.len(), b.ty(x));
    for (&[before, after], axis) in pads.0.iter().rev().zip((0..rank).rev()) {
        let (size, mut pieces) = (b.size(x, axis)?, vec![x]);
        for (side, amount) in [(Side::Before, before), (Side::After, after)] {
            if amount > 0 {
                ensure!(size > 0, "{} has no elements on axis {axis} to pad with", b.ty(x));
                let margin = Margin { axis, size, side, amount };
                let period = period(b, x, margin)?;
                let place = if side == Side::Before { 0 } else { pieces.len() };
                pieces.insert(place, fill(b, period, margin)?);
            }
        }
        if pieces.len() > 1 {
            x = b.op(CoreOp::Concat { axis }, &pieces)?;
        }
    }
    Ok(x)
}

fn fill(b: &mut Builder, period: ValueId, margin: Margin) -> Result<ValueId> {
    let Margin { axis, side, amount, .. } = margin;
    let mut shape = b.shape(period);
    let copies = amount.div_ceil(shape[axis]);
    let is_broadcast = copies == 1 || shape[axis] == 1;
    shape[axis] *= copies;
    let repeated = if is_broadcast {
        b.broadcast(period, &shape)?
    } else {
        let all = b.copies(period, axis, copies)?;
        b.reshape(all, &shape)?
    };
    let start = if side == Side::Before { shape[axis] - amount } else { 0 };
    b.slice(repeated, axis, Range::dense(start, amount))
}

#[cfg(test)]
mod tests {
    use poptile_graph::{Location, Monitor, Weights};

    use super::*;
    use crate::{Graph, evaluate};

    #[test]
    fn margins_wider_than_the_axis_go_on_periodically() {
        let pads = || Pads(vec![[5, 4]]);
        let cases = [
            (Padding::ReflectPad { pads: pads() }, [1, 0, 1, 2, 1, 0, 1, 2, 1, 0, 1, 2]),
            (Padding::EdgePad { pads: pads() }, [0, 0, 0, 0, 0, 0, 1, 2, 2, 2, 2, 2]),
            (Padding::WrapPad { pads: pads() }, [1, 2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0]),
        ];
        for (op, expected) in cases {
            let mut graph = Graph::default();
            let mut b = Builder::new(&mut graph, Location::default());
            let padded = b.iota(3).and_then(|x| b.op(op, &[x])).unwrap();
            graph.add_output(None, padded);
            let result = evaluate(&graph, &[], &Weights::new(), &Monitor::default()).unwrap();
            assert_eq!(result.outputs[0].to_f64_vec(), expected.map(f64::from));
        }
    }
}
