//! Norms of vectors.

use poptile_graph::{Result, Scalar, ValueId, ensure};
use poptile_ir::BinaryOp::NotEqual;
use poptile_ir::{Builder, UnaryOp};

use super::over::{MAX, MIN, Over, SUM};
use super::totals::in_dtype;
use crate::ops::pointwise::arithmetic::power;
use crate::ops::promotion::Operand;
use crate::ops::{Entry, op};

pub(super) const OPS: &[Entry] = &[op(
    "linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, \
     ScalarType? dtype=None)",
    |b, a| {
        let (x, over) = (in_dtype(b, a)?, Over::read(b, a)?);
        norm(b, x, over.axes, over.keep, a.get("ord")?)
    },
)];

pub(crate) fn norm(
    b: &mut Builder,
    given: ValueId,
    axes: Vec<usize>,
    keep: bool,
    order: f64,
) -> Result<ValueId> {
    let over = Over { axes, keep };
    ensure!(b.dtype(given).is_float(), "is not defined for {}", b.dtype(given));
    let x = b.widen(given)?;
    let magnitudes = if order == 2.0 { x } else { b.unary(UnaryOp::Abs, x)? };
    let raise = |b: &mut Builder, x, exponent| {
        power(b, Operand::Tensor(x), Operand::Number(Scalar::Float(exponent)))
    };
    let result = if order.is_infinite() {
        over.extreme(b, if order > 0.0 { MAX } else { MIN }, magnitudes)?
    } else if order == 0.0 {
        let counted = b.with(NotEqual, x, 0)?;
        let counted = b.cast(counted, b.dtype(x))?;
        over.apply(b, SUM, counted)?
    } else {
        let powers = raise(b, magnitudes, order)?;
        let total = over.apply(b, SUM, powers)?;
        raise(b, total, 1.0 / order)?
    };
    b.cast(result, b.dtype(given))
}
