//! A tile's coordinate on one axis of a layout: which piece of the axis it holds.

use poptile_ipu::AxisCut;

/// [`AxisCut::piece_on`] by multiplying with reciprocals, which is exact for up to 2^16 tiles.
#[derive(Clone, Copy)]
pub(crate) struct Coordinate {
    pub parts: usize,
    per_piece: u64,
    per_round: u64,
}

impl Coordinate {
    pub fn new(cut: &AxisCut) -> Coordinate {
        let reciprocal = |divisor: usize| (1u64 << 32).div_ceil(divisor.max(1) as u64);
        let (per_piece, per_round) =
            (reciprocal(cut.tile_stride), reciprocal(cut.tile_stride * cut.parts));
        Coordinate { parts: cut.parts, per_piece, per_round }
    }

    /// The piece on a tile, which is counted from the layout's first.
    #[inline(always)]
    pub fn of(&self, tile: usize) -> usize {
        let divide = |reciprocal: u64| ((tile as u64 * reciprocal) >> 32) as usize;
        divide(self.per_piece) - divide(self.per_round) * self.parts
    }
}

/// The row-major index of a tile's coordinates on several axes.
#[inline(always)]
pub(crate) fn linear_index(coordinates: &[Coordinate], tile: usize) -> usize {
    coordinates.iter().fold(0, |index, axis| index * axis.parts + axis.of(tile))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_division_on_the_largest_chip() {
        for (tile_stride, parts) in
            [(0, 1), (1, 65_536), (3, 7), (255, 257), (21_845, 3), (32_768, 2)]
        {
            let cut = AxisCut { parts, step: 1, extent: 1, tile_stride };
            let coordinate = Coordinate::new(&cut);
            assert!((0..65_536).all(|tile| coordinate.of(tile) == cut.piece_on(tile)), "{cut:?}");
        }
    }
}
