//! The inputs, weights and constants of one chip, and how full the weights have made each tile.

use std::collections::{HashMap, VecDeque};

use poptile_graph::{Mapping, Result, Scalar, Tensor, TensorType, View, ViewOp};
use poptile_ipu::{Port, RemoteSlot, Target, VariableId};

use super::value::{HostId, Storage, Value};

pub(crate) struct HostTensors {
    pub(super) tensors: Vec<HostTensor>,
    /// The resident bytes of each tile so far.
    pub(super) load: Vec<usize>,
    /// Ranges of tiles start at multiples of this, so that neighbours can share their bus.
    alignment: usize,
    /// How many bytes more than others the tiles that a function's calls share may come to hold.
    slack: usize,
    /// For each function, the `(count, first)` of the ranges that its calls have taken for each of
    /// its weights.
    choices: HashMap<String, Vec<Vec<(usize, usize)>>>,
    /// The function being planned, and how many ranges this call has chosen.
    call: Option<(String, usize)>,
    /// The tensors of streaming memory that are on the tiles.
    pub(super) loaded: Vec<HostId>,
    /// How many loops and branches of the model are open. What they read is loaded before them.
    pub depth: usize,
}

pub(super) struct HostTensor {
    pub(super) port: Port,
    pub(super) origin: Origin,
    pub(super) placement: Option<Placement>,
    /// If it is a run of a tensor of streaming memory, the element that it starts with.
    pub(super) first: usize,
}

pub(crate) enum Origin {
    /// The input at this position.
    Input(usize),
    Weight,
    Constant(Tensor),
    /// A tensor of streaming memory. A weight gets its place there when it is first needed.
    Remote(Option<RemoteSlot>),
}

pub(crate) struct Placement {
    pub variable: VariableId,
    /// The views that make the variable of the host's tensor, and the copy that they amount to.
    pub ops: Vec<ViewOp>,
    pub mapping: Mapping,
}

/// A value that is a rearrangement of a whole host tensor, which has no variable yet.
pub(crate) struct Unplaced {
    pub(super) host: HostId,
    pub(super) ops: Vec<ViewOp>,
    pub(super) view: View,
    /// Whether it will keep its memory between calls.
    pub is_resident: bool,
}

impl HostTensors {
    pub fn new(target: &Target) -> HostTensors {
        let (load, alignment) = (vec![0; target.tiles], target.tiles_per_shared_bus);
        let (tensors, choices, loaded) = Default::default();
        let slack = target.bytes_per_tile / 256;
        HostTensors { tensors, load, alignment, slack, choices, call: None, loaded, depth: 0 }
    }

    /// Ends an op. The next one that reads a tensor of streaming memory loads it again.
    pub fn forget_loads(&mut self) {
        if self.depth == 0 {
            self.loaded.drain(..).for_each(|host| self.tensors[host.0].placement = None);
        }
    }

    /// Starts a call. Its weights go to the same tiles as those of an earlier call, unless those are
    /// getting full, since calls can share their code only then.
    pub fn enter(&mut self, function: &str) {
        self.call = Some((function.to_owned(), 0));
    }

    pub fn leave(&mut self) {
        self.call = None;
    }

    /// The value of a tensor from the host.
    pub fn add(&mut self, name: &str, ty: &TensorType, origin: Origin) -> Value {
        if ty.elements() == 0 {
            return Value::empty(ty);
        }
        self.tensors.push(HostTensor {
            port: Port::new(name, ty.clone()),
            origin,
            placement: None,
            first: 0,
        });
        Value { ty: ty.clone(), storage: Storage::Host(HostId(self.tensors.len() - 1), Vec::new()) }
    }

    /// A value whose elements are all `number`.
    pub fn splat(&mut self, ty: &TensorType, number: Scalar) -> Result<Value> {
        let one = Tensor::from_scalars(TensorType::new(ty.dtype, []), &[number])?;
        let storage = match self.add("constant", &one.ty().clone(), Origin::Constant(one)).storage {
            Storage::Host(host, _) if ty.elements() > 0 => {
                Storage::Host(host, vec![ViewOp::Broadcast(ty.shape.clone())])
            }
            _ => Storage::Nowhere,
        };
        Ok(Value { ty: ty.clone(), storage })
    }

    /// The view that `value` is of a host tensor without a variable, if it is one.
    pub fn pending_view(&self, value: &Value) -> Option<View> {
        let Storage::Host(host, ops) = &value.storage else { return None };
        let tensor = Some(&self.tensors[host.0]).filter(|tensor| tensor.placement.is_none())?;
        ops.iter().try_fold(View::contiguous(&tensor.port.ty.shape), |view, op| view.apply(op))
    }

    /// `value`, if it can still be given any layout.
    pub fn unplaced(&self, value: &Value) -> Option<Unplaced> {
        let (view, Storage::Host(host, ops)) = (self.pending_view(value)?, &value.storage) else {
            return None;
        };
        let HostTensor { port, origin, .. } = &self.tensors[host.0];
        let is_whole =
            value.ty.elements() == port.ty.elements() && view.copy_out().inverse().is_some();
        let is_resident = matches!(origin, Origin::Weight | Origin::Constant(_));
        is_whole.then(|| Unplaced { host: *host, ops: ops.clone(), view, is_resident })
    }

    /// The first of `count` tiles in a row to put a weight on.
    pub fn choose_tiles(&mut self, count: usize) -> usize {
        let emptiest = self.emptiest(count);
        let Some((function, chosen)) = &mut self.call else { return emptiest };
        let choices = self.choices.entry(function.clone()).or_default();
        choices.resize(choices.len().max(*chosen + 1), Vec::new());
        let taken = &mut choices[*chosen];
        *chosen += 1;
        let fullest = |first: usize| self.load[first..first + count].iter().max().unwrap_or(&0);
        let limit = fullest(emptiest) + self.slack;
        let earlier = taken.iter().rev().find(|it| it.0 == count && *fullest(it.1) <= limit);
        earlier.map(|it| it.1).unwrap_or_else(|| {
            taken.push((count, emptiest));
            emptiest
        })
    }

    /// The first of `count` tiles in a row whose fullest one holds the least.
    fn emptiest(&self, count: usize) -> usize {
        // The tiles of the window that no later one is as full as, fullest first.
        let mut fullest: VecDeque<usize> = VecDeque::new();
        let mut best = (usize::MAX, 0);
        for (tile, &load) in self.load.iter().enumerate() {
            while fullest.back().is_some_and(|&earlier| self.load[earlier] <= load) {
                fullest.pop_back();
            }
            fullest.push_back(tile);
            if let Some(first) = (tile + 1).checked_sub(count) {
                if fullest[0] < first {
                    fullest.pop_front();
                }
                if first.is_multiple_of(self.alignment) {
                    best = best.min((self.load[fullest[0]], first));
                }
            }
        }
        best.1
    }
}
