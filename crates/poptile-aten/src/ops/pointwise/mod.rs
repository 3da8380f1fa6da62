//! Ops on each element by itself.

pub(super) mod activation;
pub(super) mod arithmetic;
pub(super) mod comparison;
pub(super) mod complex;
pub(super) mod conversion;
pub(super) mod marks;
pub(super) mod math;
mod representation;
mod special;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("arithmetic", arithmetic::OPS),
    ("mathematical functions", math::OPS),
    ("rounding and representation", representation::OPS),
    ("special functions", special::OPS),
    ("complex numbers", complex::OPS),
    ("comparison and logic", comparison::OPS),
    ("activation", activation::OPS),
    ("conversion", conversion::OPS),
];
