"""Autocast for the ops that arrive whole.

PyTorch casts the operands of some ops before they reach the hook. But an op such as `einsum` has no
autocast rule, and gets its casts from the ops that it is made of. It is recorded as those.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def current() -> torch.dtype | None:
    """What this thread's autocast converts to, if it is on."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def may_reach_parts(op: OpOverload) -> bool:
    """Whether the op is made of others, and has no autocast rule of its own."""
    return is_composite(op) and not _has_kernel(op, "AutocastCPU") and not op._schema.is_mutable


def reaches_parts(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether autocast has a rule for a part of this call, which is on fake tensors."""
    probe = _Probe()  # type: ignore[no-untyped-call]
    # It may read values. If the call is wrong, the whole op reports that.
    with probe, suppress(RuntimeError):
        in_parts(op, args, kwargs)
    return probe.has_found


def in_parts(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """Runs the definition that eager PyTorch runs."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


@cache
def _has_kernel(op: OpOverload, key: str) -> bool:
    name = op.name()
    is_known = torch._C._dispatch_has_kernel(name)
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch runs it as other ops."""
    return _has_kernel(op, _COMPOSITE.name) and not _has_kernel(op, "CPU")


class _Probe(TorchDispatchMode):
    """Looks for an op with an autocast rule, and records nothing."""

    has_found = False

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        self.has_found |= _has_kernel(func, "AutocastCPU")
        if not self.has_found and is_composite(func):
            with self:
                return in_parts(func, args, kwargs)
        return func(*args, **kwargs)
