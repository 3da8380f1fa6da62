//! Reading and writing a strided block as one sequence of lanes.

use poptile_graph::DType;

use crate::lane::Lane;

/// How an operand's elements lie in a slice of bytes that starts with the first of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// The type of the elements.
    pub dtype: DType,
    /// The distance in elements between neighbours along each axis. It is 0 on an axis that the
    /// operand broadcasts along.
    pub strides: Vec<usize>,
}

/// The elements of a block in some order, as rows of evenly spaced elements.
pub(crate) struct Access {
    pub dtype: DType,
    /// Where each row starts.
    rows: Vec<usize>,
    row_length: usize,
    stride: usize,
    /// Whether there are several rows, and all are the same elements.
    is_periodic: bool,
}

/// The positions of a box of `(size, stride)` axes, outermost first, in row-major order.
pub(crate) fn positions(axes: impl IntoIterator<Item = (usize, usize)>) -> Vec<usize> {
    axes.into_iter().filter(|&(size, _)| size > 1).fold(vec![0], |outer, (size, stride)| {
        let mut all = Vec::with_capacity(outer.len() * size);
        outer.iter().for_each(|at| all.extend((0..size).map(|i| at + i * stride)));
        all
    })
}

impl Access {
    /// The elements of a box of `(size, stride)` axes, outermost first, in row-major order.
    pub fn new(dtype: DType, axes: impl IntoIterator<Item = (usize, usize)>) -> Access {
        let mut axes: Vec<_> = axes.into_iter().filter(|&(size, _)| size > 1).collect();
        let (mut row_length, stride) = axes.pop().unwrap_or((1, 1));
        while let Some((size, _)) = axes.pop_if(|(_, outer)| *outer == row_length * stride) {
            row_length *= size;
        }
        let is_periodic = !axes.is_empty() && axes.iter().all(|&(_, stride)| stride == 0);
        Access { dtype, rows: positions(axes), row_length, stride, is_periodic }
    }

    pub fn len(&self) -> usize {
        self.rows.len() * self.row_length
    }

    /// How many elements in a row lie next to each other.
    pub fn run(&self) -> usize {
        if self.stride == 1 { self.row_length } else { 1 }
    }

    /// Every position, in order.
    #[inline(always)]
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.positions_from(0)
    }

    /// The positions of the elements from number `start` on.
    #[inline(always)]
    pub fn positions_from(&self, start: usize) -> impl Iterator<Item = usize> {
        let pieces = self.pieces(start, self.len() - start);
        pieces.flat_map(move |(at, piece)| (0..piece.len()).map(move |i| at + i * self.stride))
    }

    /// The position of the element with this number.
    pub fn position(&self, number: usize) -> usize {
        self.rows[number / self.row_length] + number % self.row_length * self.stride
    }

    /// Copies the elements from number `start` on into `lanes`, with the block moved by `base`.
    #[inline(always)]
    pub fn load<L: Lane>(&self, bytes: &[u8], base: usize, start: usize, lanes: &mut [L]) {
        let is_short = self.is_periodic && 8 * self.row_length <= lanes.len();
        let mut done = if is_short { 2 * self.row_length } else { lanes.len() };
        for (at, piece) in self.pieces(start, done) {
            L::load(self.dtype, bytes, base + at, self.stride, &mut lanes[piece]);
        }
        while done < lanes.len() {
            let more = done.min(lanes.len() - done);
            lanes.copy_within(..more, done);
            done += more;
        }
    }

    /// Whether each run of `count` elements is the same as the one before.
    pub fn repeats_every(&self, count: usize) -> bool {
        let is_one = self.rows.len() == 1 && self.stride == 0;
        is_one || (self.is_periodic && count.is_multiple_of(self.row_length))
    }

    /// `bytes` as lanes, if the elements are lanes as they stand and lie in one run.
    #[inline(always)]
    pub fn dense<'a, L: Lane>(&self, bytes: &'a [u8]) -> Option<&'a [L]> {
        let is_dense = L::NATIVE == Some(self.dtype) && self.stride == 1 && self.rows.len() == 1;
        is_dense.then(|| bytemuck::cast_slice(bytes))
    }

    /// As [`Access::load`], but borrows the elements where they lie if it can.
    #[inline(always)]
    pub fn read<'a, L: Lane>(
        &self,
        bytes: &'a [u8],
        base: usize,
        start: usize,
        lanes: &'a mut [L],
    ) -> &'a [L] {
        if let Some(elements) = self.dense(bytes) {
            return &elements[base + start..][..lanes.len()];
        }
        self.load(bytes, base, start, lanes);
        lanes
    }

    /// Writes `lanes` over the elements from number `start` on.
    #[inline(always)]
    pub fn store<L: Lane>(&self, bytes: &mut [u8], start: usize, lanes: &[L]) {
        for (at, piece) in self.pieces(start, lanes.len()) {
            L::store(self.dtype, bytes, at, self.stride, &lanes[piece]);
        }
    }

    /// Cuts `count` elements from number `start` at the ends of rows.
    #[inline(always)]
    fn pieces(&self, start: usize, count: usize) -> Pieces<'_> {
        let (row, column) = match start < self.row_length {
            true => (0, start),
            false => (start / self.row_length, start % self.row_length),
        };
        Pieces { access: self, row, column, done: 0, count }
    }
}

struct Pieces<'a> {
    access: &'a Access,
    row: usize,
    column: usize,
    done: usize,
    count: usize,
}

impl Iterator for Pieces<'_> {
    /// A position in the block, and the lanes that lie from there on.
    type Item = (usize, std::ops::Range<usize>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.done == self.count {
            return None;
        }
        let at = self.access.rows[self.row] + self.column * self.access.stride;
        let end = self.count.min(self.done + self.access.row_length - self.column);
        let piece = self.done..end;
        (self.row, self.column, self.done) = (self.row + 1, 0, end);
        Some((at, piece))
    }
}
