//! Ops that pick or place elements by a tensor of indices.

pub(super) mod gather;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[("indexing", gather::OPS)];
