//! The steps of a tile program. Loops, branches and calls hold their steps, so they form a tree.

use poptile_graph::{Location, Mapping, Scalar, TensorType};
use poptile_kernels::{Collective, Group, Kernel, ReduceOp};

use crate::{Split, VariableId};

/// One step of all tiles.
#[derive(Clone, Debug)]
pub struct Step {
    /// What happens.
    pub kind: StepKind,
    /// The op that it is a part of.
    pub location: Location,
}

/// What a step does. Exchanges, streams and branches begin with a sync of all tiles.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum StepKind {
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
    /// Fills a variable with a run of a tensor of streaming memory, rearranged by the mapping.
    Load { from: RemoteSlot, to: VariableId, mapping: Mapping },
    /// Fills a tensor of streaming memory, or a run of a weight there.
    Store { to: RemoteSlot, transfer: Transfer },
    /// Starts the next stream or load into this variable of the IO tiles. That step then only waits
    /// for the transfer to end. Until it has, the variable is in flight, and nothing may use it.
    Prefetch(VariableId),
    /// Waits for the stream out of this variable of the IO tiles, if one is under way. Such a stream
    /// only starts at its own step, and the variable is in flight until here.
    Drain(VariableId),
    /// Waits for all other chips, and trades tensors with them.
    Link(Link),
    /// Shares a tensor out among a group of replicas, or gathers one from them.
    Collective(CollectiveCall),
    /// Trades tensors with the two neighbours in a ring of replicas.
    Pass(Pass),
    /// Waits while the host runs a function.
    HostCall(HostCall),
    /// Ends the call with this message if the one `bool` in `condition` is true.
    Check { condition: VariableId, message: String },
    /// Runs its body `count` times, which is at least once. Each run is a round.
    Repeat { count: usize, body: Vec<Step> },
    /// Runs its body for as long as the one `bool` in `condition` is true. The tiles test that before
    /// the first round and after each.
    While { condition: VariableId, body: Vec<Step> },
    /// Runs its body only in these rounds of the innermost loop. This lets one loop fill a
    /// pipeline, run it and drain it.
    When { rounds: Rounds, body: Vec<Step> },
    /// Runs `then` if the one `bool` in `condition` is true, and `otherwise` if it is not.
    If { condition: VariableId, then: Vec<Step>, otherwise: Vec<Step> },
    /// Runs its body once. Each call has a body with its own variables and layers, but on the chip
    /// all calls of one function share their code.
    Call { function: String, body: Vec<Step> },
    /// One of several programs that share the chip and its weights. A call runs only one, and
    /// streams only the ports that are called `NAME:...` after it.
    Entry { name: String, body: Vec<Step> },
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
    /// The variables read: the kernel's operands, and then the output if the step accumulates.
    pub inputs: Vec<VariableId>,
    /// The variable written. It is none of the operands, unless a map changes one in place.
    pub output: VariableId,
    /// Whether it runs as part of the previous step's vertices, on the same tiles.
    pub is_fused: bool,
}

impl Compute {
    /// How it combines its results with what the output holds, if it does. Only a product and a
    /// scatter can.
    pub fn accumulation(&self) -> Option<ReduceOp> {
        let op = match self.kernel {
            Kernel::Contract(..) => ReduceOp::Sum,
            Kernel::Scatter(op, _) => op,
            _ => return None,
        };
        (self.inputs.get(2..) == Some(&[self.output])).then_some(op)
    }

    /// The inputs that the kernel's signature describes.
    pub fn operands(&self) -> &[VariableId] {
        &self.inputs[..self.inputs.len() - usize::from(self.accumulation().is_some())]
    }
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
    /// The sequence is a pipeline's stash, used as a ring buffer. The item belongs to the batch
    /// that entered the pipeline `delay` rounds ago.
    #[allow(missing_docs)]
    Ring { delay: usize },
    /// There is one for each replica of a group. The item is that of the replica which is so many
    /// places `ahead` of this one, and `per_round` more in each round.
    #[allow(missing_docs)]
    Peer { group: Group, ahead: isize, per_round: isize },
}

