"""Buffers that `forward` gives new tensors, as in `self.count = self.count + 1`."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from poptile._capture.fakes import describe, memory_of
from poptile._capture.held import Held, tables
from poptile._capture.tracer import Tracer
from poptile._capture.variables import Change
from poptile._errors import Error


def changes(tracer: Tracer) -> tuple[list[Change], dict[Held, Tensor]]:
    """The entries of the modules' tables that get new tensors, and each buffer's new value."""
    new = _new_values(tracer)
    entries = [
        Change(slot.path, held.tensor, new[held], partial(slot.table.__setitem__, slot.key), True)
        for slot in tracer.held.slots
        if (held := slot.held) is not None and held in new
    ]
    return entries, new


def _new_values(tracer: Tracer) -> dict[Held, Tensor]:
    before = {slot.path: slot.held for slot in tracer.held.slots if slot.held is not None}
    after = {
        path: tracer.held.fake(table[key])
        for path, _, table, key in tables(tracer.held.root)
        if table[key] is not None
    }
    for path in sorted(before.keys() ^ after.keys()):
        raise Error(
            f"forward {'removes' if path in before else 'creates'} the weight `{path}`, but a "
            "model's weights are fixed at compile time; give it its tensor beforehand, for "
            "example by calling the model once on the CPU"
        )
    changes: dict[Held, Tensor] = {}
    for path, held in before.items():
        new = after[path]
        if new is held.fake:
            continue
        if held.kind == "parameter":
            raise Error(f"forward replaces the parameter `{path}`; write to it with `copy_`")
        if (new.dtype, new.shape) != (held.fake.dtype, held.fake.shape):
            raise Error(
                f"forward changes the buffer `{path}` from {describe(held.fake)} to "
                f"{describe(new)}, but types are fixed at compile time; give it its final type "
                "beforehand, and fill it with poptile.dynamic_update"
            )
        changes[held] = new
    for path, held in before.items():
        if held in changes and after[path] is not changes[held]:
            raise Error(f"forward unties the buffers `{held.name}` and `{path}`")
    _check_apart(tracer, {held: after[path] for path, held in before.items()})
    return changes


def _check_apart(tracer: Tracer, after: dict[Held, Tensor]) -> None:
    """Weights that come to share memory stay apart on the device, which a write would show."""
    owners: dict[int, Held] = {}
    for held, tensor in after.items():
        other = owners.setdefault(memory_of(tensor), held)
        if other is not held and any(tracer.is_written(h.fake) for h in (held, other)):
            raise Error(
                f"forward makes `{other.name}` and `{held.name}` share memory, and writes to one "
                "of them in place; assign a clone"
            )
