//! The rules for splitting a kernel that is not worth a search.
//!
//! Maps and reductions do too little work per byte to repay one. They stay where their data is, or
//! are spread evenly, with few tiles for small tensors.

use std::cmp::Reverse;

use poptile_graph::{Location, TensorType};
use poptile_ipu::{Layout, Split, Target};
use poptile_passes::available_memory;

use crate::options::Options;

/// The share of a tile for one op's temporary variables, unless it is chosen. It is poplibs'.
pub(crate) const DEFAULT_PROPORTION: f64 = 0.6;

/// The most tiles whose small pieces one round of a reduction joins.
const FAN_IN: usize = 32;

#[derive(Clone, Copy)]
pub(crate) struct Splitter<'a> {
    pub target: &'a Target,
    pub finest: bool,
    memory_proportion: f64,
    /// The fewest elements worth a vertex, which takes about as long to start as they take to add.
    grain: usize,
}

impl<'a> Splitter<'a> {
    pub fn new(options: &'a Options, ipu: usize) -> Self {
        let &Options { ref target, finest_split: finest, memory_proportion, .. } = options;
        let memory_proportion = options.memory_proportions.get(&ipu).copied().or(memory_proportion);
        let memory_proportion = memory_proportion.unwrap_or(DEFAULT_PROPORTION);
        let grain = (target.bytes_per_tile / 512).clamp(2, 256);
        Splitter { target, finest, memory_proportion, grain }
    }

    /// The bytes of a tile that the temporary variables of the op at `location` should stay within.
    pub fn budget(&self, location: &Location) -> usize {
        let proportion = available_memory(location).unwrap_or(self.memory_proportion);
        (self.target.bytes_per_tile as f64 * proportion) as usize
    }

    /// The layout of a tensor that is spread evenly, for `work` on each element.
    pub fn even_layout(&self, shape: &[usize], work: usize) -> Layout {
        let order = Vec::from_iter(0..shape.len());
        self.spread(shape, &[], order.clone(), work).own_layout(order)
    }

    /// An even split for a kernel that reads `work` elements at each point. Axes are cut from the
    /// outermost in `order`, so that blocks are long runs. It starts from so many `pieces` of each
    /// axis, unless those are too many.
    pub fn spread(
        &self,
        extents: &[usize],
        pieces: &[usize],
        order: Vec<usize>,
        work: usize,
    ) -> Split {
        if self.finest {
            return self.finest(extents, order, None);
        }
        let tiles = self.tiles_for(extents.iter().product::<usize>().saturating_mul(work));
        let mut even = uncut(extents, order.clone());
        let mut like = even.clone();
        like.block
            .iter_mut()
            .zip(pieces)
            .for_each(|(block, &count)| *block = block.div_ceil(count));
        refine(&mut even, &order, tiles);
        refine(&mut like, &order, tiles);
        let size = |split: &Split| split.block.iter().product::<usize>();
        let suits =
            like.tiles() <= self.target.tiles.min(2 * tiles) && 2 * size(&like) <= 3 * size(&even);
        if suits { like } else { even }
    }

    /// Into how many pieces to cut each row of a matrix, for a kernel that goes along it.
    pub fn pieces_of_row(&self, matrix: &TensorType) -> usize {
        let (rows, length) = (matrix.shape[0], matrix.shape[1]);
        if self.finest {
            return (length / 2).clamp(1, 8);
        }
        // A merge reads two pieces and writes two.
        let longest = (self.target.bytes_per_tile / 16 / matrix.dtype.size()).max(2);
        // More pieces take more rounds to join, so only long rows are cut to use idle tiles.
        let worthwhile = (length / (4 * self.grain)).min(self.target.tiles / rows).min(64);
        length.div_ceil(longest).max(worthwhile)
    }

    /// An even split of a matrix that leaves its rows whole.
    pub fn whole_rows(&self, extents: &[usize]) -> Split {
        let tiles =
            if self.finest { self.target.tiles } else { self.tiles_for(extents.iter().product()) };
        let mut split = uncut(extents, vec![0, 1]);
        refine(&mut split, &[0], tiles);
        split
    }

    /// Whether a kernel over `extents` should run on the tiles of `layout`, rather than on more.
    pub fn is_spread_enough(&self, layout: &Layout, extents: &[usize]) -> bool {
        let elements: usize = extents.iter().product();
        layout.block_elements() <= 4 * elements.div_ceil(self.tiles_for(elements))
    }