impl Place {
    /// The position in a sequence of `length` items.
    pub fn position(self, replica: usize, round: usize, length: usize) -> usize {
        match self {
            Place::Forwards => round,
            Place::Backwards => length - 1 - round,
            Place::Ring { delay } => (round - delay) % length,
            Place::Peer { group, ahead, per_round } => {
                let rank = group.rank(replica) as isize;
                (rank + ahead + per_round * (round % length) as isize).rem_euclid(length as isize)
                    as usize
            }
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

/// A meeting of all chips of all replicas, at which each may send to others of its own replica.
/// Between two chips, messages pair up in order.
#[derive(Clone, Debug, Default)]
pub struct Link {
    /// What leaves this chip.
    pub sends: Vec<Message<Transfer>>,
    /// What arrives, each into a variable of its type.
    pub receives: Vec<Message<VariableId>>,
}

/// The sending or receiving end of a tensor's transfer between two chips.
#[derive(Clone, Debug)]
pub struct Message<End> {
    /// The other chip.
    pub peer: usize,
    /// The tensor's type.
    pub ty: TensorType,
    /// Where the tensor is on this chip.
    pub end: End,
}

/// One step round a ring: this chip and the same chip of the other replicas of its group.
#[derive(Clone, Debug)]
pub struct Pass {
    /// The replicas of each ring, in order.
    pub group: Group,
    /// What each of them sends, all at once.
    pub hops: Vec<Hop>,
}

/// A tensor that each replica of a ring sends to one neighbour, and so gets from the other.
#[derive(Clone, Debug)]
pub struct Hop {
    /// Whether it goes to the next replica, rather than to the one before.
    pub is_forward: bool,
    /// What leaves.
    pub from: Transfer,
    /// What arrives.
    pub to: VariableId,
}

/// A collective op of this chip with the same chip of each other replica of its group.
#[derive(Clone, Debug)]
pub struct CollectiveCall {
    /// What they compute.
    pub op: Collective,
    /// Which replicas work together.
    pub group: Group,
    /// The type of the operand.
    pub ty: TensorType,
    /// The operand.
    pub from: Transfer,
    /// The result.
    pub to: VariableId,
}

/// One tensor of streaming memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteSlot {
    /// A position in the program's `remotes`.
    pub remote: usize,
    /// In a ring, the slot is that of the batch which entered the pipeline this many rounds ago.
    pub delay: usize,
}

/// Some of a loop's rounds, which are counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

impl StepKind {
    /// What it copies out of variables, to others or off the chip, in order.
    pub fn transfers(&self) -> Vec<&Transfer> {
        match self {
            Self::Exchange(all) => all.iter().flat_map(|delivery| &delivery.transfers).collect(),
            Self::StreamOut { transfer, .. } | Self::Store { transfer, .. } => vec![transfer],
            Self::Link(link) => link.sends.iter().map(|message| &message.end).collect(),
            Self::Collective(call) => vec![&call.from],
            Self::Pass(pass) => pass.hops.iter().map(|hop| &hop.from).collect(),
            Self::HostCall(call) => call.arguments.iter().flat_map(|(_, sent)| sent).collect(),
            Self::Compute(_) | Self::Take(_) | Self::Put(_) | Self::Check { .. } => Vec::new(),
            Self::StreamIn { .. } | Self::Load { .. } | Self::If { .. } => Vec::new(),
            Self::Repeat { .. } | Self::When { .. } | Self::Call { .. } => Vec::new(),
            Self::Prefetch(_) | Self::Drain(_) | Self::Entry { .. } => Vec::new(),
            Self::While { .. } => Vec::new(),
        }
    }

    /// The variables that it reads, apart from what the steps in its bodies read.
    pub fn reads(&self) -> Vec<VariableId> {
        match self {
            Self::Compute(compute) => compute.inputs.clone(),
            Self::Take(slot) => vec![slot.sequence],
            Self::Put(slot) => vec![slot.item],
            Self::Drain(from) => vec![*from],
            Self::If { condition, .. } | Self::Check { condition, .. } => vec![*condition],
            Self::While { condition, .. } => vec![*condition],
            _ => self.transfers().into_iter().map(|transfer| transfer.from).collect(),
        }
    }

    /// The variables that it writes, apart from what the steps in its bodies write.
    pub fn writes(&self) -> Vec<VariableId> {
        match self {
            Self::Exchange(all) => all.iter().map(|delivery| delivery.to).collect(),
            Self::Compute(compute) => vec![compute.output],
            Self::Take(slot) => vec![slot.item],
            Self::Put(slot) => vec![slot.sequence],
            Self::StreamIn { to, .. } | Self::Load { to, .. } | Self::Prefetch(to) => vec![*to],
            Self::Link(link) => link.receives.iter().map(|message| message.end).collect(),
            Self::Collective(call) => vec![call.to],
            Self::Pass(pass) => pass.hops.iter().map(|hop| hop.to).collect(),
            Self::Store { .. } | Self::Drain(_) | Self::When { .. } => Vec::new(),
            Self::HostCall(call) => call.results.iter().filter_map(|(_, to)| *to).collect(),
            Self::StreamOut { .. } | Self::Repeat { .. } | Self::If { .. } => Vec::new(),
            Self::Check { .. } | Self::Call { .. } | Self::Entry { .. } => Vec::new(),
            Self::While { .. } => Vec::new(),
        }
    }

    /// The lists of steps that it holds.
    pub fn bodies(&self) -> impl Iterator<Item = &[Step]> {
        let bodies = match self {
            Self::Repeat { body, .. } | Self::When { body, .. } => [Some(body), None],
            Self::Call { body, .. } | Self::Entry { body, .. } => [Some(body), None],
            Self::While { body, .. } => [Some(body), None],
            Self::If { then, otherwise, .. } => [Some(then), Some(otherwise)],
            _ => [None, None],
        };
        bodies.into_iter().flatten().map(Vec::as_slice)
    }

    /// A word for its kind.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Exchange(_) => "exchange",
            Self::Compute(_) => "compute",
            Self::Take(_) => "take",
            Self::Put(_) => "put",
            Self::StreamIn { .. } => "stream_in",
            Self::StreamOut { .. } => "stream_out",
            Self::Load { .. } => "load",
            Self::Store { .. } => "store",
            Self::Prefetch(_) => "prefetch",
            Self::Drain(_) => "drain",
            Self::Link(_) => "link",
            Self::Collective(call) => call.op.name(),
            Self::Pass(_) => "pass",
            Self::HostCall(_) => "host_call",
            Self::Check { .. } => "check",
            Self::Repeat { .. } => "repeat",
            Self::While { .. } => "while",
            Self::When { .. } => "rounds",
            Self::If { .. } => "if",
            Self::Call { .. } => "call",
            Self::Entry { .. } => "entry",
        }
    }

    /// Whether it is a compute step in the vertices of the step before.
    pub fn is_fused(&self) -> bool {
        matches!(self, Self::Compute(Compute { is_fused: true, .. }))
    }
}
