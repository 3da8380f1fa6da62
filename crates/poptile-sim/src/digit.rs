//! A tile's piece of an axis, without dividing.

use poptile_ipu::Cut;

/// [`Cut::piece_on`] by multiplying with reciprocals, which is exact for up to 2^16 tiles.
#[derive(Clone, Copy)]
pub(crate) struct Digit {
    pub parts: usize,
    per_piece: u64,
    per_round: u64,
}

impl Digit {
    pub fn new(cut: &Cut) -> Digit {
        let reciprocal = |divisor: usize| (1u64 << 32).div_ceil(divisor.max(1) as u64);
        let (per_piece, per_round) =
            (reciprocal(cut.tile_stride), reciprocal(cut.tile_stride * cut.parts));
        Digit { parts: cut.parts, per_piece, per_round }
    }

    /// The piece on a tile, which is counted from the layout's first.
    #[inline(always)]
    pub fn of(&self, tile: usize) -> usize {
        let divide = |reciprocal: u64| ((tile as u64 * reciprocal) >> 32) as usize;
        divide(self.per_piece) - divide(self.per_round) * self.parts
    }
}

/// A tile's pieces of several axes, as one number in mixed radix.
#[inline(always)]
pub(crate) fn number(digits: &[Digit], tile: usize) -> usize {
    digits.iter().fold(0, |number, digit| number * digit.parts + digit.of(tile))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_division_on_the_largest_chip() {
        for (tile_stride, parts) in
            [(0, 1), (1, 65_536), (3, 7), (255, 257), (21_845, 3), (32_768, 2)]
        {
            let cut = Cut { parts, step: 1, extent: 1, tile_stride };
            let digit = Digit::new(&cut);
            assert!((0..65_536).all(|tile| digit.of(tile) == cut.piece_on(tile)), "{cut:?}");
        }
    }
}
