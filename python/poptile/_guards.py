"""Tells whether what a capture read from Python is still as it was.

A guard is one such value, with the place where it was found. Each call checks them all. The usual
answer, that every place holds the very same object, takes a few passes that run in C.
"""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from poptile._tensors import addresses, has_memory

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
"""The value of a place that holds none."""


@dataclass(eq=False)
class Slot:
    """A place that holds one object, such as an attribute. `get(key, MISSING)` reads it."""

    label: str
    get: Callable[[Any, Any], Any]
    key: object
    value: object


@dataclass(eq=False)
class Contents:
    """What a list, a dict, a set or a deque holds."""

    label: str
    container: Any
    items: tuple[object, ...]


@dataclass(eq=False)
class Probe:
    """A value that is computed anew for each check, such as an array's bytes."""

    label: str
    read: Callable[[], object]
    value: object


@dataclass(eq=False)
class Binding:
    """The tensor that a place holds now. Its elements may change without a new capture."""

    label: str
    tensor: Tensor
    is_replaceable: bool
    """Whether another tensor of the same layout may take its place, too."""


def items_of(container: Any) -> tuple[object, ...]:
    """A dict's keys are followed by its values."""
    return tuple(itertools.chain.from_iterable(_views(container)))


def _views(container: Any) -> list[Collection[object]]:
    return [container, container.values()] if isinstance(container, dict) else [container]


class Guards:
    """All that one capture depends on, apart from its arguments and the modules' modes."""

    def __init__(
        self,
        slots: Sequence[Slot],
        contents: Sequence[Contents],
        probes: Sequence[Probe],
        bindings: Iterable[Binding],
        with_gradients: bool,
    ) -> None:
        """`with_gradients` adds whether each tensor requires a gradient, and has hooks on it."""
        self._slots, self._contents, self._probes = slots, contents, probes
        self._getters = [slot.get for slot in slots]
        self._keys = [slot.key for slot in slots]
        self._containers = [each.container for each in contents]
        self._views = [view for each in contents if each.items for view in _views(each.container)]
        self._lengths = [len(each.items) // len(_views(each.container)) for each in contents]
        self._expected = self._flattened()
        self._bindings = list(bindings)
        self._dense = [binding for binding in self._bindings if has_memory(binding.tensor)]
        self._layout = _layout_with_gradient if with_gradients else _layout
        tensors = [binding.tensor for binding in self._dense]
        self._layouts = list(map(self._layout, tensors))
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._overlaps = _overlaps(tensors)

    def change(self) -> str | None:
        """The label of something that has changed. Bindings follow replaced tensors."""
        values = map(operator.call, self._getters, self._keys, itertools.repeat(MISSING))
        is_same = list(map(len, self._containers)) == self._lengths and all(
            map(operator.is_, itertools.chain(values, *self._views), self._expected)
        )
        if not is_same and (label := self._accept_equivalents()):
            return label
        if self._dense and (label := self._changed_layout()):
            return label
        for probe in self._probes:
            if probe.read() != probe.value:
                return probe.label
        return None

    def _flattened(self) -> list[object]:
        items = itertools.chain.from_iterable(each.items for each in self._contents)
        return [*(slot.value for slot in self._slots), *items]

    def _accept_equivalents(self) -> str | None:
        """Takes over equal numbers and replaced tensors, if nothing else differs."""
        values = [slot.get(slot.key, MISSING) for slot in self._slots]
        items = [items_of(each.container) for each in self._contents]
        successors: dict[int, Tensor] = {}
        for slot, value in zip(self._slots, values, strict=True):
            if not _is_equivalent(slot.value, value, successors):
                return slot.label
        for each, found in zip(self._contents, items, strict=True):
            if not _is_equivalent(each.items, found, successors):
                return _changed_part(each, found)
        replaced = [
            (binding, new)
            for binding in self._bindings
            if (new := successors.get(id(binding.tensor), binding.tensor)) is not binding.tensor
        ]
        for binding, new in replaced:
            if not (binding.is_replaceable and has_memory(binding.tensor) and has_memory(new)):
                return binding.label
        for binding, new in replaced:
            binding.tensor = new
        for slot, value in zip(self._slots, values, strict=True):
            slot.value = value
        for each, found in zip(self._contents, items, strict=True):
            each.items = found
        self._expected = self._flattened()
        return None

    def _changed_layout(self) -> str | None:
        tensors = [binding.tensor for binding in self._dense]
        if (layouts := list(map(self._layout, tensors))) != self._layouts:
            return self._first_different(layouts, self._layouts)
        if (starts := list(map(Tensor.data_ptr, tensors))) != self._addresses:
            # The graph has one weight for tensors that share memory, or else keeps them apart.
            if _overlaps(tensors) != self._overlaps:
                return self._first_different(starts, self._addresses)
            self._addresses = starts
        return None

    def _first_different(self, found: Sequence[object], expected: Sequence[object]) -> str:
        return self._dense[list(map(operator.eq, found, expected)).index(False)].label


@dataclass(frozen=True)
class AllGuards:
    """Those of several captures."""

    parts: Sequence[Guards | AllGuards]

    def change(self) -> str | None:
        return next(filter(None, (part.change() for part in self.parts)), None)


def _changed_part(contents: Contents, found: tuple[object, ...]) -> str:
    """The label of a module's parameter, buffer or child that has changed, or else the whole's."""
    owner, _, table = contents.label.rpartition(".")
    if table not in ("_parameters", "_buffers", "_modules"):
        return contents.label
    old, new = (
        dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))
        for items in (contents.items, found)
    )
    keys = (key for key in old | new if old.get(key, MISSING) is not new.get(key, MISSING))
    return f"{owner}.{next(keys, table)}".lstrip(".")


def is_equal(old: object, new: object) -> bool:
    """Whether no Python code but `is` could tell the two apart."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, float | complex | np.generic):
        # This tells 0.0 from -0.0, and makes NaN equal to itself.
        return repr(old) == repr(new)
    return isinstance(old, int | str | bytes | range | types.MethodType) and old == new


def _is_equivalent(old: object, new: Any, successors: dict[int, Tensor]) -> bool:
    """Notes what has taken each tensor's place, which must be the same wherever that was."""
    if isinstance(old, Tensor):
        return isinstance(new, Tensor) and successors.setdefault(id(old), new) is new
    if isinstance(old, tuple) and type(old) is type(new):
        pairs = zip(old, new, strict=False)
        return len(old) == len(new) and all(_is_equivalent(a, b, successors) for a, b in pairs)
    return is_equal(old, new)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return type(tensor), tensor.dtype, tensor.shape, tensor.stride(), not tensor.storage_offset()


def _layout_with_gradient(tensor: Tensor) -> tuple[object, ...]:
    has_hooks = bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    return _layout(tensor), tensor.requires_grad, tensor.is_leaf, has_hooks


def _overlaps(tensors: Sequence[Tensor]) -> set[tuple[int, int, int]]:
    """For each tensor that starts within an earlier one: both positions, and how far within."""
    found, reach, last = set(), range(0), 0
    for at, own in sorted(enumerate(map(addresses, tensors)), key=lambda pair: pair[1].start):
        if own.start in reach:
            found.add((last, at, own.start - reach.start))
        if own.stop > reach.stop:
            reach, last = own, at
    return found
