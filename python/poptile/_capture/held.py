"""The real tensors that a model holds: its weights, and those that `forward` closes over."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from poptile._capture.fakes import Fakes, is_fake, is_wrapper, memory_of, on_host
from poptile._capture.watch import Watch
from poptile._errors import Error
from poptile._guards import Binding
from poptile._tensors import addresses, to_native

_Kind = Literal["parameter", "buffer", "closed over", "made in forward", "kept", "state"]
"""A tensor is "kept" if it only takes a value off the chip, for an attribute. It is "state" if only
the program has it."""


@dataclass(eq=False)
class Held:
    """A real tensor and its fake tensor."""

    name: str
    kind: _Kind
    tensor: Tensor
    fake: Tensor
    is_used: bool = False
    """Whether the graph has it."""
    is_read: bool = False
    """Whether Python has read its elements."""

    @property
    def is_weight(self) -> bool:
        return self.kind in ("parameter", "buffer", "state")


@dataclass(frozen=True)
class Slot:
    """An entry of a module's table of parameters or buffers. Tied weights have several."""

    path: str
    table: dict[str, Any]
    key: str
    held: Held | None


class HeldTensors:
    """Gives each real tensor one fake tensor and one name, however it is reached."""

    def __init__(
        self, root: nn.Module, fakes: Fakes, watch: Watch, grouped: Collection[int]
    ) -> None:
        """A replica has one item of the first axis of each parameter whose `id` is in `grouped`."""
        self.root, self._watch, self._grouped = root, watch, grouped
        self.slots: list[Slot] = []
        self.weights: dict[str, Binding] = {}
        self._fakes = fakes
        self._all: list[Held] = []
        self._by_id: dict[int, Held] = {}
        self._names: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = {}
        # The path of each tensor that is a plain attribute of a module, by its `id`.
        self._attributes: dict[int, str] = {}
        self._find_weights()

    def get(self, tensor: Tensor) -> Held | None:
        """The entry of a real tensor or of its fake tensor, if there is one."""
        return self._by_id.get(id(tensor))

    def shape_of(self, tensor: Tensor) -> torch.Size:
        """That of a real tensor, as `forward` sees it."""
        return tensor.shape[1:] if id(tensor) in self._grouped else tensor.shape

    def owner(self, fake: Tensor) -> Held | None:
        """The entry of the tensor that `fake` is, or is a view of."""
        memory = memory_of(fake)
        return next((held for held in self._all if memory_of(held.fake) == memory), None)

    def fake(self, tensor: Tensor) -> Tensor:
        """`tensor` if it is a fake tensor, and else the one that stands for it."""
        if is_fake(tensor):
            return tensor
        held = self.get(tensor)
        if held is None:
            name = self._attributes.get(id(tensor), "constant")
            held = self._add(name, "closed over", tensor)
        return held.fake

    def lift(self, tensor: Tensor) -> Tensor:
        """The fake tensor for one that `forward` has just made from Python's or NumPy's data."""
        return self._add("constant", "made in forward", tensor).fake

    def add_buffer(self, tensor: Tensor) -> Held:
        """A buffer that the graph has, and the module does not."""
        return self._add("kept", "kept", tensor)

    def state(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """The fake tensor of a buffer that keeps its value on the tiles, and never leaves them."""
        with on_host():
            empty = torch.empty(shape, dtype=dtype, device="meta")
        return self._add(name, "state", empty).fake

    def use(self, held: Held) -> None:
        """Makes `held` one of the graph's weights."""
        if not held.tensor.is_meta:
            to_native(held.tensor)
        if held.kind in ("made in forward", "kept", "state"):
            copy = held.tensor.detach().clone(memory_format=torch.contiguous_format)
            self.weights[held.name] = Binding(held.name, copy, is_replaceable=False)
        else:
            self.weights[held.name] = self._watch.bind(held.name, held.tensor)

    def used(self) -> Iterator[Held]:
        """Those that are weights of the graph, and whose writes outlive a batch."""
        return (it for it in self._all if it.name in self.weights and it.kind != "made in forward")

    def unique(self, name: str) -> str:
        """Takes `name`, with a number after it if it is taken."""
        numbers, chosen = self._numbers.setdefault(name, itertools.count(1)), name
        while chosen in self._names:
            chosen = f"{name}_{next(numbers)}"
        self._names.add(chosen)
        return chosen

    def check_writes(self, is_written: Callable[[Tensor], bool]) -> None:
        """The graph keeps tensors apart, so no write may show that two of them share memory."""
        used = [(addresses(it.tensor), it) for it in self._all if it.is_used or it.is_read]
        # Going up the addresses: those that reach past the current one, each with its end.
        reaching: list[tuple[int, Held]] = []
        for own, later in sorted(used, key=lambda each: each[0].start):
            reaching = [each for each in reaching if each[0] > own.start]
            for _, earlier in reaching:
                for held, other in ((earlier, later), (later, earlier)):
                    if is_written(held.fake):
                        raise Error(
                            f"forward writes to `{held.name}`, which shares memory with "
                            f"`{other.name}`; clone one of them, or take the view within forward"
                        )
            reaching.append((own.stop, later))

    def _find_weights(self) -> None:
        by_elements: dict[Hashable, Held] = {}
        # A tied weight takes its first name, as in `named_parameters`.
        for path, kind, table, key in tables(self.root):
            tensor, held = table[key], None
            if tensor is not None:
                _check_weight(path, tensor)
                identity = _elements(tensor)
                if identity not in by_elements:
                    by_elements[identity] = self._add(path, kind, tensor)
                held = self._by_id[id(tensor)] = by_elements[identity]
                # The optimizer knows a parameter by its identity.
                self._watch.bind(path, tensor).is_replaceable = kind == "buffer"
                self._name_parts(path, tensor)
            self.slots.append(Slot(path, table, key, held))
        for prefix, module in self.root.named_modules():
            for key, value in vars(module).items():
                if isinstance(value, Tensor):
                    self._attributes.setdefault(id(value), _join(prefix, key))

    def _name_parts(self, path: str, tensor: Any) -> None:
        """The tensors within a wrapper become weights when its ops read them."""
        for key in tensor.__tensor_flatten__()[0] if is_wrapper(tensor) else ():
            self._watch.attribute(f"{path}.{key}", tensor, key)
            self._attributes.setdefault(id(part := getattr(tensor, key)), f"{path}.{key}")
            self._name_parts(f"{path}.{key}", part)

    def _add(
        self,
        name: str,
        kind: _Kind,
        tensor: Tensor,
    ) -> Held:
        if id(tensor) in self._grouped:
            fake = self._fakes.new(tensor.dtype, tensor.shape[1:])
        else:
            fake = self._fakes.like(tensor)
        if kind == "parameter":
            # This is how a tensor of another class comes to be an instance of `nn.Parameter`.
            fake._is_param = True
            with on_host():
                fake.requires_grad = tensor.requires_grad
        # Libraries tag their weights with attributes.
        for key, value in vars(tensor).items():
            vars(fake).setdefault(key, value)
        held = Held(self.unique(name), kind, tensor, fake)
        self._all.append(held)
        self._by_id[id(tensor)] = self._by_id[id(fake)] = held
        return held


def tables(
    root: nn.Module,
) -> Iterator[tuple[str, Literal["parameter", "buffer"], dict[str, Any], str]]:
    """The path, kind, table and key of each parameter and buffer, `None` ones included."""
    for prefix, module in root.named_modules():
        for key, _ in module._parameters.items():
            yield _join(prefix, key), "parameter", module._parameters, key
        for key, _ in module._buffers.items():
            yield _join(prefix, key), "buffer", module._buffers, key


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def _check_weight(path: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise Error(f"`{path}` belongs to a lazy module; call the model once on the CPU first")
    if tensor.is_quantized or tensor.is_nested:
        raise Error(f"`{path}` is a quantized or nested tensor, which is not supported")


def _elements(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same elements, as weights tied through `.data` are."""
    own = addresses(tensor)
    return (own.start, tensor.dtype, tensor.shape, tensor.stride()) if own else id(tensor)


def look_up(root: nn.Module, path: str) -> Tensor:
    found: object = root
    for key in path.split("."):
        found = getattr(found, key, None)
    if not isinstance(found, Tensor):
        raise Error(f"the model was compiled with the weight `{path}`, which it no longer has")
    return found
