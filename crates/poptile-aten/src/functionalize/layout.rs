//! Whether PyTorch makes an op's result an alias of its operand, and with which strides.

use poptile_graph::{Attribute, Node, Result, TensorType, ViewOp, row_major_strides};

use crate::ops::{Aliasing, Sketch};
use crate::strides::{is_contiguous, is_ordered, reshaped};
use crate::{AtenGraph, AtenOp};

/// A tensor's strides, if they are certain.
pub(super) type Strides = Option<Vec<usize>>;

/// What a result is to the op's first argument.
#[derive(Clone, Copy)]
pub(super) enum Relation {
    Alias,
    Separate,
    /// One or the other, depending on strides that are not known.
    Either,
}

pub(super) fn row_major(ty: &TensorType) -> Strides {
    Some(row_major_strides(&ty.shape))
}

/// The relation and the strides of each result of `node`, whose operands have these strides.
pub(super) fn relations(
    graph: &AtenGraph,
    node: &Node<AtenOp>,
    strides: &[Option<&[usize]>],
) -> Result<Vec<(Relation, Strides)>> {
    let (op, operands, results) =
        (&node.op, graph.types(&node.operands), graph.types(&node.results));
    let is_ordered_at = |at: usize| strides[at].is_some_and(|s| is_ordered(&operands[at].shape, s));
    let format = match op.value("memory_format") {
        Some(Attribute::String(format)) => Some(format.as_str()),
        _ => None,
    };
    let separate = |result: &TensorType| {
        let is_row_major = match (format, op.aliasing()) {
            _ if result.rank() <= 1 => true,
            (Some(format), _) => format == "contiguous_format",
            (None, Aliasing::Constant | Aliasing::RowMajor | Aliasing::Contiguous) => true,
            (None, Aliasing::AnyLayout) => false,
            (None, _) => (0..operands.len()).all(is_ordered_at),
        };
        (Relation::Separate, row_major(result).filter(|_| is_row_major))
    };
    let Some(subject) = op.subject().filter(|_| op.aliasing().may_alias()) else {
        return Ok(results.into_iter().map(separate).collect());
    };

    let (from, known) = (operands[subject], strides[subject]);
    if op.aliasing() == Aliasing::View {
        let sketch = Sketch::of(op, &operands)?;
        let view = |result| {
            let steps = sketch.view_steps(result)?;
            let step =
                |strides: Vec<usize>, (step, shape): &(_, Vec<_>)| after(step, shape, &strides);
            Ok((
                Relation::Alias,
                known.and_then(|known| steps.iter().try_fold(known.to_vec(), step)),
            ))
        };
        return (0..results.len()).map(view).collect();
    }
    let to = results[0];
    let same = (Relation::Alias, known.map(<[usize]>::to_vec));
    let wants_row_major = format.is_none_or(|format| format == "contiguous_format");
    Ok(vec![match (op.aliasing(), known) {
        (Aliasing::Reshape, Some(known)) => match reshaped(&from.shape, known, &to.shape) {
            _ if from.shape == to.shape => same,
            Some(strides) => (Relation::Alias, Some(strides)),
            None => (Relation::Separate, row_major(to)),
        },
        (Aliasing::Reshape, None) if only_splits(&from.shape, &to.shape) => same,
        (Aliasing::Contiguous, Some(known)) if wants_row_major => {
            if is_contiguous(&from.shape, known) { same } else { separate(to) }
        }
        (Aliasing::Contiguous, None) if wants_row_major && !could_be_channels_last(to) => {
            (Relation::Either, row_major(to))
        }
        (Aliasing::Convert, _)
            if from.dtype != to.dtype || op.value("copy") == Some(&true.into()) =>
        {
            separate(to)
        }
        // Only devices other than the host are recorded, and the operand may be on that one or not.
        (Aliasing::Convert, _) if op.value("device").is_some() => (Relation::Either, None),
        (Aliasing::Convert, _) if format.is_none() => same,
        (Aliasing::Convert, _) if wants_row_major && is_ordered_at(subject) => same,
        _ => (Relation::Either, None),
    }])
}

/// The strides of a view of a tensor with this shape and these strides.
fn after(step: &ViewOp, shape: &[usize], strides: &[usize]) -> Strides {
    match step {
        ViewOp::Reshape(new) => reshaped(shape, strides, new),
        ViewOp::Transpose(permutation) => Some(permutation.iter().map(|&a| strides[a]).collect()),
        ViewOp::Slice(ranges) => strides
            .iter()
            .zip(ranges)
            .map(|(stride, range)| stride.checked_mul(range.step))
            .collect(),
        ViewOp::Broadcast(new) => {
            let added = new.len() - shape.len();
            let kept = |axis: usize| axis.checked_sub(added).filter(|&old| shape[old] == new[axis]);
            Some((0..new.len()).map(|axis| kept(axis).map_or(0, |old| strides[old])).collect())
        }
        ViewOp::Reverse(_) => None,
    }
}

/// Whether the reshape joins no axes, and so is a view whatever the strides.
fn only_splits(from: &[usize], to: &[usize]) -> bool {
    // With equal strides, no two axes form a run.
    reshaped(from, &vec![1; from.len()], to).is_some()
}

/// Whether a contiguous tensor of this type may count as channels-last too, which a convolution
/// would then pass on.
fn could_be_channels_last(ty: &TensorType) -> bool {
    ty.rank() >= 4 && (ty.shape[1] == 1 || ty.shape[2..].iter().all(|&size| size == 1))
}
