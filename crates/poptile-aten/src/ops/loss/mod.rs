//! Losses, norms and distances.

mod class;
mod distance;
mod norm;
mod pairs;

use poptile_graph::{DType, Result, ValueId, invalid};
use poptile_ir::Builder;
use poptile_ir::composite::LossReduction;

use super::promotion::{Operand, floating, result_type};
use super::{Args, Family};

pub(super) const FAMILIES: &[Family] = &[
    ("losses between tensors", pairs::OPS),
    ("losses over classes", class::OPS),
    ("norms", norm::OPS),
    ("distances", distance::OPS),
];

fn reduction(a: &Args) -> Result<LossReduction> {
    match a.get::<i64>("reduction")? {
        0 => Ok(LossReduction::None),
        1 => Ok(LossReduction::Mean),
        2 => Ok(LossReduction::Sum),
        other => Err(invalid!("there is no reduction {other}")),
    }
}

/// The tensors with these names, and their common dtype.
fn common(b: &Builder, a: &Args, names: &[&str]) -> Result<(Vec<ValueId>, DType)> {
    let tensors: Vec<_> = names.iter().map(|name| a.tensor(name)).collect::<Result<_>>()?;
    let operands: Vec<_> = tensors.iter().copied().map(Operand::Tensor).collect();
    Ok((tensors, result_type(b, &operands)?))
}

/// Those tensors in their common dtype.
fn promoted(b: &mut Builder, a: &Args, names: &[&str]) -> Result<Vec<ValueId>> {
    let (tensors, dtype) = common(b, a, names)?;
    tensors.into_iter().map(|x| b.cast(x, dtype)).collect()
}

/// The same, but integers become floats.
fn floats(b: &mut Builder, a: &Args, names: &[&str]) -> Result<Vec<ValueId>> {
    let (tensors, dtype) = common(b, a, names)?;
    tensors.into_iter().map(|x| b.cast(x, floating(dtype))).collect()
}
