//! Whether an op treats each row of its counted axes alone, as a layer does the samples of a batch.

use poptile_graph::{Range, ViewOp};

use super::masker::are_alike;
use crate::{CoreOp, Graph, Node, Op};

/// Whether nothing in these two runs of an expanded op works along an axis on which they differ.
pub(super) fn is_row_wise(first: &Graph, second: &Graph) -> bool {
    let is_alone = |(node, twin): (&Node, &Node)| {
        let shapes = |x| [first, second].map(|graph| &graph.ty(x).shape[..]);
        // The axes of an operand that are counted.
        let counted = |operand: usize| {
            let [low, high] = shapes(node.operands[operand]);
            (0..low.len()).filter(move |&axis| low[axis] != high[axis])
        };
        let rank = node.operands.first().map_or(0, |&x| first.ty(x).rank());
        let avoids = |axes: &[usize]| counted(0).all(|axis| !axes.contains(&axis));
        let takes_all = |ranges: [&[Range]; 2]| {
            let [low, high] = shapes(node.operands[0]);
            (0..rank).all(|axis| match low[axis] == high[axis] {
                true => ranges[0][axis] == ranges[1][axis],
                false => ranges.map(|x| x[axis]) == [low, high].map(|x| Range::dense(0, x[axis])),
            })
        };
        let (Op::Core(op), Op::Core(other)) = (&node.op, &twin.op) else {
            let mut regions = node.regions.iter().zip(&twin.regions);
            return node.op == twin.op && regions.all(|(first, second)| is_row_wise(first, second));
        };
        match (op, other) {
            (CoreOp::View(ViewOp::Reshape(_) | ViewOp::Broadcast(_)) | CoreOp::Iota { .. }, _) => {
                true
            }
            (CoreOp::View(ViewOp::Slice(low)), CoreOp::View(ViewOp::Slice(high)))
            | (CoreOp::UpdateSlice { ranges: low }, CoreOp::UpdateSlice { ranges: high }) => {
                takes_all([low, high])
            }
            _ if op != other => false,
            (CoreOp::Reduce { axes, .. } | CoreOp::View(ViewOp::Reverse(axes)), _) => avoids(axes),
            (CoreOp::Scan { axis, .. } | CoreOp::Sort { axis }, _) => avoids(&[*axis]),
            (CoreOp::Concat { axis }, _) => {
                (0..node.operands.len()).flat_map(counted).all(|own| own != *axis)
            }
            (CoreOp::Dot, _) => avoids(&[2]),
            (CoreOp::Lookup | CoreOp::Scatter { .. }, _) => avoids(&[1]),
            (CoreOp::Convolve { .. }, _) => {
                counted(0).all(|axis| axis == 0) && counted(1).count() == 0
            }
            (CoreOp::ReduceWindow { window, .. }, _) => {
                counted(0).all(|x| x + window.rank() < rank)
            }
            (CoreOp::Pad { pads, .. }, _) => counted(0).all(|axis| {
                (axis + pads.0.len()).checked_sub(rank).is_none_or(|at| pads.0[at] == [0, 0])
            }),
            (CoreOp::Elementwise(_) | CoreOp::Map(_) | CoreOp::View(_) | CoreOp::Checkpoint, _) => {
                true
            }
            (CoreOp::UpdateSlice { .. }, _) => false,
        }
    };
    are_alike(first, second) && first.nodes().iter().zip(second.nodes()).all(is_alone)
}
