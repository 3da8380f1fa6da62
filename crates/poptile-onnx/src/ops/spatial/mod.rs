//! Ops over the spatial axes of images.

use super::Family;

pub(super) const FAMILIES: &[Family] = &[];
