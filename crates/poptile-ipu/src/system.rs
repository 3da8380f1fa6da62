//! The programs of all chips of one replica, and what passes between them and off them.

use poptile_graph::TensorType;
use poptile_kernels::Collective;

use crate::{Action, Port, Program, Target, Transfer, VariableId};

/// What an executable runs. Replicas are a count: each runs these same programs.
#[derive(Clone, Debug)]
pub struct System {
    /// What the host streams in at each call. Each time that a stream runs, every replica takes the
    /// next part in turn.
    pub inputs: Vec<Port>,
    /// What it streams out, likewise.
    pub outputs: Vec<Port>,
    /// The inputs that the model changes in place. Their new values are the last outputs.
    pub updated_inputs: Vec<usize>,
    /// At least one.
    pub replicas: usize,
    /// The weights of which each replica holds an equal part, as a vector with zeros at the very
    /// end.
    pub sharded: Vec<Port>,
    /// At least one.
    pub chips: Vec<Program>,
}

impl System {
    /// The kind of chip.
    pub fn target(&self) -> &Target {
        &self.chips[0].target
    }

    /// Whether it is one chip, which waits for no other.
    pub fn is_alone(&self) -> bool {
        self.chips.len() * self.replicas == 1
    }
}

/// A meeting of all chips of all replicas, at which each may send to others of its own replica.
/// Between two chips, messages pair up in order.
#[derive(Clone, Debug, Default)]
pub struct Link {
    /// What leaves this chip.
    pub sends: Vec<Message<Transfer>>,
    /// What arrives, each into a variable of its type.
    pub receives: Vec<Message<VariableId>>,
}

/// One end of a tensor's way between two chips.
#[derive(Clone, Debug)]
pub struct Message<End> {
    /// The other chip.
    pub peer: usize,
    /// The tensor's.
    pub ty: TensorType,
    /// Where it is on this one.
    pub end: End,
}

/// A collective op of this chip with the same chip of each other replica.
#[derive(Clone, Debug)]
pub struct Gathering {
    /// What they compute.
    pub op: Collective,
    /// The type of the operand.
    pub ty: TensorType,
    /// The operand.
    pub from: Transfer,
    /// The result.
    pub to: VariableId,
}

/// A tensor in a chip's streaming memory, or a ring of them.
#[derive(Clone, Debug)]
pub struct Remote {
    /// A weight's own name; or else one that is unique in the program.
    pub name: String,
    /// That of one tensor.
    pub ty: TensorType,
    /// How many tensors it holds.
    pub slots: usize,
    /// Whether it is uploaded, and keeps its value between calls.
    pub is_weight: bool,
}

/// One tensor of streaming memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteSlot {
    /// A position in [`Program::remotes`].
    pub remote: usize,
    /// In a ring, the slot is that of the batch which entered the pipeline this many rounds ago.
    pub delay: usize,
}

/// Some of a loop's rounds, which are counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounds {
    /// The first.
    pub first: usize,
    /// From one to the next.
    pub step: usize,
    /// How many.
    pub count: usize,
}

impl Rounds {
    /// Whether `round` is one of them.
    pub fn contains(self, round: usize) -> bool {
        let since = round.checked_sub(self.first);
        since.is_some_and(|since| since.is_multiple_of(self.step) && since / self.step < self.count)
    }

    /// The last of them.
    pub fn last(self) -> usize {
        self.first.saturating_add(self.step.saturating_mul(self.count.saturating_sub(1)))
    }
}

impl Program {
    /// The positions of the steps that all chips take together: each `Link`, and the two ends of
    /// each loop that holds one. The brackets must match.
    pub fn meetings(&self) -> Vec<usize> {
        let mut is_meeting = vec![false; self.steps.len()];
        let (partners, mut loops) = (self.partners(), Vec::new());
        for (at, step) in self.steps.iter().enumerate() {
            loops.pop_if(|start| partners[*start] == at);
            match step.action {
                Action::Repeat { .. } => loops.push(at),
                Action::Link(_) => {
                    let ends = loops.iter().flat_map(|&start| [start, partners[start]]);
                    ends.chain([at]).for_each(|at| is_meeting[at] = true);
                }
                _ => {}
            }
        }
        (0..is_meeting.len()).filter(|&at| is_meeting[at]).collect()
    }

    /// The bytes of streaming memory that it needs.
    pub fn remote_bytes(&self) -> usize {
        let bytes = |remote: &Remote| remote.ty.bytes().saturating_mul(remote.slots);
        self.remotes.iter().map(bytes).fold(0, usize::saturating_add)
    }
}
