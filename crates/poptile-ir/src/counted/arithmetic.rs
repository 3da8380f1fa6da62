//! The masked forms of the core ops that compute.

use poptile_graph::{DType, Result, Scalar, ValueId, ViewOp};

use super::masker::{Masker, Step};
use super::matching::no_masked_form;
use super::padded::Padded;
use crate::{Builder, CoreOp, Op, ReduceOp, ScalarOp, UnaryOp};

impl Masker<'_> {
    pub(super) fn core(
        &mut self,
        b: &mut Builder,
        step: &Step,
        ops: [&CoreOp; 2],
    ) -> Result<Padded> {
        let dtype = step.operands.first().map_or(DType::I64, |x| b.dtype(x.value));
        let mut results = match ops[0] {
            CoreOp::View(ViewOp::Transpose(_)) | CoreOp::Checkpoint => {
                self.rebuilt(b, step, ops[0].clone(), &step.values())?
            }
            CoreOp::View(_) | CoreOp::Concat { .. } | CoreOp::UpdateSlice { .. } => {
                return self.movement(b, step, ops);
            }
            CoreOp::Iota { .. } => {
                let sizes = self.sizes(b, step.shapes[0])?;
                vec![Padded { value: b.iota(self.capacities(&sizes)[0])?, sizes }]
            }
            _ if ops[0] != ops[1] => return Err(no_masked_form()),
            CoreOp::Elementwise(ScalarOp::Unary(UnaryOp::Acosh)) => self.kept(b, step, 2)?,
            CoreOp::Elementwise(_) => self.pointwise(b, step, Masker::harmless)?,
            CoreOp::Reduce { op, .. }
            | CoreOp::ReduceWindow { op, .. }
            | CoreOp::Scan { op, .. } => self.kept(b, step, identity(*op, dtype))?,
            CoreOp::Dot | CoreOp::Convolve { .. } => self.kept(b, step, 0)?,
            CoreOp::Sort { .. } => self.kept(b, step, Scalar::highest(dtype))?,
            CoreOp::Pad { value, .. } => self.kept(b, step, *value)?,
            CoreOp::Lookup => self.gather(b, step, 1)?,
            CoreOp::Scatter { op, .. } => {
                let updates = self.filled(b, &step.operands[0], identity(*op, dtype))?;
                let indices = self.filled(b, &step.operands[1], 0)?;
                self.rebuilt(b, step, ops[0].clone(), &[updates, indices])?
            }
            CoreOp::Map(_) => return Err(no_masked_form()),
        };
        Ok(results.remove(0))
    }

    /// An op on each element, with `fill` for each dtype in the padding.
    ///
    /// An operand that is only broadcast into the padding is masked there too. Otherwise its gradient
    /// would gain `0 · ∞` from there, and a zero of it would trap as a divisor with nothing to divide.
    pub(super) fn pointwise(
        &mut self,
        b: &mut Builder,
        step: &Step,
        fill: fn(DType) -> Scalar,
    ) -> Result<Vec<Padded>> {
        let sizes = self.sizes(b, step.shapes[0])?;
        let (shape, chooses) =
            (self.capacities(&sizes), *step.ops[0] == CoreOp::Elementwise(ScalarOp::Where).into());
        let mut operand = |x: ValueId| {
            let is_constant = b.producer(x).is_some_and(|node| matches!(node.op, Op::Constant(_)));
            // `Where` computes nothing, and passes on the zeros that its result's padding gets.
            if is_constant || chooses || b.dtype(x) == DType::Bool {
                return Ok(x);
            }
            let spread = Padded { value: b.broadcast(x, &shape)?, sizes: sizes.clone() };
            self.filled(b, &spread, fill(b.dtype(x)))
        };
        let operands = step.values().into_iter().map(&mut operand).collect::<Result<Vec<_>>>()?;
        self.rebuilt(b, step, step.ops[0].clone(), &operands)
    }
}

/// The element that a reduction ignores.
pub(super) fn identity(op: ReduceOp, dtype: DType) -> Scalar {
    match op {
        ReduceOp::Prod => 1.into(),
        ReduceOp::Max => Scalar::lowest(dtype),
        ReduceOp::Min => Scalar::highest(dtype),
        _ => 0.into(),
    }
}
