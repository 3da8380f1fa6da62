//! Layers over channels and spatial axes.

pub(super) mod batch_norm;
mod convolution;
mod detection;
mod normalization;
mod pooling;
mod resampling;
mod softmax;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("convolution", convolution::OPS),
    ("pooling", pooling::OPS),
    ("resampling", resampling::OPS),
    ("softmax", softmax::OPS),
    ("normalization", normalization::OPS),
    ("batch normalization", batch_norm::OPS),
    ("detection", detection::OPS),
];
