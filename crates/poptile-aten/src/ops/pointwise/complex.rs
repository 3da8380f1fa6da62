//! Complex numbers: the ops on their parts, and which other ops may see them.

use poptile_graph::{Result, ValueId, unsupported};
use poptile_ir::Builder;

/// The ops whose rules hold for complex numbers.
const ADMITTED: &[&str] = &[];

/// Refuses complex `values` unless the rule of the op `name` is known to hold for them. A formula
/// for reals, such as `x · x` for a squared length, would otherwise give a wrong number.
#[allow(dead_code, reason = "the table does not call it yet")]
pub(crate) fn admit(name: &str, b: &Builder, values: &[ValueId]) -> Result<()> {
    if values.iter().any(|&x| b.dtype(x).is_complex()) && !ADMITTED.contains(&name) {
        return Err(unsupported!("the op is not supported for complex tensors"));
    }
    Ok(())
}
