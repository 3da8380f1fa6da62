"""Tells whether an argument that is no tensor has changed since it was compiled in."""

import io
import pickle
import reprlib
import threading
from dataclasses import dataclass, field
from types import FunctionType, ModuleType

from torch import Tensor

_HANDLES = type(threading.Lock()), type(threading.RLock()), io.IOBase


@dataclass(frozen=True)
class Fingerprint:
    """An object's state at one moment, without its tensors.

    Holding the object itself would miss a change made to it in place. The pickle is never loaded.
    """

    state: bytes
    code: tuple[object, ...]
    text: str = field(compare=False)

    def __str__(self) -> str:
        return self.text


def fingerprint(
    value: object, takes_handles: bool = False
) -> tuple[Fingerprint | None, list[Tensor]]:
    """The state of `value`, or None if it cannot be read; and the tensors found in it.

    If it `takes_handles`, a lock or an open file counts by its type alone.
    """
    state = io.BytesIO()
    pickler = _Pickler(state, takes_handles)
    try:
        pickler.dump(value)
    except Exception:  # `__reduce__` may raise anything.
        return None, pickler.tensors
    text = f"a {type(value).__name__}" if pickler.tensors else reprlib.repr(value)
    return Fingerprint(state.getvalue(), tuple(pickler.code), text), pickler.tensors


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, takes_handles: bool) -> None:
        super().__init__(file)
        self._takes_handles = takes_handles
        # With no memo, the bytes do not depend on which equal parts are the same object.
        self.fast = True
        self.tensors: list[Tensor] = []
        self.code: list[object] = []

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return "tensor"
        # These count by identity, so that local classes and lambdas need no importable name.
        if isinstance(value, (type, FunctionType, ModuleType)):
            self.code.append(value)
            return "code"
        if self._takes_handles and isinstance(value, _HANDLES):
            return type(value).__name__
        return None
