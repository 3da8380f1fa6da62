//! The heads of attention, as `[batch, heads, steps, size]`.

use poptile_graph::{Result, ValueId, ensure, invalid};
use poptile_ir::Builder;

use super::repeated;

/// `x` itself if it has four axes, or else `[batch, steps, heads · size]` split into `heads`.
pub(in crate::ops) fn split(b: &mut Builder, x: ValueId, heads: Option<usize>) -> Result<ValueId> {
    match (&b.shape(x)[..], heads) {
        (&[_, count, _, _], _) if heads.is_none_or(|heads| heads == count) => Ok(x),
        (&[batch, steps, width], Some(heads @ 1..)) if width.is_multiple_of(heads) => {
            let split = b.reshape(x, &[batch, steps, heads, width / heads])?;
            b.swap_axes(split, 1, 2)
        }
        (_, Some(heads)) => Err(invalid!("{} does not have {heads} heads", b.ty(x))),
        (_, None) => Err(invalid!("the number of heads of {} is missing", b.ty(x))),
    }
}

/// The heads of `y`, joined again if those of `original` were.
pub(in crate::ops) fn join(b: &mut Builder, y: ValueId, original: ValueId) -> Result<ValueId> {
    if b.ty(original).rank() == 4 {
        return Ok(y);
    }
    let (shape, by_step) = (b.shape(y), b.swap_axes(y, 1, 2)?);
    b.reshape(by_step, &[shape[0], shape[2], shape[1] * shape[3]])
}

/// Keys or values, with each head repeated for the heads of `query` that share it.
pub(super) fn shared(b: &mut Builder, x: ValueId, query: ValueId) -> Result<ValueId> {
    let (count, wanted) = (b.size(x, 1)?, b.size(query, 1)?);
    ensure!(count > 0 && wanted.is_multiple_of(count), "{wanted} heads cannot share {count}");
    repeated(b, x, 1, wanted / count)
}
