//! Whether PyTorch makes an op's result an alias of an operand, and with which strides.

use poptile_graph::{
    Attribute, Error, FromAttribute, Node, Range, Result, TensorType, ViewOp, ordered_strides,
};

use crate::ops::{Aliasing, Sketch};
use crate::strides::{Geometry, reshaped};
use crate::{AtenGraph, AtenOp};

/// Where a tensor lies within the whole that it is a view of, if that is certain.
pub(super) type Layout = Option<Geometry>;

/// What a result is to the node's operands.
#[derive(Clone, Copy)]
pub(super) enum Relation {
    /// An alias of the operand at this position.
    Alias(usize),
    Separate,
    /// One or the other, or an alias that cannot be followed.
    Either(usize),
    /// Perhaps an alias of any of them.
    Any,
}

pub(super) fn row_major(ty: &TensorType) -> Layout {
    Some(Geometry::row_major(&ty.shape))
}

/// The relation and the layout of each result of `node`, whose operands have these layouts.
pub(super) fn relations(
    graph: &AtenGraph,
    node: &Node<AtenOp>,
    layouts: &[Option<&Geometry>],
) -> Result<Vec<(Relation, Layout)>> {
    if node.op.counted.is_none() {
        return by_strides(graph, node, layouts);
    }
    // Strides vary with the counts. A slice of one row is contiguous, where that of two is not.
    let found = by_strides(graph, node, &vec![None; layouts.len()])?;
    Ok(found.into_iter().map(|(relation, _)| (relation, None)).collect())
}

fn by_strides(
    graph: &AtenGraph,
    node: &Node<AtenOp>,
    layouts: &[Option<&Geometry>],
) -> Result<Vec<(Relation, Layout)>> {
    let (op, operands, results) =
        (&node.op, graph.types(&node.operands), graph.types(&node.results));
    let separate = |result: &TensorType| (Relation::Separate, of_new(op, result, layouts));
    if !op.aliasing().may_alias() || operands.is_empty() {
        return Ok(results.into_iter().map(separate).collect());
    }
    let subject = op.subject().unwrap_or(0);
    let (from, known) = (operands[subject], layouts[subject]);
    let (alias, either) = (Relation::Alias(subject), Relation::Either(subject));
    match op.aliasing() {
        Aliasing::AnyOf => return Ok(vec![(Relation::Any, None)]),
        Aliasing::Picked => return Ok(vec![(alias, None)]),
        _ => {}
    }
    if op.counted.is_some() && !matches!(op.aliasing(), Aliasing::Convert | Aliasing::MaybeSame) {
        // The masked form of a view may move elements past padding, or leave padding out.
        let sketch = Sketch::of(op, &operands)?;
        let is_view = |result| {
            let cuts = |(step, _): &(ViewOp, _)| matches!(step, ViewOp::Slice(_));
            let steps = sketch.view_steps(result);
            steps.is_some_and(|(_, steps)| !steps.iter().skip(1).any(cuts))
                && (op.aliasing() == Aliasing::View
                    || from.elements() == results[result].elements())
        };
        if !(0..results.len()).all(is_view) || op.is_told_by_strides() {
            let relation = if op.subject().is_some() { either } else { Relation::Any };
            return Ok(vec![(relation, None); results.len()]);
        }
    }
    if op.restride(&Geometry::row_major(&from.shape))?.is_some() {
        return Ok(vec![(alias, known.map_or(Ok(None), |known| op.restride(known))?)]);
    }
    if matches!(op.aliasing(), Aliasing::View | Aliasing::Reinterpret) {
        let sketch = Sketch::of(op, &operands)?;
        let view = |result| match sketch.view_steps(result) {
            Some((operand, steps)) => {
                let step = |layout, (step, _): &(_, _)| after(step, layout);
                let layout = layouts[operand].and_then(|l| steps.iter().try_fold(l.clone(), step));
                Ok((Relation::Alias(operand), layout))
            }
            None if op.aliasing() == Aliasing::Reinterpret => Ok((either, None)),
            None => Err(Error::internal("the rule of a view op computes something")),
        };
        return (0..results.len()).map(view).collect();
    }

    let (to, format) = (results[0], memory_format(op));
    let same = (alias, known.cloned());
    let reshape = |known: &Geometry| after(&ViewOp::Reshape(to.shape.clone()), known.clone());
    let wants_row_major = format.is_none_or(|format| format == "contiguous_format");
    Ok(vec![match (op.aliasing(), known) {
        (Aliasing::Retype, _) => (alias, known.and_then(|known| retyped(known, from, to))),
        (Aliasing::Reshape, _) if from.shape == to.shape => same,
        (Aliasing::Reshape, Some(known)) => match reshape(known) {
            None => (Relation::Separate, row_major(to)),
            layout => (alias, layout),
        },
        (Aliasing::Reshape, None) if only_splits(&from.shape, &to.shape) => same,
        (Aliasing::Contiguous, Some(known)) if wants_row_major => match known.is_contiguous() {
            true if from.shape == to.shape => same,
            true => (alias, reshape(known)),
            false => separate(to),
        },
        (Aliasing::Contiguous, None) if wants_row_major && !could_be_channels_last(to) => {
            (either, row_major(to))
        }
        (Aliasing::Contiguous, Some(known)) if !could_be_channels_last(to) => {
            match of_new(op, to, layouts) {
                Some(wanted) if known.has_strides_of(&wanted) => same,
                Some(wanted) if to.elements() > 0 => (Relation::Separate, Some(wanted)),
                _ => (either, None),
            }
        }
        (Aliasing::Einsum, _) => separate(to),
        (Aliasing::MaybeSame, _) if from != to => separate(to),
        (Aliasing::Convert, _)
            if from.dtype != to.dtype || op.value("copy") == Some(&true.into()) =>
        {
            separate(to)
        }
        // Only devices other than the host are recorded, and the operand may be on that one or not.
        (Aliasing::Convert, _) if op.value("device").is_some() => (either, None),
        (Aliasing::Convert, _) if format.is_none() => same,
        (Aliasing::Convert, Some(known)) if wants_row_major && known.is_ordered() => same,
        _ => (either, None),
    }])
}

