//! PyTorch's batches of matrices as the IR's stacks, which have one batch axis and do not broadcast.

use poptile_graph::{DType, Result, TensorType, ValueId, broadcast_shapes, ensure, invalid};
use poptile_ir::composite::Solver;
use poptile_ir::{BinaryOp, Builder};

use crate::ops::shape::assembly::diagonal_mask;

pub(super) struct Stack {
    /// `[count, rows, columns]`
    pub matrices: ValueId,
    /// The axes that `count` stands for.
    pub batch: Vec<usize>,
    pub rows: usize,
    pub columns: usize,
}

impl Stack {
    pub fn of(b: &mut Builder, x: ValueId) -> Result<Stack> {
        let ty = b.ty(x).clone();
        ensure!(matches!(ty.dtype, DType::F32 | DType::F64), "takes f32 or f64, but got {ty}");
        let Some((batch, &[rows, columns])) = ty.shape.split_last_chunk() else {
            return Err(invalid!("{ty} is not a matrix"));
        };
        let matrices = b.reshape(x, &[batch.iter().product(), rows, columns])?;
        Ok(Stack { matrices, batch: batch.to_vec(), rows, columns })
    }

    pub fn square(b: &mut Builder, x: ValueId) -> Result<Stack> {
        let stack = Stack::of(b, x)?;
        ensure!(stack.rows == stack.columns, "{} is not a square matrix", b.ty(x));
        Ok(stack)
    }

    /// `x`, with the batch axes for its first.
    pub fn unstack(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        b.regroup(x, 0..1, &self.batch)
    }

    pub fn unstack_all(&self, b: &mut Builder, values: &[ValueId]) -> Result<Vec<ValueId>> {
        values.iter().map(|&x| self.unstack(b, x)).collect()
    }

    /// A vector for each matrix, as `[count, length]`.
    pub fn vectors(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        match b.shape(x).split_last() {
            Some((&length, batch)) if batch == self.batch => {
                b.reshape(x, &[batch.iter().product(), length])
            }
            _ => Err(invalid!("{} is not a vector for each matrix of the batch", b.ty(x))),
        }
    }

    /// LAPACK's `info` for the factors of these matrices.
    pub fn info(&self, b: &mut Builder, factors: ValueId, positive: bool) -> Result<ValueId> {
        let info = b.op(Solver::FailedPivot { positive }, &[factors])?;
        self.unstack(b, info)
    }

    /// An identity of `rows` by `columns` for each matrix, as a stack.
    pub fn identity(&self, b: &mut Builder, [rows, columns]: [usize; 2]) -> Result<ValueId> {
        let is_diagonal = diagonal_mask(b, [rows, columns], BinaryOp::Equal, 0)?;
        let ones = b.cast(is_diagonal, b.dtype(self.matrices))?;
        b.broadcast(ones, &[b.size(self.matrices, 0)?, rows, columns])
    }

    /// What `apply` does to the columns of `x`, or unless `left` to its rows. It gets and gives a
    /// stack with this one's count.
    ///
    /// The batches broadcast. Where one matrix serves many of `x`, it gets all their columns, and
    /// so is factored once.
    pub fn apply(
        &self,
        b: &mut Builder,
        x: ValueId,
        left: bool,
        apply: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let (other, rows) = (Stack::of(b, x)?, self.rows);
        let (length, columns) =
            if left { (other.rows, other.columns) } else { (other.columns, other.rows) };
        let dtype = b.dtype(self.matrices);
        let suits = length == rows && b.dtype(x) == dtype;
        ensure!(suits, "{} does not suit {dtype} matrices of {rows} rows", b.ty(x));
        let batch = broadcast_shapes(&self.batch, &other.batch)?;
        let (rank, shape) = (batch.len(), [&batch[..], &[other.rows, other.columns]].concat());
        TensorType::new(dtype, shape.clone()).check_limits()?;
        let own_batch = [vec![1; rank - self.batch.len()], self.batch.clone()].concat();
        let (own, shared): (Vec<_>, Vec<_>) = (0..rank).partition(|&i| own_batch[i] == batch[i]);
        let columns = columns * shared.iter().map(|&axis| batch[axis]).product::<usize>();
        let [along, across] = if left { [rank, rank + 1] } else { [rank + 1, rank] };
        let order = [own, vec![along], shared, vec![across]].concat();

        let whole = b.broadcast(x, &shape)?;
        let ordered = b.transpose(whole, &order)?;
        let stacked = b.reshape(ordered, &[b.size(self.matrices, 0)?, rows, columns])?;
        let result = apply(b, stacked)?;
        let result = b.reshape(result, &b.shape(ordered))?;
        let mut back = Vec::from_iter(0..order.len());
        back.sort_by_key(|&at| order[at]);
        b.transpose(result, &back)
    }
}

/// The matrices of a stack, transposed if `flag` is set.
pub(super) fn transposed_if(b: &mut Builder, x: ValueId, flag: bool) -> Result<ValueId> {
    if flag { b.swap_axes(x, 1, 2) } else { Ok(x) }
}

/// What PyTorch returns for a result that was not asked for.
pub(super) fn nothing(b: &mut Builder, like: ValueId) -> Result<ValueId> {
    b.full(0, &TensorType::new(b.dtype(like), [0]))
}
