//! Ops that combine or order the elements along axes.

pub(super) mod statistics;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[("reduction", statistics::OPS)];
