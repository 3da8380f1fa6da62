"""A value with holes in it, kept as a pickle.

The pickle never leaves memory, and refers to classes directly rather than by name.
"""

from __future__ import annotations

import enum
import io
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from poptile._errors import Error

# What every call's result shares, rather than gets a copy of.
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, enum.Enum, nn.Module)


class Template:
    """A value with holes in it, to make copies of around other contents."""

    def __init__(
        self,
        value: object,
        verb: str,
        is_hole: Callable[[object], bool],
        is_shared: Callable[[object], bool],
    ) -> None:
        """`verb` says what `forward` does with the value, for an error."""
        self.holes: list[Any] = []
        """The distinct objects that have been taken out."""
        self._shared: list[object] = []
        positions: dict[int, int] = {}

        def persistent_id(part: object) -> int | None:
            """A hole's position, or the complement of a shared object's."""
            if is_hole(part):
                if positions.setdefault(id(part), len(self.holes)) == len(self.holes):
                    self.holes.append(part)
                return positions[id(part)]
            if isinstance(part, _SHARED) or is_shared(part):
                self._shared.append(part)
                return ~(len(self._shared) - 1)
            return None

        class Writer(pickle.Pickler):
            def persistent_id(self, obj: object) -> int | None:
                return persistent_id(obj)

        file = io.BytesIO()
        try:
            Writer(file, pickle.HIGHEST_PROTOCOL).dump(value)
        except (pickle.PicklingError, TypeError) as error:
            raise Error(
                f"forward {verb} a value that cannot be copied ({error}); hold tensors in tuples, "
                "lists, dicts or dataclasses"
            ) from None
        self._pickle = file.getvalue()

    def fill(self, contents: Sequence[object]) -> object:
        return _Reader(self._pickle, contents, self._shared).load()


class _Reader(pickle.Unpickler):
    def __init__(self, template: bytes, contents: Sequence[object], shared: list[object]) -> None:
        super().__init__(io.BytesIO(template))
        self._contents = contents
        self._shared = shared

    def persistent_load(self, pid: int) -> object:
        return self._contents[pid] if pid >= 0 else self._shared[~pid]
