//! Ops that take or put elements by index.

use super::Family;

pub(super) const FAMILIES: &[Family] = &[];
