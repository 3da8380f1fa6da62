//! Placing inputs, weights and constants on the tiles, each once and where its first user wants it.

use std::collections::{HashMap, VecDeque};

use poptile_graph::{Mapping, Result, Scalar, Tensor, TensorType, View, ViewOp};
use poptile_ipu::{Action, Contents, Layout, Port, Remote, RemoteSlot, Target, VariableId};

use crate::emit::Emitter;
use crate::value::{Held, HostId, Storage, Value};

pub(crate) struct Hosts {
    tensors: Vec<HostTensor>,
    /// The resident bytes of each tile so far.
    load: Vec<usize>,
    /// Ranges of tiles start at multiples of this, so that neighbours can share their bus.
    alignment: usize,
    /// How many bytes more than others the tiles that a function's calls share may come to hold.
    slack: usize,
    /// For each function, the `(count, first)` of the ranges that its calls share, in order.
    choices: HashMap<String, Vec<(usize, usize)>>,
    /// The function being lowered, and how many ranges this call has chosen.
    call: Option<(String, usize)>,
    /// The tensors of streaming memory that are on the tiles.
    loaded: Vec<HostId>,
    /// How many loops and branches of the model are open. What they read is loaded before them.
    pub depth: usize,
}

struct HostTensor {
    port: Port,
    origin: Origin,
    placement: Option<Placement>,
}

pub(crate) enum Origin {
    /// The input at this position.
    Input(usize),
    Weight,
    Constant(Tensor),
    /// A tensor of streaming memory. A weight gets its place there when it is first needed.
    Remote(Option<RemoteSlot>),
}

struct Placement {
    variable: VariableId,
    /// The views that make the variable of the host's tensor, and the copy that they amount to.
    ops: Vec<ViewOp>,
    mapping: Mapping,
}

/// A value that is a rearrangement of a whole host tensor, which has no variable yet.
pub(crate) struct Unplaced {
    host: HostId,
    ops: Vec<ViewOp>,
    view: View,
    /// Whether it will keep its memory between calls.
    pub is_resident: bool,
}

impl Hosts {
    pub fn new(target: &Target) -> Hosts {
        let (load, alignment) = (vec![0; target.tiles], target.tiles_per_shared_bus);
        let (tensors, choices, loaded) = Default::default();
        let slack = target.bytes_per_tile / 4;
        Hosts { tensors, load, alignment, slack, choices, call: None, loaded, depth: 0 }
    }

    /// Ends an op. The next one that reads a tensor of streaming memory loads it again.
    pub fn forget_loads(&mut self) {
        if self.depth == 0 {
            self.loaded.drain(..).for_each(|host| self.tensors[host.0].placement = None);
        }
    }

    /// Starts a call. Its weights go to the same tiles as those of the call before, unless those are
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
        if choices.len() == *chosen {
            choices.push((count, emptiest));
        }
        let (earlier_count, first) = &mut choices[*chosen];
        *chosen += 1;
        if *earlier_count != count {
            return emptiest;
        }
        let fullest = |first: usize| self.load[first..first + count].iter().max().unwrap_or(&0);
        if *fullest(*first) > fullest(emptiest) + self.slack {
            *first = emptiest;
        }
        *first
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

impl Emitter<'_> {
    /// Gives a host tensor a variable that is `value`, in `layout`.
    pub fn place(&mut self, value: Unplaced, layout: Layout) -> VariableId {
        let Unplaced { host, ops, view, is_resident } = value;
        let remote = self.remote_of(host);
        let HostTensor { port, origin, .. } = &self.hosts.tensors[host.0];
        let (name, mapping) = (port.name.clone(), view.copy_out());
        let ty = TensorType::new(port.ty.dtype, view.shape());
        let (contents, input) = match origin {
            Origin::Input(input) => (Contents::Temporary, Some(*input)),
            Origin::Remote(_) => (Contents::Temporary, None),
            Origin::Weight => (Contents::Weight(port.clone(), mapping.clone()), None),
            Origin::Constant(tensor) => (Contents::Constant(tensor.clone(), mapping.clone()), None),
        };
        let tiles = layout.tile_range();
        let variable = self.declare(&name, ty, layout, contents);
        if let Some(input) = input {
            self.step(Action::StreamIn { input, to: variable, mapping: mapping.clone() });
        }
        if let Some(from) = remote {
            self.step(Action::Load { from, to: variable, mapping: mapping.clone() });
            self.hosts.loaded.push(host);
        }
        if is_resident {
            let bytes = self.program[variable].bytes_per_tile();
            self.hosts.load[tiles].iter_mut().for_each(|load| *load += bytes);
        }
        self.hosts.tensors[host.0].placement = Some(Placement { variable, ops, mapping });
        variable
    }

