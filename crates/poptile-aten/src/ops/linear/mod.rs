//! Matrix products, and the layers that are made of them.

pub(super) mod product;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[("linear algebra and attention", product::OPS)];
