"""Arguments of any class that hold tensors, such as PyTorch Geometric's `Data`.

`pickle` finds what an object holds, and makes its like around other tensors.
"""

from __future__ import annotations

import enum
import io
import pickle
from collections import Counter, UserDict
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace

from torch import Tensor, nn

from poptile._fingerprint import Fingerprint, fingerprint
from poptile._template import Template

_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))


class Holder(pickle.Pickler):
    """An object, taken apart."""

    def __init__(self, value: object) -> None:
        """Raises whatever pickling the object raises."""
        super().__init__(file := io.BytesIO())
        # With no memo, the bytes do not depend on which equal strings are the same object.
        self.fast = True
        self.parts: dict[str, object] = {}
        """The distinct tensors, and the objects that are not looked into, each under the name that
        came last before it."""
        self.containers: list[object] = []
        """The object, and the lists, dicts and objects within it."""
        self._value, self._name, self._counts = value, "", Counter[str]()
        self._positions: dict[int, int] = {}
        self._code: list[object] = []
        self.dump(value)
        self.state = Fingerprint(file.getvalue(), tuple(self._code), f"a {type(value).__name__}")

    @staticmethod
    def of(value: object) -> Holder | None:
        """None unless it holds tensors, all of which can be replaced."""
        if not _is_container(value):
            return None
        try:
            holder = Holder(value)
        except Exception:  # `__reduce__` may raise anything.
            return None
        others = (part for part in holder.parts.values() if not isinstance(part, Tensor))
        return holder if holder.tensors and not any(fingerprint(it)[1] for it in others) else None

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in self.parts.values() if isinstance(part, Tensor)]

    def around(self, tensors: Iterator[Tensor]) -> object | None:
        """A copy with these tensors, unless the class's own pickling gives something else."""
        new = {
            id(it): next(tensors) if isinstance(it, Tensor) else it for it in self.parts.values()
        }
        template = Template(self._value, "takes", lambda it: id(it) in new, lambda _: False)
        twin = template.fill([new[id(hole)] for hole in template.holes])
        found = Holder.of(twin)
        if found is None or found.state != self.state:
            return None
        return twin if list(map(id, found.parts.values())) == list(map(id, new.values())) else None

    def persistent_id(self, obj: object) -> str | int | None:
        if type(obj) is str:
            self._name = obj
        if type(obj) in _SCALARS or isinstance(obj, tuple):
            return None
        if isinstance(obj, type | FunctionType | ModuleType | enum.Enum):
            self._code.append(obj)
            return "code"
        if id(obj) in self._positions:
            return self._positions[id(obj)]
        self._positions[id(obj)] = len(self._positions)
        if _is_container(obj):
            self.containers.append(obj)
            return None
        count = self._counts[self._name]
        self._counts[self._name] += 1
        self.parts[f".{self._name}[{count}]" if count else f".{self._name}"] = obj
        return "part"


def _is_container(value: object) -> bool:
    """Whether all that can change in it is its items, or the entries of its `__dict__`."""
    if isinstance(value, list | dict | UserDict | SimpleNamespace):
        return True
    # A larger object has slots, or state in C.
    is_plain = type(value).__basicsize__ <= _Plain.__basicsize__ and hasattr(value, "__dict__")
    return is_plain and not isinstance(value, Tensor | nn.Module)


class _Plain:
    pass
