//! The tensors of a tile program: on the tiles, in streaming memory, and on the host.

use std::ops::Range;

use poptile_graph::{Location, Mapping, Tensor, TensorType};
use serde::{Deserialize, Serialize};

use crate::Layout;

/// The name and type of an input, an output or a weight.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// Its name. An output that the model did not name is called by its position.
    pub name: String,
    /// Its dtype and shape.
    pub ty: TensorType,
}

impl Port {
    /// Whether it is an input or an output of the entry of this name.
    #[doc(hidden)]
    pub fn is_of(&self, entry: &str) -> bool {
        self.name.split_once(':').is_some_and(|(own, _)| own == entry)
    }

    #[doc(hidden)]
    pub fn new(name: impl Into<String>, ty: TensorType) -> Port {
        Port { name: name.into(), ty }
    }
}

/// A position in a program's `variables`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VariableId(pub usize);

/// A tensor on the tiles. It is never empty.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Unique in the program.
    pub name: String,
    /// Its dtype, and the shape whose axes the layout cuts.
    pub ty: TensorType,
    /// Which tiles hold what.
    pub layout: Layout,
    /// Where its block starts, in bytes. It is the same on each of its tiles.
    pub address: usize,
    /// Whether it is there before a call.
    pub contents: Contents,
    /// The layer that it belongs to.
    pub location: Location,
}

/// What a variable holds when a call starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Nothing. It holds its memory only from its first write to its last use.
    Temporary,
    /// A weight, as uploaded or as the last call left it. The mapping rearranges the host's
    /// tensor into the variable, so that a transposed weight is never transposed on the tiles.
    Weight(Port, Mapping),
    /// A tensor, rearranged likewise.
    Constant(Tensor, Mapping),
}

impl Variable {
    /// What it takes on each of its tiles.
    pub fn bytes_per_tile(&self) -> usize {
        self.ty.dtype.bytes(self.layout.block_elements())
    }

    /// The most bytes that one tile holds out of any `elements` of its elements.
    pub(crate) fn share_of(&self, elements: usize) -> usize {
        self.ty.dtype.bytes(elements).min(self.bytes_per_tile())
    }

    /// The bytes that it takes on each of its tiles.
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address.saturating_add(self.bytes_per_tile())
    }

    /// Whether it keeps its memory between calls.
    pub fn is_resident(&self) -> bool {
        self.contents != Contents::Temporary
    }

    /// Whether the two take any of the same bytes of the same tile.
    pub fn overlaps(&self, other: &Variable) -> bool {
        let meet = |a: Range<usize>, b: Range<usize>| a.start < b.end && b.start < a.end;
        meet(self.layout.tile_range(), other.layout.tile_range())
            && meet(self.addresses(), other.addresses())
    }
}

/// A tensor in a chip's streaming memory, or a ring of them.
#[derive(Clone, Debug)]
pub struct Remote {
    /// The weight's name, or else a name that is unique in the program.
    pub name: String,
    /// The type of one tensor.
    pub ty: TensorType,
    /// How many tensors it holds.
    pub slots: usize,
    /// Whether it is uploaded, and keeps its value between calls.
    pub is_weight: bool,
}