    /// One round of reducing `axes` of a tensor that lies in `source`, if that is known. It leaves
    /// fewer elements than it found.
    pub fn reduction(
        &self,
        shape: &[usize],
        axes: &[usize],
        order: &[usize],
        source: Option<&Layout>,
    ) -> Split {
        let (reduced, kept): (Vec<_>, Vec<_>) = order.iter().partition(|axis| axes.contains(axis));
        if self.finest {
            return self.finest(
                shape,
                order.to_vec(),
                reduced.iter().rfind(|&&axis| shape[axis] > 1).copied(),
            );
        }
        let length = |block: &[usize]| reduced.iter().map(|&axis| block[axis]).product::<usize>();
        let tiles = self.tiles_for(shape.iter().product());
        let mut split = uncut(shape, order.to_vec());
        if let Some(source) = source {
            // Reducing in place pays if it finishes the job, or shrinks what must then be sent.
            let in_place = split_of(shape, source);
            if length(&in_place.block) >= length(shape).min(4)
                && self.is_spread_enough(source, shape)
            {
                return in_place;
            }
            // Many small pieces are joined in a tree, since each costs its receiver a message.
            if length(&in_place.parts()) > FAN_IN && source.block_elements() <= self.grain {
                let (mut tree, mut room) = (in_place, FAN_IN / 2);
                for &axis in reduced.iter().rev() {
                    let joined = tree.parts()[axis].min(room);
                    tree.block[axis] = shape[axis].min(tree.block[axis] * joined);
                    room /= joined;
                }
                return tree;
            }
            let mut seeded = split.clone();
            kept.iter().for_each(|&axis| seeded.block[axis] = in_place.block[axis]);
            if seeded.tiles() <= tiles {
                split = seeded;
            }
        }
        refine(&mut split, &kept, tiles);
        // Cutting a reduced axis costs another round, so only long ones are cut.
        let pieces = (length(shape) / (4 * self.grain)).max(1);
        let tiles = tiles.min(split.tiles().saturating_mul(pieces));
        refine(&mut split, &reduced, tiles);
        split
    }

    /// Whether a host tensor can lie in `layout`: once, and if it stays, without crowding any tile.
    pub fn can_keep(&self, ty: &TensorType, layout: &Layout, is_resident: bool) -> bool {
        let is_fair =
            !is_resident || ty.dtype.bytes(layout.block_elements()) <= self.fair_share(ty);
        layout.copies() == 1 && layout.partitions(&ty.shape) && is_fair
    }

    /// Where to keep a host tensor that is sent to `wanted`: in the same blocks, so that each is
    /// one broadcast, but with a single copy of each and cut further if it is large.
    pub fn storage(&self, ty: &TensorType, wanted: &Layout) -> Layout {
        let (mut split, order) =
            (Split { first_tile: 0, ..split_of(&ty.shape, wanted) }, wanted.order.clone());
        for ((block, cut), size) in split.block.iter_mut().zip(&wanted.cuts).zip(&ty.shape) {
            // The blocks that are wanted may have halos and padding.
            if cut.step != cut.extent || cut.parts * cut.step < *size || cut.step > *size {
                *block = size.div_ceil(cut.parts);
            }
        }
        let pieces = ty.dtype.bytes(split.block.iter().product()).div_ceil(self.fair_share(ty));
        let tiles = split.tiles().saturating_mul(2 * pieces - 1).min(self.target.tiles);
        if pieces > 1 {
            refine(&mut split, &order, tiles);
        }
        split.own_layout(order)
    }

    /// The most bytes of a weight that one tile should keep: a little over an even share, or a
    /// small part of the tile.
    pub fn fair_share(&self, ty: &TensorType) -> usize {
        let even = ty.bytes().div_ceil(self.target.tiles);
        (even + even / 4).max(self.target.bytes_per_tile / 256)
    }

    pub fn tiles_for(&self, elements: usize) -> usize {
        (elements / self.grain).clamp(1, self.target.tiles)
    }

    /// Halves the axes in turn for as long as there are tiles. `paired` keeps blocks of 2 or more.
    pub fn finest(&self, extents: &[usize], order: Vec<usize>, paired: Option<usize>) -> Split {
        let mut split = uncut(extents, order);
        loop {
            let before = split.tiles();
            for axis in 0..extents.len() {
                let block = split.block[axis];
                split.block[axis] = block.div_ceil(2);
                if split.tiles() > self.target.tiles || (paired == Some(axis) && block <= 2) {
                    split.block[axis] = block;
                }
            }
            if split.tiles() == before {
                return split;
            }
        }
    }
}

/// The split whose boxes are the blocks of `layout`, a partition of a tensor of `shape`.
pub(crate) fn split_of(shape: &[usize], layout: &Layout) -> Split {
    let mut order: Vec<_> = (0..shape.len()).collect();
    order.sort_by_key(|&axis| Reverse(layout.cuts[axis].tile_stride));
    Split { first_tile: layout.first_tile, extents: shape.to_vec(), block: layout.block(), order }
}

fn uncut(extents: &[usize], order: Vec<usize>) -> Split {
    Split { first_tile: 0, extents: extents.to_vec(), block: extents.to_vec(), order }
}

/// Cuts `axes` further, each as far as it goes before the next, to use up to `tiles`.
fn refine(split: &mut Split, axes: &[usize], tiles: usize) {
    for &axis in axes {
        let pieces = (tiles / split.tiles()).max(1);
        split.block[axis] = split.block[axis].div_ceil(pieces);
    }
}
