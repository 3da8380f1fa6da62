//! Ops that compute nothing, and tell training or the planner something.

use poptile_graph::{DType, Result, Scalar, ValueId, ensure, unsupported};

use crate::{Backward, Builder};

composites! {
    /// A mark on a value.
    Annotation:

    /// The operand, which counts as one of PyTorch's losses although it is made of other ops.
    ComposedLoss, 1..=1, Own => identity;
    /// `(x, value)`: `value`, whose gradient goes to `x`. That is a write under `no_grad`.
    ReplaceValue, 2..=2, Own => replace_value, straight_through;
    /// `(value, sources...)`: `value`, for which no gradient with respect to `sources` is defined.
    /// To ask for one is an error, where it would otherwise be zero without a word.
    Underived, 1..=usize::MAX, Own => identity, refuse;
    /// `(value, source)`: `value`, which does not vary with `source`. That gets a gradient of zeros
    /// rather than none, so a weight behind it still decays.
    Regardless, 2..=2, Own => identity, zeros_for_source;
    /// `false`. It is an error, with this message, if a gradient reaches the operand.
    ForbidGradient { message: String }, 1..=1, Own => no_fault;
    /// The operands. It is an error, with this message, if a gradient reaches only some of them.
    AllOrNoGradients { message: String }, 1..=usize::MAX, Own => identities, passed_on;
    /// The operand, which the model has cast to `f32`. It and what is computed from it stay in `f32`
    /// when the rest of the model runs in `f16`.
    KeepF32, 1..=1, Own => identity;
    /// The operand, whose op should keep its temporary variables within this share of a tile.
    AvailableMemory { proportion: Scalar }, 1..=1, Own => available_memory;
}

fn available_memory(_: &mut Builder, x: &[ValueId], proportion: Scalar) -> Result<ValueId> {
    let proportion = proportion.to_f64();
    ensure!((0.0..=1.0).contains(&proportion), "the proportion {proportion} is not from 0 to 1");
    Ok(x[0])
}

pub(super) fn identity(_: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    Ok(x[0])
}

fn no_fault(b: &mut Builder, _: &[ValueId], _: String) -> Result<ValueId> {
    b.scalar(false, DType::Bool)
}

fn identities(_: &mut Builder, x: &[ValueId], _: String) -> Result<Vec<ValueId>> {
    Ok(x.to_vec())
}

fn passed_on(_: &mut Builder, g: &Backward, _: String) -> Result<Vec<Option<ValueId>>> {
    Ok(g.gradients.clone())
}

fn replace_value(b: &mut Builder, x: &[ValueId]) -> Result<ValueId> {
    ensure!(b.ty(x[0]) == b.ty(x[1]), "cannot replace a {} by a {}", b.ty(x[0]), b.ty(x[1]));
    Ok(x[1])
}

fn straight_through(_: &mut Builder, g: &Backward) -> Result<[Option<ValueId>; 2]> {
    Ok([Some(g.gradient()), None])
}

fn refuse(_: &mut Builder, _: &Backward) -> Result<ValueId> {
    Err(unsupported!("the op has no gradient; detach what goes into it or comes out"))
}

fn zeros_for_source(b: &mut Builder, g: &Backward) -> Result<[ValueId; 2]> {
    Ok([g.gradient(), b.zeros_like(g.operands[1])?])
}

impl Builder<'_> {
    /// A cast that the model itself asks for.
    ///
    /// One from `f32` to `f32` does nothing until the model runs in `f16`, so it leaves a mark. So
    /// does one from `bool`, to tell it from those with which rules make their masks.
    pub fn own_cast(&mut self, x: ValueId, to: DType) -> Result<ValueId> {
        let is_marked = to == DType::F32 && matches!(self.dtype(x), DType::F32 | DType::Bool);
        let x = self.cast(x, to)?;
        if is_marked { self.op(Annotation::KeepF32, &[x]) } else { Ok(x) }
    }
}
