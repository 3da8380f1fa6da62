//! Matrix products and attention. A bias is added before the result is rounded.

mod attention;
mod einsum;
mod half_attention;

use poptile_graph::{Result, Scalar, TensorType, ValueId, broadcast_shapes, ensure, invalid};

pub use self::einsum::einsum_view_axes;
use crate::{Builder, CoreOp, ReduceOp};

composites! {
    /// A matrix product, or attention.
    Product:

    /// NumPy's `matmul`: batch axes broadcast, and a vector counts as one row or column.
    MatMul, 2..=2, Own => matmul;
    /// `(x[..., k], weight[n, k], [bias])`: `x · weightᵀ + bias`.
    Linear, 2..=3, Own => linear;
    /// `(x[m, k], weights[g, k, n], is_member[g, m])`: each row of `x` times the matrix of the group
    /// that it is a member of, or zeros if there is none. Any row may be in any group, so each matrix
    /// stays where it is and meets all rows.
    GroupedMatMul, 3..=3, Own => grouped;
    /// `(query, key, value, [mask])`: `softmax(scale · query · keyᵀ + mask) · value`. The mask is
    /// a float. A row that it hides whole gives zeros, as in PyTorch.
    Attention { scale: Scalar }, 3..=4, Own => attention::attend;
    /// The same for 16-bit floats, which the matrix unit multiplies as they are. With `half_sums`,
    /// it suits products whose partial sums are 16-bit too.
    HalfAttention { scale: Scalar, half_sums: bool }, 3..=4,
        Own => half_attention::attend, half_attention::gradient;
    /// `(query, key, [mask])`: the softmax of `Attention`, and the logarithm of each row's sum of
    /// exponentials, in the accumulator type. Both are 0 for a hidden row.
    AttentionWeights { scale: Scalar }, 2..=3,
        Own => attention::weights, attention::weights_gradient;
    /// A sum of products, by an equation such as `...ij,...jk->...ik`. Axes of size 1 broadcast.
    /// `path` holds pairs of positions in the list of operands: each pair leaves the list, and its
    /// product joins the end. Without a path, products go from left to right. Integers that are
    /// summed within one operand become `i64`.
    Einsum { equation: String, path: Vec<usize> }, 1..=usize::MAX, Own => einsum::einsum;
}

/// NumPy's `matmul`, in the accumulator type.
fn product(b: &mut Builder, left: ValueId, right: ValueId) -> Result<ValueId> {
    let (left_shape, right_shape) = (b.shape(left), b.shape(right));
    // A vector has no row or column axis, in its own shape or in the result's.
    let (left_batch, rows) = left_shape[..left_shape.len().saturating_sub(1)]
        .split_at(left_shape.len().saturating_sub(2));
    let (right_batch, matrix) = right_shape.split_at(right_shape.len().saturating_sub(2));
    let suits = !matrix.is_empty() && left_shape.last() == matrix.first();
    ensure!(suits, "cannot multiply {} by {}", b.ty(left), b.ty(right));
    let (k, columns) = (matrix[0], &matrix[1..]);
    let batch = broadcast_shapes(left_batch, right_batch)?;
    let shape = [&batch, rows, columns].concat();
    TensorType::new(b.dtype(left), shape.clone()).check_limits()?;
    let [g, m, n] = [&batch, rows, columns].map(|axes| axes.iter().product::<usize>());

    let operands = if right_batch.iter().all(|&size| size == 1) {
        [b.reshape(left, &[1, g * m, k])?, b.reshape(right, &[1, k, n])?]
    } else {
        let left = b.broadcast(left, &[&batch, rows, &[k]].concat())?;
        let right = b.broadcast(right, &[&batch, matrix].concat())?;
        [b.reshape(left, &[g, m, k])?, b.reshape(right, &[g, k, n])?]
    };
    let result = b.op(CoreOp::Dot, &operands)?;
    b.reshape(result, &shape)
}

/// Adds a bias to sums in the accumulator type, and rounds to the dtype of `like`.
pub(super) fn finish(
    b: &mut Builder,
    sums: ValueId,
    bias: Option<ValueId>,
    like: ValueId,
) -> Result<ValueId> {
    let mut result = sums;
    if let Some(bias) = bias {
        ensure!(
            b.dtype(bias) == b.dtype(like),
            "cannot add a bias {} to {}",
            b.ty(bias),
            b.ty(like)
        );
        let bias = b.widen(bias)?;
        result = b.add(sums, bias)?;
        ensure!(b.ty(result) == b.ty(sums), "the bias is larger than the result {}", b.ty(sums));
    }
    b.cast(result, b.dtype(like))
}

fn matmul(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let sums = product(b, x[0], x[1])?;
    finish(b, sums, None, x[0])
}

fn grouped(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let (&[m, _], &[g, _, n]) = (&b.shape(x[0])[..], &b.shape(x[1])[..]) else {
        return Err(invalid!("cannot multiply the rows of {} by {}", b.ty(x[0]), b.ty(x[1])));
    };
    let (all, is_member) = (product(b, x[0], x[1])?, b.reshape(x[2], &[g, m, 1])?);
    let own = b.only_where(is_member, all)?;
    let sums = b.reduce(ReduceOp::Sum, own, &[0])?;
    let sums = b.reshape(sums, &[m, n])?;
    finish(b, sums, None, x[0])
}

fn linear(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let rank = b.ty(x[1]).rank();
    ensure!(rank <= 2, "the weight is {}, but must be a matrix", b.ty(x[1]));
    let weight = if rank == 2 { b.transpose(x[1], &[1, 0])? } else { x[1] };
    let sums = product(b, x[0], weight)?;
    finish(b, sums, x.get(2).copied(), x[0])
}
