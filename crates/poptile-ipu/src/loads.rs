//! Sums per tile of amounts that are given for ranges of tiles.

use std::collections::BTreeMap;
use std::ops::Range;

/// The change in the sum at each tile where it has one.
#[derive(Default)]
pub(crate) struct Loads(BTreeMap<usize, i128>);

/// Work on tiles, which adds up on each.
pub trait Load: Default {
    /// Says which tiles an amount is for.
    type Tiles;

    /// Adds `amount` on each of the tiles.
    fn add(&mut self, tiles: Self::Tiles, amount: u64);

    /// The greatest sum.
    fn peak(&self) -> u64;
}

/// All work is on one tile.
impl Load for u64 {
    type Tiles = ();

    fn add(&mut self, (): (), amount: u64) {
        *self = self.saturating_add(amount);
    }

    fn peak(&self) -> u64 {
        *self
    }
}

impl Load for Loads {
    type Tiles = Range<usize>;

    fn add(&mut self, tiles: Range<usize>, amount: u64) {
        *self.0.entry(tiles.start).or_default() += i128::from(amount);
        *self.0.entry(tiles.end).or_default() -= i128::from(amount);
    }

    fn peak(&self) -> u64 {
        running(self.0.values().copied()).max().unwrap_or(0)
    }
}

impl Loads {
    /// The sum on each of the first `tiles`.
    pub fn each(&self, tiles: usize) -> impl Iterator<Item = u64> {
        running((0..tiles).map(|tile| self.0.get(&tile).copied().unwrap_or(0)))
    }
}

fn running(changes: impl Iterator<Item = i128>) -> impl Iterator<Item = u64> {
    changes.scan(0, |sum, change| {
        *sum += change;
        Some(u64::try_from(*sum).unwrap_or(u64::MAX))
    })
}
