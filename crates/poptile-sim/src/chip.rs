//! A chip's memory and the threads that work on it, with the copies into and out of it.

#![allow(unsafe_code, reason = "it upholds what receivers ask of tile memory")]

use poptile_graph::{Buffer, Result, SharedBytes, Tensor, TensorType};
use poptile_ipu::{Program, Variable};

use crate::memory::{Geometry, TileMemory};
use crate::route::Receiver;
use crate::workers::Workers;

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
        self.workers.for_tiles(layout.tiles, work, |_, tiles| {
            let source = host.map_or(memory.base().cast_const(), <[u8]>::as_ptr);
            for tile in tiles {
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
    pub unsafe fn send(&mut self, receiver: &Receiver, bytes: &mut [u8]) {
        // SAFETY: nothing else runs while `self` is borrowed.
        unsafe { receiver.receive(0, self.memory.base(), bytes) };
    }

    /// A new tensor on the host.
    ///
    /// # Safety
    /// The receiver must be one from a variable of this chip's program to the host.
    pub unsafe fn collect(&mut self, ty: &TensorType, receiver: &Receiver) -> Result<Tensor> {
        let mut buffer = Buffer::zeroed(ty.bytes())?;
        // SAFETY: the caller vouches for the receiver.
        unsafe { self.send(receiver, &mut buffer) };
        Tensor::from_shared(ty.clone(), SharedBytes::new(buffer))
    }
}
