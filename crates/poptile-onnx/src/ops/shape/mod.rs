//! Ops that make tensors, or arrange their elements.

mod assembly;
mod factory;
mod packing;
mod padding;
mod slicing;
mod view;

pub(super) use self::view::flattened;
use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("creation", factory::OPS),
    ("view", view::OPS),
    ("slicing", slicing::OPS),
    ("assembly", assembly::OPS),
    ("padding", padding::OPS),
    ("packing", packing::OPS),
];
