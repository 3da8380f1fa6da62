"""Takes the tensors out of what `forward` returns, and puts each call's results in their places.

The structure may be any object, such as a Hugging Face cache. Python's protocol for taking one
apart and making another like it is `pickle`, so the structure is kept as a pickle with holes for
its tensors. The pickle never leaves memory, and refers to classes directly rather than by name.
"""

from __future__ import annotations

import enum
import io
import operator
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from poptile._errors import Error

# What every call's result shares, rather than gets a copy of.
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, enum.Enum, nn.Module)


def flatten(returned: object) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], object]]:
    """The distinct tensors in `returned`, and a function that makes its like around others."""
    if isinstance(returned, Tensor):
        return [returned], operator.itemgetter(0)
    template = Template(returned, "returns", lambda x: isinstance(x, Tensor), lambda _: False)
    return template.holes, template.fill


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
