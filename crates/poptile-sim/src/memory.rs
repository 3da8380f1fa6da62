//! The private memories of the tiles, side by side in one mapping.

#![allow(unsafe_code, reason = "threads work on disjoint blocks of one mapping")]

use std::ops::Range;

use memmap2::{MmapMut, MmapRaw};
use poptile_graph::{Error, Result};

/// A cache line.
const LINE: usize = 64;

/// How much of the chip a program uses, and so how the host lays it out.
#[derive(Clone, Copy)]
pub(crate) struct Geometry {
    /// From one tile's address 0 to the next one's, in bytes.
    pub pitch: usize,
    tiles: usize,
    used_bytes: usize,
}

impl Geometry {
    /// For a program that needs these bytes on each tile.
    pub fn new(tile_bytes: &[usize]) -> Geometry {
        let fullest = tile_bytes.iter().copied().max().unwrap_or(0);
        // With an odd number of lines, one address on many tiles falls into different cache sets.
        let pitch = (fullest.div_ceil(LINE) | 1) * LINE;
        let tiles = tile_bytes.iter().rposition(|&bytes| bytes > 0).map_or(1, |last| last + 1);
        Geometry { pitch, tiles, used_bytes: tile_bytes.iter().sum() }
    }
}

/// The host backs only the pages that are touched, so a small model costs little on a large chip.
pub(crate) struct TileMemory {
    map: MmapRaw,
    geometry: Geometry,
}

impl TileMemory {
    pub fn new(geometry: Geometry) -> Result<TileMemory> {
        let bytes = geometry.pitch * geometry.tiles;
        let map = MmapMut::map_anon(bytes).map_err(|error| {
            Error::limit(format!("the host cannot map {bytes} bytes of tile memory: {error}"))
        })?;
        // A step touches every tile, which is more small pages than a TLB holds. This is a hint,
        // and the simulator is right without it.
        #[cfg(target_os = "linux")]
        if geometry.used_bytes >= (bytes / 2).max(8 << 20) {
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        tracing::info!(target: "device", "mapped {bytes} bytes for {} tiles", geometry.tiles);
        Ok(TileMemory { map: map.into(), geometry })
    }

    /// Address 0 of tile 0.
    pub fn base(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    /// Whether `addresses` of `tile` are simulated: whether the program could use them.
    pub fn contains(&self, tile: usize, addresses: &Range<usize>) -> bool {
        tile < self.geometry.tiles
            && addresses.start <= addresses.end
            && addresses.end <= self.geometry.pitch
    }

    #[inline(always)]
    fn pointer(&self, tile: usize, addresses: &Range<usize>) -> *mut u8 {
        assert!(self.contains(tile, addresses));
        self.base().wrapping_add(tile * self.geometry.pitch + addresses.start)
    }

    /// # Safety
    /// Nothing may write these bytes while the slice lives.
    #[inline(always)]
    pub unsafe fn block(&self, tile: usize, addresses: &Range<usize>) -> &[u8] {
        // SAFETY: `pointer` has checked the range, and the caller rules out writes.
        unsafe { std::slice::from_raw_parts(self.pointer(tile, addresses), addresses.len()) }
    }

    /// # Safety
    /// Nothing else may read or write these bytes while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "each thread takes the blocks of its own tiles")]
    pub unsafe fn block_mut(&self, tile: usize, addresses: &Range<usize>) -> &mut [u8] {
        // SAFETY: `pointer` has checked the range, and the caller rules out other uses.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(tile, addresses), addresses.len()) }
    }

    /// Asks the host to bring the start of a block into its cache. The blocks of neighbouring
    /// tiles are far apart, so its own prefetcher never sees one coming.
    #[inline(always)]
    pub fn prefetch(&self, tile: usize, addresses: &Range<usize>) {
        poptile_kernels::prefetch(self.pointer(tile, addresses), addresses.len().min(4096));
    }

    /// The same for a block that is about to be written. Another core often has it from the step
    /// before, and each store would wait for that core to give up a line.
    #[inline(always)]
    pub fn prefetch_to_write(&self, tile: usize, addresses: &Range<usize>) {
        let bytes = addresses.len().min(16_384);
        poptile_kernels::prefetch_to_write(self.pointer(tile, addresses), bytes);
    }

    /// Some bytes of one tile, while nothing runs.
    pub fn bytes(&mut self, tile: usize, addresses: &Range<usize>) -> &mut [u8] {
        // SAFETY: the slice borrows the whole memory exclusively.
        unsafe { self.block_mut(tile, addresses) }
    }
}
