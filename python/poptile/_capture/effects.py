"""What `forward` assigns to Python state, which every call then assigns again.

A tensor among the new values has to leave the chip. If it replaces a tensor of its own type, as in
`self.h = self.h + x`, it is *carried*: the graph writes it into the old tensor's weight, where the
next batch finds it. Any other is written into a buffer of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptile._arguments import Arguments
from poptile._capture import reassignment
from poptile._capture.fakes import NOT_FIXED, is_fake, on_host
from poptile._capture.held import Held
from poptile._capture.tracer import Tracer
from poptile._capture.variables import Change, assign, refill
from poptile._errors import Error
from poptile._fingerprint import fingerprint
from poptile._guards import MISSING, Binding, is_equal, items_of
from poptile._structure import storage_of
from poptile._template import Template


class Call(NamedTuple):
    """Where a finished call has the values that effects need."""

    arguments: Arguments
    weight: Callable[[str], Tensor]
    """Reads a new tensor from the chip."""


_Source = Callable[[Call], object]
_Put = Callable[[Call, Any], None]


@dataclass(frozen=True)
class Assignments:
    """Values for some places, as a template with a source for each of its holes."""

    puts: Sequence[_Put]
    values: Template
    sources: Sequence[_Source]

    def apply(self, call: Call) -> None:
        values: Any = self.values.fill([source(call) for source in self.sources])
        for put, value in zip(self.puts, values, strict=True):
            put(call, value)


@dataclass(frozen=True)
class Effects:
    """All that a call does to Python state."""

    carried: Assignments | None = None
    """These hold after any batch, so a call that fails has them too."""
    others: Assignments | None = None
    weights: frozenset[str] = field(default_factory=frozenset)
    """The weights that leave the chip this way, rather than into their own host tensors."""
    unsettled: str | None = None
    """The label of state that `forward` reads and changes, so that the next call may differ."""
    changes_arguments: bool = False
    in_python: Sequence[Change] = ()
    """The changes that need no tensor from the chip."""

    @contextmanager
    def tried(self) -> Iterator[None]:
        """Within it, Python's state is as a call would leave it, but for the tensors."""
        with ExitStack() as undo:
            for change in self.in_python:
                undo.callback(change.put, change.old)
                change.put(change.new)
            yield


def record(
    tracer: Tracer,
    outputs: list[Tensor],
    inputs: Sequence[Tensor],
    containers: Sequence[tuple[object, tuple[object, ...]]],
    batches: int,
    keeps_values: bool,
) -> tuple[list[Tensor], Effects]:
    """Adds the writes that the effects need to the graph. Gives the outputs to use with them.

    `containers` are the copies of the caller's containers that `forward` was given, each with its
    items at that time. Unless the graph `keeps_values`, it has only those that it carries.
    """
    if batches > 1:
        # Each batch has tensors and containers of its own, and none is the caller's.
        inputs, containers = (), ()
    buffers, new_buffers = reassignment.changes(tracer)
    changes = [_for_all(batches, it) if it.is_append else it for it in tracer.watch.changes()]
    changes += _freezes(tracer)
    carried = new_buffers | _carried(tracer, changes)
    carrying = [*buffers, *(it for it in changes if _is_carried(tracer, it, carried))]
    others = [it for it in changes if not _is_carried(tracer, it, carried)]
    unsettled = [it.label for it in others if _is_unsettled(tracer, it)]
    read = (held for held in tracer.held.used() if held.is_read)
    unsettled += [held.name for held in read if held in carried or tracer.is_written(held.fake)]
    of_arguments = list(_argument_changes(containers))

    sources = _Sources(tracer, inputs, [container for container, _ in containers])
    # A carried tensor is read from its weight, wherever it is assigned.
    sources.known |= {id(new): partial(_weight, held.name) for held, new in carried.items()}
    effects = Effects(
        carried=sources.assignments([(partial(_put, it), it.new) for it in carrying]),
        others=sources.assignments(
            [*((partial(_put, it), it.new) for it in others), *of_arguments]
        ),
        weights=frozenset(held.name for held in (*carried, *sources.kept)),
        unsettled=next(iter(unsettled), None),
        changes_arguments=bool(of_arguments),
        in_python=tuple(it for it in others if not (it.is_append or sources.has_fake(it.new))),
    )
    with torch.no_grad():
        for held, value in sources.kept.items() if keeps_values else ():
            held.fake.copy_(value)
    if carried:
        # An output or a new value may be an old tensor, so all are copied before the first write.
        outputs = [output.clone() for output in outputs]
        for held, new in [(held, new.detach().clone()) for held, new in carried.items()]:
            held.fake.copy_(new)
    return outputs, effects


