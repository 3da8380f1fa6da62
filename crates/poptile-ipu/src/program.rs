//! The tile program.
//!
//! Every value lives in a variable, in the private memory of tiles. A vertex reads and writes its
//! own tile alone. Data crosses tiles only in an exchange, which never depends on the data.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut, Range};

use poptile_graph::{Location, Mapping, Scalar, Tensor, TensorType};
use poptile_kernels::Kernel;
use serde::{Deserialize, Serialize};

use crate::{Gathering, Layout, Link, Remote, RemoteSlot, Rounds, Split, Target};

/// What one chip holds and does.
#[derive(Clone, Debug)]
pub struct Program {
    /// The chip.
    pub target: Target,
    /// By [`VariableId`].
    pub variables: Vec<Variable>,
    /// What it has in streaming memory.
    pub remotes: Vec<Remote>,
    /// In order. Loops and branches are brackets in this one list.
    pub steps: Vec<Step>,
}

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
    #[doc(hidden)]
    pub fn new(name: impl Into<String>, ty: TensorType) -> Port {
        Port { name: name.into(), ty }
    }
}

/// A position in [`Program::variables`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VariableId(pub usize);

/// A tensor on the tiles. It is never empty.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Unique in the program.
    pub name: String,
    /// Its shape is the factoring of the row-major index that the layout cuts.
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
    /// Nothing. Its memory is its own only from its first write to its last use.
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
        self.layout.block_elements().saturating_mul(self.ty.dtype.size())
    }

    /// The most bytes that one tile has of so many of its elements.
    pub(crate) fn share_of(&self, elements: usize) -> usize {
        elements.saturating_mul(self.ty.dtype.size()).min(self.bytes_per_tile())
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

/// One step of all tiles.
#[derive(Clone, Debug)]
pub struct Step {
    /// What happens.
    pub action: Action,
    /// The op that it is a part of.
    pub location: Location,
}

/// What a step does. Exchanges, streams and branches begin with a sync of all tiles.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Action {
    /// Moves data between tiles. No variable is both read and written.
    Exchange(Vec<Delivery>),
    /// Runs one vertex on each tile of a split.
    Compute(Compute),
    /// Copies this round's item out of a sequence.
    Take(Slot),
    /// Copies this round's item into a sequence, which is whole when the loop ends.
    Put(Slot),
    /// Fills a variable with the next part of the input at this position, rearranged by the
    /// mapping. A port has one part for each time that its stream runs.
    StreamIn { input: usize, to: VariableId, mapping: Mapping },
    /// Fills the next part of the output at this position.
    StreamOut { output: usize, transfer: Transfer },
    /// Fills a variable from streaming memory, rearranged by the mapping.
    Load { from: RemoteSlot, to: VariableId, mapping: Mapping },
    /// Fills a tensor of streaming memory.
    Store { to: RemoteSlot, transfer: Transfer },
    /// Waits for all other chips, and trades tensors with them.
    Link(Link),
    /// Computes with the other replicas.
    Collective(Gathering),
    /// Waits while the host runs a function.
    HostCall(HostCall),
    /// Ends the call with this message if the one `bool` in `condition` is true.
    Check { condition: VariableId, message: String },
    /// Runs the steps up to the matching `End` this many times, at least once.
    Repeat { count: usize },
    /// Runs the steps up to the matching `End` only in these rounds of the innermost loop. So a
    /// pipeline fills and drains in the same loop that it runs in.
    When(Rounds),
    /// Runs the steps up to the matching `Else` if the one `bool` in `condition` is true, or else
    /// those from there to the matching `End`.
    If { condition: VariableId },
    /// Ends the first branch of an `If`.
    Else,
    /// Runs the steps up to the matching `End` once. Each call lists them with its own variables
    /// and layers; on the chip, those of one function share their code.
    Call { function: String },
    /// Ends a `Repeat`, a `When`, a `Call`, or the second branch of an `If`.
    End,
}

/// Writes a whole variable, on every tile that holds a part or a copy of it.
#[derive(Clone, Debug)]
pub struct Delivery {
    /// The variable written.
    pub to: VariableId,
    /// The value of the elements that no transfer writes.
    pub fill: Option<Scalar>,
    /// In order: a later one overwrites an earlier one.
    pub transfers: Vec<Transfer>,
}

/// Elements of a variable whose layout is a partition.
#[derive(Clone, Debug)]
pub struct Transfer {
    /// The variable read.
    pub from: VariableId,
    /// Which elements go where.
    pub mapping: Mapping,
}

/// One kernel over a split. Each operand's layout is the one that the split gives it.
#[derive(Clone, Debug)]
pub struct Compute {
    /// What each vertex runs.
    pub kernel: Kernel,
    /// Which tile has which box.
    pub split: Split,
    /// The variables read.
    pub inputs: Vec<VariableId>,
    /// The variable written, which is none of those.
    pub output: VariableId,
    /// Whether the vertices of the step before, on the same tiles, go on to do this one.
    pub is_fused: bool,
}

/// The place in a sequence that the current round of the innermost loop has.
///
/// The sequence is laid out as the item is, with one more axis that is outermost and whole on each
/// tile. So no data leaves its tile, and no exchange depends on the round.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// The items.
    pub sequence: VariableId,
    /// The other end of the copy.
    pub item: VariableId,
    /// Which of them this round has.
    pub place: Place,
}

/// How a round finds its item in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// There is one for each round, in order.
    Forwards,
    /// The first round has the last one.
    Backwards,
    /// The sequence is a pipeline's stash, which is used round and round. The item is that of the
    /// batch which entered the pipeline this many rounds ago.
    #[allow(missing_docs)]
    Ring { delay: usize },
}

