//! Matrix products and attention. A bias is added before the result is rounded.

use poptile_graph::{Result, Scalar, TensorType, ValueId, broadcast_shapes, ensure};

use crate::BinaryOp::{Equal, Max, Mul};
use crate::{Builder, CoreOp, ReduceOp, UnaryOp};

composites! {
    /// A matrix product, or attention.
    Product:

    /// NumPy's `matmul`: batch axes broadcast, and a vector counts as one row or column.
    MatMul, 2..=2, Own => matmul;
    /// `(x[..., k], weight[n, k], [bias])`: `x · weightᵀ + bias`.
    Linear, 2..=3, Own => linear;
    /// `(query, key, value, [mask])`: `softmax(scale · query · keyᵀ + mask) · value`. The mask is
    /// a float. A row that it hides whole gives zeros, as in PyTorch.
    Attention { scale: Scalar }, 3..=4, Float => attention;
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

fn linear(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    let rank = b.ty(x[1]).rank();
    ensure!(rank <= 2, "the weight is {}, but must be a matrix", b.ty(x[1]));
    let weight = if rank == 2 { b.transpose(x[1], &[1, 0])? } else { x[1] };
    let sums = product(b, x[0], weight)?;
    finish(b, sums, x.get(2).copied(), x[0])
}

fn attention(b: &mut Builder, x: &[ValueId], scale: Scalar) -> Result<ValueId> {
    let (query, key, value) = (x[0], x[1], x[2]);
    ensure!(x[..3].iter().all(|&v| b.ty(v).rank() >= 2), "query, key and value must be matrices");
    let rank = b.ty(key).rank();
    let keys = b.swap_axes(key, rank - 2, rank - 1)?;
    let scores = product(b, query, keys)?;
    let scores = b.with(Mul, scores, scale)?;
    let scores = x.get(3).map_or(Ok(scores), |&mask| b.add(scores, mask))?;
    let last = [b.ty(scores).rank() - 1];

    // In a hidden row every score is -inf. Shifting it by 0 makes its weights and their sum 0.
    let greatest = b.reduce(ReduceOp::Max, scores, &last)?;
    let is_hidden = b.with(Equal, greatest, f64::NEG_INFINITY)?;
    let zero = b.scalar(0, b.dtype(scores))?;
    let shift = b.select(is_hidden, zero, greatest)?;
    let shifted = b.sub(scores, shift)?;
    let weights = b.unary(UnaryOp::Exp, shifted)?;
    // Any other row holds e^0, so raising the sum to 1 changes only the hidden ones.
    let total = b.reduce(ReduceOp::Sum, weights, &last)?;
    let total = b.with(Max, total, 1)?;
    let mixed = product(b, weights, value)?;
    b.div(mixed, total)
}
