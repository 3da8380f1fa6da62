//! Ops that make, view and rearrange tensors without arithmetic.

pub(super) mod assembly;
pub(super) mod enumeration;
pub(super) mod factory;
mod matrix;
pub(super) mod padding;
pub(super) mod restride;
mod sequence;
mod split;
pub(super) mod strided;
pub(super) mod view;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("view", view::OPS),
    ("view", split::OPS),
    ("view", restride::OPS),
    ("assembly", assembly::OPS),
    ("assembly", matrix::OPS),
    ("assembly", enumeration::OPS),
    ("padding", padding::OPS),
    ("factory", factory::OPS),
    ("factory", sequence::OPS),
];