impl Place {
    /// The position in a sequence of `length` items.
    pub fn position(self, round: usize, length: usize) -> usize {
        match self {
            Place::Forwards => round,
            Place::Backwards => length - 1 - round,
            Place::Ring { delay } => (round - delay) % length,
        }
    }
}

/// A call of the host's function of this name. An empty tensor has a type and nothing else.
#[derive(Clone, Debug)]
pub struct HostCall {
    /// Its name.
    pub function: String,
    /// What is streamed to the host.
    pub arguments: Vec<(TensorType, Option<Transfer>)>,
    /// What is streamed back, each into a variable of its type.
    pub results: Vec<(TensorType, Option<VariableId>)>,
}

impl Action {
    /// The variables that it reads.
    pub fn reads(&self) -> Vec<VariableId> {
        match self {
            Action::Exchange(all) => {
                all.iter().flat_map(|d| &d.transfers).map(|t| t.from).collect()
            }
            Action::Compute(compute) => compute.inputs.clone(),
            Action::Take(slot) => vec![slot.sequence],
            Action::Put(slot) => vec![slot.item],
            Action::StreamOut { transfer, .. } | Action::Store { transfer, .. } => {
                vec![transfer.from]
            }
            Action::Link(link) => link.sends.iter().map(|message| message.end.from).collect(),
            Action::Collective(gathering) => vec![gathering.from.from],
            Action::HostCall(call) => {
                call.arguments.iter().filter_map(|(_, t)| Some(t.as_ref()?.from)).collect()
            }
            Action::If { condition } | Action::Check { condition, .. } => vec![*condition],
            Action::StreamIn { .. } | Action::Repeat { .. } | Action::Call { .. } => Vec::new(),
            Action::Load { .. } | Action::When(_) | Action::Else | Action::End => Vec::new(),
        }
    }

    /// The variables that it writes.
    pub fn writes(&self) -> Vec<VariableId> {
        match self {
            Action::Exchange(all) => all.iter().map(|delivery| delivery.to).collect(),
            Action::Compute(compute) => vec![compute.output],
            Action::Take(slot) => vec![slot.item],
            Action::Put(slot) => vec![slot.sequence],
            Action::StreamIn { to, .. } | Action::Load { to, .. } => vec![*to],
            Action::Link(link) => link.receives.iter().map(|message| message.end).collect(),
            Action::Collective(gathering) => vec![gathering.to],
            Action::Store { .. } | Action::When(_) => Vec::new(),
            Action::HostCall(call) => call.results.iter().filter_map(|(_, to)| *to).collect(),
            Action::StreamOut { .. } | Action::Repeat { .. } | Action::If { .. } => Vec::new(),
            Action::Check { .. } | Action::Call { .. } | Action::Else | Action::End => Vec::new(),
        }
    }

    /// Whether it starts a bracket.
    pub fn opens(&self) -> bool {
        matches!(
            self,
            Action::Repeat { .. }
                | Action::When(_)
                | Action::If { .. }
                | Action::Call { .. }
                | Action::Else
        )
    }

    /// Whether it is a compute step in the vertices of the step before.
    pub fn is_fused(&self) -> bool {
        matches!(self, Action::Compute(Compute { is_fused: true, .. }))
    }
}

impl Program {
    /// For each step that opens a bracket, the position of the `Else` or `End` that closes it; for
    /// an `End`, that of the step that it closes. The brackets must match.
    pub fn partners(&self) -> Vec<usize> {
        let mut partners: Vec<_> = (0..self.steps.len()).collect();
        let mut open = Vec::new();
        for (position, step) in self.steps.iter().enumerate() {
            if matches!(step.action, Action::Else | Action::End)
                && let Some(start) = open.pop()
            {
                (partners[start], partners[position]) = (position, start);
            }
            if step.action.opens() {
                open.push(position);
            }
        }
        partners
    }

    /// The inputs of a step that its output could take the memory of: a map reads each element
    /// before it writes the same one, or a narrower one.
    pub fn overwritable(&self, action: &Action) -> Vec<VariableId> {
        let Action::Compute(Compute { kernel: Kernel::Map(_), inputs, output, .. }) = action else {
            return Vec::new();
        };
        let Variable { ty, layout, .. } = &self[*output];
        let suits = |&id: &VariableId| {
            self[id].layout == *layout && self[id].ty.dtype.size() >= ty.dtype.size()
        };
        inputs.iter().copied().filter(suits).collect()
    }

    /// The input that a step does overwrite, and its output.
    pub fn overwritten(&self, action: &Action) -> Option<[VariableId; 2]> {
        let Action::Compute(Compute { output, .. }) = action else { return None };
        let is_there = |&id: &VariableId| self[id].address == self[*output].address;
        Some([self.overwritable(action).into_iter().find(is_there)?, *output])
    }

    /// For each tile, the end of the highest block among the variables that `counts` picks.
    pub fn high_water(&self, counts: impl Fn(&Variable) -> bool) -> Vec<usize> {
        // Most variables share their range of tiles with many others.
        let mut ends = BTreeMap::new();
        for variable in self.variables.iter().filter(|variable| counts(variable)) {
            let end = ends.entry((variable.layout.first_tile, variable.layout.tiles)).or_default();
            *end = variable.addresses().end.max(*end);
        }
        let mut marks = vec![0; self.target.tiles];
        for ((first, tiles), end) in ends {
            marks[first..][..tiles].iter_mut().for_each(|mark| *mark = end.max(*mark));
        }
        marks
    }
}

impl Index<VariableId> for Program {
    type Output = Variable;

    fn index(&self, id: VariableId) -> &Variable {
        &self.variables[id.0]
    }
}

impl IndexMut<VariableId> for Program {
    fn index_mut(&mut self, id: VariableId) -> &mut Variable {
        &mut self.variables[id.0]
    }
}
