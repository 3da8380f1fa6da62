//! The cost model, which the planner and the profile share. `docs/cost-model.md` gives its basis.

mod data_path;
mod elementwise;
mod exchange;
mod links;
mod products;
mod vertex;

pub use self::data_path::local_copy;
pub use self::exchange::Exchange;
pub(crate) use self::exchange::{exchange, on_bus};
pub use self::links::{collective, link, remote, ring, stream};
pub use self::products::MatrixUnit;
pub(crate) use self::products::peak_cycles;
pub use self::vertex::{fused, vertex};
pub use crate::movement::partners;
