//! How the pieces of one operand of an op relate to those of the others, and of its result.

use poptile_graph::{Range, ValueId, ViewOp, row_major_strides};
use poptile_ir::{ChipOp, Collective, CoreOp, Graph, Node, Op, ReduceOp};
use poptile_passes::Pieces;

use crate::arrange::{Labels, axis_labels};

/// An op that runs once for each piece.
#[derive(Clone, Debug)]
pub(super) struct SplitOp {
    /// An operand without pieces is read whole.
    pub operands: Vec<Option<Pieces>>,
    pub result: Part,
}

/// What each run gives.
#[derive(Clone, Debug)]
pub(super) enum Part {
    Piece(Pieces),
    /// A whole result, to be combined with those of the other runs.
    Partial(ReduceOp),
}

/// One of the values of a node.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Operand(usize),
    Result,
}

/// How `node` runs if the value on this `side` of it is in these `pieces`.
pub(super) fn split(graph: &Graph, node: &Node, side: Side, pieces: &Pieces) -> Option<SplitOp> {
    let shape = |value: ValueId| &graph.ty(value).shape[..];
    let (&[result], &first) = (&node.results[..], node.operands.first()?) else { return None };
    let all = || node.operands.iter().copied().chain([result]);
    if all().any(|value| shape(value).contains(&0)) {
        return None;
    }
    let split = match &node.op {
        Op::Core(CoreOp::View(ViewOp::Reshape(_)) | CoreOp::Checkpoint)
        | Op::Chip(ChipOp::Collective {
            op: Collective::AllReduce | Collective::FromFirst, ..
        }) => {
            let (operand, result) = match side {
                Side::Result => (reshaped(pieces, shape(result), shape(first))?, pieces.clone()),
                _ => (pieces.clone(), reshaped(pieces, shape(first), shape(result))?),
            };
            SplitOp { operands: vec![Some(operand)], result: Part::Piece(result) }
        }
        Op::Core(op) => (by_channels(graph, node, op, side, pieces))
            .or_else(|| by_labels(graph, node, op, side, pieces))?,
        _ => return None,
    };
    let of_result = if let Part::Piece(pieces) = &split.result { Some(pieces) } else { None };
    let suits = (split.operands.iter().map(Option::as_ref).chain([of_result]).zip(all()))
        .all(|(pieces, value)| pieces.is_none_or(|it| it.suit(shape(value))));
    suits.then_some(split)
}

/// The op that gives one piece of `result`, which has this `shape` as a whole.
pub(super) fn narrowed(op: &Op, result: &Pieces, piece: usize, shape: &[usize]) -> Op {
    let Op::Core(mut op) = op.clone() else { return op.clone() };
    let (axis, share) = (result.axis, |size: usize| size / result.period() * result.length(piece));
    match &mut op {
        CoreOp::View(ViewOp::Reshape(to) | ViewOp::Broadcast(to)) => *to = result.shape(to, piece),
        CoreOp::View(ViewOp::Slice(ranges)) | CoreOp::UpdateSlice { ranges } => {
            ranges[axis] = Range::dense(share(ranges[axis].start), share(ranges[axis].size));
        }
        CoreOp::Pad { pads, .. } => {
            if let Some(at) = (axis + pads.0.len()).checked_sub(shape.len()) {
                pads.0[at] = pads.0[at].map(share);
            }
        }
        CoreOp::Convolve { groups: groups @ 2.., .. } if axis == 1 => {
            *groups = share(shape[1]) / (shape[1] / *groups);
        }
        CoreOp::Scatter { rows, .. } if axis == 1 => *rows = share(*rows),
        _ => {}
    }
    op.into()
}

/// The pieces of shape `to` that have the same row-major positions.
fn reshaped(pieces: &Pieces, from: &[usize], to: &[usize]) -> Option<Pieces> {
    let (stride, strides) = (row_major_strides(from)[pieces.axis], row_major_strides(to));
    let holds = |&axis: &usize| {
        pieces.edges.iter().all(|edge| (edge * stride).is_multiple_of(strides[axis]))
            && (strides[axis] * to[axis]).is_multiple_of(pieces.period() * stride)
    };
    let axis = (0..to.len()).find(holds)?;
    let edges = pieces.edges.iter().map(|edge| edge * stride / strides[axis]).collect();
    Some(Pieces { axis, edges })
}

