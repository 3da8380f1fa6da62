//! Telling later passes what an op's formula hides: how its result depends on its operands, and
//! which casts are the model's own.

use poptile_graph::{DType, Result, ValueId};
use poptile_ir::Builder;
use poptile_ir::composite::Annotation;

/// `value`, from an op that PyTorch refuses to differentiate. `sources` are those of its operands that
/// reach it only through comparisons.
pub(crate) fn underived(b: &mut Builder, value: ValueId, sources: &[ValueId]) -> Result<ValueId> {
    marked(b, Annotation::Underived, &[&[value], sources].concat())
}

/// `value`, from an op that reads no element of `source`, and gives it a gradient of zeros.
pub(crate) fn regardless(b: &mut Builder, value: ValueId, source: ValueId) -> Result<ValueId> {
    marked(b, Annotation::Regardless, &[value, source])
}

/// `x` in the dtype that the model asks for, if it asks for one.
pub(crate) fn requested(b: &mut Builder, x: ValueId, dtype: Option<DType>) -> Result<ValueId> {
    dtype.map_or(Ok(x), |dtype| b.own_cast(x, dtype))
}

/// `x` in its accumulator type, for a formula whose steps may overflow `f16` although its result does
/// not. Unlike after `widen`, they stay in `f32` when the model runs in `f16`.
pub(crate) fn kept_wide(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    b.own_cast(x, b.dtype(x).accumulator())
}

/// Only floats and complex numbers have gradients.
fn marked(b: &mut Builder, mark: Annotation, operands: &[ValueId]) -> Result<ValueId> {
    if b.dtype(operands[0]).part().is_float() { b.op(mark, operands) } else { Ok(operands[0]) }
}