class _Sources:
    """Finds where each call has what the capture has a fake tensor or a copy for."""

    def __init__(self, tracer: Tracer, inputs: Sequence[Tensor], containers: list[object]) -> None:
        self._tracer = tracer
        self.known: dict[int, _Source] = {id(x): partial(_input, at) for at, x in enumerate(inputs)}
        self.known |= {id(each): partial(_container, at) for at, each in enumerate(containers)}
        self.kept: dict[Held, Tensor] = {}
        """The buffers that have been added, each with the value to write into it."""

    def assignments(self, pairs: list[tuple[_Put, object]]) -> Assignments | None:
        if not pairs:
            return None
        values = Template([value for _, value in pairs], "keeps", self._is_hole, self._is_shared)
        return Assignments([put for put, _ in pairs], values, list(map(self._find, values.holes)))

    def has_fake(self, value: object) -> bool:
        if isinstance(value, tuple):
            return any(map(self.has_fake, value))
        return not self._tracer.watch.knows(value) and any(map(is_fake, fingerprint(value)[1]))

    def _is_hole(self, value: object) -> bool:
        return isinstance(value, Tensor) or id(value) in self.known

    def _is_shared(self, value: object) -> bool:
        """A call makes its own containers, and its own objects around the graph's tensors."""
        if type(value) is tuple:
            return False
        if self._tracer.watch.knows(value):
            return True
        if isinstance(value, list | dict | set):
            return False
        return not self.has_fake(value)

    def _find(self, value: Any) -> _Source:
        tracer = self._tracer
        fake = tracer.held.fake(value) if isinstance(value, Tensor) else value
        if id(fake) in self.known:
            return self.known[id(fake)]
        owner = tracer.held.owner(fake)
        if owner is None or owner.kind == "made in forward":
            if tracer.counts.are_in(fake):
                raise Error(NOT_FIXED)
            with on_host():
                zeros = torch.zeros(value.shape, dtype=value.dtype, device="cpu")
            self.kept[held := tracer.held.add_buffer(zeros)] = value
            return partial(_weight, held.name)
        binding = tracer.watch.bind(owner.name, owner.tensor)
        if fake is owner.fake:
            return partial(_bound, binding)
        if value.dtype != owner.tensor.dtype:
            raise Error(f"forward keeps a view of `{owner.name}` in another dtype; keep a clone")
        return partial(_view, binding, value.shape, value.stride(), value.storage_offset())


def _freezes(tracer: Tracer) -> Iterator[Change]:
    """The parameters whose `requires_grad` has changed."""
    for slot in tracer.held.slots:
        if (held := slot.held) is not None and held.kind == "parameter":
            with on_host():
                old, new = held.tensor.requires_grad, held.fake.requires_grad
            new = new if tracer.flow is None else tracer.flow.requires_grad(held.fake)
            if new != old:
                put = partial(setattr, held.tensor, "requires_grad")
                yield Change(f"{slot.path}.requires_grad", old, new, put, was_read=False)


def _for_all(batches: int, append: Change) -> Change:
    """Each batch appends the same items, but only the last one's tensors leave the chip."""
    assert isinstance(append.new, tuple)
    if batches > 1 and fingerprint(append.new)[1]:
        raise Error(
            f"forward appends tensors to `{append.label}`, but its Python code runs once for all "
            f"{batches} batches of a call; return them instead"
        )
    return replace(append, new=append.new * batches)


def _put(change: Change, call: Call, value: object) -> None:
    change.put(value)


def _weight(name: str, call: Call) -> Tensor:
    return call.weight(name)


def _input(position: int, call: Call) -> Tensor:
    return call.arguments.tensors[position]


def _container(position: int, call: Call) -> object:
    return call.arguments.containers[position]


def _bound(binding: Binding, call: Call) -> Tensor:
    return binding.tensor


def _view(base: Binding, shape: Any, strides: Any, offset: int, call: Call) -> Tensor:
    return base.tensor.detach().as_strided(shape, strides, offset + base.tensor.storage_offset())


def _argument_changes(
    containers: Sequence[tuple[object, tuple[object, ...]]],
) -> Iterator[tuple[_Put, object]]:
    for position, (container, old) in enumerate(containers):
        storage = storage_of(container)
        if isinstance(storage, dict):
            before = dict(zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True))
            for key in before | storage:
                if not is_equal(before.get(key, MISSING), new := storage.get(key, MISSING)):
                    yield partial(_put_item, position, key), new
        elif len(new := items_of(storage)) != len(old) or not all(map(is_equal, old, new)):
            yield partial(_put_items, position), new


def _put_item(position: int, key: object, call: Call, value: object) -> None:
    assign(storage_of(call.arguments.containers[position]), key, value)


def _put_items(position: int, call: Call, items: tuple[object, ...]) -> None:
    refill(storage_of(call.arguments.containers[position]), items)


def _replacements(old: object, new: object) -> list[tuple[Tensor, Tensor]] | None:
    """The old and new tensors, if the values differ in nothing but tensors of the same type."""
    if is_equal(old, new):
        return []
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return [(old, new)] if (old.dtype, old.shape) == (new.dtype, new.shape) else None
    if not (isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new)):
        return None
    parts = list(map(_replacements, old, new))
    return None if None in parts else [pair for part in parts for pair in part or ()]


def _carried(tracer: Tracer, changes: Iterable[Change]) -> dict[Held, Tensor]:
    """The tensors that the graph reads, and that have given up their only place to a new one."""
    pairs = [pair for it in changes for pair in _replacements(it.old, it.new) or ()]
    moved = [tracer.held.get(new) for _, new in pairs]
    found = {
        held: tracer.held.fake(new)
        for old, new in pairs
        if (held := tracer.held.get(old)) is not None
        and (held.is_used or held in moved)
        and not held.is_weight
        and old.is_contiguous()
        and not tracer.is_written(old)
        and tracer.watch.holders(old) == 1
    }

    def is_new(tensor: Tensor) -> bool:
        owner = tracer.held.owner(tensor)
        return owner is None or owner.kind == "made in forward" or owner in found

    return {held: new for held, new in found.items() if is_new(new)}


def _is_carried(tracer: Tracer, change: Change, carried: dict[Held, Tensor]) -> bool:
    pairs = _replacements(change.old, change.new)
    return bool(pairs) and all(tracer.held.get(old) in carried for old, _ in pairs or ())


def _is_unsettled(tracer: Tracer, change: Change) -> bool:
    if not change.was_read or (pairs := _replacements(change.old, change.new)) is None:
        return change.was_read
    # A tensor that only lies there, as in a dict of activations, decides nothing.
    olds = (tracer.held.get(old) for old, _ in pairs)
    return any(held is not None and (held.is_used or held.is_read) for held in olds)
