//! Layers over channels and spatial axes.

pub(super) mod convolution;
pub(super) mod normalization;
pub(super) mod pooling;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("convolution", convolution::OPS),
    ("pooling", pooling::OPS),
    ("normalization", normalization::OPS),
];
