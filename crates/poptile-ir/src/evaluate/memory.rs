//! The bytes that the evaluator's values are views of.

use std::collections::VecDeque;

use poptile_graph::{Buffer, Result, SharedBytes, Tensor, TensorType};

/// How many buffers wait to be used again. A fresh one costs a page fault for every 4 KiB.
const SPARES: usize = 24;

/// Names the bytes of one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Slot(pub usize);

/// A position in a slot, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub slot: Slot,
    pub start: usize,
}

enum Contents {
    Nothing,
    Shared(SharedBytes),
    /// So many of its bytes.
    Own(Buffer, usize),
}

#[derive(Default)]
pub(super) struct Memory {
    slots: Vec<Contents>,
    /// The latest first, since it may still be in a cache.
    spares: VecDeque<Buffer>,
}

impl Memory {
    /// The slot that [`Memory::add_slot`] will give. Later ones are greater.
    pub fn next_slot(&self) -> Slot {
        Slot(self.slots.len())
    }

    pub fn add_slot(&mut self) -> Slot {
        self.slots.push(Contents::Nothing);
        Slot(self.slots.len() - 1)
    }

    pub fn give(&mut self, slot: Slot, tensor: &Tensor) {
        self.slots[slot.0] = Contents::Shared(tensor.shared_bytes().clone());
    }

    /// Puts in `slot` so many bytes, all of which `write` must set. It may read the other slots.
    pub fn make(
        &mut self,
        slot: Slot,
        bytes: usize,
        write: impl FnOnce(&Memory, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.free(slot);
        let suits = |spare: &Buffer| (bytes..=bytes + bytes / 2).contains(&spare.len());
        let spare = self.spares.iter().position(suits).and_then(|at| self.spares.remove(at));
        let mut buffer = spare.map_or_else(|| Buffer::zeroed(bytes), Ok)?;
        write(self, &mut buffer[..bytes])?;
        self.slots[slot.0] = Contents::Own(buffer, bytes);
        Ok(())
    }

    pub fn free(&mut self, slot: Slot) {
        if let Contents::Own(buffer, _) =
            std::mem::replace(&mut self.slots[slot.0], Contents::Nothing)
        {
            self.spares.truncate(SPARES - 1);
            self.spares.push_front(buffer);
        }
    }

    /// All from `place` on.
    pub fn bytes(&self, Place { slot, start }: Place) -> &[u8] {
        match &self.slots[slot.0] {
            Contents::Shared(bytes) => &bytes[start..],
            Contents::Own(buffer, length) => &buffer[start..*length],
            Contents::Nothing => unreachable!("a slot is filled before its uses, and freed after"),
        }
    }

    /// The tensor that lies in row-major order from `place`. It shares the bytes.
    pub fn tensor(&mut self, Place { slot, start }: Place, ty: &TensorType) -> Result<Tensor> {
        if ty.elements() == 0 {
            return Tensor::from_bytes(ty.dtype, &ty.shape, &[]);
        }
        let shared = match std::mem::replace(&mut self.slots[slot.0], Contents::Nothing) {
            Contents::Shared(bytes) => bytes,
            Contents::Own(buffer, length) => {
                SharedBytes::new(buffer).slice(0, length).expect("the buffer has so many")
            }
            Contents::Nothing => unreachable!("a slot is filled before its uses, and freed after"),
        };
        let bytes = shared.slice(start, ty.bytes()).expect("a view lies inside its slot");
        self.slots[slot.0] = Contents::Shared(shared);
        Tensor::from_shared(ty.clone(), bytes)
    }
}
