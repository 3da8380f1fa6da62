//! How a slice of one operand of a core op relates to slices of the others, and of its result.

use poptile_graph::{Range, ValueId, ViewOp, row_major_strides};

use poptile_ir::{CoreOp, Graph, Node, Op, ReduceOp};

/// How a value is dealt out to some number of slices: along `axis`, `run` positions to each in
/// turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Slicing {
    pub axis: usize,
    pub run: usize,
}

/// What one slice of a node gives.
#[derive(Clone, Copy, Debug)]
pub(super) enum Part {
    Slice(Slicing),
    /// A whole result, to be combined with those of the other slices.
    Partial(ReduceOp),
}

/// A node that runs in slices.
#[derive(Clone, Debug)]
pub(super) struct Sliced {
    /// An operand without a cut is read whole.
    pub operands: Vec<Option<Slicing>>,
    pub result: Part,
}

/// Stands for the result among the positions of operands.
const RESULT: usize = usize::MAX;

/// As in an einsum, the axes of a node that share a label run together. One without a label cannot
/// be cut.
pub(crate) type Labels = Vec<Option<usize>>;

/// The node in `count` slices, if the operand at `position` has this cut.
pub(super) fn forward(
    graph: &Graph,
    node: &Node,
    position: usize,
    cut: Slicing,
    count: usize,
) -> Option<Sliced> {
    if has_empty_value(graph, node) {
        return None;
    }
    if let Op::Core(CoreOp::View(ViewOp::Reshape(to))) = &node.op {
        let result = reshaped(&graph.ty(node.operands[0]).shape, cut, count, to)?;
        return Some(Sliced { operands: vec![Some(cut)], result: Part::Slice(result) });
    }
    if let Some(sliced) = by_groups(graph, node, position, cut, count) {
        return Some(sliced);
    }
    let (operands, result) = axis_labels(graph, node)?;
    let sliced = along(node, &operands, &result, operands[position][cut.axis]?, cut.run)?;
    // The channels of a grouped convolution must be dealt out evenly within each group.
    let is_even = |(&value, cut): (&ValueId, &Option<Slicing>)| {
        cut.is_none_or(|cut| graph.ty(value).shape[cut.axis].is_multiple_of(cut.run * count))
    };
    node.operands.iter().zip(&sliced.operands).all(is_even).then_some(sliced)
}

/// The node in `count` slices, if its result has this cut.
pub(super) fn backward(graph: &Graph, node: &Node, cut: Slicing, count: usize) -> Option<Sliced> {
    if has_empty_value(graph, node) {
        return None;
    }
    if let Op::Core(CoreOp::View(ViewOp::Reshape(from))) = &node.op {
        let operand = reshaped(from, cut, count, &graph.ty(node.operands[0]).shape)?;
        return Some(Sliced { operands: vec![Some(operand)], result: Part::Slice(cut) });
    }
    if let Some(sliced) = by_groups(graph, node, RESULT, cut, count) {
        return Some(sliced);
    }
    let (operands, result) = axis_labels(graph, node)?;
    along(node, &operands, &result, result[cut.axis]?, cut.run)
}

fn has_empty_value(graph: &Graph, node: &Node) -> bool {
    node.operands.iter().chain(&node.results).any(|&value| graph.ty(value).elements() == 0)
}

/// The op that gives one slice, of this `shape`, of a result whose `axis` has the size `whole`.
pub(super) fn narrowed(op: &Op, axis: usize, whole: usize, shape: &[usize]) -> Op {
    let Op::Core(mut op) = op.clone() else { return op.clone() };
    match &mut op {
        CoreOp::View(ViewOp::Reshape(to) | ViewOp::Broadcast(to)) => *to = shape.to_vec(),
        CoreOp::View(ViewOp::Slice(ranges)) | CoreOp::UpdateSlice { ranges } => {
            ranges[axis] = Range::dense(0, shape[axis]);
        }
        CoreOp::Convolve { groups, .. } if axis == 1 => *groups = shape[1] / (whole / *groups),
        _ => {}
    }
    op.into()
}

/// A convolution whose slices have whole groups, if `cut` deals those out. It is the cut of the
/// operand at `position`, or of the [`RESULT`].
fn by_groups(
    graph: &Graph,
    node: &Node,
    position: usize,
    cut: Slicing,
    count: usize,
) -> Option<Sliced> {
    let Op::Core(CoreOp::Convolve { groups, .. }) = node.op else { return None };
    let filters = &graph.ty(node.operands[1]).shape;
    let (inputs, outputs) = (filters[1], filters[0] / groups);
    let one_group =
        [(1, inputs), (0, outputs), (1, outputs)].map(|(axis, run)| Slicing { axis, run });
    let given = one_group[position.min(2)];
    let together = cut.run.checked_div(given.run)?;
    let [x, w, result] = one_group.map(|it| Slicing { run: it.run * together, ..it });
    let is_whole =
        cut == [x, w, result][position.min(2)] && groups.is_multiple_of(together * count);
    let operands = [Some(x), Some(w), None][..node.operands.len()].to_vec();
    is_whole.then_some(Sliced { operands, result: Part::Slice(result) })
}

