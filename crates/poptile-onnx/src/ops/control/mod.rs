//! Control flow.

mod counting;
mod loops;
mod scan;

use poptile_graph::{Error, Result, TensorType, ValueId};
use poptile_ir::{Builder, Op};

use super::{Args, Family, general, many, tensors};
use crate::walk::{Need, Subgraph, Value};

pub(super) const FAMILIES: &[Family] = &[(
    "control flow",
    &[general("If", 1, choose), general("Loop", 1, loops::repeat), many("Scan", 8, scan::scan)],
)];

fn types(b: &Builder, values: &[ValueId]) -> Vec<TensorType> {
    values.iter().map(|&value| b.ty(value).clone()).collect()
}

fn choose(b: &mut Builder, a: &Args) -> Result<Vec<Value>> {
    let condition = b.reshape(a.input(0)?, &[])?;
    let branches = [a.subgraph("then_branch")?, a.subgraph("else_branch")?];
    let is_true = match a.flag(b, condition, Need::Optional) {
        Ok(is_true) => is_true,
        Err(_) => match on_tiles(b, condition, &branches) {
            // The branches differ in shape, or one cannot be compiled for the shapes that it would
            // get. So only the branch that is taken can be, if that is known.
            Err(error @ (Error::Invalid(_) | Error::Runtime(_) | Error::Unsupported(_))) => {
                a.flag(b, condition, Need::Required).map_err(|_| error)?
            }
            results => return results.map(tensors),
        },
    };
    branches[usize::from(!is_true)].inline(b, &[])
}

fn on_tiles(b: &mut Builder, condition: ValueId, branches: &[Subgraph; 2]) -> Result<Vec<ValueId>> {
    let mut fixed: Vec<_> = branches.iter().flat_map(Subgraph::captures).collect();
    fixed.sort_unstable();
    fixed.dedup();
    let region =
        |branch: &Subgraph| branch.region(b, (&[], &fixed, &[]), |b, _, body| body.run(b, &[]));
    let regions = branches.iter().map(region).collect::<Result<_>>()?;
    Ok(b.node(Op::If, &[&[condition], &fixed[..]].concat(), regions)?.to_vec())
}
