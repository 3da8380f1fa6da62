//! Telling training how a result depends on operands that its formula hides.

use poptile_graph::{Result, ValueId};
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

/// Only floats have gradients.
fn marked(b: &mut Builder, mark: Annotation, operands: &[ValueId]) -> Result<ValueId> {
    if b.dtype(operands[0]).is_float() { b.op(mark, operands) } else { Ok(operands[0]) }
}