/// A convolution that is split by its output channels, with whole groups in each piece.
fn by_channels(
    graph: &Graph,
    node: &Node,
    op: &CoreOp,
    side: Side,
    pieces: &Pieces,
) -> Option<SplitOp> {
    let CoreOp::Convolve { groups, .. } = *op else { return None };
    let filters = &graph.ty(node.operands[1]).shape;
    let (inputs, outputs) = (filters[1], if groups > 1 { filters[0] / groups } else { 1 });
    let unit = match (side, pieces.axis) {
        (Side::Operand(0), 1) if groups > 1 => inputs,
        (Side::Operand(1), 0) | (Side::Result, 1) => outputs,
        _ => return None,
    };
    let scaled = |axis, to: usize| Pieces {
        axis,
        edges: pieces.edges.iter().map(|edge| edge / unit * to).collect(),
    };
    let operands = [(groups > 1).then(|| scaled(1, inputs)), Some(scaled(0, outputs)), None];
    pieces.edges.iter().all(|edge| edge.is_multiple_of(unit)).then(|| SplitOp {
        operands: operands[..node.operands.len()].to_vec(),
        result: Part::Piece(scaled(1, outputs)),
    })
}

/// The split of all the axes that run together with the one of `pieces`.
fn by_labels(
    graph: &Graph,
    node: &Node,
    op: &CoreOp,
    side: Side,
    pieces: &Pieces,
) -> Option<SplitOp> {
    let (mut operands, mut result) = axis_labels(graph, node)?;
    let (axis, period, rank) = (pieces.axis, pieces.period(), result.len());
    let is_whole = |size: usize| size.is_multiple_of(period);
    // An op that moves data along the axis keeps each element in its piece if it moves whole periods.
    let keeps_pieces = match op {
        CoreOp::View(ViewOp::Slice(ranges)) | CoreOp::UpdateSlice { ranges } => {
            ranges[axis].step == 1 && is_whole(ranges[axis].start)
        }
        CoreOp::Pad { pads, .. } => {
            let at = (axis + pads.0.len()).checked_sub(rank);
            at.is_none_or(|at| pads.0[at].into_iter().all(is_whole))
        }
        CoreOp::Concat { .. } => true,
        _ => false,
    };
    if keeps_pieces {
        operands.iter_mut().chain([&mut result]).for_each(|labels| labels[axis] = Some(axis));
    }
    // Each piece of a table's rows serves the indices that fall within it.
    match op {
        CoreOp::Lookup if side == Side::Operand(0) && axis == 1 => {
            let table = graph.ty(node.operands[0]);
            let can_add = table.dtype != poptile_graph::DType::Bool && table.shape[1] == period;
            operands[0][1] = can_add.then_some(rank);
        }
        CoreOp::Scatter { rows, .. } if side == Side::Result && *rows == period => {
            result[1] = Some(rank);
        }
        CoreOp::Convolve { groups: 2.., .. } if axis != 0 => return None,
        _ => {}
    }
    let label = match side {
        Side::Operand(position) => operands[position][axis]?,
        Side::Result => result[axis]?,
    };
    let cut = |labels: &Labels| {
        let axis = labels.iter().position(|&it| it == Some(label))?;
        Some(Pieces { axis, edges: pieces.edges.clone() })
    };
    let result = match (cut(&result), op) {
        (Some(pieces), _) => Part::Piece(pieces),
        (None, CoreOp::Reduce { op: ReduceOp::Merge, .. }) => return None,
        (None, CoreOp::Reduce { op, .. } | CoreOp::Scatter { op, .. }) => Part::Partial(*op),
        (None, CoreOp::Dot | CoreOp::Convolve { .. } | CoreOp::Lookup) => {
            Part::Partial(ReduceOp::Sum)
        }
        (None, _) => return None,
    };
    Some(SplitOp { operands: operands.iter().map(cut).collect(), result })
}
