//! Ops on single elements.

use super::Family;

pub(super) const FAMILIES: &[Family] = &[];
