//! Picking by index.

use poptile_graph::{Result, ValueId, ViewOp, ensure};

use super::table::{Access, look_up, reach};
use crate::Builder;

pub(super) fn slices(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let access = Access::slices(b, x[0], x[1], axis)?;
    pick(b, x[0], &access)
}

pub(super) fn elements(b: &mut Builder, x: &[ValueId], axis: usize) -> Result<ValueId> {
    let reach = reach(b, x[0], x[1], axis)?;
    let access = Access::elements(b, &reach, x[1], axis)?;
    let data = b.view(x[0], ViewOp::Slice(reach))?;
    pick(b, data, &access)
}

pub(super) fn embedding(b: &mut Builder, x: &[ValueId], padding: i64, _: bool) -> Result<ValueId> {
    let table = b.ty(x[0]);
    ensure!(table.rank() == 2, "the weight is {table}, not a matrix");
    ensure!((-1..table.shape[0] as i64).contains(&padding), "{table} has no row {padding}");
    slices(b, x, 0)
}

fn pick(b: &mut Builder, data: ValueId, access: &Access) -> Result<ValueId> {
    let table = access.data.join(b, data)?;
    let picked = look_up(b, table, access.indices)?;
    access.picked.split(b, picked)
}
