"""Arguments that PyTorch's Python functions leave out when they hand a call to a mode."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F

_DROPPED: dict[Callable[..., Any], str] = {F.l1_loss: "weight", torch.chain_matmul: "out"}


def restored(func: Callable[..., Any], kwargs: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """`kwargs`, with what the innermost running call of `func` was given and did not pass on."""
    kwargs = kwargs or {}
    if (name := _DROPPED.get(func)) is None or name in kwargs:
        return kwargs
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not func.__code__:
        frame = frame.f_back
    given = None if frame is None else frame.f_locals.get(name)
    return kwargs if given is None else {**kwargs, name: given}
