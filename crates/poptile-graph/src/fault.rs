//! Hardware faults, which the simulator raises on request so that users can test their handlers.

use std::fmt;

/// What goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// A parity error in a tile's memory. Resetting the chip cures it.
    MemoryParity,
    /// A link goes down. Resetting the links cures it.
    Link,
    /// A tile stops responding. No reset of that chip cures it.
    DeadTile,
}

/// A fault at one step of the tile program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceFault {
    /// What goes wrong.
    pub kind: FaultKind,
    /// The position of the step that it strikes before.
    pub step: usize,
    /// The tile that reports it.
    pub tile: usize,
}

impl DeviceFault {
    /// A fault of this kind, before this step, on this tile.
    pub fn new(kind: FaultKind, step: usize, tile: usize) -> DeviceFault {
        DeviceFault { kind, step, tile }
    }
}

impl fmt::Display for DeviceFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            FaultKind::MemoryParity => "a memory parity error",
            FaultKind::Link => "a link failure",
            FaultKind::DeadTile => "no response",
        };
        write!(f, "{what} on tile {} at step {}; the chip's state is lost", self.tile, self.step)
    }
}
