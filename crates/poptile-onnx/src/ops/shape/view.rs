//! The same elements in another shape or order.

use poptile_graph::{DType, Result, ValueId, broadcast_shapes, ensure, invalid};
use poptile_ir::Builder;

use crate::ops::axes::{axes, axis};
use crate::ops::{Args, Entry, general, op};

pub(super) const OPS: &[Entry] = &[
    general("Identity", 1, |_, a| Ok(vec![a.value(0)])),
    // An optional value is refused, so the input is a tensor or is left out.
    op("OptionalGetElement", 18, |_, a| a.input(0)),
    op("OptionalHasElement", 18, |b, a| b.scalar(a.optional(0).is_some(), DType::Bool)),
    op("Reshape", 5, reshape),
    op("Flatten", 1, flatten),
    op("Squeeze", 1, squeeze),
    op("Unsqueeze", 1, unsqueeze),
    op("Transpose", 1, transpose),
    op("Expand", 8, |b, a| {
        let (x, shape): (_, Vec<usize>) = (a.input(0)?, a.known(b, 1)?);
        b.broadcast(x, &broadcast_shapes(&b.shape(x), &shape)?)
    }),
    op("DepthToSpace", 1, depth_to_space),
    op("SpaceToDepth", 1, space_to_depth),
];

/// A size of -1 is inferred. One of 0 is the input's own, unless zeros are allowed.
fn reshape(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, given): (_, Vec<i64>) = (a.input(0)?, a.known(b, 1)?);
    let allows_zero = a.or("allowzero", false)?;
    let wrong = || invalid!("cannot reshape {} to {given:?}", b.ty(x));
    let inferred = given.iter().position(|&size| size == -1);
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if !allows_zero => b.ty(x).shape.get(axis).copied(),
        _ if inferred == Some(axis) => Some(1),
        _ => usize::try_from(size).ok(),
    };
    let mut shape: Vec<_> =
        given.iter().enumerate().map(size).collect::<Option<_>>().ok_or_else(wrong)?;
    if let Some(axis) = inferred {
        let others = shape.iter().fold(1, |product, &size| size.saturating_mul(product));
        shape[axis] = b.ty(x).elements().checked_div(others).ok_or_else(wrong)?;
    }
    b.reshape(x, &shape)
}

/// The matrix whose columns are the axes of `x` from `axis` on.
pub(in crate::ops) fn flattened(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let shape = b.shape(x);
    b.reshape(x, &[shape[..axis].iter().product(), shape[axis..].iter().product()])
}

fn flatten(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, given) = (a.input(0)?, a.or("axis", 1)?);
    let rank = b.ty(x).rank();
    flattened(b, x, if given == rank as i64 { rank } else { axis(given, rank)? })
}

fn squeeze(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let shape = b.shape(x);
    let dropped = match a.moved::<Vec<i64>>(b, "axes", 1, 13)? {
        Some(given) => axes(&given, shape.len())?,
        None => (0..shape.len()).filter(|&axis| shape[axis] == 1).collect(),
    };
    if let Some(axis) = dropped.iter().find(|&&axis| shape[axis] != 1) {
        return Err(invalid!("axis {axis} of {} does not have size 1", b.ty(x)));
    }
    let kept = (0..shape.len()).filter(|axis| !dropped.contains(axis));
    b.reshape(x, &kept.map(|axis| shape[axis]).collect::<Vec<_>>())
}

fn unsqueeze(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let given: Vec<i64> =
        a.moved(b, "axes", 1, 13)?.ok_or_else(|| invalid!("no axes are given"))?;
    let mut shape = b.shape(x);
    let mut added = axes(&given, shape.len() + given.len())?;
    added.sort_unstable();
    added.into_iter().for_each(|axis| shape.insert(axis, 1));
    b.reshape(x, &shape)
}

fn transpose(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let x = a.input(0)?;
    let order: Vec<usize> = a.or("perm", (0..b.ty(x).rank()).rev().collect())?;
    b.transpose(x, &order)
}

/// An image, its sizes, the side of a block, and whether a block's channels are adjacent.
fn blocks(b: &Builder, a: &Args) -> Result<(ValueId, [usize; 4], usize, bool)> {
    let (x, side) = (a.input(0)?, a.attribute("blocksize")?);
    let sizes = b.shape(x).try_into().map_err(|_| invalid!("{} must have 4 axes", b.ty(x)))?;
    ensure!((1..1 << 15).contains(&side), "the blocks cannot have the size {side}");
    Ok((x, sizes, side, a.choice("mode", &[("DCR", false), ("CRD", true)])?))
}

fn depth_to_space(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, [n, depth, h, w], side, are_adjacent) = blocks(b, a)?;
    let c = depth / (side * side);
    let (split, order) = match are_adjacent {
        true => ([n, c, side, side, h, w], [0, 1, 4, 2, 5, 3]),
        false => ([n, side, side, c, h, w], [0, 3, 4, 1, 5, 2]),
    };
    let split = b.reshape(x, &split)?;
    let moved = b.transpose(split, &order)?;
    b.reshape(moved, &[n, c, h * side, w * side])
}

fn space_to_depth(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, [n, c, height, width], side, are_adjacent) = blocks(b, a)?;
    let (h, w) = (height / side, width / side);
    let split = b.reshape(x, &[n, c, h, side, w, side])?;
    let moved =
        b.transpose(split, if are_adjacent { &[0, 1, 3, 5, 2, 4] } else { &[0, 3, 5, 1, 2, 4] })?;
    b.reshape(moved, &[n, c * side * side, h, w])
}
