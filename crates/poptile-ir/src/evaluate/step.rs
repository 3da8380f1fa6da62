//! What the evaluator makes of a graph.

use std::sync::Arc;

use poptile_graph::{Location, Mapping, Result, Scalar, TensorType};
use poptile_kernels::WholeProduct;

use super::memory::{Memory, Place, Slot};
use super::slabs::Slabs;
use crate::Loop;

/// The steps of a graph or a region.
pub(super) struct Block {
    pub parameters: Vec<Slot>,
    pub steps: Vec<Step>,
    pub results: Vec<Whole>,
    /// The slots of enclosing blocks that it reads.
    pub captures: Vec<Slot>,
    /// Its own slots that last until its end.
    pub frees: Vec<Slot>,
}

pub(super) struct Step {
    pub work: Work,
    pub location: Location,
    /// The slots that it is the last to need.
    pub frees: Vec<Slot>,
}

/// A tensor in row-major order without gaps.
pub(super) struct Whole {
    pub place: Place,
    pub ty: TensorType,
}

pub(super) enum Work {
    Assemble {
        to: Slot,
        ty: TensorType,
        fill: Option<Scalar>,
        pieces: Vec<(Slot, Mapping)>,
    },
    Compute {
        to: Slot,
        bytes: usize,
        slabs: Slabs,
    },
    Pack(Packing),
    Multiply {
        to: Slot,
        bytes: usize,
        product: Arc<WholeProduct>,
        x: Place,
        packed: Slot,
    },
    Check {
        condition: Whole,
        message: String,
    },
    Update {
        name: String,
        value: Whole,
    },
    HostCall {
        function: String,
        arguments: Vec<Whole>,
        results: Vec<(Slot, TensorType)>,
    },
    If {
        condition: Whole,
        branches: Box<[Block; 2]>,
        results: Vec<Slot>,
    },
    /// The operands and the body's parameters are the carried values and then the sequences.
    Repeat {
        rounds: Loop,
        operands: Vec<Whole>,
        body: Box<Block>,
        results: Vec<(Slot, TensorType)>,
    },
    /// The operands and the body's results are a condition and then the carried values.
    While {
        operands: Vec<Whole>,
        body: Box<Block>,
        results: Vec<Slot>,
    },
}

impl Work {
    pub fn reads(&self) -> Vec<Slot> {
        let slots = |all: &[Whole]| all.iter().map(|whole| whole.place.slot).collect::<Vec<_>>();
        match self {
            Work::Assemble { pieces, .. } => pieces.iter().map(|(slot, _)| *slot).collect(),
            Work::Compute { slabs, .. } => slabs.reads().collect(),
            Work::Pack(packing) => vec![packing.from.slot],
            Work::Multiply { x, packed, .. } => vec![x.slot, *packed],
            Work::Check { condition: value, .. } | Work::Update { value, .. } => {
                vec![value.place.slot]
            }
            Work::HostCall { arguments, .. } => slots(arguments),
            Work::If { condition, branches, .. } => {
                [&[condition.place.slot][..], &branches[0].captures, &branches[1].captures].concat()
            }
            Work::Repeat { operands, body, .. } | Work::While { operands, body, .. } => {
                [&slots(operands)[..], &body.captures].concat()
            }
        }
    }
}

/// Lays out the second operand of a product as its kernel reads it.
pub(super) struct Packing {
    pub product: Arc<WholeProduct>,
    pub from: Place,
    pub to: Slot,
}

impl Packing {
    pub fn run(&self, memory: &mut Memory) -> Result<()> {
        memory.make(self.to, self.product.packed_bytes(), |memory, packed| {
            self.product.pack(memory.bytes(self.from), packed);
            Ok(())
        })
    }
}
