"""Sizes that depend on data. Python sees each as a `torch.SymInt`, and the tiles have its value."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from poptile import _native
from poptile._capture.fakes import Fakes

if TYPE_CHECKING:
    from poptile._capture.symbols import Symbols

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Counts:
    """Equal sizes have one symbol, by the formula that the native recorder has for them."""

    decide: Callable[[Any], bool]
    """Answers a condition on symbols that Python branches on, or else refuses it."""

    require: Callable[[Any], None]
    """Records a check of such a condition."""

    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._sizes: dict[str, torch.SymInt] = {}

    @cached_property
    def symbols(self) -> Symbols:
        # It imports SymPy, which most captures do without.
        from poptile._capture.symbols import Symbols

        symbols = self._fakes.mode.shape_env = Symbols(self.decide, self.require)
        return symbols

    def size(self, formula: str, capacity: int) -> torch.SymInt:
        """The size that the recorder knows by `formula`."""
        if formula not in self._sizes:
            self._sizes[formula] = self.symbols.new(_native.Computed.size(formula), capacity)
        return self._sizes[formula]

    def read(self, tensor: _native.Value) -> torch.SymInt:
        """The one integer in `tensor`, for use before anything writes to that."""
        return self.symbols.new(_native.Computed("aten.item", [tensor]), None)

    def capacities(self, tensor: Tensor) -> torch.Size:
        """The greatest shape that it can have."""
        return torch.Size(
            self.symbols.capacity(size) if isinstance(size, torch.SymInt) else size
            for size in tensor.shape
        )

    def are_in(self, value: object) -> bool:
        """Whether an op's argument has such a size, or a number that is computed from one."""
        if "symbols" not in vars(self):
            return False
        if isinstance(value, list | tuple):
            return any(map(self.are_in, value))
        if isinstance(value, Tensor):
            return bool(value._has_symbolic_sizes_strides)
        return isinstance(value, SYMBOLIC)
