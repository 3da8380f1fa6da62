//! Random draws.
//!
//! Each op is a pure function of a key, which [`Op::RandomKey`] gives, and of each element's
//! row-major position. So a draw does not depend on how its op is cut, and can be repeated.

mod bits;
mod continuous;
mod discrete;

use poptile_graph::{Result, Scalar, TensorType, ValueId};

use crate::{Builder, Op};

composites! {
    /// A random draw. Its last operand is the key.
    Random:

    /// Floats from `low` up to `high`, which they never reach unless the two are equal.
    RandomUniform { ty: TensorType, low: Scalar, high: Scalar }, 1..=1, Own => continuous::uniform;
    /// `mean + scale · z`, where `z` is standard normal and always finite.
    RandomNormal { ty: TensorType, mean: Scalar, scale: Scalar }, 1..=1, Own => continuous::normal;
    /// Floats with the density `e^-x`, which are positive and finite.
    RandomExponential { ty: TensorType }, 1..=1, Own => continuous::exponential;
    /// `i64` from `first` to `last`, both included.
    RandomInteger { shape: Vec<usize>, first: i64, last: i64 }, 1..=1, Own => discrete::integer;
    /// `(p, key)`: truth values, each true with the probability `p`, which broadcasts to `shape`.
    Bernoulli { shape: Vec<usize> }, 2..=2, Float => discrete::bernoulli;
    /// `(weights, key)`: `count` positions along the last axis, in `i64`, each with a chance in
    /// proportion to its weight. Unless they `repeat`, they differ, and weights of 0 come last.
    Multinomial { count: usize, repeat: bool }, 2..=2, Float => discrete::multinomial;
    /// `(x, key)`: `x · mask / (1 - ratio)`, and the mask, which is false with the probability
    /// `ratio`. The mask has size 1 on the last `shared` axes.
    Dropout { ratio: Scalar, shared: usize }, 2..=2,
        Float => discrete::dropout, discrete::dropout_gradient;
}

impl Builder<'_> {
    /// Adds `op` on `operands` and a key of its own.
    pub fn draw<const N: usize>(
        &mut self,
        op: Random,
        operands: &[ValueId],
    ) -> Result<[ValueId; N]> {
        let key = self.op(Op::RandomKey, &[])?;
        self.op_with_results(op, &[operands, &[key]].concat())
    }
}
