//! Ops that pick or place elements by a tensor of indices. An index out of range is an error at run
//! time.

mod advanced;
mod embedding;
mod gather;
mod masks;
pub(super) mod padded;
mod scatter;
mod segments;
mod selection;

use super::Family;

pub(super) const FAMILIES: &[Family] = &[
    ("indexing", gather::OPS),
    ("indexing", advanced::OPS),
    ("indexing", masks::OPS),
    ("shapes that depend on data", selection::OPS),
    ("scatter", scatter::OPS),
    ("scatter", segments::OPS),
    ("embedding", embedding::OPS),
];
