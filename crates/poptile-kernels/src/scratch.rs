//! The memory that kernels work in.

use bytemuck::{cast_slice, cast_slice_mut};
use poptile_graph::DType;
use pulp::Arch;

use crate::FloatUnit;
use crate::lane::{Chunk, Lane};
use crate::microkernel::LANES;

/// One thread's working memory. No result depends on what earlier calls left in it, unless
/// `repeats` says so.
#[derive(Default)]
pub struct Scratch {
    /// The control bits that kernels obey, and the overflows that they count.
    pub floats: FloatUnit,
    /// For a product's inputs: whether they hold what they did for the product before.
    pub repeats: [bool; 2],
    pub(crate) arch: Arch,
    /// Those inputs as `f32`, where they cannot be read in place.
    pub(crate) widened: [Widened; 2],
    pub(crate) chunks: Vec<Chunk>,
}

#[derive(Default)]
pub(crate) struct Widened {
    room: Vec<Chunk>,
    length: usize,
}

impl Widened {
    /// The first `length` elements of an operand, readable a vector past their end; or the operand
    /// itself if that is 0. What `repeats` is not converted again.
    #[inline(always)]
    pub fn of<'a>(
        &'a mut self,
        dtype: DType,
        bytes: &'a [u8],
        length: usize,
        repeats: bool,
    ) -> &'a [f32] {
        let is_ready = std::mem::replace(&mut self.length, length) == length && repeats;
        if length == 0 {
            // An empty slice of bytes need not be aligned.
            return if bytes.is_empty() { &[] } else { cast_slice(bytes) };
        }
        if !is_ready {
            let chunks = (4 * (length + LANES)).div_ceil(size_of::<Chunk>());
            let (elements, slack) =
                cast_slice_mut(at_least(&mut self.room, chunks)).split_at_mut(length);
            f32::load(dtype, bytes, 0, 1, elements);
            // Leftovers could be subnormal, which is slow.
            slack[..LANES].fill(0.0);
        }
        cast_slice(&self.room)
    }
}

impl Scratch {
    /// Working memory for running on a given instruction set.
    #[cfg(test)]
    pub(crate) fn with_arch(arch: Arch) -> Scratch {
        Scratch { arch, ..Scratch::default() }
    }

    pub(crate) fn chunks(&mut self, count: usize) -> &mut [Chunk] {
        self.parts(count).0
    }

    pub(crate) fn parts(&mut self, count: usize) -> (&mut [Chunk], &mut FloatUnit) {
        (at_least(&mut self.chunks, count), &mut self.floats)
    }
}

/// So many of `chunks`, which grow if they must.
#[inline(always)]
pub(crate) fn at_least(chunks: &mut Vec<Chunk>, count: usize) -> &mut [Chunk] {
    if chunks.len() < count {
        chunks.resize(count, bytemuck::Zeroable::zeroed());
    }
    &mut chunks[..count]
}
