"""Finds the writes that PyTorch's backward would see.

The compiler's backward reads each tensor as forward did. PyTorch's reads the saved tensor's memory
as it is by then. It raises an error if the tensor has been written to, but misses a write through
`.data`, which has a version counter of its own, and a write to a plain attribute of a `ctx`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from poptile._capture.fakes import memory_of, on_host
from poptile._capture.nests import tensors_in

SEEN_BY_BACKWARD = (
    "this writes to a tensor that {op} has saved for backward, in a way that PyTorch does not "
    "notice, so its backward would use the new values. Write before {op} reads the tensor, or give "
    "it a clone"
)


@dataclass(frozen=True)
class Reader:
    """A call that passes a gradient, and so may have saved some of its tensors."""

    name: str
    results: Sequence[Tensor]
    is_in_region: bool
    saves: Callable[[Tensor], bool]


class Readers:
    """The calls that have read or made each piece of memory."""

    def __init__(self) -> None:
        # By memory, and then by the version counter of the tensor.
        self._calls: dict[int, dict[object, list[tuple[Reader, Tensor]]]] = {}

    def add(self, reader: Reader, tensor: Tensor, counter: object) -> None:
        by_counter = self._calls.setdefault(memory_of(tensor), {})
        by_counter.setdefault(counter, []).append((reader, tensor))

    def take_unaware(self, target: Tensor, counter: object) -> list[Reader]:
        """Those that have saved the memory of `target` under another counter. Each comes once."""
        by_counter = self._calls.get(memory_of(target), {})
        others = [by_counter.pop(other) for other in list(by_counter) if other is not counter]
        return [reader for calls in others for reader, tensor in calls if reader.saves(tensor)]


def op_saves(
    op: OpOverload,
    arguments: tuple[Sequence[Any], Mapping[str, Any]],
    results: Sequence[Tensor],
    requiring: Sequence[Tensor],
    tensor: Tensor,
) -> bool:
    """Whether autograd saves `tensor` in this call, in which `requiring` require gradients.

    It finds out by repeating the call on meta tensors.
    """
    if any(x._has_symbolic_sizes_strides for x in [*tensors_in(arguments[0]), *results]):
        return True
    twins: dict[int, Tensor] = {}
    saved: list[Tensor] = []

    def twin(x: Tensor) -> Tensor:
        if id(x) not in twins:
            leaf = torch.empty(x.shape, dtype=x.dtype, device="meta")
            twins[id(x)] = leaf.requires_grad_(any(x is other for other in requiring)).clone()
        return twins[id(x)]

    def keep(x: Tensor) -> Tensor:
        saved.append(x.detach())
        return saved[-1]

    with (
        on_host(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
    ):
        args, kwargs = pytree.tree_map_only(Tensor, twin, arguments)
        try:
            made = op(*args, **kwargs)
        except RuntimeError:
            # An op that needs values has no meta form. It may save anything.
            return True
        twins |= {id(ours): theirs for ours, theirs in zip(results, tensors_in(made), strict=False)}
        return any(memory_of(x) == memory_of(twins[id(tensor)]) for x in saved)
