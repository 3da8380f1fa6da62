//! Products, and the layers that are built on them.

use super::Family;

pub(super) const FAMILIES: &[Family] = &[];
