//! The tables of a resolved copy.

use poptile_ipu::Variable;

use crate::coordinate::Coordinate;

/// One end of a copy.
#[derive(Clone, Copy)]
pub(super) enum End<'a> {
    /// A contiguous tensor on the host.
    Host,
    Tiles(&'a Variable),
}

/// Source offsets count from the start of the host tensor or of all tile memory. Destination
/// offsets count from the start of one block, or of the host tensor. All are in bytes.
pub(super) struct Route {
    pub element: usize,
    /// What is added to every offset, on each side.
    pub start: [usize; 2],
    /// Those with the smallest stride in the destination first.
    pub strands: Vec<Strand>,
}

pub(super) struct Strand {
    /// The cut axes of the destination in this strand. A tile's pieces of them pick its bucket.
    pub coordinates: Vec<Coordinate>,
    pub buckets: Vec<Bucket>,
    pub runs: Vec<Run>,
    pub from_stride: isize,
    pub to_stride: usize,
}

#[derive(Clone, Default)]
pub(super) struct Bucket {
    pub runs: std::ops::Range<usize>,
    /// The lengths of those runs together.
    pub elements: usize,
}

/// Offsets wrap: one strand's may be negative, though their sum over all strands never is.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub from: usize,
    pub to: usize,
    pub length: usize,
}
