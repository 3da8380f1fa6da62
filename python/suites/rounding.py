"""Measures how far rounding alone can move each element of a result.

PyTorch computes the result again while values are nudged by one unit in their last place, up or
down at random. An element that is a difference of large terms then moves by the rounding error of
those terms, and one that is merely small moves very little.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


def nudged(x: Tensor, generator: torch.Generator) -> Tensor:
    """`x` with each element at a neighbouring `f32`. Zeros and what is not finite stay."""
    if x.dtype is torch.complex64:
        return torch.complex(nudged(x.real, generator), nudged(x.imag, generator))
    if x.dtype is not torch.float32 or x.layout is not torch.strided:
        return x
    sides = torch.randn(x.shape, generator=generator, dtype=x.dtype) * torch.inf
    moved = x.detach().nextafter(sides).where(x.isfinite() & (x != 0), x.detach())
    return moved.requires_grad_(x.requires_grad)


class NudgedResults(TorchDispatchMode):
    """Nudges each tensor that an op computes, in the backward pass too.

    A fused backward op runs as its decomposition, and an op written in Python as its steps, so that
    the terms within them are nudged.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "backward" in func.name() and func in decomposition_table:
            with self:
                return decomposition_table[func](*args, **kwargs or {})
        if func.namespace not in ("aten", "prims"):
            with self:
                return func.redispatch(_CPU, *args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if not func.is_view and func is not torch.ops.aten._unsafe_view.default:
            for x in pytree.tree_leaves(result):
                if isinstance(x, Tensor):
                    nudge(x, self._generator)
        return result


def nudge(x: Tensor, generator: torch.Generator) -> None:
    """Nudges `x` in place, unless its elements share memory."""
    if x.layout is torch.strided and 0 not in x.stride():
        x.data.copy_(nudged(x.data, generator))


def bound(moves: Tensor, margin: float, most: float) -> Tensor:
    """For each element, `margin` times its greatest move along axis 0, but no more than `most`.

    A move far beyond that is a step of the function, such as a broken tie, and excuses nothing.
    """
    sizes = moves.abs()
    return (margin * sizes.where(sizes <= 100 * most, 0).amax(0)).clamp(max=most)
