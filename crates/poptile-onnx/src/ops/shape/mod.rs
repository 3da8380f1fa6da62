//! Ops that arrange elements.

use super::Family;

pub(super) const FAMILIES: &[Family] = &[];
