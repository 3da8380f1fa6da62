//! Keeping the code of a very long program off any one tile.
//!
//! Small ops all run on the first tiles, and each leaves a vertex there. Once those tiles have their
//! fill, such ops move on to the next ones.

use std::collections::HashMap;

use poptile_ipu::{Split, Target};

/// A generous figure for the code of a small op, with its exchange.
const BYTES_PER_OP: usize = 160;

/// So few ops cost too little to be worth an exchange, on any chip.
const FEWEST_OPS: usize = 1024;

/// How many small ops start on each tile.
#[derive(Default)]
pub(crate) struct Crowding(HashMap<usize, usize>);

impl Crowding {
    /// Counts an op, after moving it to tiles with room if its own have none.
    pub fn admit(&mut self, split: &mut Split, target: &Target) {
        let (tiles, most) = (split.tiles(), (target.bytes_per_tile / BYTES_PER_OP).max(FEWEST_OPS));
        if tiles > target.tiles / 16 {
            return;
        }
        let mut firsts = (split.first_tile..=target.tiles - tiles).step_by(tiles);
        if let Some(first) = firsts.find(|first| self.0.get(first).is_none_or(|&ops| ops < most)) {
            *self.0.entry(first).or_default() += 1;
            split.first_tile = first;
        }
    }
}