    /// Where a host tensor is in streaming memory, if it lives there.
    pub fn remote_of(&mut self, host: HostId) -> Option<RemoteSlot> {
        let HostTensor { port, origin: Origin::Remote(slot), .. } = &self.hosts.tensors[host.0]
        else {
            return None;
        };
        let (slot, Port { name, ty, .. }) = (*slot, port.clone());
        let slot =
            slot.unwrap_or_else(|| self.add_remote(Remote { name, ty, slots: 1, is_weight: true }));
        self.hosts.tensors[host.0].origin = Origin::Remote(Some(slot));
        Some(slot)
    }

    /// Places `value` in `layout`, moved to the emptiest tiles if it is to stay there.
    pub fn place_anywhere(&mut self, value: Unplaced, layout: Layout) -> VariableId {
        let first_tile = if value.is_resident { self.hosts.choose_tiles(layout.tiles) } else { 0 };
        self.place(value, Layout { first_tile, ..layout })
    }

    /// A host tensor's variable, and the views that make it of the tensor.
    pub fn home(&mut self, host: HostId) -> (VariableId, Vec<ViewOp>) {
        let placement = self.placement(host);
        (placement.variable, placement.ops.clone())
    }

    /// A host tensor in its own shape, as a view of its variable.
    pub fn placed(&mut self, host: HostId) -> Result<Value> {
        let Placement { variable, mapping, .. } = self.placement(host);
        let back = mapping.inverse().expect("only a rearrangement is placed");
        let (sizes, strides): (Vec<_>, Vec<_>) =
            back.axes.iter().map(|a| (a.size, a.from as usize)).unzip();
        let held = Held { variable: *variable, view: View::strided(0, &sizes, &strides) };
        let ty = self.hosts.tensors[host.0].port.ty.clone();
        let factored =
            Value { ty: TensorType::new(ty.dtype, sizes), storage: Storage::Tiles(held) };
        self.viewed(&factored, &[ViewOp::Reshape(ty.shape)])
    }

    /// `value` on the tiles, if its host tensor has been placed; otherwise as it is.
    pub fn settled(&mut self, value: Value) -> Result<Value> {
        match value.storage {
            Storage::Host(host, _) if self.hosts.tensors[host.0].placement.is_some() => {
                Ok(Value { storage: Storage::Tiles(self.held(&value)?), ty: value.ty })
            }
            _ => Ok(value),
        }
    }

    /// Streams in the input, or loads the tensor, behind `value`, if there is one, so that no loop
    /// or branch has to.
    pub fn stream_now(&mut self, value: &Value) {
        if let Storage::Host(host, _) = value.storage
            && let Origin::Input(_) | Origin::Remote(_) = self.hosts.tensors[host.0].origin
        {
            self.placement(host);
        }
    }

    /// Where a host tensor lies. If no kernel has asked for it yet, it is spread evenly.
    fn placement(&mut self, host: HostId) -> &Placement {
        let ty = self.hosts.tensors[host.0].port.ty.clone();
        let order: Vec<_> = (0..ty.rank()).collect();
        if let Some(value) =
            self.hosts.unplaced(&Value { ty, storage: Storage::Host(host, Vec::new()) })
        {
            let layout =
                self.planner.spread(&value.view.shape(), order.clone(), 1).own_layout(order);
            self.place_anywhere(value, layout);
        }
        self.hosts.tensors[host.0].placement.as_ref().expect("it has just been placed")
    }
}
