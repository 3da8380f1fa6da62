//! Ops that combine or order the elements along axes.

pub(super) mod calculus;
mod extremes;
mod histograms;
pub(super) mod over;
mod ranks;
mod searching;
mod sorting;
mod statistics;
mod totals;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("reduction", totals::OPS),
    ("reduction", extremes::OPS),
    ("statistics", statistics::SPREADS),
    ("statistics", statistics::OPS),
    ("statistics", histograms::OPS),
    ("statistics", ranks::OPS),
    ("differences and integrals", calculus::OPS),
    ("sorting and searching", sorting::OPS),
    ("sorting and searching", searching::OPS),
];
