//! Ops that make, view and rearrange tensors without arithmetic.

pub(super) mod assembly;
pub(super) mod factory;
pub(super) mod view;

use super::Family;

pub(super) const FAMILIES: &[Family] =
    &[("view", view::OPS), ("assembly", assembly::OPS), ("factory", factory::OPS)];