/// The layout of a result in new memory.
fn of_new(op: &AtenOp, result: &TensorType, operands: &[Option<&Geometry>]) -> Layout {
    let (shape, rank) = (&result.shape, result.rank());
    let with = |strides| Some(Geometry { shape: shape.clone(), strides, offset: 0 });
    let list = |name| op.value(name).and_then(Vec::<usize>::from_attribute);
    let dense = op.subject().and_then(|at| operands[at]);
    let dense = dense.filter(|subject| subject.shape == *shape && subject.is_dense());
    match (op.aliasing(), memory_format(op)) {
        (Aliasing::Chosen, _) => with(
            list("stride").or_else(|| Some(ordered_strides(shape, &list("physical_layout")?)))?,
        ),
        (Aliasing::Scatter | Aliasing::MemoryScatter, _) => with(dense?.strides.clone()),
        _ if rank <= 1 => row_major(result),
        (_, Some("contiguous_format")) => row_major(result),
        (_, Some(_)) if rank >= 4 => with(ordered_strides(
            shape,
            &[0].into_iter().chain(2..rank).chain([1]).collect::<Vec<_>>(),
        )),
        (_, Some(_)) | (Aliasing::AnyLayout | Aliasing::Einsum, _) => None,
        (
            Aliasing::Constant | Aliasing::RowMajor | Aliasing::Contiguous | Aliasing::MemoryCopy,
            _,
        ) => row_major(result),
        // An op that takes a memory format preserves its operand's by default.
        _ if dense.is_some() && op.overload.schema.position("memory_format").is_some() => {
            with(dense?.strides.clone())
        }
        _ => row_major(result)
            .filter(|_| operands.iter().all(|l| l.is_some_and(Geometry::is_ordered))),
    }
}

fn memory_format(op: &AtenOp) -> Option<&str> {
    if let Attribute::String(format) = op.value("memory_format")? { Some(format) } else { None }
}

/// The layout of a view of a tensor that has this one.
fn after(step: &ViewOp, layout: Geometry) -> Layout {
    let Geometry { shape: old, strides, mut offset } = layout;
    let shape = step.infer(&old).ok()?;
    let strides = match step {
        ViewOp::Reshape(_) => reshaped(&old, &strides, &shape)?,
        ViewOp::Transpose(permutation) => permutation.iter().map(|&a| strides[a]).collect(),
        ViewOp::Slice(ranges) => {
            let cut = |(stride, range): (&usize, &Range)| {
                offset = offset.checked_add(stride.checked_mul(range.start)?)?;
                stride.checked_mul(range.step)
            };
            strides.iter().zip(ranges).map(cut).collect::<Option<_>>()?
        }
        ViewOp::Broadcast(_) => {
            let added = shape.len() - old.len();
            let kept = |axis: usize| axis.checked_sub(added).filter(|&at| old[at] == shape[axis]);
            (0..shape.len()).map(|axis| kept(axis).map_or(0, |at| strides[at])).collect()
        }
        ViewOp::Reverse(_) => return None,
    };
    Some(Geometry { shape, strides, offset })
}

/// The same bytes, counted in elements of another size.
fn retyped(layout: &Geometry, from: &TensorType, to: &TensorType) -> Layout {
    let (old, new) = (from.dtype.size(), to.dtype.size());
    let scaled = |count: &usize| Some(count.checked_mul(old)? / new);
    let mut strides = layout.strides.iter().map(scaled).collect::<Option<Vec<_>>>()?;
    if old != new {
        *strides.last_mut()? = 1;
    }
    Some(Geometry { shape: to.shape.clone(), strides, offset: scaled(&layout.offset)? })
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
