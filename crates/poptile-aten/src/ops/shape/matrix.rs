//! Triangles, diagonals and blocks.

use poptile_graph::{Result, TensorType, ValueId, ensure, invalid};
use poptile_ir::{BinaryOp, Builder};

use super::assembly::{diagonal_mask, in_common_dtype};
use super::restride::{diagonal, diagonal_of};
use super::strided::concat;
use super::view::at_least;
use super::{padding, strided};
use crate::ops::Aliasing::RowMajor;
use crate::ops::{Args, Entry, op};
use crate::strides::Geometry;

pub(crate) const OPS: &[Entry] = &[
    op("tril(Tensor self, int diagonal=0)", |b, a| triangle(b, a, BinaryOp::LessOrEqual)),
    op("triu(Tensor self, int diagonal=0)", |b, a| triangle(b, a, BinaryOp::GreaterOrEqual)),
    op("diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1)", |b, a| {
        let rank = b.ty(a.this()?).rank() + 1;
        embed(b, a.this()?, [a.axis("dim1", rank)?, a.axis("dim2", rank)?], a.get("offset")?)
    })
    .with(RowMajor),
    op("diag(Tensor self, int diagonal=0)", |b, a| {
        let (x, above) = (a.this()?, a.get("diagonal")?);
        let shape = b.shape(x);
        ensure!(matches!(shape.len(), 1 | 2), "{} is neither a vector nor a matrix", b.ty(x));
        if shape.len() == 1 {
            return embed(b, x, [0, 1], above);
        }
        strided::read(b, x, &diagonal_of(Geometry::row_major(&shape), [0, 1], above)?)
    })
    .with(RowMajor),
    op("diagflat(Tensor self, int offset=0)", |b, a| {
        let flat = b.reshape(a.this()?, &[b.ty(a.this()?).elements()])?;
        embed(b, flat, [0, 1], a.get("offset")?)
    })
    .with(RowMajor),
    op(
        "diagonal_backward(Tensor grad_output, int[] input_sizes, int offset, int dim1, int dim2)",
        |b, a| {
            let (x, shape) = (a.this()?, a.get::<Vec<usize>>("input_sizes")?);
            let zeros = b.full(0, &TensorType::new(b.dtype(x), shape.clone()))?;
            strided::write(b, zeros, &diagonal(a, Geometry::row_major(&shape))?, x)
        },
    )
    .with(RowMajor),
    // PyTorch has only the in-place form.
    op("fill_diagonal(Tensor self, Scalar fill_value, bool wrap=False)", fill_diagonal),
    op("block_diag(Tensor[] tensors)", block_diag).with(RowMajor),
];

fn triangle(b: &mut Builder, a: &Args, op: BinaryOp) -> Result<ValueId> {
    let x = a.this()?;
    let shape = b.shape(x);
    ensure!(shape.len() >= 2, "{} is not a matrix", b.ty(x));
    let matrix = [shape[shape.len() - 2], shape[shape.len() - 1]];
    let (stays, zero) =
        (diagonal_mask(b, matrix, op, a.get("diagonal")?)?, b.scalar(0, b.dtype(x))?);
    b.select(stays, x, zero)
}

/// Zeros, with the last axis of `x` on a diagonal of the two new `axes`.
fn embed(b: &mut Builder, x: ValueId, axes: [usize; 2], above: i64) -> Result<ValueId> {
    let mut shape = b.shape(x);
    let Some(length) = shape.pop().filter(|_| axes[0] != axes[1]) else {
        return Err(invalid!("cannot lay {} on a diagonal of those axes", b.ty(x)));
    };
    let side = length.saturating_add(above.unsigned_abs() as usize);
    shape.insert(axes[0].min(axes[1]), side);
    shape.insert(axes[0].max(axes[1]), side);
    let zeros = b.full(0, &TensorType::new(b.dtype(x), shape.clone()))?;
    strided::write(b, zeros, &diagonal_of(Geometry::row_major(&shape), axes, above)?, x)
}

/// With `wrap`, the diagonal of a tall matrix skips a row at the right edge and starts again.
fn fill_diagonal(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let (x, ty) = (a.this()?, b.ty(a.this()?).clone());
    let is_cube = ty.rank() > 2 && ty.shape.iter().all(|&size| size == ty.shape[0]);
    ensure!(ty.rank() == 2 || is_cube, "{ty} has no diagonal to fill");
    let step = Geometry::row_major(&ty.shape).strides.iter().sum();
    let wraps = a.get::<bool>("wrap")? && ty.rank() == 2;
    let count = if wraps { ty.elements().div_ceil(step) } else { ty.shape[0].min(ty.shape[1]) };
    let value = a.operand("fill_value")?.to_exactly(b, ty.dtype)?;
    let values = b.broadcast(value, &[count])?;
    strided::write(b, x, &Geometry { shape: vec![count], strides: vec![step], offset: 0 }, values)
}

fn block_diag(b: &mut Builder, a: &Args) -> Result<ValueId> {
    let mut blocks = in_common_dtype(b, a)?;
    let (mut left, mut right) = (0i64, 0i64);
    for block in &mut blocks {
        ensure!(b.ty(*block).rank() <= 2, "{} has more than two axes", b.ty(*block));
        *block = at_least(b, *block, 2)?;
        right = right.saturating_add(b.size(*block, 1)? as i64);
    }
    for block in &mut blocks {
        let width = b.size(*block, 1)? as i64;
        right -= width;
        *block = padding::constant(b, *block, &[[left, right]], 0.into())?;
        left += width;
    }
    concat(b, &blocks, 0)
}
