//! Ops that make tensors, or arrange their elements.

mod assembly;
mod factory;
mod packing;
mod padding;
mod sequence;
mod slicing;
mod view;

pub(super) use self::slicing::parts;
pub(super) use self::view::flattened;
use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("creation", factory::OPS),
    ("view", view::OPS),
    ("slicing", slicing::OPS),
    ("assembly", assembly::OPS),
    ("sequence", sequence::OPS),
    ("padding", padding::OPS),
    ("packing", packing::OPS),
];
