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

from torch import Tensor, nn

from poptile._errors import Error

# What every call's result shares, rather than gets a copy of.
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, enum.Enum, nn.Module)


def flatten(returned: object) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], object]]:
    """The distinct tensors in `returned`, and a function that makes its like around others."""
    if isinstance(returned, Tensor):
        return [returned], operator.itemgetter(0)
    file = io.BytesIO()
    writer = _Writer(file)
    try:
        writer.dump(returned)
    except (pickle.PicklingError, TypeError) as error:
        raise Error(
            f"forward returns a {type(returned).__name__} that cannot be copied ({error}); "
            "return tensors in tuples, lists, dicts or dataclasses"
        ) from None
    template, shared = file.getvalue(), writer.shared
    return writer.tensors, lambda tensors: _Reader(template, tensors, shared).load()


class _Writer(pickle.Pickler):
    """A hole is a tensor's index, or the complement of a shared object's."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self.shared: list[object] = []
        self._indices: dict[int, int] = {}

    def persistent_id(self, obj: object) -> int | None:
        if isinstance(obj, Tensor):
            if id(obj) not in self._indices:
                self._indices[id(obj)] = len(self.tensors)
                self.tensors.append(obj)
            return self._indices[id(obj)]
        if isinstance(obj, _SHARED):
            self.shared.append(obj)
            return ~(len(self.shared) - 1)
        return None


class _Reader(pickle.Unpickler):
    def __init__(self, template: bytes, tensors: Sequence[Tensor], shared: list[object]) -> None:
        super().__init__(io.BytesIO(template))
        self._tensors = tensors
        self._shared = shared

    def persistent_load(self, pid: int) -> object:
        return self._tensors[pid] if pid >= 0 else self._shared[~pid]
