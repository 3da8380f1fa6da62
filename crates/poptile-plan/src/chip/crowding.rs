//! Keeping the code of a very long program off any one tile.
//!
//! Small ops all run on the first tiles, and each leaves code there, and in training a result. Once
//! those tiles have their fill, such ops move on to the next ones.

use poptile_ipu::{Split, Target};

/// A generous figure for what a small op leaves on a tile, with its exchange.
const BYTES_PER_OP: usize = 160;

/// So few ops cost too little to be worth an exchange, on any chip.
const FEWEST_OPS: usize = 1024;

/// How many small ops each tile has, and how many it may.
pub(crate) struct Crowding {
    ops: Vec<usize>,
    most: usize,
}

impl Crowding {
    pub fn new(target: &Target) -> Self {
        let most = (target.bytes_per_tile / BYTES_PER_OP).max(FEWEST_OPS);
        Crowding { ops: vec![0; target.tiles], most }
    }

    /// Counts an op, after moving it on to the next tiles with room if one of its own has none.
    pub fn admit(&mut self, split: &mut Split) {
        let (mut first, tiles) = (split.first_tile, split.tiles());
        if tiles > self.ops.len() / 4 {
            return;
        }
        while let Some(row) = self.ops.get_mut(first..first + tiles) {
            let Some(full) = row.iter().rposition(|&ops| ops >= self.most) else {
                row.iter_mut().for_each(|ops| *ops += 1);
                split.first_tile = first;
                return;
            };
            first += full + 1;
        }
    }
}
