"""Tensors that share memory with a NumPy array, as `torch.from_numpy` makes them.

Code may write to the array without any op, and may read from it what an op has written to the
tensor. The graph has a copy of the elements from one moment, so either is refused.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType

import numpy as np
from torch import Tensor

from poptile import _native
from poptile._capture.fakes import memory_of, on_host
from poptile._capture.functions import Origin, origin_of_file
from poptile._capture.held import Held
from poptile._capture.watch import Watch
from poptile._errors import Error
from poptile._tensors import addresses, memory_between, overlap


class SharedArrays:
    """Those that a graph has read."""

    def __init__(self, watch: Watch, refuse: Callable[[str], Error]) -> None:
        self._watch, self._refuse = watch, refuse
        # By the memory of the fake tensor: the real memory, its addresses, and its first digest.
        self._shared: dict[int, tuple[memoryview, range, list[int]]] = {}

    def add(self, held: Held) -> None:
        """Notes a tensor's first use. Only memory that PyTorch owns can be resized."""
        if not held.is_weight and not held.tensor.untyped_storage().resizable():
            memory = memory_between(held.tensor)
            entry = memory, addresses(held.tensor), _native.digests([memory])
            self._shared.setdefault(memory_of(held.fake), entry)

    def check_read(self, fake: Tensor) -> None:
        if self._shared:
            with on_host():
                entry = self._shared.get(memory_of(fake))
            if entry is not None and _native.digests([entry[0]]) != entry[2]:
                raise self._refuse(
                    "the NumPy array behind this tensor has been written to since the tensor was "
                    "made; fill the array first, or copy it with torch.tensor"
                )

    def check_write(self, memory: int) -> None:
        if (entry := self._shared.get(memory)) is None:
            return
        for array in (*self._watch.arrays, *_local_arrays(sys._getframe())):
            if overlap(range(*np.lib.array_utils.byte_bounds(array)), entry[1]):
                raise self._refuse(
                    "this writes to a tensor that shares memory with a NumPy array, which would "
                    "not show the write; clone the tensor first"
                )


def _local_arrays(frame: FrameType | None) -> Iterator[np.ndarray]:
    """Those in the variables of the model's functions that are running."""
    while frame is not None and frame.f_code.co_name != "pass_to":
        if origin_of_file(frame.f_code.co_filename) in (Origin.OWN, Origin.INSTALLED):
            yield from (x for x in frame.f_locals.values() if isinstance(x, np.ndarray))
        frame = frame.f_back