fn along(
    node: &Node,
    operands: &[Labels],
    result: &Labels,
    label: usize,
    run: usize,
) -> Option<Sliced> {
    let cut = |labels: &Labels| {
        Some(Slicing { axis: labels.iter().position(|&l| l == Some(label))?, run })
    };
    let result = match (cut(result), &node.op) {
        (Some(cut), _) => Part::Slice(cut),
        (None, Op::Core(CoreOp::Reduce { op, .. } | CoreOp::Scatter { op, .. })) => {
            Part::Partial(*op)
        }
        (None, Op::Core(CoreOp::Dot | CoreOp::Convolve { .. })) => Part::Partial(ReduceOp::Sum),
        (None, _) => return None,
    };
    Some(Sliced { operands: operands.iter().map(cut).collect(), result })
}

/// The cut of shape `to` that deals out the same row-major positions.
fn reshaped(from: &[usize], cut: Slicing, count: usize, to: &[usize]) -> Option<Slicing> {
    let (stride, strides) = (row_major_strides(from)[cut.axis] * cut.run, row_major_strides(to));
    let holds = |&axis: &usize| {
        stride.is_multiple_of(strides[axis])
            && (strides[axis] * to[axis]).is_multiple_of(stride * count)
    };
    (0..to.len()).find(holds).map(|axis| Slicing { axis, run: stride / strides[axis] })
}

/// The [`Labels`] of each operand, and of the result.
pub(crate) fn axis_labels(graph: &Graph, node: &Node) -> Option<(Vec<Labels>, Labels)> {
    let Op::Core(op) = &node.op else { return None };
    let shape = |value: ValueId| &graph.ty(value).shape;
    let result = shape(node.results[0]);
    let where_true = |is_free: &dyn Fn(usize) -> bool| -> Labels {
        (0..result.len()).map(|axis| is_free(axis).then_some(axis)).collect()
    };
    let all = || where_true(&|_| true);
    let alike = |is_free: &dyn Fn(usize) -> bool| {
        (vec![where_true(is_free); node.operands.len()], where_true(is_free))
    };
    let named = |labels: &[usize]| labels.iter().copied().map(Some).collect::<Labels>();
    let first = node.operands.first().map_or(&result[..], |&value| shape(value));
    Some(match op {
        CoreOp::Elementwise(_) | CoreOp::Map(_) | CoreOp::View(ViewOp::Broadcast(_)) => {
            let operand = |&value: &ValueId| {
                let axes = (result.len() - shape(value).len()..).zip(shape(value));
                axes.map(|(axis, &size)| (size == result[axis]).then_some(axis)).collect()
            };
            (node.operands.iter().map(operand).collect(), all())
        }
        CoreOp::Reduce { axes, .. } => (vec![all()], where_true(&|axis| !axes.contains(&axis))),
        CoreOp::Dot => (
            vec![named(&[0, 1, 3]), named(&[0, 3, 2]), Vec::new()][..node.operands.len()].to_vec(),
            all(),
        ),
        CoreOp::Convolve { .. } => {
            // The gradient of a convolution's filters has the batch as its input channels.
            let batch = where_true(&|axis| axis == 0);
            let mut operands = [batch.clone(), where_true(&|_| false), Vec::new()];
            operands[..2].iter_mut().for_each(|labels| labels[1] = Some(result.len()));
            (operands[..node.operands.len()].to_vec(), batch)
        }
        CoreOp::Lookup => (vec![vec![Some(0), None, Some(2)], named(&[0, 1])], all()),
        CoreOp::Scatter { .. } => {
            (vec![named(&[0, 1, 2]), named(&[0, 1])], where_true(&|axis| axis != 1))
        }
        CoreOp::View(ViewOp::Transpose(order)) => (vec![all()], named(order)),
        CoreOp::ReduceWindow { window, .. } => alike(&|axis| axis + window.rank() < result.len()),
        CoreOp::Scan { axis, .. } | CoreOp::Sort { axis } | CoreOp::Concat { axis } => {
            alike(&|other| other != *axis)
        }
        CoreOp::View(ViewOp::Reverse(axes)) => alike(&|axis| !axes.contains(&axis)),
        CoreOp::UpdateSlice { ranges } => alike(&|axis| ranges[axis].size == result[axis]),
        CoreOp::View(ViewOp::Slice(_)) | CoreOp::Pad { .. } | CoreOp::Iota { .. } => {
            alike(&|axis| first[axis] == result[axis])
        }
        CoreOp::View(ViewOp::Reshape(_)) | CoreOp::Checkpoint => return None,
    })
}
