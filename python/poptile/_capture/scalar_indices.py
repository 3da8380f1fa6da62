"""`x[i]` and `x[i] = y` with a rank-0 tensor `i`, which PyTorch would read into a number.

If `i` is a truth value, it is a mask over a new axis of size 1.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor

from poptile._capture.tracer import Tracer

_INDEX_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64, torch.bool)


@dataclass(frozen=True)
class Indexing:
    """A view that keeps the axes which tensors index, and for each axis that tensor or `None`."""

    tracer: Tracer
    view: Tensor
    indices: list[Tensor | None]

    def read(self) -> Tensor:
        result: Tensor = torch.ops.aten.index(self.view, self.indices)
        self.tracer.note_false_view(result, self.view)
        return result

    def write(self, value: Any) -> Any:
        value = torch.as_tensor(value, dtype=self.view.dtype)
        rank = self.view.dim() - sum(index is not None for index in self.indices)
        while value.dim() > rank and value.shape[0] == 1:
            value = value[0]
        torch.ops.aten.index_put_(self.view, self.indices, value)


def take_out(tracer: Tracer, tensor: Tensor, index: object) -> Indexing | None:
    """Nothing unless `index` has such tensors, and beside them only what would give a view."""

    def is_scalar(item: object) -> bool:
        is_index = isinstance(item, Tensor) and item.dim() == 0 and item.dtype in _INDEX_DTYPES
        return isinstance(item, Tensor) and is_index and tracer.constant(item) is None

    items = index if isinstance(index, tuple) else (index,)
    rest = [item for item in items if not is_scalar(item)]
    is_basic = all(type(item) in (int, slice, NoneType, EllipsisType) for item in rest)
    if len(rest) == len(items) or not is_basic:
        return None
    basic = tuple(_kept_axis(item) if isinstance(item, Tensor) else item for item in items)
    view = tensor[basic]
    skipped = tensor.dim() - sum(item is not None and item is not ... for item in basic)
    indices: list[Tensor | None] = []
    for item in items:
        if isinstance(item, Tensor):
            indices.append(item[None] if item.dtype is torch.bool else item.long())
        elif not isinstance(item, int):
            indices += [None] * (skipped if item is ... else 1)
    while indices[-1] is None:
        indices.pop()
    return Indexing(tracer, view, indices)


def with_bounds(tracer: Tracer, index: object, known: Callable[[Tensor], Tensor | None]) -> object:
    """`index` with a number on the tiles for each tensor that a slice starts or stops at, and
    with a tensor for each such number that is an index."""

    def bound(item: Any) -> Any:
        is_integer = isinstance(item, Tensor) and item.dtype in _INDEX_DTYPES[:-1]
        if is_integer and item.numel() == 1 and known(tracer.held.fake(item)) is None:
            return tracer.counts.read(tracer.value(item))
        return item

    if isinstance(index, slice):
        return slice(bound(index.start), bound(index.stop), index.step)
    if isinstance(index, torch.SymInt):
        return tracer.as_tensor(index)
    if type(index) is tuple:
        return tuple(with_bounds(tracer, item, known) for item in index)
    return index


def _kept_axis(index: Tensor) -> slice | None:
    return None if index.dtype is torch.bool else slice(None)
