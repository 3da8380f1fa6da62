//! A chip's memory and the threads that work on it, with the copies into and out of it.

#![allow(unsafe_code, reason = "it upholds what receivers ask of tile memory")]

use poptile_graph::{Buffer, Result, SharedBytes, Tensor, TensorType};
use poptile_ipu::{Program, Variable};

use crate::grid::Grid;
use crate::memory::{Geometry, TileMemory};
use crate::route::Receiver;
use crate::workers::Workers;

/// About what a host core's own cache holds.
const CACHE_BYTES: usize = 1 << 20;

pub(crate) struct Chip {
    pub memory: TileMemory,
    pub workers: Workers,
    /// Its streaming memory: the slots of each of the program's remotes.
    pub remotes: Vec<Vec<Option<Tensor>>>,
}

impl Chip {
    pub fn new(program: &Program, geometry: Geometry) -> Result<Chip> {
        let remotes = program.remotes.iter().map(|remote| vec![None; remote.slots]).collect();
        Ok(Chip { memory: TileMemory::new(geometry)?, workers: Workers::default(), remotes })
    }

    /// Writes every block of `variable`, from `host` or else from the tiles.
    ///
    /// # Safety
    /// The receiver must be one for that source and this variable, in this chip's program.
    pub unsafe fn deliver(
        &mut self,
        variable: &Variable,
        receiver: &Receiver,
        host: Option<&[u8]>,
    ) -> Result<()> {
        let (memory, layout, addresses) = (&self.memory, &variable.layout, variable.addresses());
        let work = layout.tiles.saturating_mul(50 + receiver.bytes / 8);
        // A block of a large tensor is many short runs of it, and the host would wait for each. So
        // tiles go in the tensor's order, and it is read through just ahead of them.
        let mut reaches = Vec::new();
        if host.is_some_and(|host| host.len() > CACHE_BYTES / 4) {
            reaches.extend((0..layout.tiles).map(|tile| (receiver.reach(tile), tile)));
            reaches.sort_by_key(|(reach, _)| reach.start);
        }
        self.workers.for_tiles(Grid::row(layout.tiles), work, |_, positions| {
            let (source, mut read) = (host.map_or(memory.base().cast_const(), <[u8]>::as_ptr), 0);
            for position in positions {
                let tile = reaches.get(position).map_or(position, |(reach, tile)| {
                    if reach.len() < CACHE_BYTES {
                        touch(host.and_then(|host| host.get(reach.start.max(read)..reach.end)));
                        read = reach.end.max(read);
                    }
                    *tile
                });
                // SAFETY: each thread writes the blocks of its own tiles, and the verifier has
                // found the variable apart from everything that its exchange reads.
                unsafe {
                    receiver.receive(
                        tile,
                        source,
                        memory.block_mut(layout.first_tile + tile, &addresses),
                    )
                };
            }
            Ok(())
        })
    }

    /// Fills `bytes` on the host.
    ///
    /// # Safety
    /// The receiver must be one from a variable of this chip's program to the host.
    pub unsafe fn send(&self, receiver: &Receiver, bytes: &mut [u8]) {
        // SAFETY: nothing writes to the tiles while `self` is borrowed.
        unsafe { receiver.receive(0, self.memory.base(), bytes) };
    }

    /// A new tensor on the host.
    ///
    /// # Safety
    /// The receiver must be one from a variable of this chip's program to the host.
    pub unsafe fn collect(&self, ty: &TensorType, receiver: &Receiver) -> Result<Tensor> {
        let mut buffer = Buffer::zeroed(ty.bytes())?;
        // SAFETY: the caller vouches for the receiver.
        unsafe { self.send(receiver, &mut buffer) };
        Tensor::from_shared(ty.clone(), SharedBytes::new(buffer))
    }
}

/// Reads a byte of each cache line. A prefetch would skip the pages of a file that are not mapped.
fn touch(bytes: Option<&[u8]>) {
    std::hint::black_box(bytes.unwrap_or_default().iter().step_by(64).fold(0, |all, x| all | x));
}
