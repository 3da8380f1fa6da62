//! Fourier transforms.

mod frequencies;
mod short_time;
mod transforms;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("Fourier transforms", transforms::OPS),
    ("Fourier transforms", frequencies::OPS),
    ("Fourier transforms", short_time::OPS),
];
