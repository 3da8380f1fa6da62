//! The arguments of a gradient rule.

use poptile_graph::{Result, ValueId};

use crate::Builder;

/// What a gradient rule is given.
///
/// It may return a gradient of another float dtype, or of a shape that the operand broadcasts to.
/// That is then summed and rounded to the operand's type.
pub struct Backward {
    /// The op's operands.
    pub operands: Vec<ValueId>,
    /// The op's results.
    pub results: Vec<ValueId>,
    /// Of each result. At least one is there.
    pub gradients: Vec<Option<ValueId>>,
    /// For each operand, whether its gradient is needed. Another's is dead code, and may be `None`.
    pub wanted: Vec<bool>,
}

impl Backward {
    /// The gradient of an op's only float result, which is its first.
    pub fn gradient(&self) -> ValueId {
        self.gradients[0].expect("a rule is called only if a result has a gradient")
    }

    /// The gradient of a result, or zeros.
    pub fn gradient_or_zeros(&self, b: &mut Builder, result: usize) -> Result<ValueId> {
        self.gradients[result].map_or_else(|| b.zeros_like(self.results[result]), Ok)
    }

    /// The same with every 16-bit float in `f32`.
    pub fn widened(&self, b: &mut Builder) -> Result<Backward> {
        let mut all =
            |values: &[ValueId]| values.iter().map(|&x| b.widen(x)).collect::<Result<_>>();
        let (operands, results) = (all(&self.operands)?, all(&self.results)?);
        let gradients = self.gradients.iter().map(|g| g.map(|g| b.widen(g)).transpose());
        let gradients = gradients.collect::<Result<_>>()?;
        Ok(Backward { operands, results, gradients, wanted: self.wanted.clone() })
    }
}
